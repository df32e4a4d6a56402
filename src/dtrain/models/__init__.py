"""Building the model that `--model` names."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torchvision
from torch import nn

from dtrain.config import ModelConfig
from dtrain.errors import UserError, did_you_mean, require
from dtrain.models.drop_path import add_drop_path
from dtrain.models.head_and_stem import adapt_stem, head_names
from dtrain.models.outputs import set_eval_flip
from dtrain.models.resnet9 import ResNet9
from dtrain.models.weights import Weights, check_timm_name, load_what_fits
from dtrain.runtime import user_code

GIVEN = "python:"  # the prefix of a part that was passed to `dtrain.train` as an object


def check_name(name: str) -> None:
    if name.startswith("timm/"):
        return check_timm_name(name.removeprefix("timm/"))
    known = ["resnet9", *torchvision.models.list_models(torchvision.models)]
    if name.startswith(GIVEN):
        raise UserError("This run's model was passed in from Python. Pass it again, or give --model file.py:function.")
    if name not in known and not user_code.split_reference(name):
        raise UserError(
            f"--model {name} is unknown.{did_you_mean(name, known)} "
            "It takes a torchvision name, resnet9, timm/NAME or file.py:function."
        )


def build_model(
    config: ModelConfig,
    outputs: int,
    shape: tuple[int, int, int],
    weights: Weights | None = None,
    new_head: bool = False,
    given: nn.Module | None = None,
) -> nn.Module:
    """`shape` is the input's [C, H, W]. Without `new_head`, every weight must load."""
    name = config.model or ""
    fetched = weights if weights and weights.state is None else None
    if given is not None:
        model = given
    elif name.startswith("timm/"):
        model = _timm(name.removeprefix("timm/"), config, outputs, shape, fetched is not None)
    elif user_code.split_reference(name):
        model = _users(name, config, outputs, shape[0])
    else:
        if name == "resnet9":
            model = _call(ResNet9, name, num_classes=outputs, **config.model_args)
        else:
            model = _torchvision(name, config, outputs, shape)
        adapt_stem(model, shape[0])
        if fetched:
            original = _download(lambda: torchvision.models.get_model(name, weights=fetched.name), name)
            weights = replace(fetched, state=original.state_dict())
    if weights and weights.state is not None:
        load_what_fits(model, weights, head_names(model, outputs) if new_head else set())
    if config.drop_path and not name.startswith("timm/"):
        add_drop_path(model, config.drop_path)
    set_eval_flip(model, config.eval_flip)
    return model


def _call(constructor: Callable[..., Any], name: str, /, **keywords: Any) -> Any:
    try:
        return constructor(**keywords)
    except TypeError as error:
        if "argument" not in str(error):
            raise
        raise UserError(
            f"--model {name}: {error}. It is called with {', '.join(keywords)}; see --model-args."
        ) from None


def _download(fetch: Callable[[], nn.Module], name: str) -> nn.Module:
    try:
        return fetch()
    except OSError as error:
        raise UserError(
            f"Cannot fetch the weights of {name} ({error}). Run the command once where there is a network, "
            "or give --pretrained a weights file."
        ) from error


def _torchvision(name: str, config: ModelConfig, outputs: int, shape: tuple[int, int, int]) -> nn.Module:
    extra: dict[str, Any] = {}
    if name in ("googlenet", "inception_v3"):
        extra = {"init_weights": True, "transform_input": bool(config.pretrained) and shape[0] == 3}
    elif name.startswith("vit_"):
        extra = {"image_size": shape[1]}
    elif name == "maxvit_t":
        extra = {"input_size": shape[1:]}
    return _call(torchvision.models.get_model_builder(name), name, num_classes=outputs, **extra | config.model_args)


def _timm(name: str, config: ModelConfig, outputs: int, shape: tuple[int, int, int], fetch: bool) -> nn.Module:
    timm = require("timm", f"--model timm/{name}")
    keywords = {"model_name": name, "pretrained": fetch, "num_classes": outputs, "in_chans": shape[0]}
    if getattr(timm.get_pretrained_cfg(name.partition(".")[0]), "fixed_input_size", False):
        keywords["img_size"] = shape[1:]
    if config.drop_path:
        keywords["drop_path_rate"] = config.drop_path
    return _download(lambda: _call(timm.create_model, f"timm/{name}", **keywords | config.model_args), name)


def _users(reference: str, config: ModelConfig, outputs: int, channels: int) -> nn.Module:
    function = user_code.load(reference, "--model")
    extra = {"in_channels": channels} if "in_channels" in inspect.signature(function).parameters else {}
    model = _call(function, reference, num_classes=outputs, **extra | config.model_args)
    if not isinstance(model, nn.Module):
        raise UserError(f"--model {reference} returned {type(model).__name__}. It must return an nn.Module.")
    return model
