"""From what the user said to a config in which every value is decided."""

import math
import os
from typing import Any

from dtrain.config import Config, ResolvedConfig
from dtrain.config.values import height_width
from dtrain.data.image_defaults import SMALL_SIDE, decide_image_settings
from dtrain.data.index import formats
from dtrain.data.loading.streams import default_shuffle
from dtrain.data.sources.base import Source
from dtrain.distributed.world import World
from dtrain.models.hub import names
from dtrain.models.weights import Weights
from dtrain.runtime import user_code
from dtrain.tasks import Task

_SMALL_SET = 3072  # samples; fewer would have under 12 steps of the default batch in an epoch
_STEPS_IN_EPOCH = 12
_SMALLEST_BATCH = 16  # which batch norm can still divide among 8 ranks
_FEWEST_STEPS = 400
_MOST_EPOCHS = 100


def resolve(
    config: Config, source: Source, task: Task, weights: Weights | None = None, world: World | None = None
) -> ResolvedConfig:
    """Fill in what `config` leaves open, from the images of `source`, the task and the pretrained weights.

    With `world`, every rank must call this, and all images count. Without it, only a few are looked at.
    """
    preprocessing = weights.preprocessing if weights else {}
    if config.model == "inception_v3" and not weights:
        preprocessing = {"image_size": 299}
    decided = decide_image_settings(config, source, preprocessing, world)
    decided |= task.settings()
    decided |= _decide_model(config, weights, decided["image_size"])

    defaults = {
        "shuffle": config.shuffle or default_shuffle(source, config),
        "lr": 0.1 if config.optimizer == "sgd" else 1e-3,
        "pretrained": names.pretrained_of(config),
        "loss": task.loss_names[0],
        "best_by": task.default_best_by,
    }
    decided |= {name: value for name, value in defaults.items() if getattr(config, name) is None}
    if not (weights or config.recipe or config.resume_from):
        decided |= _fitted_to_small_set(config, len(source), decided.get("lr"))
    return ResolvedConfig.of(config, decided)


def _fitted_to_small_set(config: Config, samples: int, default_lr: float | None) -> dict[str, Any]:
    """The batch, rate and length of a run from scratch, where the usual ones would give it only a few steps."""
    if samples >= _SMALL_SET:
        return {}
    fitted: dict[str, Any] = {}
    batch_size = config.batch_size
    if "batch_size" not in config.given:
        power_of_two = 2 ** int(math.log2(max(samples / _STEPS_IN_EPOCH, _SMALLEST_BATCH)))
        fitted["batch_size"] = batch_size = min(power_of_two, samples)
        if default_lr and not config.lr_batch_size:
            fitted["lr"] = round(default_lr * batch_size / config.batch_size, 6)
    if not config.given.keys() & {"epochs", "steps", "steps_per_epoch"}:
        epochs = math.ceil(_FEWEST_STEPS / max(1, samples // batch_size))
        fitted["epochs"] = min(max(epochs, config.epochs), _MOST_EPOCHS)
    return fitted


def _decide_model(config: Config, weights: Weights | None, image_size: Any) -> dict[str, Any]:
    made_with = (weights.settings or weights.made_with) if weights else {}
    if weights and config.model in (None, made_with.get("model")):
        model, model_args = made_with.get("model", "resnet18"), made_with.get("model_args", {})
    elif config.model:
        return {}
    elif max(height_width(image_size)) <= SMALL_SIDE:
        model, model_args = "resnet9", {"width": 16}
    else:
        model, model_args = "resnet18", {}
    return {"model": model, "model_args": model_args | config.model_args}


def with_absolute_paths(config: Config) -> Config:
    """The same config, such that its `config.toml` works from any folder."""
    changes = user_code.rewrite_references(vars(config), lambda reference: reference)
    for name in ("data", "val_data", "test_data"):
        if getattr(config, name):
            changes[name] = formats.absolute(getattr(config, name))
    if config.model and names.folder_of(config.model):
        changes["model"] = names.absolute(config.model)
    if config.teacher:
        is_file = os.path.isfile(config.teacher)
        changes["teacher"] = os.path.abspath(config.teacher) if is_file else names.absolute(config.teacher)
    if config.resume_from:  # even if it is gone: a branch outlives the checkpoint that it came from
        changes["resume_from"] = os.path.abspath(os.path.expanduser(config.resume_from))
    for name in ("classes", "data_root", "pretrained", "teacher_classes"):
        value = getattr(config, name)
        if isinstance(value, str) and os.path.exists(os.path.expanduser(value)):
            changes[name] = os.path.abspath(os.path.expanduser(value))
    return config.overridden(**{name: value for name, value in changes.items() if name in config.given})
