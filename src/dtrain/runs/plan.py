"""Everything that a run is made of, opened and checked before any file of the run is touched."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from dtrain import models
from dtrain.config import Config, ResolvedConfig
from dtrain.config.values import flag, names_code
from dtrain.data.loading import streams
from dtrain.distributed.world import World
from dtrain.errors import UserError, require
from dtrain.models.expected_input import check_sees_whole_images
from dtrain.models.fetching import fetch_weights
from dtrain.models.freezing import freeze, freezing_flag
from dtrain.models.head_and_stem import head_names, reorder_outputs, zero_parameters
from dtrain.models.hub.names import pretrained_of
from dtrain.models.modes import set_training, to_device
from dtrain.models.sync_batch_norm import synchronize_batch_norms
from dtrain.models.weights import Weights
from dtrain.optim import optimizers
from dtrain.optim.schedule import Schedule, peak_lr
from dtrain.runs import parents, parts, split, trained
from dtrain.runs.code_text import digest_of_file
from dtrain.runs.dataset import Dataset, open_for_training
from dtrain.runs.folder import StoredRun
from dtrain.runs.parents import Outline, Parent
from dtrain.runs.parts import Objects, OwnModules, Parts
from dtrain.runs.resolve import completed, resolve_new_run
from dtrain.runs.settings import continued_config
from dtrain.runs.split_record import parts_in
from dtrain.runs.teacher import Teacher, build_teacher, check_for_new_student, find_teacher_weights
from dtrain.runs.weights_checks import check_input_is_known
from dtrain.runtime.logs import log
from dtrain.runtime.seeding import digest, key, seed_global_rng
from dtrain.tasks import Task
from dtrain.tasks.base import Loss
from dtrain.tasks.metrics.collection import BestBy, Metrics


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The parts of a run, the same on every rank. The engine trains from it, and the run's identity is taken from it.

    It has no state of training: the optimizer belongs to `Trainer`, and the step count to `Progress`.
    """

    config: ResolvedConfig
    objects: Objects  # as they were passed in
    parts: Parts
    dataset: Dataset
    is_continued: bool
    parents: dict[str, Parent]  # by setting. A run that continues has only its teacher here.
    weights_origin: str | None  # where a new run's pretrained weights come from, in words
    fits_head: bool  # whether step 0 begins with a linear probe
    starting_weights: Outline  # of a model of the user's, unless a parent's take their place
    model: nn.Module  # on the device, and without DDP
    head: set[str]  # the names of the last layer's parameters
    teacher: Teacher | None
    loss: Loss
    own_modules: OwnModules
    metrics: Metrics
    best_by: BestBy
    picks_best: bool  # False if the run ends with its last weights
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
    def has_own_code(self) -> bool:
        """Whether the user has supplied a part whose behaviour counts (`engine/behaviour.py`)."""
        settings = [getattr(self.config, name) for name in parts.REPLACE_A_SETTING if name != "data"]
        return any(names_code(text) for text in settings if text)

    @property
    def hidden_scores(self) -> set[str]:
        """What the console leaves out."""
        return self.task.uninformative_scores() - {self.best_by.key}


def make_plan(
    command: Config,
    objects: Objects,
    world: World,
    dataset: Dataset | None = None,
    stored: StoredRun | None = None,
    read_images: bool = False,
) -> Plan:
    """Every rank must call this. It settles the split and the open settings, and builds the model.

    Args:
        command: The user's settings.
        objects: What was passed in from Python.
        world: The ranks.
        dataset: The data, if it has been opened.
        stored: The run that continues. Its split and its settings stand, and the model awaits its checkpoint.
        read_images: False for a plan that is only tried out. It computes no digests, and so finds no copies.
    """
    given_model = objects.by_setting.get("model")
    if dataset is None:
        command.check_recipe()
        command = completed(command, objects)
        check_names(command, objects)
        dataset = open_for_training(command, world, objects.by_setting.get("data"))
    if stored:
        config = continued_config(stored.header, command)
        teacher_weights = find_teacher_weights(config.teacher) if config.teacher else None
        of_parents, weights = {}, None
        dataset = split.take_up(dataset, stored.header["split"], world, read_images)
    else:
        if read_images:
            fetch_weights(command, world)
        teacher_weights = find_teacher_weights(command.teacher) if command.teacher else None
        of_parents = parents.open_parents(command) if pretrained_of(command) or command.resume_from else {}
        _check_starting_weights(command, of_parents)
        weights = of_parents.get("pretrained")
        if command.probe and not weights:  # a branch of a fine-tuned run takes the model and the input from it
            weights = of_parents.get("resume_from")
        if command.sync_bn and world.device.type != "cuda" and world.size > 1:
            raise UserError("--sync-bn needs CUDA. Give --no-sync-bn, for each rank to keep its own batch statistics.")
        if read_images:
            ancestors = of_parents | ({"teacher": teacher_weights} if teacher_weights else {})
            by_flag = {f"{flag(name)} {getattr(command, name)}": weights for name, weights in ancestors.items()}
            if "model" in objects.by_setting and not of_parents:
                by_flag |= world.broadcast(parents.runs_behind(objects.by_setting["model"]))
            dataset = split.for_new_run(dataset, command, world, by_flag)
        else:
            dataset.refuse_doubts()
        readers = world if read_images else None
        config = resolve_new_run(command, dataset, weights, objects, readers)
        if teacher_weights:
            check_for_new_student(teacher_weights, config)
    is_picking = _picks_best(dataset, config, stored)
    if config.tracker and world.rank == 0:
        from dtrain.trackers import services

        services.import_libraries(config.tracker)
    train_set, task = dataset.splits["train"], dataset.task
    steps_per_epoch = streams.steps_per_epoch(train_set, config)

    with _building_for(world.device):
        model, head = _build_model(config, task, given_model, weights, stored)
    if not stored:
        check_sees_whole_images(model, config)
    if config.model == "airbench" and read_images and not (stored or of_parents):  # those bring their first layer
        from dtrain.runs.whitening import images_to_whiten

        model.whiten(images_to_whiten(train_set, config))  # type: ignore[operator]
    fits_head = _fits_head(config, task, weights, stored)
    has_own_weights = names_code(config.model) and not (config.pretrained or config.resume_from)
    has_values = world.rank == 0 and world.device.type != "meta"
    starting_weights = parents.outline(model.state_dict()) if has_own_weights and has_values else {}
    if fits_head:  # it is about to be overwritten
        starting_weights = {name: numbers for name, numbers in starting_weights.items() if name not in head}
    _prepare_model(model, head, config, world)

    losses = parts.load_losses(config, task, objects, train_set)
    own_parts = parts.load_parts(config, objects)
    trains_own_modules = stored.header["trains_own_modules"] if stored else True
    metrics = parts.load_metrics(config, task, losses.evaluation, objects)
    best_by = metrics.best_by(config.best_by, config.best_mode)
    if not stored:
        metrics.refuse_doubts()
        if is_picking and dataset.splits["val"].labels_at_hand:
            metrics.check_can_pick(best_by, dataset.splits["val"].labels)
    if read_images:  # a plan that is only tried out may run on another machine
        metrics.check_memory(max(len(dataset.splits.get(name, ())) for name in ("val", "test")), world)
    schedule = Schedule(config, steps_per_epoch, peak_lr(config, config.lr, config.batch_size), own_parts.schedule)
    schedule.check()
    described = {setting: parents.describe(setting, weights) for setting, weights in of_parents.items()}
    with _building_for(world.device):
        teacher = build_teacher(teacher_weights, config, task, losses.train, world.device) if teacher_weights else None
    if teacher:
        described["teacher"] = {"weights": digest(teacher.digest, digest_of_file(teacher.config.model))}
    return Plan(
        config=config,
        objects=objects,
        parts=own_parts,
        dataset=dataset,
        is_continued=stored is not None,
        parents=world.broadcast(described),
        weights_origin=_origin(config, weights),
        fits_head=fits_head,
        starting_weights=world.broadcast(starting_weights),
        model=model,
        head=head,
        teacher=teacher,
        loss=losses.train,
        own_modules=OwnModules(losses.train, own_parts.train_step, world.device, trains_own_modules),
        metrics=metrics,
        best_by=best_by,
        picks_best=is_picking,
        schedule=schedule,
    )


def check_names(config: Config, objects: Objects) -> None:
    """A typing mistake should show before the data is scanned."""
    parts.check_objects_are_given(config, objects)
    if "optimizer" not in objects.by_setting:
        optimizers.check_name(config.optimizer)
    if config.model and "model" not in objects.by_setting:
        models.check_name(config.model)
    if config.lora:
        require("peft", "--lora")


def _check_starting_weights(config: Config, of_parents: dict[str, Weights]) -> None:
    if "pretrained" in of_parents:
        check_input_is_known(of_parents["pretrained"], config)
    if config.is_partly_frozen and not of_parents and not names_code(config.model or ""):  # that may bring its own
        raise UserError(f"{freezing_flag(config)} would freeze random weights. Give --pretrained, or leave it out.")


def _building_for(device: torch.device) -> AbstractContextManager[object]:
    """A model is built on the CPU, whose random numbers are the same everywhere. A dry run's is never in memory."""
    return device if device.type == "meta" else nullcontext()


def _build_model(
    config: ResolvedConfig, task: Task, given: nn.Module | None, weights: Weights | None, stored: StoredRun | None
) -> tuple[nn.Module, set[str]]:
    """The model with its starting weights, and the names of its head's parameters."""
    if given is None and (weights or stored):  # these may have supplied the model's name
        trained.check_can_be_built(config)
    seed_global_rng(key("initial weights", config.seed))
    if stored:  # it needs neither its parent nor its model's repository
        header = stored.header
        architecture = Weights(str(stored.folder), settings=header["config"], state={}, hub_config=header["hub_config"])
        model = models.build_model(config, task.num_outputs, config.input_shape, architecture, given=given, load=False)
        return model, head_names(model, task.num_outputs)
    new_head = not (weights and _head_fits(weights, task))
    model = models.build_model(config, task.num_outputs, config.input_shape, weights, new_head=new_head, given=given)
    head = head_names(model, task.num_outputs)
    if config.zero_head and weights and new_head:
        zero_parameters(model, head)
    if weights and not new_head and weights.classes and list(weights.classes) != task.class_names:
        place = {name: number for number, name in enumerate(weights.classes)}
        reorder_outputs(model, head, [place[name] for name in task.class_names])
    return model, head


def _prepare_model(model: nn.Module, head: set[str], config: ResolvedConfig, world: World) -> None:
    freeze(model, head, config)
    if config.sync_bn and world.device.type == "cuda":
        set_training(model, config)  # which shows the norms that are frozen
        synchronize_batch_norms(model)
    elif config.sync_bn and world.size > 1:
        log.warning("--sync-bn needs CUDA. On the CPU each rank keeps its own batch statistics.")
    to_device(model, world.device)


def _head_fits(weights: Weights, task: Task) -> bool:
    """Published weights come without class names, so for those only the count can tell."""
    same_classes = not weights.classes or sorted(weights.classes) == sorted(task.class_names)
    return weights.outputs == task.num_outputs and same_classes


def _origin(config: Config, weights: Weights | None) -> str | None:
    if weights is None:
        return None
    is_variant = weights.state is None and weights.name not in str(config.model)
    return f"{config.model}, {weights.name}" if is_variant else weights.name


def _fits_head(config: Config, task: Task, weights: Weights | None, stored: StoredRun | None) -> bool:
    """A head whose outputs have these names stays, unless the probe is all there is to the run.

    Outputs that are only counted or numbered may have meant anything.
    """
    if stored:
        return bool(stored.header.get("fits_head"))
    is_named = weights and not all(name.isdecimal() for name in weights.classes or ())
    is_kept = weights and is_named and _head_fits(weights, task) and config.takes_steps
    return bool(config.probe) and not is_kept and not config.resume_from


def _picks_best(dataset: Dataset, config: Config, stored: StoredRun | None) -> bool:
    """False if the run ends with its last weights. Its `val` curves, if it has any, then include test images."""
    picks = stored.header["picks_best"] if stored else _has_validation_set_of_its_own(dataset)
    if config.patience and not picks:
        raise UserError(
            "--patience needs a validation set that has no image of the test set, which may not choose the weights. "
            "Give --val-data or --val-fraction."
        )
    return picks


def _has_validation_set_of_its_own(dataset: Dataset) -> bool:
    if "val" not in dataset.parts or dataset.parts["val"].origin == "test":
        return False
    if "test" not in dataset.parts or dataset.record is None:
        return True
    val, test = (parts_in(dataset.record)[name] for name in ("val", "test"))
    if val.digests is None or test.digests is None:
        return (val.fingerprint, val.version) != (test.fingerprint, test.version)
    return not val.used().overlaps(test.used())
