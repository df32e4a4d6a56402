"""A run's data: its splits, and the task that says what their labels mean."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dtrain.config import DataConfig
from dtrain.config.redaction import redact
from dtrain.data import vector_columns
from dtrain.data.class_checks import doubt_one_class, doubt_splits_as_classes
from dtrain.data.class_numbers import ClassNumbering
from dtrain.data.doubts import holding_back
from dtrain.data.sampling import selection
from dtrain.data.sources.base import WHOLE, Source
from dtrain.data.sources.view import View
from dtrain.data.splits import Splits, open_splits, pick
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runs.validation_split import doubt_groups, draw, must_be_drawn
from dtrain.runtime.logs import log
from dtrain.tasks import Task, choose_task, with_label_form


class Part(NamedTuple):
    """Where one of a run's splits lies in the data."""

    origin: str  # the key in `Dataset.given`
    rows: np.ndarray | None  # in ascending order; None for all


@dataclass(frozen=True)
class Dataset:
    """The data of a run, with its labels numbered as the head's outputs are.

    Attributes:
        splits: The samples that the run uses.
        task: What the labels mean.
        class_list: The name of each class. None if nothing names them, and the labels are bare numbers.
        given: The splits as the data gives them, before anything is drawn. Undivided data is `train`.
        parts: Where each of `splits` lies in `given`, with any samples that are left out of it.
        record: The stored split, once `split.for_new_run` or `split.take_up` has settled it.
        doubts: The refusals that are held back, in case the data is that of a stored run.
    """

    splits: Splits
    task: Task
    class_list: Sequence[str] | None
    given: Splits
    parts: Mapping[str, Part]
    record: Mapping[str, Any] | None = None
    doubts: Sequence[str] = ()

    @property
    def is_drawn(self) -> bool:
        """Whether the validation set was taken out of the training data."""
        return "val" in self.parts and self.parts["val"].origin == "train"

    def source_of(self, part: Part) -> Source:
        source = self.given[part.origin]
        return source if part.rows is None else View(source, part.rows)

    def refuse_doubts(self) -> None:
        """Refuse data that has two readings, now that it is known not to be a stored run's."""
        if self.doubts:
            raise UserError(self.doubts[0])


def open_dataset(
    config: DataConfig,
    world: World,
    data: Any = None,
    head_classes: Sequence[str] | None = None,
    may_be_stored: bool = False,
) -> Dataset:
    """Every rank must call this. It opens the splits, chooses the task, and draws the validation set and subsets.

    Args:
        config: The settings that name the data.
        world: The ranks, which may share the work of opening it.
        data: A user's dataset, in place of `config.data`.
        head_classes: The classes of a trained head, by which the labels must then be numbered.
        may_be_stored: Whether to leave what has two readings to `Dataset.refuse_doubts`.
    """
    with holding_back() as doubts:
        dataset = _open(config, world, data, head_classes)
    dataset = replace(dataset, doubts=world.broadcast(doubts))  # only one rank on each node lists the files
    if not may_be_stored:
        dataset.refuse_doubts()
    return dataset


def _open(config: DataConfig, world: World, data: Any, head_classes: Sequence[str] | None) -> Dataset:
    config = with_label_form(config)
    splits = open_splits(config, world, data)
    train = pick(splits, "train")
    numbering = ClassNumbering(config, train, head_classes)
    class_list = numbering.classes
    if not head_classes:
        class_list = vector_columns.all_tags(train, config) or class_list
    task = choose_task(config, train).for_data(config, train, class_list or ())

    if config.label_separator and task.label_form != "tags":
        raise UserError("--label-separator splits a cell into tags. Give --task multi-label too, or leave it out.")
    if task.label_form == "class":
        splits = numbering.apply(splits)
    else:
        if task.label_form == "tags":
            splits = {name: vector_columns.with_minus_one_read(source, config) for name, source in splits.items()}
        splits = {name: _matched_to_outputs(source, task, numbering, config) for name, source in splits.items()}
    for source in splits.values():
        _check_labels(source, task)
    if task.label_form == "class" and not head_classes:
        doubt_splits_as_classes(pick(splits, "train"), task.class_names, config)
    if task.label_form == "tags" and not head_classes:
        vector_columns.doubt_tags(train, config)

    dataset = divide(Dataset(splits, task, class_list, given=_with_train(splits), parts={}), config)
    doubt_groups(dataset.given, dataset.splits, task, config)
    return dataset


def divide(dataset: Dataset, config: DataConfig) -> Dataset:
    """Every rank must call this. It draws the validation set and the subsets of a dataset whose splits are whole."""
    splits = dict(dataset.splits)
    parts = {name: Part("train" if name == WHOLE else name, None) for name in splits}
    if must_be_drawn(splits, config):
        is_held_out = draw(splits["train"], dataset.task, config)
        for name, is_in in (("train", ~is_held_out), ("val", is_held_out)):
            parts[name] = Part("train", np.flatnonzero(is_in))
            splits[name] = dataset.source_of(parts[name])
    for name, (origin, rows) in parts.items():
        chosen = selection.subset_rows(splits[name], config.max_samples, config.seed, config.balance_subset)
        if chosen is not None:
            parts[name] = Part(origin, chosen if rows is None else rows[chosen])
            splits[name] = View(splits[name], chosen)
    return replace(dataset, splits=splits, parts=parts)


def open_for_training(config: DataConfig, world: World, data: Any = None, may_be_stored: bool = False) -> Dataset:
    """`open_dataset`, with a `train` split for certain, and with `val` standing for the test set if there is no other.

    With `may_be_stored`, what only a new run is refused for is left to `split.for_new_run`.
    """
    if config.fold_field and config.fold is None:
        raise UserError(f"--fold-field {config.fold_field} needs --fold: the one to validate on.")
    dataset = open_dataset(config, world, data, may_be_stored=True)
    splits = _by_role(dataset.splits)
    if "train" not in splits:
        raise UserError(
            f"--data {redact(config.data)} has no train split, only {', '.join(splits)}. Name the training set."
        )
    with holding_back() as doubts:
        if dataset.task.label_form == "class":
            doubt_one_class(dataset.given["train"], dataset.task.class_names, config)
    dataset = replace(dataset, doubts=[*dataset.doubts, *doubts])
    if not may_be_stored:
        dataset.refuse_doubts()
    if "val" not in splits:
        log.info("There is no validation set. --val-data or --val-fraction gives one.")
    return replace(dataset, splits=splits, parts=_by_role(dataset.parts))


def _with_train(by_split: Mapping[str, Any]) -> dict[str, Any]:
    return {"train" if name == WHOLE else name: value for name, value in by_split.items()}


def _by_role(by_split: Mapping[str, Any]) -> dict[str, Any]:
    """`by_split`, with undivided data as `train`, and with the test set as `val` too if there is no other."""
    by_role = _with_train(by_split)
    if "val" not in by_role and "test" in by_role:
        by_role["val"] = by_role["test"]
    return by_role


def _matched_to_outputs(source: Source, task: Task, numbering: ClassNumbering, config: DataConfig) -> Source:
    if source.classes is not None and source.label_shape():
        return vector_columns.in_order_of(task.class_names, source, task.label_form, config)
    return numbering.by_name(source)  # folders named for values


def _check_labels(source: Source, task: Task) -> None:
    """Labels that are not at hand are checked later, as their samples are read."""
    bad_label = task.find_bad_label(source.labels) if source.labels_at_hand else None
    if bad_label:
        index, problem = bad_label
        raise UserError(f"{source.describe(index)} {problem}")
