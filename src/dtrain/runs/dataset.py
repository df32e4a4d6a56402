"""A run's data: its splits, and the task that says what their labels mean."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dtrain.config import DataConfig
from dtrain.data.sampling import selection
from dtrain.data.sources.base import WHOLE, Source
from dtrain.data.sources.class_list import read_classes
from dtrain.data.splits import Splits, open_splits, pick, renumbered
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runtime.logs import log
from dtrain.tasks import Task, choose_task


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
    """Every rank must call this. It opens the splits, chooses the task, and applies `--val-fraction` and subsets.

    Args:
        config: The settings that name the data.
        world: The ranks, which may share the work of opening it.
        data: A user's dataset, in place of `config.data`.
        head_classes: The classes of a trained head, by which the labels must then be numbered.
    """
    splits = open_splits(config, world, data)
    train = pick(splits, None, "train")
    class_list = head_classes or read_classes(config.classes) or train.classes
    origin = "the run's classes" if head_classes else config.classes or "the training set"
    task = choose_task(config, train).for_data(config, train, class_list or ())

    splits = {name: renumbered(source, class_list, origin) for name, source in splits.items()}
    for source in splits.values():
        _check_labels(source, task)
    if config.val_fraction and "val" in splits and "train" in splits:
        log.info("--val-fraction is not used: the data has a validation set.")
    elif config.val_fraction and "train" in splits:
        strata = task.strata(splits["train"].labels)
        splits["train"], splits["val"] = selection.hold_out(splits["train"], strata, config.val_fraction, config.seed)
    subsets = {
        name: selection.subset(source, config.max_samples, config.seed, config.balance_subset)
        for name, source in splits.items()
    }
    return Dataset(splits=subsets, task=task, class_list=class_list, whole_splits=splits)


def open_for_training(config: DataConfig, world: World, data: Any = None) -> Dataset:
    """`open_dataset`, with a `train` split for certain, and with `val` standing for whatever picks the best weights."""
    dataset = open_dataset(config, world, data)
    splits = _by_role(dataset.splits)
    if "train" not in splits:
        raise UserError(f"--data {config.data} has no train split, only {', '.join(splits)}. Name the training set.")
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


def _check_labels(source: Source, task: Task) -> None:
    """Labels that are not at hand are checked later, as their samples are read."""
    bad_label = task.find_bad_label(source.labels) if source.labels_at_hand else None
    if bad_label:
        index, problem = bad_label
        raise UserError(f"{source.describe(index)} {problem}")
