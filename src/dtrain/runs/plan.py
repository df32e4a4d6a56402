"""Everything that a run is made of, opened and checked before any file of the run is touched."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from dtrain import models
from dtrain.config import Config
from dtrain.config.values import height_width
from dtrain.data import sources
from dtrain.data.image_defaults import SMALL_SIDE, resolve_images
from dtrain.data.loading import streams
from dtrain.data.sources.base import WHOLE
from dtrain.data.splits import Splits, open_splits
from dtrain.distributed.world import World
from dtrain.engine.validation import Scorer, build_scorer
from dtrain.errors import UserError
from dtrain.models.head_and_stem import head_names
from dtrain.models.modes import to_device
from dtrain.models.weights import Weights
from dtrain.optim import losses, optimizers, schedule
from dtrain.runs import trained
from dtrain.runtime import user_code
from dtrain.runtime.logs import log
from dtrain.runtime.seeding import key, seed_global_rng


@dataclass(frozen=True)
class Parts:
    """What a caller of `dtrain.train` passes in place of a setting of the same name."""

    model: nn.Module | None = None
    data: Any = None
    transform: Callable[..., Any] | None = None
    eval_transform: Callable[..., Any] | None = None
    loss: Callable[..., Any] | None = None
    optimizer: Any = None
    metric: Callable[..., Any] | None = None

    def given(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if part is not None}


@dataclass(frozen=True)
class Plan:
    config: Config  # resolved
    parts: Parts
    splits: Splits
    weights: Weights | None
    model: nn.Module
    head: set[str]
    loss: losses.Loss
    scorer: Scorer
    steps_per_epoch: int

    @property
    def total_steps(self) -> int:
        return schedule.total_steps(self.config, self.steps_per_epoch)


def make_plan(config: Config, parts: Parts, world: World) -> Plan:
    names = {name: models.GIVEN + user_code.name_of(part) for name, part in parts.given().items()}
    config = dataclasses.replace(_with_absolute_paths(config), **names)  # type: ignore[arg-type]
    if parts.optimizer is None:
        optimizers.check_name(config.optimizer)
    if config.model and parts.model is None:
        models.check_name(config.model)
    weights = trained.find_weights(config)
    splits = training_splits(config, world, parts.data)
    train = splits.sources["train"]
    own_size = {"image_size": 299} if config.model == "inception_v3" else {}
    config = resolve_images(
        trained.with_model_of(config, weights), train, weights.preprocessing if weights else own_size
    )
    config = _resolve_training(config, splits)
    steps_per_epoch = streams.steps_per_epoch(train, config)

    outputs = splits.num_classes or 1
    seed_global_rng(key("initial weights", config.seed))
    same_head = weights and weights.outputs == outputs and (weights.classes or splits.class_names) == splits.class_names
    model = models.build_model(config, outputs, trained.input_shape(config), weights, not same_head, parts.model)
    head = head_names(model, outputs)
    for name, parameter in model.named_parameters() if config.freeze_backbone else ():
        parameter.requires_grad_(name in head)
    if config.sync_bn and world.device.type == "cuda":
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    elif config.sync_bn and world.size > 1:
        log.warning("--sync-bn needs CUDA. On the CPU each rank keeps its own batch statistics.")
    to_device(model, world.device)

    balance = losses.class_weights(config, outputs, lambda: train.labels)
    balance = None if balance is None else balance.to(world.device)
    loss, eval_loss = losses.build_losses(config, splits.num_classes is None, balance, parts.loss)
    scorer = build_scorer(config, eval_loss, splits.num_classes is None, parts.metric)
    return Plan(config, parts, splits, weights, model, head, loss, scorer, steps_per_epoch)


def training_splits(config: Config, world: World, data: Any = None) -> Splits:
    splits = open_splits(config, world, data)
    found = {"train" if name == WHOLE else name: source for name, source in splits.sources.items()}
    if "train" not in found:
        raise UserError(f"--data {config.data} has no train split, only {', '.join(found)}. Name the training set.")
    if "val" not in found and "test" in found:
        log.info("There is no validation set, so the test set picks the best weights. --val-fraction keeps it apart.")
        found["val"] = found["test"]
    elif "val" not in found:
        if config.patience:
            raise UserError("--patience needs a validation set. Give --val-data or --val-fraction.")
        log.info("There is no validation set. --val-data or --val-fraction gives one.")
    return dataclasses.replace(splits, sources=found)


def _with_absolute_paths(config: Config) -> Config:
    """So that `config.toml` works from any folder."""
    changes: dict[str, Any] = {}
    for name, value in vars(config).items():
        if not isinstance(value, str):
            continue
        if name in ("data", "val_data", "test_data"):
            changes[name] = sources.absolute(value)
        elif reference := user_code.split_reference(value):
            changes[name] = "{}:{}".format(*reference)
        elif name in ("classes", "data_root", "resume_from", "pretrained") and os.path.exists(
            os.path.expanduser(value)
        ):
            changes[name] = os.path.abspath(os.path.expanduser(value))
    return dataclasses.replace(config, **changes)


def _resolve_training(config: Config, splits: Splits) -> Config:
    regression = splits.num_classes is None
    best_by = config.best_by or ("mae" if regression else "top1")
    if best_by == ("top1" if regression else "mae"):
        raise UserError(f"--best-by {best_by} does not exist for this task. Use loss, or leave it out.")
    if config.freeze_backbone and not config.pretrained and not (config.model or "").startswith(models.GIVEN):
        log.warning("--freeze-backbone without --pretrained freezes whatever weights the model starts with.")
    small = config.model is None and max(height_width(config.image_size)) <= SMALL_SIDE
    return dataclasses.replace(
        config,
        model="resnet9" if small else config.model or "resnet18",
        model_args={"width": 16} | config.model_args if small else config.model_args,
        num_classes=splits.num_classes,
        task="regression" if regression else "classification",
        loss=config.loss or ("huber" if regression else "cross-entropy"),
        lr=config.lr if config.lr is not None else 0.1 if config.optimizer == "sgd" else 1e-3,
        best_by=best_by,
    )
