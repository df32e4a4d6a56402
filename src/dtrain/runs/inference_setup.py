"""Setting up `dtrain eval` and `dtrain predict`: a run or pretrained weights, with flags on top."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from dtrain.config import Config, ResolvedConfig
from dtrain.config.redaction import PIPE_PREFIX
from dtrain.config.values import flag, refuse_placeholders
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.models.head_and_stem import check_model
from dtrain.models.modes import to_device
from dtrain.models.weights import Weights
from dtrain.runs import trained
from dtrain.runs.checkpoint import State
from dtrain.runs.parts import Objects
from dtrain.runs.weights_checks import check_input_is_known

# These describe the run's own data, and would be wrong for any other.
WAY_OF_READING = (
    "val_fraction",
    "max_samples",
    "data_root",
    "image_field",
    "label_field",
    "label_separator",
    "blank_labels",
    "minus_one",
    "split_field",
    "folds",
    "fold",
    "fold_field",
    "group_field",
    "split_seed",
)
_OF_THE_DATA = ("val_data", "test_data", *WAY_OF_READING)
_OF_THE_MACHINE = ("workers", "threads", "device", "cache", "cache_dir", "cache_size")


class TrainedWeights(NamedTuple):
    """What is to be evaluated, or to predict."""

    config: Config  # the settings that the weights were made with, under the flags
    flags: dict[str, Any]
    weights: Weights
    header: State | None  # of the checkpoint, if a run of dtrain's made the weights
    objects: Objects  # from Python, for the settings that hold a placeholder

    @property
    def data(self) -> Any:
        """The user's dataset, if one takes the place of `config.data`."""
        return self.objects.by_setting.get("data")


def open_weights(run: str | None, ema: bool, flags: dict[str, Any], objects: Objects | None = None) -> TrainedWeights:
    """The weights that `run` or `--pretrained` names."""
    objects = objects or Objects()
    weights = trained.run_weights(run, ema) if run is not None else _pretrained_weights(flags)
    header = weights.header
    stored = _settings_that_carry_over(weights, flags)
    if header and header["classes_text"] and "classes" not in flags:  # the file may have moved or changed
        stored |= {"classes": weights.settings["classes"], "stored_class_list": header["classes_text"]}
    flags = dict(flags)
    if stored and "image_size" in flags:  # the model keeps the size that it was built for
        flags["eval_image_size"] = flags.pop("image_size")
    stored |= {name: weights.made_with[name] for name in ("task", "eval_flip") if name in weights.made_with}
    if weights.made_with.get("eval_transform") and "eval_transform" not in flags:
        raise UserError(
            f"The run that made {weights.name} prepared its images with {weights.made_with['eval_transform']}. "
            "Give that as --eval-transform file.py:function."
        )
    config = Config(**stored | flags)
    if "data" not in objects.by_setting:
        refuse_placeholders(config, ["data"], "Give {flag}, or pass it again.")
    return TrainedWeights(config, flags, weights, header, objects)


def _pretrained_weights(flags: dict[str, Any]) -> Weights:
    config = Config(**flags)
    weights = trained.find_weights(config) if "data" in flags else None
    if weights is None:
        raise UserError("Name a run's folder, or give --model, --pretrained and --data.")
    check_input_is_known(weights, config)
    return weights


def _settings_that_carry_over(weights: Weights, flags: dict[str, Any]) -> dict[str, Any]:
    dropped = set(_OF_THE_MACHINE)
    if "data" in flags:
        dropped.update(_OF_THE_DATA)
    if "val_data" in flags:  # it takes the fold's place
        dropped.update(("folds", "fold", "fold_field"))
    if not os.path.exists(weights.settings.get("classes", "")):  # the checkpoint has the names itself
        dropped.add("classes")
    stored = {name: value for name, value in weights.settings.items() if name not in dropped}
    for name in ("data", "val_data", "test_data"):
        if name not in flags and PIPE_PREFIX in (stored.get(name) or ""):
            raise UserError(
                f"dtrain runs no command that is stored in a checkpoint. Type it again, after {flag(name)}."
            )
    return stored


def model_on_device(
    config: ResolvedConfig,
    weights: Weights,
    num_outputs: int,
    world: World,
    new_head: bool = False,
    given: nn.Module | None = None,
) -> nn.Module:
    """The trained model, in evaluation mode, and tried on one blank image. `given` is the user's own module."""
    model = trained.rebuild(replace(config, drop_path=0), weights, num_outputs, given, new_head)
    to_device(model, world.device)
    with torch.no_grad():
        check_model(model, config.model, torch.zeros(1, *config.eval_input_shape, device=world.device), num_outputs)
    return model


def default_out(run: str | None, *parts: str) -> Path | None:
    """A place inside the run's folder, if `run` is such a folder or a checkpoint in one."""
    if not run:
        return None
    folder = Path(run).expanduser()
    if folder.is_file():
        folder = folder.absolute().parent.parent
    return folder.joinpath(*parts) if (folder / "checkpoints").is_dir() else None
