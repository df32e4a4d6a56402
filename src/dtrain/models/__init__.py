"""Building the model that `--model` names, with its pretrained weights loaded.

`--model` takes five kinds of name: a torchvision model (`resnet50`), dtrain's own `resnet9` or `airbench`, a timm
model (`timm/convnext_tiny`), a function in a user's file (`net.py:make`), or a repository on the Hugging Face hub or on
disk (`hf/facebook/dinov2-small`). The first four are built here, and `hub` builds the last.
`build_model` applies the settings that they share.

In every function `outputs` is the width of the last layer, and `shape` is one image's (channels, height, width).
`--model-args` go to the constructor as keywords, and replace the optional ones that dtrain chooses.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

from dtrain.config import ModelConfig, ResolvedConfig
from dtrain.config.values import height_width
from dtrain.errors import UserError, did_you_mean
from dtrain.models import hub
from dtrain.models.adapters import merge_adapters
from dtrain.models.checkpointing import remove_checkpointing
from dtrain.models.drop_path import add_drop_path, remove_drop_path
from dtrain.models.expected_input import fit_to_size
from dtrain.models.fetching import explain_failed_download, timm_weights_file
from dtrain.models.head_and_stem import adapt_stem, head_names, set_eval_flip
from dtrain.models.hub import names
from dtrain.models.loading import check_same_blocks, load_what_fits
from dtrain.models.resnet9 import ResNet9
from dtrain.models.weights import Weights, timm_cfg
from dtrain.runtime import user_code
from dtrain.runtime.logs import log, slow_call


def check_name(name: str) -> None:
    """Refuse a `--model` that names nothing. It builds no model, so a typo is found before the data is scanned."""
    if names.is_repository(name) or user_code.split_reference(name):  # a trained run may have outlived its repository
        return
    if name.startswith("timm/"):
        timm_cfg(name.removeprefix("timm/"))
        return
    known = [*names.OWN_MODELS, *torchvision.models.list_models(torchvision.models)]
    if name in known:
        return
    import timm

    hint = f" Did you mean timm/{name}?" if timm.is_model(name) else did_you_mean(name, known)
    raise UserError(
        f"--model {name} is unknown.{hint} "
        "It takes a torchvision name, resnet9, airbench, timm/NAME, hf/OWNER/NAME, a model's folder or "
        "file.py:function."
    )


def build_model(
    config: ResolvedConfig,
    outputs: int,
    shape: tuple[int, int, int],
    weights: Weights | None = None,
    new_head: bool = False,
    given: nn.Module | None = None,
    load: bool = True,
) -> nn.Module:
    """Construct the model, load its weights, and apply `--drop-path` and `--eval-flip`.

    Initial weights come from torch's global generator, so the caller seeds it first.

    Args:
        config: The model's name and settings.
        outputs: How many numbers the model gives for each image, such as the number of classes.
        shape: One input image's (channels, height, width).
        weights: Pretrained weights, or None to train from scratch.
        new_head: Leave the last layer as initialised, because `weights` were trained for other classes.
            Without it, every tensor of the model must be in `weights`.
        given: A model that the user built. It takes the place of `config.model`, and is changed in place.
        load: False if `weights` only describe the architecture, and the caller loads a checkpoint afterwards.
    """
    name = config.model or ""
    is_timm, is_repository = name.startswith("timm/"), names.is_repository(name)
    if weights is not None and weights.state is None and torch.get_default_device().type == "meta":
        weights, load = replace(weights, state={}), False  # a dry run's model has no values to download
    needs_download = weights is not None and weights.state is None
    if weights is not None and weights.outputs == 0 and not new_head:
        raise UserError(
            f"{weights.name} is a backbone, without a head. Fine-tune it with `dtrain train --pretrained`, or take "
            "its features with `dtrain predict --embeddings`."
        )

    if given is not None:
        model = given
        remove_drop_path(model)
        remove_checkpointing(model)
        merge_adapters(model)
        fit_to_size(model, shape[1:])
    elif is_repository:
        model, weights = hub.build(config, outputs, shape, weights, new_head)
    elif is_timm:
        in_timm = name.removeprefix("timm/")
        model = timm_model(in_timm, config, outputs, shape, pretrained=needs_download)
        if needs_download and config.model_args:
            published = timm_model(in_timm, replace(config, model_args={}), outputs, shape, False)
            check_same_blocks(model, published, name)
    elif user_code.split_reference(name):
        model = users_model(name, config, outputs, channels=shape[0])
    elif name == "resnet9":
        model = resnet9(config, outputs, channels=shape[0])
    elif name == "airbench":
        from dtrain.models.airbench import AirbenchNet

        model = _construct(AirbenchNet, name, num_classes=outputs, **{"in_channels": shape[0]} | config.model_args)
    else:
        model = torchvision_model(name, config, outputs, shape)
        if weights is not None and needs_download:
            weights = replace(weights, state=download_torchvision_state(name, weights.name))

    if load and weights is not None and weights.state is not None:
        renewed = head_names(model, outputs) if new_head else set()
        load_what_fits(model, weights, renewed, shape[1:], config.is_partly_frozen)
    if config.drop_path and not (is_timm or is_repository):  # those constructors take the rate themselves
        add_drop_path(model, config.drop_path)
    set_eval_flip(model, config.eval_flip)
    return model


def torchvision_model(name: str, config: ModelConfig, outputs: int, shape: tuple[int, int, int]) -> nn.Module:
    """The torchvision model `name` with random weights, its first convolution fitted to the images' channels."""
    channels, height, width = shape
    keywords: dict[str, Any] = {}
    if name in ("googlenet", "inception_v3"):
        keywords["init_weights"] = True  # the default, but torchvision warns unless it is stated
        # Their published weights expect RGB input on another scale, to which the model then converts.
        keywords["transform_input"] = bool(config.pretrained) and channels == 3
    elif name.startswith("vit_"):
        keywords["image_size"] = height
    elif name == "maxvit_t":
        keywords["input_size"] = (height, width)
    keywords.update(config.model_args)

    model = _construct(torchvision.models.get_model_builder(name), name, num_classes=outputs, **keywords)
    adapt_stem(model, channels)
    return model


def download_torchvision_state(name: str, variant: str) -> dict[str, Tensor]:
    """The published `state_dict` of the model `name`, for a `variant` such as `IMAGENET1K_V2`.

    torchvision loads weights only into a model with the original head, so they are taken out of such a model.
    """
    with _explain_failed_loading(name), slow_call(f"Loading {name}"):
        original = torchvision.models.get_model(name, weights=variant)
    return original.state_dict()


def timm_model(
    name: str,
    config: ResolvedConfig,
    outputs: int,
    shape: tuple[int, int, int],
    pretrained: bool,
    source: dict[str, Any] | None = None,
) -> nn.Module:
    """The timm model `name`. With `pretrained`, timm downloads its weights and fits them to the head and channels.

    If the run has images of several sizes, a ViT is built to resample its position embedding for each. `source` is a
    `pretrained_cfg` that holds weights to take in place of the download.
    """
    import timm

    channels, height, width = shape
    keywords = {"model_name": name, "pretrained": pretrained, "num_classes": outputs, "in_chans": channels}
    architecture = name.partition(".")[0]  # what follows a dot is the tag of a set of weights
    if getattr(timm_cfg(architecture), "fixed_input_size", False):
        keywords["img_size"] = (height, width)
    if config.drop_path:
        keywords["drop_path_rate"] = config.drop_path
    if source:
        keywords["pretrained_cfg"] = source
    elif pretrained and (file := timm_weights_file(name)):
        keywords["pretrained_cfg_overlay"] = {"file": str(file), "custom_load": False}
    keywords.update(config.model_args)
    takes_other_sizes = any(
        size and height_width(size) != (height, width) for size in (config.start_image_size, config.eval_image_size)
    )

    with _explain_failed_loading(name), slow_call(f"Loading {name}") if pretrained else nullcontext():
        model = _construct(timm.create_model, f"timm/{name}", **keywords)
        # Only the built model tells whether its class has this keyword, which others ignore or refuse.
        if takes_other_sizes and hasattr(model, "dynamic_img_size") and "dynamic_img_size" not in keywords:
            log.info(f"The position embedding is for {height}x{width} images, and is resampled for other sizes.")
            model = _construct(timm.create_model, f"timm/{name}", dynamic_img_size=True, **keywords)
    model.pretrained_cfg.pop("state_dict", None)  # or the model would keep a second copy of its weights
    model.pretrained_cfg.pop("file", None)
    return model


def resnet9(config: ModelConfig, outputs: int, channels: int) -> nn.Module:
    """ResNet-9 with random weights, its first convolution fitted to the images' channels."""
    model = _construct(ResNet9, "resnet9", num_classes=outputs, **config.model_args)
    adapt_stem(model, channels)
    return model


def users_model(reference: str, config: ModelConfig, outputs: int, channels: int) -> nn.Module:
    """The model that the function or class `file.py:name` returns.

    It is called with `num_classes`, and with `in_channels` if it has a parameter of that name.
    """
    function = user_code.load(reference, "--model")
    keywords: dict[str, Any] = {}
    if "in_channels" in inspect.signature(function).parameters:
        keywords["in_channels"] = channels
    keywords.update(config.model_args)

    model = _construct(function, reference, num_classes=outputs, **keywords)
    if not isinstance(model, nn.Module):
        raise UserError(f"--model {reference} returned {type(model).__name__}. It must return an nn.Module.")
    return model


def _construct(constructor: Callable[..., Any], name: str, /, **keywords: Any) -> Any:
    """Call `constructor`, and point to `--model-args` if the keywords do not match its parameters."""
    try:
        return constructor(**keywords)
    except TypeError as error:
        if "argument" not in str(error):  # a bug in the constructor, which needs its traceback
            raise
        raise UserError(
            f"--model {name}: {error}. It is called with {', '.join(keywords)}; see --model-args."
        ) from None


@contextmanager
def _explain_failed_loading(name: str) -> Iterator[None]:
    try:
        with explain_failed_download(name):
            yield
    except RuntimeError as error:
        if "loading state_dict" not in str(error):
            raise
        raise UserError(
            f"The weights of {name} do not fit this model. Check --model-args. {str(error)[:300]}"
        ) from error
