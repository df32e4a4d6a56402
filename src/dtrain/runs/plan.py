"""Everything that a run is made of, opened and checked before any file of the run is touched."""

from dataclasses import dataclass

from torch import nn

from dtrain import models
from dtrain.config import Config, ResolvedConfig
from dtrain.data.loading import streams
from dtrain.data.pixel_checks import refuse_lost_pixels
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.models.head_and_stem import head_names, zero_parameters
from dtrain.models.modes import set_training, to_device
from dtrain.models.sync_batch_norm import synchronize_batch_norms
from dtrain.models.weights import Weights
from dtrain.optim import optimizers
from dtrain.optim.schedule import Schedule, peak_lr
from dtrain.runs import parts, trained, trained_on
from dtrain.runs.dataset import Dataset, open_for_training
from dtrain.runs.parts import Objects, Parts
from dtrain.runs.resolve import resolve, with_absolute_paths
from dtrain.runs.teacher import Teacher, build_teacher, find_teacher_weights
from dtrain.runtime.logs import log
from dtrain.runtime.seeding import key, seed_global_rng
from dtrain.tasks import Task
from dtrain.tasks.base import Loss
from dtrain.tasks.metrics.collection import BestBy, Metrics
from dtrain.trackers import services


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The parts of a run, the same on every rank. The engine trains from it, and the run's identity is taken from it.

    It has no state of training: the optimizer belongs to `Trainer`, and the step count to `Progress`.
    """

    config: ResolvedConfig
    objects: Objects  # as they were passed in
    parts: Parts
    dataset: Dataset
    weights: Weights | None  # the pretrained ones
    model: nn.Module  # on the device, and without DDP
    head: set[str]  # the names of the last layer's parameters
    teacher: Teacher | None
    loss: Loss
    metrics: Metrics
    best_by: BestBy
    schedule: Schedule

    @property
    def task(self) -> Task:
        return self.dataset.task

    @property
    def steps_per_epoch(self) -> int:
        return self.schedule.steps_per_epoch

    @property
    def total_steps(self) -> int:
        return self.schedule.total_steps

    @property
    def hidden_scores(self) -> set[str]:
        """What the console leaves out."""
        return self.task.uninformative_scores() - {self.best_by.key}


def make_plan(given: Config, objects: Objects, world: World, weights: Weights | None = None) -> Plan:
    """Every rank must call this. It opens the data, decides the open settings, and builds the model.

    `weights` take the place of those that `--pretrained` names.
    """
    given = with_absolute_paths(given)
    _check_names(given, objects)
    if world.rank == 0:
        services.import_libraries(given.tracker or ())
    weights = weights or trained.find_weights(given)
    teacher_weights = find_teacher_weights(given)
    dataset = open_for_training(given, world, objects.by_setting.get("data"))
    if given.patience and "val" not in dataset.splits:
        raise UserError("--patience needs a validation set. Give --val-data or --val-fraction.")
    trained_on.warn_of_export(dataset, given, weights, "--pretrained")
    trained_on.warn_of_export(dataset, given, teacher_weights, "--teacher")
    train_set, task = dataset.splits["train"], dataset.task
    config = resolve(given, train_set, task, weights)
    refuse_lost_pixels(train_set, config)
    steps_per_epoch = streams.steps_per_epoch(train_set, config)

    model, head = _build_model(config, task, weights, objects.by_setting.get("model"), world)
    losses = parts.load_losses(config, task, objects, train_set)
    teacher = build_teacher(teacher_weights, config, task, losses.train, world.device) if teacher_weights else None
    metrics = parts.load_metrics(config, task, losses.evaluation, objects)
    own_parts = parts.load_parts(config, objects)
    schedule = Schedule(config, steps_per_epoch, peak_lr(config, config.lr, config.batch_size), own_parts.schedule)
    schedule.check()
    return Plan(
        config=config,
        objects=objects,
        parts=own_parts,
        dataset=dataset,
        weights=weights,
        model=model,
        head=head,
        teacher=teacher,
        loss=losses.train,
        metrics=metrics,
        best_by=metrics.best_by(config.best_by, config.best_mode),
        schedule=schedule,
    )


def _check_names(config: Config, objects: Objects) -> None:
    """A typing mistake should show before the data is scanned."""
    parts.check_objects_are_given(config, objects)
    if "optimizer" not in objects.by_setting:
        optimizers.check_name(config.optimizer)
    if config.model and "model" not in objects.by_setting:
        models.check_name(config.model)


def _build_model(
    config: ResolvedConfig, task: Task, weights: Weights | None, given: nn.Module | None, world: World
) -> tuple[nn.Module, set[str]]:
    """The model on its device, and the names of its head's parameters."""
    if given is None:
        trained.check_can_be_built(config)  # a run named by --pretrained may have supplied the model's name
    seed_global_rng(key("initial weights", config.seed))
    new_head = not (weights and _head_fits(weights, task))
    model = models.build_model(config, task.num_outputs, config.input_shape, weights, new_head=new_head, given=given)
    head = head_names(model, task.num_outputs)
    if config.zero_head and weights and new_head:
        zero_parameters(model, head)
    if config.freeze_backbone:
        if not config.pretrained and given is None:
            log.warning("--freeze-backbone without --pretrained freezes whatever weights the model starts with.")
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in head)
    if config.sync_bn and world.device.type == "cuda":
        set_training(model, config.freeze_backbone)  # which shows the norms that are frozen
        synchronize_batch_norms(model)
    elif config.sync_bn and world.size > 1:
        log.warning("--sync-bn needs CUDA. On the CPU each rank keeps its own batch statistics.")
    to_device(model, world.device)
    return model, head


def _head_fits(weights: Weights, task: Task) -> bool:
    """Published weights come without class names, so for those only the count can tell."""
    same_classes = not weights.classes or list(weights.classes) == task.class_names
    return weights.outputs == task.num_outputs and same_classes
