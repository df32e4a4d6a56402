"""The record of a run's split, as a checkpoint holds it under the key "split":

    {"parts": {"train": PART, "val": PART, "test": PART}, "classes": HASH, "inherited": RANGES, "notes": [LINE, …]}

A PART is a `StoredPart`. `inherited` has the digests that the run's parents and teacher trained on, and `notes` the
opening lines that count what was left out. `groups`, if present, has the digests of the training set's groups.
A record *without digests* has `{"fingerprints": {"train": HASH, …}}`,
and its split was drawn blind to copies. With `may_be_misread`, other fingerprints are no proof that its data changed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from dtrain.data.facts import DATES, UNREADABLE, digests_in
from dtrain.data.sources.base import Source
from dtrain.data.sources.view import View
from dtrain.distributed.world import World
from dtrain.runs.dataset import Dataset, Part
from dtrain.runtime.seeding import digest, key

Record = Mapping[str, Any]
NOT_LOOKED_FOR = "copies were not looked for"
_RANGES = ("rows", "left_out", "stand_ins")


def _no_numbers() -> np.ndarray:
    return np.zeros(0, np.uint64)


@dataclass(frozen=True, eq=False)
class Ranges:
    """A set of digests or indices, in which a stretch of consecutive numbers takes the room of two.

    `firsts` and `lasts` are uint64 [ranges]. The ranges ascend, and no two touch. `Ranges()` is the empty set.
    """

    firsts: np.ndarray = field(default_factory=_no_numbers)
    lasts: np.ndarray = field(default_factory=_no_numbers)

    @classmethod
    def of(cls, numbers: np.ndarray) -> "Ranges":
        """The set of `numbers`, which may repeat and be in any order."""
        ascending = np.sort(numbers.astype(np.uint64))
        return cls._merged(ascending, ascending)

    @classmethod
    def between(cls, first: int, last: int) -> "Ranges":
        return cls(np.array([first], np.uint64), np.array([last], np.uint64))

    @classmethod
    def _merged(cls, firsts: np.ndarray, lasts: np.ndarray) -> "Ranges":
        """From ranges that may overlap, with each of the two ends sorted on its own."""
        if not len(firsts):
            return cls()
        is_gap = (firsts[1:] > lasts[:-1]) & (firsts[1:] - lasts[:-1] > 1)
        return cls(firsts[np.append(True, is_gap)], lasts[np.append(is_gap, True)])

    def __bool__(self) -> bool:
        return bool(len(self.firsts))

    def __or__(self, other: "Ranges") -> "Ranges":
        firsts, lasts = np.append(self.firsts, other.firsts), np.append(self.lasts, other.lasts)
        return self._merged(np.sort(firsts), np.sort(lasts))

    def count(self) -> int:
        return int((self.lasts - self.firsts).sum()) + len(self.firsts)

    def contains(self, numbers: np.ndarray) -> np.ndarray:
        """bool [numbers], whether each is in the set."""
        numbers = numbers.astype(np.uint64)
        return np.searchsorted(self.firsts, numbers, side="right") > np.searchsorted(self.lasts, numbers)

    def overlaps(self, other: "Ranges") -> bool:
        return bool(self.contains(other.firsts).any() or other.contains(self.firsts).any())

    def rows(self) -> np.ndarray:
        """int64 [count], every member in ascending order. It is for a set of indices."""
        firsts, lengths = self.firsts.astype(np.int64), (self.lasts - self.firsts).astype(np.int64) + 1
        return np.repeat(firsts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())

    def stored(self) -> dict[str, torch.Tensor]:
        """The set as a checkpoint holds it. A number on its own, as a digest is, takes 8 bytes."""
        is_alone = self.firsts == self.lasts
        columns = {"alone": self.firsts[is_alone], "firsts": self.firsts[~is_alone], "lasts": self.lasts[~is_alone]}
        return {name: torch.from_numpy(column.view(np.int64)) for name, column in columns.items()}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Ranges":
        alone, firsts, lasts = (np.asarray(stored[name]).view(np.uint64) for name in ("alone", "firsts", "lasts"))
        return cls(alone, alone) | cls(firsts, lasts)


def read_digests(source: Source, world: World) -> np.ndarray | None:
    """Every rank must call this. It returns uint64 [samples], or None if `source` is not read ahead of training."""
    facts = source.facts(world)
    return None if facts is None else digests_in(facts)


def stand_ins_of(source: Source) -> Ranges:
    """What the samples of a source without digests are known by. For a whole source that is a single range."""
    first, last = source.stand_in_digests(np.array([0, len(source) - 1])).tolist()
    if last - first == len(source) - 1:
        return Ranges.between(first, last)
    return Ranges.of(source.stand_in_digests(np.arange(len(source))))


def digest_set(source: Source, world: World) -> Ranges:
    """Every rank must call this. It returns what the readable samples of `source` are known by."""
    digests = read_digests(source, world)
    return stand_ins_of(source) if digests is None else Ranges.of(digests[digests != UNREADABLE])


def rows_among(source: Source, known: Ranges, world: World) -> np.ndarray:
    """Every rank must call this. It intersects: it returns the indices of the samples of `source` that are `known`."""
    if not known:
        return np.zeros(0, np.int64)
    digests = read_digests(source, world)
    if digests is None:
        if not known.overlaps(stand_ins_of(source)):
            return np.zeros(0, np.int64)
        digests = source.stand_in_digests(np.arange(len(source)))
    return np.flatnonzero(known.contains(digests))


def without(source: Source, rows: np.ndarray) -> Source:
    return View(source, np.delete(np.arange(len(source)), rows)) if len(rows) else source


def labels_hash(source: Source) -> str:
    """A hash of what the data says of each sample: its label, its group and its fold. It reads nothing."""
    columns = [column.digest() for column in (source.groups, source.folds) if column]
    return digest(source.labels if source.labels_at_hand else source.fingerprint, *columns)


def undated(version: str) -> str:
    """A `Source.version`, unless it is made only of dates, which a copy of the same data does not keep."""
    return DATES if version.startswith(DATES) else version


@dataclass(frozen=True, eq=False)
class StoredPart:
    """One split of a stored run.

    Attributes:
        origin: The split of the data that it lies in.
        fingerprint: Of that whole split of the data.
        version: Likewise.
        labels: Likewise its `labels_hash`.
        rows: Its samples' indices in that split.
        left_out: The places among those of the samples that the run leaves out.
        digests: uint64 [rows], or None if the data is not read ahead of training.
        stand_ins: Then, what the samples that the run uses are known by instead.
    """

    origin: str
    fingerprint: str
    version: str
    labels: str
    rows: Ranges
    left_out: Ranges
    digests: np.ndarray | None
    stand_ins: Ranges

    @classmethod
    def of(cls, dataset: Dataset, part: Part, left_out: np.ndarray, world: World) -> "StoredPart":
        """Every rank must call this."""
        whole, source = dataset.given[part.origin], dataset.source_of(part)
        digests = read_digests(source, world)
        return cls(
            origin=part.origin,
            fingerprint=whole.fingerprint,
            version=whole.version(),
            labels=labels_hash(whole),
            rows=Ranges.between(0, len(whole) - 1) if part.rows is None else Ranges.of(part.rows),
            left_out=Ranges.of(left_out),
            digests=digests,
            stand_ins=stand_ins_of(without(source, left_out)) if digests is None else Ranges(),
        )

    def part_in(self, dataset: Dataset) -> Part:
        """Where it lies in `dataset`, which must have the run's samples in their order."""
        is_whole = self.rows.count() == len(dataset.given[self.origin])
        return Part(self.origin, None if is_whole else self.rows.rows())

    def used(self) -> Ranges:
        """What the samples that the run trains on, or scores, are known by."""
        if self.digests is None:
            return self.stand_ins
        digests = np.delete(self.digests, self.left_out.rows())
        return Ranges.of(digests[digests != UNREADABLE])

    def stored(self) -> dict[str, Any]:
        digests = None if self.digests is None else torch.from_numpy(self.digests.view(np.int64))
        return vars(self) | {name: getattr(self, name).stored() for name in _RANGES} | {"digests": digests}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "StoredPart":
        digests = None if stored["digests"] is None else np.array(stored["digests"].numpy()).view(np.uint64)
        fields: dict[str, Any] = {name: Ranges.from_stored(stored[name]) for name in _RANGES}
        return cls(**{**stored, **fields, "digests": digests})


def make_record(dataset: Dataset, parts: Mapping[str, StoredPart], inherited: Ranges, notes: Sequence[str]) -> Record:
    return {
        "parts": {name: part.stored() for name, part in parts.items()},
        "classes": digest(*dataset.task.class_names),
        "inherited": inherited.stored(),
        "notes": list(notes),
        "groups": Ranges.of(group_digests(dataset.splits["train"])).stored(),
    }


def group_digests(source: Source) -> np.ndarray:
    """uint64 [groups], a digest of each of `source.groups.names`. A checkpoint should name no patient."""
    return np.array([key("group", name) for name in source.groups.names] if source.groups else [], np.uint64)


def parts_in(record: Record) -> dict[str, StoredPart]:
    """The run's splits by name. A record without digests has none."""
    return {name: StoredPart.from_stored(part) for name, part in record.get("parts", {}).items()}


def split_names(record: Record) -> list[str]:
    """The splits that the run had."""
    return list(record.get("parts") or record["fingerprints"])
