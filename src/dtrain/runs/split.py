"""The stored split: which samples a run trains on, and which it holds out.

A sample is known by a digest of its bytes, so a leak is a set intersection, whatever the files are called and
whichever format holds them. A new run settles its split once, in `for_new_run`, and its checkpoints keep the record.
A later start asks for the `differences` from that record and then calls `take_up`, so it decides nothing anew.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.facts import UNREADABLE
from dtrain.data.loading.reading import Place
from dtrain.data.sources.base import Source
from dtrain.distributed.world import World
from dtrain.errors import UserError, abbreviate
from dtrain.models.weights import Weights
from dtrain.runs import run_files
from dtrain.runs.ancestry import history_of
from dtrain.runs.dataset import Dataset, Part, describe_draw, draw, undrawn
from dtrain.runs.split_record import (
    NOT_LOOKED_FOR,
    Ranges,
    Record,
    StoredPart,
    digest_set,
    labels_hash,
    make_record,
    parts_in,
    read_digests,
    rows_among,
    undated,
    without,
)
from dtrain.runtime.seeding import digest
from dtrain.tasks import Task

SETS = {"train": "training set", "val": "validation set", "test": "test set"}
_NO_ROWS = np.zeros(0, np.int64)


def for_new_run(dataset: Dataset, config: DataConfig, world: World, ancestors: Mapping[str, Weights]) -> Dataset:
    """Every rank must call this. It returns `dataset` with nothing held out that is trained on, and with its record.

    Args:
        dataset: What `open_for_training` returned.
        config: The run's settings.
        world: The ranks, which share the reading.
        ancestors: The weights that the run starts or learns from, each by its flag and value: "--teacher runs/big".

    Raises:
        UserError: If a class would lose all its training samples, or a score over half of its samples.
    """
    dataset.refuse_doubts()
    dataset = with_copies_together(dataset, config, world)
    histories = {name: history_of(weights, dataset, config, world) for name, weights in ancestors.items()}
    inherited, notes = Ranges(), []
    for name, history in histories.items():
        inherited |= history.trained_on
        for split in dataset.splits.keys() - {"train"}:
            history.refuse_if_changed(name, dataset, split)
        if history.is_vague and "val" in dataset.splits:
            notes.append(f"{NOT_LOOKED_FOR} among what {name} has trained on")

    if inherited and dataset.is_drawn and config.fold is None:  # folds must stay the parts of one whole
        dataset = _drawn_from_unseen(dataset, config, inherited, world)
        val = dataset.splits["val"]
        if config.val_fraction == "auto" and 2 * len(rows_among(val, inherited, world)) > len(val):
            dataset = undrawn(dataset, config)
            notes.append(f"nothing is held out: {' or '.join(ancestors)} has trained on these images")

    left_out, held_out = {}, Ranges()
    for name, source in dataset.splits.items():
        if name == "train":
            continue
        left_out[name] = rows_among(source, inherited, world)
        if len(left_out[name]):
            seen_by = [flag for flag, one in histories.items() if len(rows_among(source, one.trained_on, world))]
            _check_enough_to_score(dataset, config, name, left_out[name], " and ".join(seen_by))
            notes.append(f"left out of {name}: {len(left_out[name]):,} that {' or '.join(seen_by)} has trained on")
        held_out |= digest_set(without(source, left_out[name]), world)

    if {"val", "test"} <= dataset.splits.keys():  # so that the test set has no say in which weights are the best
        shared = rows_among(dataset.splits["val"], digest_set(dataset.splits["test"], world), world)
        with_shared = np.union1d(left_out["val"], shared)
        if len(shared) and 2 * len(with_shared) <= len(dataset.splits["val"]):  # otherwise it picks none
            left_out["val"] = with_shared
            notes.append(f"left out of val: {len(shared):,} that are copies of test images")

    train = dataset.splits["train"]
    left_out["train"] = rows_among(train, held_out, world)
    _check_enough_to_train(train, left_out["train"], dataset.task)
    if len(left_out["train"]):
        notes.append(f"left out of train: {len(left_out['train']):,} that are copies of held-out images")
    return _recorded(_leaving_out(dataset, left_out), left_out, inherited, notes, world)


def with_copies_together(dataset: Dataset, config: DataConfig, world: World) -> Dataset:
    """Every rank must call this. It draws the validation set again, with the copies of an image on one side.

    Subsets stay as they are drawn, since only their own digests are read. Their copies are left out of training.
    """
    if not dataset.is_drawn:
        return dataset
    whole = dataset.given["train"]
    if len(dataset.splits["train"]) + len(dataset.splits["val"]) < len(whole):
        return dataset
    digests = read_digests(whole, world)
    if digests is None or len(np.unique(digests)) == len(digests):
        return dataset
    is_held_out = draw(whole, dataset.task, config, digests)
    drawn = {"train": Part("train", np.flatnonzero(~is_held_out)), "val": Part("train", np.flatnonzero(is_held_out))}
    return _with_parts(dataset, {**dataset.parts, **drawn})


def _drawn_from_unseen(dataset: Dataset, config: DataConfig, seen: Ranges, world: World) -> Dataset:
    """Every rank must call this. Validation samples that are `seen` change places with others of their class.

    Groups move whole. If not even half of the validation set can be filled so, the draw stays as it is.
    """
    if not len(rows_among(dataset.splits["val"], seen, world)):
        return dataset
    train_rows, val_rows = (np.asarray(dataset.parts[name].rows) for name in ("train", "val"))
    rows = np.union1d(train_rows, val_rows)
    source = dataset.source_of(Part("train", rows))

    # A unit is a group, or else a sample. It counts for the stratum of its first sample.
    codes = source.groups.codes if source.groups else rows
    _, firsts, unit_of, sizes = np.unique(codes, return_index=True, return_inverse=True, return_counts=True)
    strata = dataset.task.strata(source.labels)[firsts]
    was_held_out = np.isin(rows[firsts], val_rows)
    seed = config.seed if config.split_seed is None else config.split_seed
    in_turn = np.lexsort((np.random.RandomState(seed % 2**32).permutation(len(firsts)), ~was_held_out))
    in_turn = in_turn[~np.isin(in_turn, unit_of[rows_among(source, seen, world)])]

    is_chosen = np.zeros(len(firsts), bool)
    for stratum in np.unique(strata[was_held_out]):
        wanted, units = sizes[was_held_out & (strata == stratum)].sum(), in_turn[strata[in_turn] == stratum]
        taken = np.cumsum(sizes[units])
        is_chosen[units] = (taken - sizes[units] / 2 < wanted) & (taken < sizes[strata == stratum].sum())
    is_held_out = is_chosen[unit_of]
    if 2 * is_held_out.sum() < len(val_rows):
        return dataset
    drawn = {"train": Part("train", rows[~is_held_out]), "val": Part("train", rows[is_held_out])}
    return _with_parts(dataset, {**dataset.parts, **drawn})


def _check_enough_to_score(dataset: Dataset, config: DataConfig, name: str, seen: np.ndarray, seen_by: str) -> None:
    source = dataset.splits[name]
    if 2 * len(seen) <= len(source):
        return
    origin = dataset.parts[name].origin
    cure = f"Give --{origin}-data with images that it never saw."
    if origin == "train":
        cure = (
            f"Give --val-data with images that it never saw, in place of {describe_draw(config)}. Or, if that run held "
            "out a part of its data, give the same data, split and seed."
        )
    if seen_by.startswith("model="):
        cure = f"Build a new model for each run. Or: {cure}"
    raise UserError(
        f"{seen_by} has trained on {len(seen):,} of the {len(source):,} samples of the {SETS[name]}, such as "
        f"{source.describe(int(seen[0]))}, so too few are left for a held-out score. {cure}"
    )


def _check_enough_to_train(train: Source, copies: np.ndarray, task: Task) -> None:
    if not len(copies):
        return
    lost = []
    if len(copies) < len(train) and train.labels_at_hand:
        absent_anyway = set(task.absent_classes(train.labels))
        lost = [name for name in task.absent_classes(without(train, copies).labels) if name not in absent_anyway]
    if lost or len(copies) == len(train):
        what = f"every training image of {abbreviate(map(repr, lost))}" if lost else "every training image"
        raise UserError(
            f"In {train.name}, {what} is also in the validation set or the test set, so none is left to train on. "
            "Remove the copies from the held-out data, or hold out a part of the training set with --val-fraction "
            "instead. `dtrain doctor` lists the copies."
        )


def _with_parts(dataset: Dataset, parts: Mapping[str, Part]) -> Dataset:
    return replace(dataset, parts=parts, splits={name: dataset.source_of(part) for name, part in parts.items()})


def _leaving_out(dataset: Dataset, left_out: Mapping[str, np.ndarray]) -> Dataset:
    splits = {name: without(source, left_out[name]) for name, source in dataset.splits.items()}
    if "val" in splits and dataset.parts["val"].origin == "test":
        splits["val"] = splits["test"]  # one source, by which others tell that the two are the same
    return replace(dataset, splits=splits)


def _recorded(
    dataset: Dataset, left_out: Mapping[str, np.ndarray], inherited: Ranges, notes: list[str], world: World
) -> Dataset:
    parts = {name: StoredPart.of(dataset, part, left_out[name], world) for name, part in dataset.parts.items()}
    return replace(dataset, record=make_record(dataset, parts, inherited, notes))


class Differences(NamedTuple):
    """What tells some data from a stored run's, in words. If all lists are empty, it is the same data.

    Attributes:
        samples: Differences in the samples or their labels.
        versions: Differences in nothing but the dates of files that are too large to read.
        behaviour: Differences in nothing but what a user's dataset returns.
    """

    samples: list[str]
    versions: list[str]
    behaviour: list[str]


def differences(dataset: Dataset, record: Record, world: World, folder: Path, read: bool = True) -> Differences:
    """Every rank must call this. It compares the data with that of the stored run in `folder`, wherever each lies.

    The same data has the same labels and digests in the same order. A sample that the run has found unreadable may
    have been replaced, and one that cannot be read now proves nothing. Without `read`, no digest is compared.
    """
    if "fingerprints" in record:
        before, now = record["fingerprints"], {name: source.fingerprint for name, source in dataset.splits.items()}
        changed = [name for name in SETS if before.get(name) != now.get(name)]
        return Differences([f"the {SETS[name]}'s files or labels" for name in changed], [], [])

    parts = parts_in(record)
    origins = {name: part.origin for name, part in dataset.parts.items()}
    if origins != {name: part.origin for name, part in parts.items()}:
        return Differences(["the splits that the data has"], [], [])
    samples, versions, behaviour = [], [], []
    if record["classes"] != digest(*dataset.task.class_names):
        samples.append("the class list")
    for part in parts.values():
        whole, what = dataset.given[part.origin], f"the {SETS[part.origin]}'s"
        if labels_hash(whole) != part.labels:
            samples.append(f"{what} files or labels")
            continue
        source = dataset.source_of(part.part_in(dataset))
        digests = read_digests(source, world) if read and part.digests is not None else None
        if digests is not None:
            replaced = _replaced(part, digests, world, folder)
            if len(replaced):
                samples.append(f"the content of {len(replaced):,} image(s), such as {source.describe(replaced[0])}")
        elif whole.fingerprint != part.fingerprint and (read or part.digests is None):
            samples.append(f"{what} files or labels")
        if whole.version() == part.version:
            continue
        if undated(whole.version()) == undated(part.version):
            versions.append(f"the dates of {what} files")
        elif whole.runs_user_code:
            behaviour.append(f"{what} samples")
        else:
            samples.append(f"{what} files or labels")
    return Differences(*(list(dict.fromkeys(found)) for found in (samples, versions, behaviour)))


def _replaced(part: StoredPart, now: np.ndarray, world: World, folder: Path) -> list[int]:
    """The places in `part` at which a sound image has given way to another."""
    before = np.asarray(part.digests)
    rows = np.flatnonzero((before != now) & (before != UNREADABLE) & (now != UNREADABLE))
    if not len(rows):
        return []
    events = world.broadcast(run_files.events_of_run(folder, "unreadable") if world.rank == 0 else [])
    damaged = np.array([int(event["digest"], 16) for event in events], np.uint64)
    return rows[~np.isin(before[rows], damaged)].tolist()


def note_unreadable(folder: Path, record: Record, place: Place) -> None:
    """Write into the run's event log that a sample could not be decoded, so that the user may replace it.

    It goes there and not into a checkpoint, because that sample may be about to end the run.
    """
    part = StoredPart.from_stored(record["parts"][place.split])
    if part.digests is not None:
        damaged = int(np.delete(part.digests, part.left_out.rows())[place.sample])
        if damaged != UNREADABLE:
            run_files.record(folder, "unreadable", digest=f"{damaged:016x}")


def take_up(dataset: Dataset, record: Record, world: World, read: bool = True) -> Dataset:
    """Every rank must call this. It returns `dataset` with exactly the split of a stored run that has this data.

    With `read`, its record is of the data as it is now, so a repaired sample gets its digest, and so does every sample
    of a record that had none.
    """
    if "fingerprints" in record:
        return _with_first_digests(dataset, world) if read else replace(dataset, record=record)

    before = parts_in(record)
    left_out = {name: part.left_out.rows() for name, part in before.items()}
    dataset = _with_parts(dataset, {name: part.part_in(dataset) for name, part in before.items()})
    dataset = _leaving_out(dataset, left_out)
    if not read:
        return replace(dataset, record=record)
    parts = {}
    for name, part in dataset.parts.items():
        now, old = StoredPart.of(dataset, part, left_out[name], world), before[name].digests
        if now.digests is not None and old is not None:  # an image that has since been lost was still trained on
            now = replace(now, digests=np.where(now.digests == UNREADABLE, old, now.digests))
        parts[name] = now
    inherited = Ranges.from_stored(record["inherited"])
    return replace(dataset, record=make_record(dataset, parts, inherited, record["notes"]))


def _with_first_digests(dataset: Dataset, world: World) -> Dataset:
    """The run has trained on its whole training set, so any copies must go from its scores."""
    trained_on = digest_set(dataset.splits["train"], world)
    left_out, notes = dict.fromkeys(dataset.splits, _NO_ROWS), []
    for name, source in dataset.splits.items():
        seen = rows_among(source, trained_on, world) if name != "train" else _NO_ROWS
        if len(seen) == len(source):  # a stored run must go on, and has nothing else to be scored on
            notes.append(f"{name} is not held out: the run trains on all of it")
        elif len(seen):
            left_out[name] = seen
            notes.append(f"left out of {name}: {len(seen):,} that this run has trained on")
    return _recorded(_leaving_out(dataset, left_out), left_out, Ranges(), notes, world)


def data_id(record: Record) -> str:
    """A hash of a new run's data and split. It leaves out where the data lies, its files' names, and their dates."""
    hashes = [record["classes"]]
    for name, part in sorted(parts_in(record).items()):
        samples = part.fingerprint if part.digests is None else part.digests
        hashes.append(digest(name, part.labels, undated(part.version), part.rows.firsts, part.rows.lasts, samples))
    return digest(*hashes)
