"""What a model was trained on, so that none of it is later taken for held-out data.

`--val-fraction` draws the validation set from whatever the data holds. Add one image, or change the seed, and the draw
falls differently: most of the new validation set was in the old training set. So each checkpoint keeps a *record* for
its own run, and one for each run that it started from:

    {"data": "/data/pets", "classes": ["cat", "dog"], "train": DIGEST, "held_out": [DIGEST, …],
     "landmarks": {"cat/001.jpg": DIGEST, …}}

The *landmarks* are a few training samples, by name and content. They recognise the same data after it has moved and
changed, when neither its path nor its digest can.
"""

import math
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from dtrain.config import DataConfig
from dtrain.config.python_objects import is_placeholder
from dtrain.config.redaction import redact
from dtrain.data.sources.base import Source
from dtrain.errors import BadImage, UserError
from dtrain.models.weights import Weights
from dtrain.runs.checkpoint import State
from dtrain.runs.dataset import Dataset
from dtrain.runtime.logs import log
from dtrain.runtime.seeding import digest, preserve_global_rng, seed_global_rng

Record = dict[str, Any]
HELD_OUT = ("val", "test")
_LANDMARKS = 16
_CHOSEN_AMONG = 1_000  # landmarks come from the first so many samples, and are sought among the first
_SOUGHT_AMONG = 100_000


def record_of(dataset: Dataset, config: DataConfig) -> Record:
    """It uses no collective."""
    train = dataset.splits["train"]
    last = min(_reach(train), _CHOSEN_AMONG) - 1
    indices = np.unique(np.linspace(0, last, _LANDMARKS).astype(np.int64)).tolist()
    landmarks = {_short_key(train, index): content_of(train, index) for index in indices}
    return {
        "data": redact(config.data),
        "classes": dataset.task.class_names,
        "train": _digest(dataset.whole_splits["train"]),
        "held_out": [_digest(source) for name, source in dataset.whole_splits.items() if name in HELD_OUT],
        "landmarks": {key: content for key, content in landmarks.items() if content},
    }


def records_in(state: State) -> list[Record]:
    """A checkpoint's records, its own run's first. For one of dtrain 0.1.0, the identity gives all but landmarks."""
    identity = state["identity"]
    held_out = [identity[name] for name in HELD_OUT if name in identity]
    from_identity = {
        "data": state["config"]["data"],
        "classes": state["classes"],
        "train": identity["train"],
        "held_out": held_out,
        "landmarks": {},
    }
    return state.get("trained_on", [from_identity])


def has_landmarks(source: Source, records: Iterable[Record]) -> bool:
    """Whether `source` is known to hold samples that were trained on. False proves nothing."""
    landmarks = {pair for record in records for pair in record["landmarks"].items()}
    keys = {key for key, _ in landmarks}
    for index in range(min(_reach(source), _SOUGHT_AMONG) if keys else 0):
        key = _short_key(source, index)
        if key in keys and (key, content_of(source, index)) in landmarks:
            return True
    return False


def is_same_data(dataset: Dataset, config: DataConfig, record: Record) -> bool:
    """Whether this is the recorded data, though it may have moved or changed."""
    if redact(config.data) == record["data"] and not is_placeholder(config.data):
        return True
    return any(has_landmarks(source, [record]) for source in dataset.whole_splits.values())


def is_recorded(dataset: Dataset, split: str, digests: Iterable[str]) -> bool:
    """Whether the split is exactly one of those that gave `digests`. dtrain 0.1.0 recorded fingerprints alone."""
    whole = dataset.whole_splits[split]
    return not {_digest(whole), whole.fingerprint, dataset.splits[split].fingerprint}.isdisjoint(digests)


def is_drawn(dataset: Dataset, config: DataConfig) -> bool:
    """Whether the validation set was drawn from the training set's source, by `--val-fraction` or `--fold`."""
    train, val = (dataset.whole_splits.get(name) for name in ("train", "val"))
    return config.draws_validation_set and val is not None and train is not None and val.name == train.name


def drawing_flag(config: DataConfig) -> str:
    return "--val-fraction" if config.fold is None else "--fold"


def drawing_flags(config: DataConfig, conjunction: str) -> str:
    """All the flags that decide which samples are drawn, for a message: "--seed and --val-fraction"."""
    if config.fold is not None:
        flags = ["--split-seed", "--folds"] if config.folds else ["--fold-field"]
    else:
        flags = ["--seed"] if config.split_seed is None else ["--split-seed"]
    if config.group_field:
        flags.insert(0, "--group-field")
    return f"{', '.join(flags)} {conjunction} {drawing_flag(config)}"


def _flags_to_leave_out(config: DataConfig) -> str:
    """Those that `--val-data` takes the place of."""
    if config.fold is None:
        return "--val-fraction"
    return "--folds and --fold" if config.folds else "--fold-field and --fold"


def check_held_out(dataset: Dataset, config: DataConfig, records: Iterable[Record], origin: str) -> None:
    """Refuse, or warn, if the weights that `origin` names may have been trained on this run's held-out samples."""
    for record in records:
        new = [
            name for name in HELD_OUT if name in dataset.splits and not is_recorded(dataset, name, record["held_out"])
        ]
        if not new:
            continue
        draws_another_split = "val" in new and is_drawn(dataset, config)
        if not is_same_data(dataset, config, record):
            if draws_another_split:
                _warn_of_possible_copy(dataset, config, record, origin)
            continue
        if draws_another_split:
            raise UserError(
                f"{origin} was trained on this data, and {drawing_flag(config)} would now hold out samples that it "
                f"has seen. Use the data, {drawing_flags(config, 'and')} of that run, and its labels and "
                f"--label-field. Or leave out {_flags_to_leave_out(config)}, and give --val-data with images that it "
                "never saw."
            )
        for name in new:
            if has_landmarks(dataset.splits[name], [record]):
                log.warning(f"{origin} was trained on samples of the {name} set, so its scores are not held-out ones.")
            elif not is_recorded(dataset, "train", [record["train"]]):
                log.warning(
                    f"The training set and the {name} set both differ from those of {origin}. If samples have moved "
                    f"from the first to the second, the {name} scores are not held-out ones."
                )


def _warn_of_possible_copy(dataset: Dataset, config: DataConfig, record: Record, origin: str) -> None:
    """Packing or re-encoding hides the landmarks, so any data with the recorded classes may be a copy."""
    if "classes" not in record or not _predicts_the_same(dataset, record["classes"]):
        return
    log.warning(
        f"{origin} was trained on {record['data']}, which cannot be matched with this data. If one is a packed or "
        f"re-encoded copy of the other, {drawing_flag(config)} may hold out samples that it has seen, and the val "
        "scores are not held-out ones. In that case train both runs on the same copy, so that dtrain can check "
        "the split."
    )


def warn_of_export(dataset: Dataset, config: DataConfig, weights: Weights | None, flag: str) -> None:
    """An export keeps no record. If it knows this data's classes, it may well have been trained on this data."""
    if weights is None or not weights.is_export or not is_drawn(dataset, config):
        return
    if _predicts_the_same(dataset, weights.classes or ()):
        log.warning(
            f"{flag} {weights.name} is an export, which does not say what it was trained on. If it saw samples that "
            f"{drawing_flag(config)} now holds out, the val scores are not held-out ones. Give {flag} its run's "
            "folder, and dtrain checks that."
        )


def _predicts_the_same(dataset: Dataset, classes: Collection[str]) -> bool:
    """Whether a model of these `classes` knows all those of the data. A regression on one target has none."""
    if not dataset.task.class_names:
        return not classes
    return set(dataset.task.class_names) <= set(classes)


def warn_of_overlap(dataset: Dataset) -> None:
    """Warn if a held-out split is known to hold images of the training set. It uses no collective."""
    splits = dataset.splits
    if any(source.shards for source in splits.values()):  # looking would fetch them
        return
    train = splits["train"]
    index_in_train = {_short_key(train, index): index for index in range(min(len(train), _SOUGHT_AMONG))}
    for name in HELD_OUT:
        if name not in splits or (name == "val" and splits[name] is splits.get("test")):
            continue
        keys = (_short_key(splits[name], index) for index in range(min(len(splits[name]), _SOUGHT_AMONG)))
        namesakes = [(index, index_in_train[key]) for index, key in enumerate(keys) if key in index_in_train]
        for index, other in namesakes[:: max(1, math.ceil(len(namesakes) / _LANDMARKS))]:
            content = content_of(splits[name], index)
            if content and content == content_of(train, other):
                log.warning(
                    f"The {name} set holds images of the training set, such as {splits[name].key(index)}, so its "
                    "scores are not held-out ones. `dtrain doctor` lists them."
                )
                break


def _digest(source: Source) -> str:
    return digest(source.fingerprint, source.version())


def _reach(source: Source) -> int:
    """How many of the first samples can be looked at cheaply. Of shards, only the first is at hand already."""
    if source.shards:
        return int(source.shards.sizes[source.shards.sizes > 0][0])
    return len(source)


def _short_key(source: Source, index: int) -> str:
    """A file's folder and name, which stay the same whichever folder above them is given as the data."""
    return "/".join(source.key(index).split("/")[-2:])


def content_of(source: Source, index: int) -> str | None:
    """A digest of one sample's images, or None if they cannot be read."""
    with suppress(BadImage), preserve_global_rng():
        seed_global_rng(0)  # a user's dataset may draw random numbers
        images, _ = source.read(index)
        return digest(*images)[:16]
    return None
