"""From what the user said to a config in which every value is decided."""

import os
from dataclasses import replace
from typing import Any

from torch import nn

from dtrain.config import Config, ResolvedConfig
from dtrain.config.config import FineTuningConfig
from dtrain.config.values import height_width, names_code
from dtrain.data.image_defaults import SMALL_SIDE, decide_image_settings
from dtrain.data.index import formats
from dtrain.data.loading.streams import default_shuffle
from dtrain.data.sources.base import Source
from dtrain.distributed.world import World
from dtrain.models import expected_input
from dtrain.models.hub import names
from dtrain.models.weights import Weights
from dtrain.optim.backbone_rate import OF_ADAPTERS
from dtrain.runs import fitting, parents
from dtrain.runs.dataset import Dataset, val_fraction
from dtrain.runs.parts import Objects
from dtrain.runtime import user_code
from dtrain.tasks import Task


def resolve(
    config: Config, source: Source, task: Task, weights: Weights | None = None, world: World | None = None
) -> ResolvedConfig:
    """Fill in what `config` leaves open, from the images of `source`, the task and the pretrained weights.

    With `world`, every rank must call this, and all images count. Without it, only a few are looked at.
    """
    preprocessing = weights.preprocessing if weights else {}
    if config.model == "inception_v3" and not weights:
        preprocessing = {"image_size": 299}
    patch = 1
    if weights and (config.max_upscale or config.max_image_size):
        model = config.model or (weights.settings or weights.made_with).get("model", "")
        patch = expected_input.patch_size(model, weights)
    decided = decide_image_settings(config, source, preprocessing, world, patch)
    decided |= task.settings()
    decided |= _decide_model(config, weights, decided["image_size"])

    defaults = {
        "shuffle": config.shuffle or default_shuffle(source, config),
        "lr": 0.1 if config.optimizer in ("sgd", "normalized-muon") else 1e-3,
        "pretrained": names.pretrained_of(config),
        "loss": task.loss_names[0],
        "best_by": task.default_best_by,
    }
    decided |= {name: value for name, value in defaults.items() if getattr(config, name) is None}
    if config.lora and "backbone_lr_scale" not in config.given:  # a recipe's is for the backbone's own weights
        decided["backbone_lr_scale"] = OF_ADAPTERS
    keeps_plain_defaults = weights and not names_code(config.model or "") and len(source) >= config.batch_size
    if not (config.follows or config.resume_from or keeps_plain_defaults):
        decided |= fitting.for_small_set(config, len(source), decided.get("lr"))
    return ResolvedConfig.of(config, decided)


def resolve_new_run(
    command: Config, dataset: Dataset, weights: Weights | None, objects: Objects, world: World | None
) -> ResolvedConfig:
    """`resolve`, with all that only training decides."""
    splits, task = dataset.splits, dataset.task
    if weights is None and objects.model_is_pretrained:
        model = objects.by_setting["model"]
        weights = _weights_of(model)
        if not expected_input.takes_any_size(model):
            command = command.overridden(max_upscale=None, max_image_size=None)
    config = resolve(command, splits["train"], task, weights, world)

    decided: dict[str, Any] = {}
    if command.follows in ("finetune", "probe"):
        decided = fitting.for_fine_tuning(command, len(splits["train"]), len(splits.get("val", ())))
    if command.val_fraction == "auto":
        decided["val_fraction"] = val_fraction(command, len(dataset.given["train"]), task) if dataset.is_drawn else 0
    return ResolvedConfig.of(config, decided)


def _weights_of(model: nn.Module) -> Weights:
    """A pretrained model expects the input that it was published with, unless a run has trained it on another."""
    published = expected_input.weights_of_object(model)
    preprocessing = dict(published.preprocessing)
    for run in parents.runs_behind(model).values():
        preprocessing |= run.preprocessing
    return replace(published, preprocessing=preprocessing)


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


def completed(command: Config, objects: Objects) -> Config:
    """The command to train, with absolute paths, and with the values of `finetune` where that recipe is implied."""
    if _implies_fine_tuning(command, objects):
        command = FineTuningConfig(**command.keywords())
    return _with_absolute_paths(command)


def _implies_fine_tuning(command: Config, objects: Objects) -> bool:
    if command.recipe:
        return False
    if command.resume_from:
        return parents.began_with_a_probe(command.resume_from)
    if names.pretrained_of(command) or objects.model_is_pretrained:
        return not command.given.keys() & {"optimizer", "lr"}
    has_chosen_random_weights = command.model or command.pretrained is False
    return not has_chosen_random_weights and not _is_named_set(command.data)


def _is_named_set(data: str) -> bool:
    if data.partition(":")[0] not in formats.NAMED_SETS:
        return False
    from dtrain.data.sources.named import is_name_among

    return is_name_among(data, formats.NAMED_SETS)


def _with_absolute_paths(config: Config) -> Config:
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
