"""A set of 64-bit numbers, held as ranges, so that a hundred million consecutive ones take no more room than two."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch


def _no_numbers() -> np.ndarray:
    return np.zeros(0, np.uint64)


@dataclass(frozen=True, eq=False)
class Ranges:
    """`firsts` and `lasts` are uint64 [ranges]. The ranges ascend, and no two touch. `Ranges()` is the empty set."""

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
