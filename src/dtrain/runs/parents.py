"""The weights that a run starts or learns from: a parent's, a teacher's, or those of the user's own model.

A parent, which `--pretrained` or `--resume-from` names, may go on training or delete old checkpoints long after its
child has taken what it needed. Likewise a published model may be out of reach when a run from it is continued.
"""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dtrain.config import Config
from dtrain.errors import UserError
from dtrain.models.hub.names import is_repository
from dtrain.models.weights import Weights
from dtrain.runs import pickling, trained
from dtrain.runs.checkpoint import State
from dtrain.runtime.seeding import digest

Parent = dict[str, Any]  # "weights": a digest of them; "run": the id of the run that made them, or None
Outline = dict[str, list[float]]

MEANINGS = {
    "pretrained": "the pretrained weights",
    "resume_from": "the checkpoint that --resume-from names",
    "teacher": "the teacher's weights, classes or input",
}

# The runs whose weights this process has put into a model, by the mark of each matrix that they trained.
_handed_out: dict[str, Weights] = {}


def open_parents(config: Config) -> dict[str, Weights]:
    """The weights that `--pretrained` and `--resume-from` name, by setting."""
    found = {setting: _open(setting, config) for setting in ("pretrained", "resume_from")}
    return {setting: weights for setting, weights in found.items() if weights}


def _open(setting: str, config: Config) -> Weights | None:
    if setting == "pretrained":
        return trained.find_weights(config)
    return trained.run_weights(trained.checkpoint_in(config.resume_from, "last.pt")) if config.resume_from else None


def began_with_a_probe(checkpoint: str) -> bool:
    """Whether `checkpoint` is of such a run. False if it is gone, as that of a stored branch may be."""
    with suppress(UserError):
        return bool(trained.run_weights(trained.checkpoint_in(checkpoint, "last.pt")).settings.get("probe"))
    return False


def describe(setting: str, weights: Weights) -> Parent:
    header = weights.header
    if setting == "resume_from" and header:  # its file is written again if that run is stopped while validating
        return {"run": header["id"], "weights": digest(header["id"], header["step"])}
    return {"run": header["id"] if header else None, "weights": weights.digest}


def as_they_are_now(config: Config) -> dict[str, Parent | None]:
    """The parent that each setting names, or None if it has gone. A library's published weights are left out."""
    parents: dict[str, Parent | None] = {}
    for setting in ("pretrained", "resume_from"):
        value = getattr(config, setting)
        if not value or (value is True and not is_repository(config.model or "")):
            continue
        try:
            weights = _open(setting, config)
        except UserError:
            weights = None
        parents[setting] = describe(setting, weights) if weights else None
    return parents


def compare(
    header: State, config: Config, now: Mapping[str, Parent | None], is_finished: bool
) -> tuple[list[str], list[str]]:
    """The settings whose parent is another than the stored run's, and those whose parent has only moved on or gone.

    The latter is no reason to abandon a run. But a finished run is not the answer to a command that would now start
    from better weights.
    """
    other, outdated = [], []
    for setting, parent in now.items():
        before = header["parents"].get(setting)
        if before is None or (parent and parent["weights"] == before["weights"]):
            continue
        value, earlier_value = getattr(config, setting), header["config"][setting]
        is_same_place = earlier_value in (value, os.path.abspath(os.path.expanduser(str(value))))
        is_same_run = parent and parent["run"] and before.get("run", parent["run"]) == parent["run"]
        cannot_tell = parent is None or before["weights"] is None
        if is_same_place and (cannot_tell or (is_same_run and not is_finished)):
            outdated.append(setting)
        else:
            other.append(setting)
    return other, outdated


def outline(weights: Mapping[str, Any]) -> Outline:
    """The norm and the first value of each tensor of floats. A digest would differ with a CPU's rounding."""
    numbers = {}
    for name, tensor in weights.items():
        is_counted = torch.is_tensor(tensor) and not nn.parameter.is_lazy(tensor) and tensor.is_floating_point()
        if is_counted and tensor.numel() and tensor.layout == torch.strided:
            values = tensor.detach().flatten().double().nan_to_num(0, 0, 0)
            numbers[name] = [values.norm().item(), values[0].item()]
    return numbers


def are_alike(first: Outline, second: Outline) -> bool:
    pairs = [pair for name in first.keys() & second.keys() for pair in zip(first[name], second[name], strict=True)]
    return all(math.isclose(one, other, rel_tol=1e-5, abs_tol=1e-7) for one, other in pairs)


def were_left_by(folder: Path, weights: Outline) -> bool:
    """Whether these are weights that the run in `folder` has saved, as a model has after an earlier call."""
    for name in ("last.pt", "best.pt"):
        try:
            state = pickling.load(folder / "checkpoints" / name)
        except Exception:  # it is absent or damaged
            continue
        if any(state[kind] and are_alike(outline(state[kind]), weights) for kind in ("model", "ema")):
            return True
    return False


def note_handed_out(model: nn.Module, run: str | os.PathLike[str], header: State, step: int | None = None) -> None:
    """Remember that the caller gets `model` with the weights of `run`, those of `step`, and may train it on."""
    config = header["config"]
    matrices = _matrices_of(model)
    is_a_probe = (header["step"] if step is None else step) == 0
    if is_a_probe or config["freeze_backbone"] or config.get("backbone_lr_scale") == 0:
        matrices = dict(list(matrices.items())[-1:])  # the head's
    for name, numbers in matrices.items():
        is_untrained = name in header["starting_weights"] and are_alike({name: numbers}, header["starting_weights"])
        if numbers[0] and not is_untrained and name not in header.get("frozen", ()):
            _handed_out[_mark(numbers)] = Weights(str(run), trained.preprocessing_of(config), header=header)


def runs_behind(model: nn.Module) -> dict[str, Weights]:
    """The runs that have trained any matrix which `model` now holds, each by its name in a message.

    They are known by the values, so a copy or a part of such a model counts, and one that was reset does not.
    """
    found = (_handed_out.get(_mark(numbers)) for numbers in _matrices_of(model).values())
    return {f"model=, with the weights of {weights.name},": weights for weights in found if weights}


def _matrices_of(model: nn.Module) -> Outline:
    parameters = {name: value for name, value in model.named_parameters() if not nn.parameter.is_lazy(value)}
    return outline({name: value for name, value in parameters.items() if value.ndim > 1})


def _mark(numbers: list[float]) -> str:
    return " ".join(f"{number:.9g}" for number in numbers)  # devices differ in the last bits of a norm
