"""Pretrained weights: describing them, and loading those that fit a model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torchvision
from torch import Tensor, nn

from dtrain.errors import UserError, abbreviate, did_you_mean, require
from dtrain.models.head_and_stem import fit_channels, stem_of
from dtrain.runtime.logs import log

# What DDP and `torch.compile` put before the keys of a `state_dict`: `module._orig_mod.fc.weight` is `fc.weight`.
_WRAPPER_PREFIXES = re.compile(r"^((module|_orig_mod)\.)+")


@dataclass(frozen=True)
class Weights:
    """A set of pretrained weights, with what is known of how they were trained.

    Attributes:
        name: A file's path, a torchvision variant such as `IMAGENET1K_V2`, or a timm model's name.
        preprocessing: The settings that their input needs, such as `image_size`, `mean` and `std`.
        outputs: The width of their head, if it is known.
        classes: The names of those outputs. They are known only for dtrain's own runs.
        state: The tensors, or None for published weights that torchvision or timm has yet to download.
        settings: The config of the dtrain run that made them, if one did.
        digest: What tells them from other weights in a run's identity: a file's hash or a published tag.
        test_preprocessing: The `image_size` and `crop_pct` of their published accuracy, if timm has such settings.
    """

    name: str
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    outputs: int | None = None
    classes: Sequence[str] | None = None
    state: Mapping[str, Tensor] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    digest: str = ""
    test_preprocessing: Mapping[str, Any] = field(default_factory=dict)


def published(model: str, variant: bool | str) -> Weights:
    """Describe the weights that torchvision or timm publishes for `model`, without downloading them.

    Args:
        model: The value of `--model`.
        variant: True for the default weights, or the name of a torchvision variant such as `imagenet1k_v1`.
    """
    if not model.startswith("timm/"):
        return _from_torchvision(model, variant)
    if variant is not True:
        raise UserError(f"--pretrained {variant}: no such file or run. timm's tags go in the name: timm/NAME.TAG.")
    return _from_timm(model.removeprefix("timm/"))


def _from_torchvision(model: str, variant: bool | str) -> Weights:
    if model not in torchvision.models.list_models(torchvision.models):
        raise UserError(
            f"--model {model} has no published weights. Give --pretrained a run's folder or a weights file."
        )
    variants = torchvision.models.get_model_weights(model).__members__
    wanted = "DEFAULT" if variant is True else str(variant).upper()
    if wanted not in variants:
        raise UserError(f"--pretrained {variant}: no such file or run, and {model} has only {abbreviate(variants)}.")

    chosen = variants[wanted]
    transform = chosen.transforms()
    preprocessing = {
        "image_size": transform.crop_size[0],
        "crop_pct": transform.crop_size[0] / transform.resize_size[0],
        "interpolation": transform.interpolation.value,
        "mean": tuple(transform.mean),
        "std": tuple(transform.std),
    }
    return Weights(chosen.name, preprocessing, outputs=len(chosen.meta["categories"]), digest=chosen.name)


def _from_timm(name: str) -> Weights:
    timm = require("timm", f"--model timm/{name}")
    check_timm_name(name)
    try:
        pretrained_cfg = timm.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError:  # timm knows the architecture, but not the tag after the dot
        pretrained_cfg = None
    if pretrained_cfg is None or not pretrained_cfg.has_weights:
        architecture = name.partition(".")[0]
        available = abbreviate(timm.list_pretrained(architecture)) or "none for this model"
        raise UserError(f"timm has no weights for {name}. It has: {available}.")

    preprocessing = {
        "crop_pct": pretrained_cfg.crop_pct,
        "crop_mode": pretrained_cfg.crop_mode,
        "interpolation": pretrained_cfg.interpolation,
        "mean": pretrained_cfg.mean,
        "std": pretrained_cfg.std,
        "image_size": pretrained_cfg.input_size[1:],
    }
    return Weights(name, preprocessing, outputs=pretrained_cfg.num_classes, digest=pretrained_cfg.tag or "")


def check_timm_name(name: str) -> None:
    """Refuse a name that timm does not know. `name` is what follows `timm/` in `--model`."""
    timm = require("timm", f"--model timm/{name}")
    if not timm.is_model(name):
        hint = did_you_mean(f"timm/{name}", (f"timm/{other}" for other in timm.list_models()))
        raise UserError(f"--model timm/{name}: timm has no such model.{hint}")


def load_what_fits(model: nn.Module, weights: Weights, renewed: set[str]) -> None:
    """Load each tensor whose name and shape match the model's, and log what was left out on either side.

    Args:
        model: The model to load into.
        weights: Weights whose `state` is present.
        renewed: The names of a new head's parameters, which keep their initial values. If there are none, the
            model is meant to be the very one that was trained, so all of its tensors must load.

    Raises:
        UserError: If less than half of the model would load, or anything is missing while `renewed` is empty.
    """
    own = model.state_dict()
    given = _with_models_names(weights.state or {}, own)
    _fit_stem(given, model, own)

    fitting = {}
    for name, tensor in given.items():
        if name in own and name not in renewed and tensor.shape == own[name].shape:
            fitting[name] = tensor
    # Older weights files lack batch norm's count of batches, which does not affect the output.
    missing = [name for name in own if name not in fitting and not name.endswith("num_batches_tracked")]
    new_head = [name for name in missing if name in renewed]
    not_loaded = [name for name in missing if name not in renewed]
    unused = [name for name in given if name not in own]

    if not fitting or sum(own[name].numel() for name in not_loaded) > sum(own[name].numel() for name in fitting):
        raise UserError(
            f"{weights.name} does not fit this model: it lacks {abbreviate(missing)}. Check --model and --model-args."
        )
    model.load_state_dict(fitting, strict=False)
    if not_loaded and not renewed:
        raise UserError(
            f"{weights.name} has nothing that fits {abbreviate(not_loaded)}. Check --model and --num-classes."
        )

    if new_head:
        log.info(f"New head: {abbreviate(new_head)}")
    if not_loaded:
        log.warning(f"Not loaded from {weights.name}, and left as initialised: {abbreviate(not_loaded, 10)}")
    if unused:
        log.warning(f"In {weights.name} but not in the model: {abbreviate(unused, 10)}")


def _with_models_names(state: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`state` without wrappers' prefixes, except where the model's `own` names really start so."""
    renamed = {}
    for name, tensor in state.items():
        if name not in own:
            name = _WRAPPER_PREFIXES.sub("", name)
        renamed[name] = tensor
    return renamed


def _fit_stem(given: dict[str, Tensor], model: nn.Module, own: Mapping[str, Tensor]) -> None:
    """Convert the first convolution's weight in `given` if the model takes another number of channels."""
    found = stem_of(model)
    if found is None:
        return
    stem_name, _ = found
    name = f"{stem_name}.weight"
    if name in given and given[name].ndim == 4:
        channels = own[name].shape[1]
        if given[name].shape[1] != channels:
            given[name] = fit_channels(given[name], channels)
