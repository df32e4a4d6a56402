"""Taking the validation set out of the training data, by `--val-fraction` or by `--fold`."""

from collections import Counter
from collections.abc import Mapping
from itertools import combinations

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.doubts import doubt
from dtrain.data.facts import UNREADABLE
from dtrain.data.index.categories import Categories
from dtrain.data.index.spelling import numeral
from dtrain.data.sampling import folds, selection
from dtrain.data.sources.base import Source
from dtrain.data.splits import Splits
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import log
from dtrain.tasks import Task

# The settings that decide which of the data's samples are in which split.
DRAWING = ("val_fraction", "folds", "fold", "fold_field", "seed", "split_seed", "max_samples", "balance_subset")


def must_be_drawn(given: Splits, config: DataConfig) -> bool:
    """Whether a flag asks for a validation set out of `train`, and the data has none of its own."""
    if not config.draws_validation_set or "train" not in given:
        return False
    if config.fold is not None and not (config.folds or config.fold_field):
        raise UserError("--fold needs --folds K, or --fold-field with the column that gives each sample's fold.")
    if "val" in given and config.fold is not None:
        raise UserError(
            f"--fold {config.fold}: the data has a validation set already, so every fold would be scored on that one. "
            "Name the training set alone with --data, and the other with --test-data; or give a manifest "
            "--split-field ignore."
        )
    if "val" in given:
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
        parts, held_out = _in_two(source, strata, config), 1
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


def _in_two(source: Source, strata: np.ndarray, config: DataConfig) -> np.ndarray:
    """Each sample's part under `--val-fraction`: 0 for training, and 1 for validation."""
    seed = config.seed if config.split_seed is None else config.split_seed
    if source.groups:
        _check_enough_groups(source, source.groups, 2, "--val-fraction")
        return folds.deal_groups(strata, source.groups, (1 - config.val_fraction, config.val_fraction), seed)
    return selection.hold_out(source, strata, config.val_fraction, seed).astype(np.int64)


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
        return f"--val-fraction {config.val_fraction:g}"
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
