"""A run's data: its splits, and the task that says what their labels mean."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dtrain.config import DataConfig
from dtrain.data import format1, vector_columns
from dtrain.data.class_checks import Doubt, combined_labels, find_doubt
from dtrain.data.class_numbers import ClassNumbering
from dtrain.data.sampling import selection
from dtrain.data.sources.base import WHOLE, Source
from dtrain.data.splits import Splits, open_splits, pick
from dtrain.distributed.world import World
from dtrain.errors import UserError, abbreviate
from dtrain.runs.validation_split import warn_of_flawed_splits, with_validation_set
from dtrain.runtime.logs import log
from dtrain.tasks import Task, choose_task, with_label_form


@dataclass(frozen=True)
class Dataset:
    """The data of a run, with its labels numbered as the head's outputs are.

    Attributes:
        splits: The samples that the run uses.
        task: What the labels mean.
        class_list: The name of each class. None if nothing names them, and the labels are bare numbers.
        whole_splits: `splits` as they are before `--max-samples` takes subsets.
    """

    splits: Splits
    task: Task
    class_list: Sequence[str] | None
    whole_splits: Splits


def open_dataset(
    config: DataConfig, world: World, data: Any = None, head_classes: Sequence[str] | None = None
) -> Dataset:
    """Every rank must call this. It opens the splits, chooses the task, and draws the validation set and subsets.

    Args:
        config: The settings that name the data.
        world: The ranks, which may share the work of opening it.
        data: A user's dataset, in place of `config.data`.
        head_classes: The classes of a trained head, by which the labels must then be numbered.
    """
    dataset = _open(config, world, data, head_classes)
    doubt = None if head_classes else _doubt_about_classes(dataset, config)
    if doubt:
        log.warning(doubt.problem)
    return dataset


def _open(config: DataConfig, world: World, data: Any, head_classes: Sequence[str] | None) -> Dataset:
    config = with_label_form(config)
    splits = open_splits(config, world, data)
    train = pick(splits, "train")
    numbering = ClassNumbering(config, train, head_classes)
    class_list = numbering.classes
    if not head_classes:
        class_list = vector_columns.numbered_tags(train, config) or class_list
    task = choose_task(config, train).for_data(config, train, class_list or ())

    if config.label_separator and task.label_form != "tags":
        raise UserError("--label-separator splits a cell into tags. Give --task multi-label too, or leave it out.")
    if task.label_form == "class":
        splits = numbering.apply(splits)
        _warn_if_multi_label(train, class_list or ())
    else:
        splits = {name: _matched_to_outputs(source, task, numbering, config) for name, source in splits.items()}
    for source in splits.values():
        _check_labels(source, task)
    splits = with_validation_set(splits, task, config)
    subsets = {
        name: selection.subset(source, config.max_samples, config.seed, config.balance_subset)
        for name, source in splits.items()
    }
    return Dataset(splits=subsets, task=task, class_list=class_list, whole_splits=splits)


def open_for_training(config: DataConfig, world: World, data: Any = None) -> Dataset:
    """`open_dataset`, with a `train` split for certain, and with `val` standing for whatever picks the best weights."""
    if config.fold_field and config.fold is None:
        raise UserError(f"--fold-field {config.fold_field} needs --fold: the one to validate on.")
    dataset = _open(config, world, data, head_classes=None)
    splits = _by_role(dataset.splits)
    if "train" not in splits:
        raise UserError(f"--data {config.data} has no train split, only {', '.join(splits)}. Name the training set.")
    doubt = _doubt_about_classes(dataset, config)
    if doubt and doubt.is_deliberate:
        log.warning(doubt.problem)
    elif doubt:
        format1.refuse_unless_stored(config, doubt.problem, doubt.cure)
    warn_of_flawed_splits(splits, dataset.task, config)
    if "val" not in dataset.splits and "test" in splits:
        log.info("There is no validation set, so the test set picks the best weights. --val-fraction keeps it apart.")
    elif "val" not in splits:
        log.info("There is no validation set. --val-data or --val-fraction gives one.")
    return replace(dataset, splits=splits, whole_splits=_by_role(dataset.whole_splits))


def _by_role(splits: Splits) -> Splits:
    """`splits`, with undivided data as `train`, and with the test set as `val` too if there is no other."""
    splits = dict(splits)
    if WHOLE in splits:
        splits["train"] = splits.pop(WHOLE)
    if "val" not in splits and "test" in splits:
        splits["val"] = splits["test"]
    return splits


def _matched_to_outputs(source: Source, task: Task, numbering: ClassNumbering, config: DataConfig) -> Source:
    if source.classes is not None and source.label_shape():
        return vector_columns.in_order_of(task.class_names, source, task.label_form, config)
    return numbering.by_name(source)  # folders named for values


def _doubt_about_classes(dataset: Dataset, config: DataConfig) -> Doubt | None:
    if dataset.task.label_form != "class":
        return None
    return find_doubt(pick(dataset.whole_splits, "train"), dataset.task.class_names, config)


def _warn_if_multi_label(train: Source, classes: Sequence[str]) -> None:
    combined = combined_labels(classes)
    if combined:
        log.warning(
            f"The labels of {train.name} look multi-label: {abbreviate(map(repr, combined), 3)}. "
            f"Each combination is one class of its own, which makes {len(classes):,} classes. "
            "--task multi-label reads them as tags."
        )


def _check_labels(source: Source, task: Task) -> None:
    """Labels that are not at hand are checked later, as their samples are read."""
    bad_label = task.find_bad_label(source.labels) if source.labels_at_hand else None
    if bad_label:
        index, problem = bad_label
        raise UserError(f"{source.describe(index)} {problem}")
