"""What some weights have been trained on: by their own run, and by its parents and its teacher.

A checkpoint holds that record itself. An export holds no digests. Its record is kept in the table cache, under the hash
of the file; and a single file also names the way from itself to its run's folder.
"""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dtrain.config import Config, DataConfig
from dtrain.config.redaction import redact
from dtrain.config.values import is_placeholder
from dtrain.data.sources.base import Source
from dtrain.data.store.table_cache import TableCache
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.models.weights import Weights
from dtrain.runs import checkpoint, weights_file
from dtrain.runs.checkpoint import State
from dtrain.runs.dataset import DRAWING, Dataset, divide, open_dataset
from dtrain.runs.split_record import Ranges, Record, digest_set, parts_in, read_digests, stand_ins_of
from dtrain.runtime.logs import quiet
from dtrain.runtime.seeding import digest


@dataclass(frozen=True)
class History:
    """What is known of the samples that some weights have seen. Of published weights, nothing is.

    Attributes:
        trained_on: Their digests.
        is_vague: Whether the weights are of a run whose own training samples are not known by their content.
        doubtful: The splits of the data at hand that lie where that run's data did, but have changed since.
    """

    trained_on: Ranges = field(default_factory=Ranges)
    is_vague: bool = False
    doubtful: Collection[str] = ()

    def refuse_if_changed(self, name: str, dataset: Dataset, split: str) -> None:
        """Refuse to score `split`, if the samples that the weights `name` have trained on cannot be found in it."""
        if dataset.parts[split].origin in self.doubtful:
            raise UserError(
                f"{dataset.splits[split].name} has changed since {name} was trained on it, and that run has no digests "
                "by which to find its samples. Undo the change; or give --val-data, in place of any --val-fraction or "
                "--fold, with images that it never saw."
            )


def history_of(weights: Weights, dataset: Dataset, config: DataConfig, world: World) -> History:
    """Every rank must call this. `dataset` is the data at hand, and `config` has its settings."""
    header = weights.header
    if header is None:
        kept, header = world.broadcast(_record_of_export(weights, config) if world.rank == 0 else (None, None))
        if kept is not None:
            return kept
        if header is None:
            return History(is_vague=weights.is_export)

    record = header["split"]
    is_same_place = redact(config.data) == header["config"]["data"] and not is_placeholder(config.data)
    if "fingerprints" in record:
        train = _find_training_set(header, dataset, world)
        if train is not None:
            return History(digest_set(train, world), is_vague=read_digests(train, world) is None)
        if not is_same_place or record.get("may_be_misread"):
            return History(is_vague=True)
        held_out = [fingerprint for name, fingerprint in record["fingerprints"].items() if name != "train"]
        changed = [name for name, source in dataset.splits.items() if source.fingerprint not in held_out]
        named = [name for name in ("val", "test") if getattr(config, f"{name}_data")]
        return History(is_vague=True, doubtful={dataset.parts[name].origin for name in changed}.difference(named))

    history = _recorded_history(record)
    whole = dataset.given.get("train")
    if history.is_vague and is_same_place and whole and not history.trained_on.overlaps(stand_ins_of(whole)):
        return replace(history, doubtful=["train"])
    return history


def _recorded_history(record: Record) -> History:
    train = parts_in(record)["train"]
    return History(train.used() | Ranges.from_stored(record["inherited"]), is_vague=train.digests is None)


# A record without digests.


def _find_training_set(header: State, dataset: Dataset, world: World) -> Source | None:
    """The run's training set, if its settings still draw it from the data at hand, or from the data where it was."""
    settings = Config(**header["config"])
    drawing = DataConfig(**{name: getattr(settings, name) for name in DRAWING})
    for candidate in _places_to_look(settings, header, dataset, world):
        for whole in candidate.given.values():
            for config in (drawing, replace(drawing, val_fraction=0, folds=None, fold=None)):  # it had a val split
                with suppress(UserError):
                    alone = replace(candidate, splits={"train": whole}, given={"train": whole})
                    train = divide(alone, config).splits["train"]
                    if train.fingerprint == header["split"]["fingerprints"]["train"]:
                        return train
    return None


def _places_to_look(settings: Config, header: State, dataset: Dataset, world: World) -> Iterator[Dataset]:
    yield dataset
    if world.broadcast(os.path.exists(settings.data)):  # nothing is downloaded for this, and no command is run
        reopened = open_if_possible(replace(settings, val_data=None, test_data=None), header, world)
        if reopened:
            yield reopened


def open_as_trained(config: Config, header: State, world: World, data: Any = None) -> Dataset:
    """Every rank must call this. It opens data with the labels numbered as the run of `header` numbered them."""
    return open_dataset(config, world, data, head_classes=header["class_list"] or None, may_be_stored=True)


def open_if_possible(config: Config, header: State, world: World, data: Any = None) -> Dataset | None:
    """`open_as_trained`, or None if `config` does not fit the data. Each rank tries alone, so none is left waiting."""
    dataset = None
    with suppress(UserError), quiet():
        dataset = open_as_trained(config, header, World(), data)
    return None if world.any(dataset is None) else dataset


# Exports.


def way_to_record(weights: Weights, export: Path) -> dict[str, Any]:
    """What the file `export` says of the run that `weights` are from. The hash tells that run from a later one."""
    assert weights.header is not None
    folder = Path(weights.name).resolve().parent.parent
    return {"folder": os.path.relpath(folder, export.resolve().parent), "split": _hash_of(weights.header["split"])}


def keep_record(weights: Weights, file_digests: Iterable[str], config: DataConfig) -> None:
    """Keep what a run's `weights` have trained on, for the export whose `Weights.digest` is one of `file_digests`."""
    assert weights.header is not None
    if "parts" in weights.header["split"]:
        history = _recorded_history(weights.header["split"])
        entry = {"firsts": history.trained_on.firsts, "lasts": history.trained_on.lasts, "is_vague": history.is_vague}
        for file_digest in file_digests:
            TableCache(config.cache_dir).save(("trained on", file_digest), entry)


def _hash_of(record: Record) -> str:
    if "fingerprints" in record:
        return record["fingerprints"]["train"]
    trained_on = _recorded_history(record).trained_on
    return digest(trained_on.firsts, trained_on.lasts)


def _record_of_export(weights: Weights, config: DataConfig) -> tuple[History | None, State | None]:
    """The history that the table cache has for these weights; or else the header of the run that they came from."""
    kept = TableCache(config.cache_dir).load(("trained on", weights.digest))
    if kept:
        return History(Ranges(kept["firsts"], kept["lasts"]), is_vague=bool(kept["is_vague"])), None
    if weights.is_export:
        file = Path(weights.name)
        way = weights_file.description_in(file).get("run")
        state = checkpoint.peek(file.resolve().parent / way["folder"]) if way else None
        if way and state and _hash_of(state["split"]) == way["split"]:
            return None, {name: state[name] for name in ("config", "split", "class_list")}
    return None, None
