"""Opening what a run left, a weights file or published weights."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from torch import nn

from dtrain import models
from dtrain.config import Config, ResolvedConfig
from dtrain.config.values import is_placeholder, refuse_placeholders
from dtrain.errors import UserError
from dtrain.models import hub
from dtrain.models.adapters import merged_state
from dtrain.models.hub.names import is_repository, pretrained_of
from dtrain.models.weights import Weights, published
from dtrain.runs import checkpoint, frozen_weights, migrate, weights_file
from dtrain.runtime.seeding import digest

_PREPROCESSING = (
    "image_size",
    "eval_image_size",
    "crop_pct",
    "crop_mode",
    "interpolation",
    "mean",
    "std",
    "pixel_range",
)


def checkpoint_in(run: str | os.PathLike[str], *preferred: str) -> Path:
    """`run` itself if it is a file, or else the first of the checkpoints `preferred` that its folder has."""
    path = Path(run).expanduser()
    for candidate in (path, *(path / "checkpoints" / name for name in preferred)):
        if candidate.is_file():
            return candidate
    for name in preferred:
        candidate = (path / "checkpoints" / name).with_suffix(".damaged")
        if migrate.was_wrongly_set_aside(candidate):
            return candidate
    raise UserError(f"{run} is neither a checkpoint nor a run's folder with one in checkpoints/. Check the path.")


def run_weights(run: str | os.PathLike[str], ema: bool = True) -> Weights:
    """A run's best weights, or its last, or one checkpoint's. With `ema`, the moving average if it kept one."""
    path = checkpoint_in(run, "best.pt", "last.pt")
    if path.suffix in (".safetensors", ".onnx", ".pt2"):
        raise UserError(
            f"{run} is an export or a weights file, and not a checkpoint. Name the run's folder. Without that, "
            "`eval` and `predict` take a safetensors file as --pretrained, with --model and --data."
        )
    return _weights_in(checkpoint.read_bytes(path), path, run, ema)


def _weights_in(data: bytes, path: Path, named: str | os.PathLike[str], ema: bool = True) -> Weights:
    """All from one reading of the file, because a run that is still training may replace it at any moment."""
    state = frozen_weights.put_back(checkpoint.parse(data, path), path)
    best = state.get("progress", {}).get("best")
    if best and best["step"] != state["step"] and state["picks_best"] and Path(named).expanduser().is_dir():
        raise UserError(f"The best.pt of {named} is missing. Restore it, or name {path} for the last weights.")
    settings = state["config"]
    return Weights(
        name=str(path),
        preprocessing=preprocessing_of(settings),
        outputs=state["outputs"],
        classes=state["classes"],
        state=merged_state(state["ema"] if ema and state["ema"] else state["model"]),
        settings=settings,
        header=checkpoint.header_of(state),
        digest=digest(data),
        hub_config=state.get("hub_config"),
    )


def preprocessing_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a run's settings that say what input its weights expect."""
    return {name: settings[name] for name in _PREPROCESSING if name in settings}


def find_weights(config: Config) -> Weights | None:
    """What `--pretrained` names: published weights, a run, or a file of tensors."""
    pretrained = pretrained_of(config)
    if not pretrained:
        return None
    if pretrained is True or not os.path.exists(os.path.expanduser(pretrained)):
        return _published(config, pretrained)
    path = weights_file.in_hub_folder(Path(pretrained).expanduser())
    path = path or checkpoint_in(pretrained, "best.pt", "last.pt")
    data, contents = weights_file.load(path)
    if {"format", "classes", "config"} <= contents.keys():
        return _weights_in(data, path, pretrained)
    return weights_file.describe(path, data, contents, config)


def _published(config: Config, variant: bool | str) -> Weights:
    model = config.model or "resnet18"
    if not is_placeholder(model):
        models.check_name(model)
    if not is_repository(model):
        return published(model, variant)
    if variant is not True:
        raise UserError(f"--pretrained {variant}: no such file or run. For the model's own, leave the flag out.")
    return weights_file.as_named_by_user(hub.published(model), config)


def check_can_be_built(config: ResolvedConfig) -> None:
    """Refuse a model that its name is not enough to build."""
    refuse_placeholders(config, ["model"], "Pass it again, or give {flag} file.py:function.")
    models.check_name(config.model)


def rebuild(
    config: ResolvedConfig, weights: Weights, num_outputs: int, given: nn.Module | None = None, new_head: bool = False
) -> nn.Module:
    """The model on the CPU and in evaluation mode, with all of `weights` loaded, or with `new_head` all but a head."""
    if given is None:
        check_can_be_built(config)
    config = replace(config, freeze_backbone=True)  # nothing is trained, so no layer before the head may be new
    return models.build_model(config, num_outputs, config.input_shape, weights, new_head, given).eval()


def open_run(run: str | os.PathLike[str], ema: bool, **overrides: Any) -> tuple[ResolvedConfig, Weights, int]:
    """A run's config with `overrides` on top, its weights, and the size of its head."""
    weights = run_weights(run, ema)
    return ResolvedConfig(**{**weights.settings, **overrides}), weights, cast(int, weights.outputs)
