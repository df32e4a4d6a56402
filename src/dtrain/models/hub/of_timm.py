"""Repositories in timm's form, whose `config.json` names one of timm's architectures."""

from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from dtrain import models
from dtrain.config import ResolvedConfig
from dtrain.errors import UserError
from dtrain.models.hub.repository import Repository, unreadable_weights
from dtrain.models.loading import check_same_blocks
from dtrain.models.weights import Weights, from_timm_cfg, timm_cfg

# Keywords that dtrain sets for each run.
_FROM_THE_RUN = ("num_classes", "in_chans", "img_size")
# Keywords of `timm.create_model` itself. With them a config could have timm read any other file.
_OF_THE_FACTORY = ("model_name", "pretrained", "checkpoint_path", "cache_dir")
# What timm needs to know of weights to fit them to another head, other channels or another size.
_FOR_LOADING = ("input_size", "first_conv", "classifier", "label_offset")


def architecture_only(hub_config: dict[str, Any]) -> dict[str, Any]:
    """The part of a `config.json` that says what to build."""
    model_args = hub_config.get("model_args") or {}
    if not isinstance(model_args, dict):
        raise UserError("`model_args` in the model's config.json must be an object. Download the model again.")
    return {
        "architecture": hub_config["architecture"],
        "model_args": {name: value for name, value in model_keywords(model_args).items() if name not in _FROM_THE_RUN},
    }


def model_keywords(model_args: dict[str, Any]) -> dict[str, Any]:
    """Those keywords that shape the model, and not those that tell `timm.create_model` where its files are."""
    return {name: value for name, value in model_args.items() if not name.startswith(_OF_THE_FACTORY)}


def describe(repository: Repository) -> Weights:
    """The preprocessing and the classes that the repository states."""
    about = repository.config
    try:
        pretrained_cfg = _pretrained_cfg(repository)
        described = from_timm_cfg(repository.name, pretrained_cfg)
        outputs = int(pretrained_cfg["num_classes"])
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{repository.folder / 'config.json'} is not in timm's form ({error!r}).") from None
    names = about.get("label_names", pretrained_cfg.get("label_names"))
    if isinstance(names, dict):  # by the number of the output
        names = [names[str(number)] for number in range(outputs) if str(number) in names]
    classes = [str(name) for name in names] if isinstance(names, list) and len(names) == outputs else None
    return replace(described, outputs=outputs, classes=classes)


def build(
    hub_config: dict[str, Any],
    config: ResolvedConfig,
    outputs: int,
    shape: tuple[int, int, int],
    weights: Weights | None,
    new_head: bool,
) -> tuple[nn.Module, Weights | None]:
    """The model, and the weights that are still to be loaded. timm itself fits the repository's own weights."""
    architecture = _checked_architecture(hub_config, config.model)
    as_published = replace(config, model_args=hub_config["model_args"])
    config = replace(config, model_args=hub_config["model_args"] | config.model_args)
    if weights is None or weights.state is not None:
        return models.timm_model(architecture, config, outputs, shape, pretrained=False), weights

    repository = Repository(config.model)
    stated = _pretrained_cfg(repository)
    source = {name: stated[name] for name in _FOR_LOADING if name in stated}
    state = _read_state(repository)

    def loaded(settings: ResolvedConfig, wanted: int, stored: int) -> nn.Module:
        """timm drops the head unless the `stored` number of outputs is the `wanted` one, and then checks no name."""
        whole = source | {"num_classes": stored, "state_dict": dict(state)}
        return models.timm_model(architecture, settings, wanted, shape, pretrained=True, source=whole)

    try:
        model = loaded(config, outputs, 0 if new_head else outputs)
        if new_head:
            check_same_blocks(model, loaded(as_published, weights.outputs or 0, weights.outputs or 0), weights.name)
    except RuntimeError as error:
        raise unreadable_weights(repository, error) from error
    return model, None


def _checked_architecture(hub_config: dict[str, Any], name: str) -> str:
    import timm

    architecture = hub_config["architecture"].partition(".")[0]
    if not timm.is_model(architecture):
        raise UserError(
            f"--model {name} is a {architecture}, which this timm does not have, and dtrain runs no code from a "
            "model's repository. Try `pip install --upgrade timm`."
        )
    return architecture


def _pretrained_cfg(repository: Repository) -> dict[str, Any]:
    """The repository's `pretrained_cfg`, over timm's defaults for the architecture. Old configs are flat."""
    about = repository.config
    registered = timm_cfg(_checked_architecture(about, repository.name))
    defaults = registered.to_dict() if registered else {}
    for of_other_weights in ("test_input_size", "test_crop_pct", "label_offset"):
        defaults.pop(of_other_weights, None)
    stated = {**defaults, **about.get("pretrained_cfg", about)}
    if "num_classes" in about:
        stated["num_classes"] = about["num_classes"]
    return stated


def _read_state(repository: Repository) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    for path in repository.weights_files():
        try:
            if path.suffix == ".safetensors":
                state |= safetensors.torch.load_file(path)
            else:
                state |= torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:
            raise unreadable_weights(repository, error) from None
    return state
