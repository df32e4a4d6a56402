"""Pretrained weights: where they come from, how they want their input, and loading what fits."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torchvision
from torch import Tensor, nn

from dtrain.errors import UserError, abbreviate, did_you_mean, require
from dtrain.models.head_and_stem import fit_channels, stem_of
from dtrain.runtime.logs import log


@dataclass(frozen=True)
class Weights:
    name: str
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    outputs: int | None = None
    classes: Sequence[str] | None = None  # known only for dtrain's own runs
    state: Mapping[str, Tensor] | None = None  # None if the model's library fetches it
    settings: Mapping[str, Any] = field(default_factory=dict)  # of the run that made them
    digest: str = ""


def published(model: str, variant: bool | str) -> Weights:
    if model.startswith("timm/"):
        if variant is not True:
            raise UserError(f"--pretrained {variant}: no such file or run. timm's tags go in the name: timm/NAME.TAG.")
        return _from_timm(model.removeprefix("timm/"))
    if model not in torchvision.models.list_models(torchvision.models):
        raise UserError(
            f"--model {model} has no published weights. Give --pretrained a run's folder or a weights file."
        )
    variants = torchvision.models.get_model_weights(model).__members__
    if (chosen := variants.get("DEFAULT" if variant is True else str(variant).upper())) is None:
        raise UserError(f"--pretrained {variant}: no such file or run, and {model} has only {abbreviate(variants)}.")
    how = chosen.transforms()
    preprocessing = {
        "image_size": how.crop_size[0],
        "crop_pct": how.crop_size[0] / how.resize_size[0],
        "interpolation": how.interpolation.value,
        "mean": tuple(how.mean),
        "std": tuple(how.std),
    }
    return Weights(chosen.name, preprocessing, len(chosen.meta["categories"]), digest=chosen.name)


def _from_timm(name: str) -> Weights:
    timm = require("timm", f"--model timm/{name}")
    check_timm_name(name)
    try:
        found = timm.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError:
        found = None
    if found is None or not found.has_weights:
        tags = timm.list_pretrained(name.partition(".")[0])
        raise UserError(f"timm has no weights for {name}. It has: {abbreviate(tags) or 'none for this model'}.")
    preprocessing = {name: getattr(found, name) for name in ("crop_pct", "crop_mode", "interpolation", "mean", "std")}
    return Weights(
        name, preprocessing | {"image_size": found.input_size[1:]}, found.num_classes, digest=found.tag or ""
    )


def check_timm_name(name: str) -> None:
    timm = require("timm", f"--model timm/{name}")
    if not timm.is_model(name):
        hint = did_you_mean(f"timm/{name}", (f"timm/{other}" for other in timm.list_models()))
        raise UserError(f"--model timm/{name}: timm has no such model.{hint}")


def load_what_fits(model: nn.Module, weights: Weights, renewed: set[str]) -> None:
    """Load every tensor that fits, except those in `renewed`, and report the rest."""
    own = model.state_dict()
    given = {k if k in own else re.sub(r"^((module|_orig_mod)\.)+", "", k): v for k, v in (weights.state or {}).items()}
    if (stem := stem_of(model)) and (weight := given.get(key := f"{stem[0]}.weight")) is not None:  # noqa: SIM102
        if weight.ndim == 4 and weight.shape[1] != own[key].shape[1]:
            given[key] = fit_channels(weight, own[key].shape[1])
    fitting = {k: v for k, v in given.items() if k in own and k not in renewed and v.shape == own[k].shape}
    missing = [key for key in own if key not in fitting and not key.endswith("num_batches_tracked")]
    if not fitting or sum(own[key].numel() for key in missing if key not in renewed) > sum(
        v.numel() for v in fitting.values()
    ):
        raise UserError(
            f"{weights.name} does not fit this model: it lacks {abbreviate(missing)}. Check --model and --model-args."
        )
    model.load_state_dict(fitting, strict=False)
    if new := [key for key in missing if key in renewed]:
        log.info(f"New head: {abbreviate(new)}")
    if lost := [key for key in missing if key not in renewed]:
        if not renewed:
            raise UserError(
                f"{weights.name} has nothing that fits {abbreviate(lost)}. Check --model and --num-classes."
            )
        log.warning(f"Not loaded from {weights.name}, and left as initialised: {abbreviate(lost, 10)}")
    if unused := [key for key in given if key not in own]:
        log.warning(f"In {weights.name} but not in the model: {abbreviate(unused, 10)}")
