"""A run's data: its splits, the task that says what their labels mean, and the draw of a validation set."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from dtrain.config import DataConfig
from dtrain.config.redaction import redact
from dtrain.data import vector_columns
from dtrain.data.class_numbers import ClassNumbering, doubt_one_class, doubt_splits_as_classes
from dtrain.data.doubts import doubt, holding_back
from dtrain.data.facts import UNREADABLE
from dtrain.data.index.categories import Categories
from dtrain.data.index.spelling import numeral
from dtrain.data.sampling import folds, order
from dtrain.data.sources.base import WHOLE, Source
from dtrain.data.sources.view import View
from dtrain.data.splits import Splits, open_splits, pick
from dtrain.distributed.world import World
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import log
from dtrain.tasks import Task, choose_task, with_label_form

# The settings that decide which of the data's samples are in which split.
DRAWING = ("val_fraction", "folds", "fold", "fold_field", "seed", "split_seed", "max_samples", "balance_subset")
_ENOUGH_TO_VALIDATE = 2000  # samples, which measure an accuracy to about a point
_ENOUGH_OF_A_CLASS = 10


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
    if train.lists_tags and not (head_classes or config.classes):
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
        chosen = order.subset_rows(splits[name], config.max_samples, config.seed, config.balance_subset)
        if chosen is not None:
            parts[name] = Part(origin, chosen if rows is None else rows[chosen])
            splits[name] = View(splits[name], chosen)
    return replace(dataset, splits=splits, parts=parts)


def undrawn(dataset: Dataset, config: DataConfig) -> Dataset:
    """Every rank must call this. It returns a training run's `dataset` as it is without `--val-fraction`."""
    whole = divide(replace(dataset, splits=dataset.given), replace(config, val_fraction=0))
    return replace(whole, splits=_by_role(whole.splits), parts=_by_role(whole.parts))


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


def must_be_drawn(given: Splits, config: DataConfig) -> bool:
    """Whether a flag asks for a validation set out of `train`, and the data has none of its own."""
    if not config.draws_validation_set or "train" not in given:
        return False
    if config.val_fraction == "auto" and "test" in given and not config.takes_steps:  # that set is all a probe needs
        return False
    if config.fold is not None and not (config.folds or config.fold_field):
        raise UserError("--fold needs --folds K, or --fold-field with the column that gives each sample's fold.")
    if "val" in given and config.fold is not None:
        raise UserError(
            f"--fold {config.fold}: the data has a validation set already, so every fold would be scored on that one. "
            "Name the training set alone with --data, and the other with --test-data; or give a manifest "
            "--split-field ignore."
        )
    if "val" in given and config.val_fraction != "auto":
        log.info("--val-fraction is not used: the data has a validation set.")
    return "val" not in given


def draw(source: Source, task: Task, config: DataConfig, digests: np.ndarray | None = None) -> np.ndarray:
    """Every rank must call this. It returns bool [samples], whether each goes into the validation set.

    With each sample's `digests`, the copies of an image stay on one side. Folds that a column gives are the user's
    own, and are taken as they are.
    """
    if config.fold_field:
        return _is_in_given_fold(source, config)
    strata = task.strata(source.labels)
    if config.folds:
        # A fold is the same whatever --seed is, so that runs with several seeds can be compared sample by sample.
        parts, held_out = _deal(source, strata, config.folds, config.split_seed or 0), config.fold
    else:
        parts, held_out = _in_two(source, strata, val_fraction(config, len(source), task), config), 1
    if digests is None:
        return parts == held_out

    _, firsts, which = np.unique(digests, return_index=True, return_inverse=True)
    originals = np.where(digests == UNREADABLE, np.arange(len(digests)), firsts[which])
    is_held_out = folds.keep_copies_together(parts, strata, originals, source.groups) == held_out
    if is_held_out.all() or not is_held_out.any():
        copy = int(np.argmax(parts != parts[originals]))
        raise UserError(
            f"{describe_draw(config)} cannot divide {source.name} so that the copies of an image stay on one side. For "
            f"example, {source.key(copy)} is a copy of {source.key(int(originals[copy]))}. Remove the copies, or give "
            "--val-data instead."
        )
    return is_held_out


def val_fraction(config: DataConfig, samples: int, task: Task) -> float:
    """`--val-fraction` as a number. `auto` is a fifth, until that is more than a steady score needs."""
    if config.val_fraction != "auto":
        return config.val_fraction
    enough = max(_ENOUGH_TO_VALIDATE, _ENOUGH_OF_A_CLASS * task.num_outputs)
    return min(0.2, float(f"{enough / samples:.2g}"))


def _in_two(source: Source, strata: np.ndarray, fraction: float, config: DataConfig) -> np.ndarray:
    """Each sample's part under `--val-fraction`: 0 for training, and 1 for validation."""
    seed = config.seed if config.split_seed is None else config.split_seed
    if source.groups:
        _check_enough_groups(source, source.groups, 2, "--val-fraction")
        return folds.deal_groups(strata, source.groups, (1 - fraction, fraction), seed)
    return order.hold_out(source, strata, fraction, seed).astype(np.int64)


def _deal(source: Source, strata: np.ndarray, count: int, seed: int) -> np.ndarray:
    if source.groups:
        _check_enough_groups(source, source.groups, count, f"--folds {count}")
        return folds.deal_groups(strata, source.groups, [1 / count] * count, seed)
    if len(source) < count:
        raise UserError(f"--folds {count}: {source.name} has only {len(source)} samples. Ask for fewer folds.")
    return folds.deal_samples(strata, count, seed)


def _check_enough_groups(source: Source, groups: Categories, needed: int, flag: str) -> None:
    if len(groups.names) < needed:
        raise UserError(
            f"{flag} needs at least {needed} groups, and {groups.field!r} of {source.name} has only "
            f"{abbreviate(groups.names)}. Give another --group-field, or `--group-field ignore`."
        )


def _is_in_given_fold(source: Source, config: DataConfig) -> np.ndarray:
    """Whether `--fold-field` puts each sample in the fold `--fold`. A sample of the fold -1 is never held out."""
    given = source.folds
    if given is None:
        raise UserError(f"--fold-field {config.fold_field}: {source.name} has no columns or fields. Give --folds K.")
    numbers: list[int] = []
    for name in given.names:
        whole = name.removesuffix(".0")  # as pandas writes a column that has gaps
        number = -1 if whole == "-1" else numeral(whole)
        if number is None:
            example = source.describe(int(np.argmax(given.codes == len(numbers))))
            raise UserError(
                f"--fold-field {config.fold_field}: the fold of {example} is {name[:80]!r}. Give each training sample "
                "a whole number, or -1 if it is never to be held out."
            )
        numbers.append(number)
    if config.fold not in numbers:
        listed = abbreviate(sorted(set(numbers) - {-1}), 20) or "-1"
        raise UserError(f"--fold {config.fold}: {given.field!r} of {source.name} has no such fold, only {listed}.")
    if set(numbers) == {config.fold}:
        raise UserError(f"--fold {config.fold} is all of {source.name}, and leaves nothing to train on.")
    return np.array(numbers)[given.codes] == config.fold


def describe_draw(config: DataConfig) -> str:
    """The flags that draw the validation set, such as "--folds 5 --fold 0"."""
    if config.fold is None:
        return f"--val-fraction {config.val_fraction}"
    if config.fold_field:
        return f"--fold-field {config.fold_field} --fold {config.fold}"
    return f"--folds {config.folds} --fold {config.fold}"


def shared_groups(splits: Splits) -> dict[tuple[str, str], list[str]]:
    """For each pair of splits that have groups in common, those groups' names."""
    names = {split: set(source.groups.names) for split, source in splits.items() if source.groups}
    shared = {}
    for first, second in combinations(sorted(names, key=lambda split: split != "train"), 2):
        if splits[first] is not splits[second] and not names[first].isdisjoint(names[second]):
            shared[first, second] = sorted(names[first] & names[second])
    return shared


def lacking_classes(labels: Mapping[str, np.ndarray], task: Task) -> dict[str, list[str]]:
    """From the labels of each split, the classes that it has no sample of, but another split has."""
    absent = {split: task.absent_classes(values) for split, values in labels.items()}
    splits_without = Counter(name for names in absent.values() for name in names)
    lacking = {split: [name for name in names if splits_without[name] < len(absent)] for split, names in absent.items()}
    return {split: names for split, names in lacking.items() if names}


def doubt_groups(given: Splits, drawn: Splits, task: Task, config: DataConfig) -> None:
    """Refuse groups that are, or may be, on both sides. `drawn` are the splits `given`, once they have been divided."""
    groups = [source.groups for source in given.values() if source.groups]
    if not groups or len(drawn) < 2:
        return
    no_groups = f"If {groups[0].field!r} holds no groups, give --group-field ignore, or name another."
    spellings: dict[str, str] = {}
    for name in sorted({name for column in groups for name in column.names}):
        first = spellings.setdefault("".join(name.casefold().split()).removesuffix(".0").lstrip("0"), name)
        if first != name:
            doubt(f"The groups {first!r} and {name!r} may be one. Spell them alike, or more apart. {no_groups}")
            break
    for (first, second), names in (shared_groups(drawn) | shared_groups(given)).items():
        doubt(
            f"The {first} set and the {second} set share {len(names):,} group(s), which would inflate the {second} "
            f"scores: {abbreviate(names)}. Keep each group in one split; or let --val-fraction draw the split, with "
            f"--split-field ignore. {no_groups}"
        )

    whole = given.get("train")
    if config.group_field is None and "val" not in given and "val" in drawn and whole and whole.labels_at_hand:
        lost = set(task.absent_classes(drawn["train"].labels)).difference(task.absent_classes(drawn["val"].labels))
        if lost and not config.max_samples:
            doubt(
                f"Holding out whole groups leaves no training sample of {abbreviate(sorted(lost))}. If that is meant, "
                f"give --group-field {groups[0].field}. {no_groups}"
            )
