"""Which sample stands at which position of an epoch. These maps are part of the stored format.

Position p is slot p % B of step p // B, for a global batch of B. Nothing here knows about ranks.
"""

import functools
from typing import NamedTuple

import numpy as np

from dtrain.runtime.seeding import hashed, key, permute, uniforms


class Order:
    """The samples as they are stored."""

    def __init__(self, length: int, batch_size: int, seed: int) -> None:
        self.length, self.batch_size, self.seed = length, batch_size, seed
        self.steps = length // batch_size

    def indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        return positions

    def shards_ahead(self, epoch: int, positions: np.ndarray) -> tuple[list[int], list[int]]:
        """The shards that these positions draw from, and those that will follow them, if that is known."""
        return [], []


class FullShuffle(Order):
    def indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        return permute(positions, self.length, key("order", self.seed, epoch))


class ClassBalanced(Order):
    """Each position draws a class, then one of its samples, both uniformly."""

    def __init__(self, labels: np.ndarray, batch_size: int, seed: int) -> None:
        super().__init__(len(labels), batch_size, seed)
        self._by_class = np.argsort(labels, kind="stable")
        _, self._starts, self._counts = np.unique(labels[self._by_class], return_index=True, return_counts=True)

    def indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        draws = uniforms(key("balance", self.seed, epoch), positions, 2)
        chosen = (draws[:, 0] * len(self._counts)).astype(np.int64)
        return self._by_class[self._starts[chosen] + (draws[:, 1] * self._counts[chosen]).astype(np.int64)]


class Repeated(Order):
    """A batch is several laps of a smaller one, so that no view is mixed with its own twin."""

    def __init__(self, lap: Order, batch_size: int) -> None:
        super().__init__(lap.length, batch_size, lap.seed)
        self._lap = lap

    def _in_lap(self, positions: np.ndarray) -> np.ndarray:
        step, slot = np.divmod(positions, self.batch_size)
        return step * self._lap.batch_size + slot % self._lap.batch_size

    def indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        return self._lap.indices(epoch, self._in_lap(positions))

    def shards_ahead(self, epoch: int, positions: np.ndarray) -> tuple[list[int], list[int]]:
        return self._lap.shards_ahead(epoch, self._in_lap(positions))


class _Tape(NamedTuple):
    """One epoch's shards, end to end. Its size follows the number of shards, not of samples."""

    shards: np.ndarray  # in this epoch's order
    starts: np.ndarray  # where each begins on the tape
    origin: int  # where lane 0 begins; the tape is a loop, and what is left out lies just before
    windows: np.ndarray  # the windows' bounds, counted from the origin


class Lanes(Order):
    """The tape is cut into lanes, each shuffled within a window of shards. Slot j reads lane jL // B."""

    def __init__(self, shard_sizes: np.ndarray, batch_size: int, seed: int, lanes: int, window: int) -> None:
        super().__init__(int(shard_sizes.sum()), batch_size, seed)
        self._sizes, self._window = shard_sizes, window
        self._first_index = np.cumsum(shard_sizes) - shard_sizes
        self._lanes = min(lanes, batch_size)
        self._first_slot = -(-np.arange(self._lanes + 1) * batch_size // self._lanes)
        self._tape = functools.lru_cache(maxsize=2)(self._lay_tape)

    def _lay_tape(self, epoch: int) -> _Tape:
        filled = np.flatnonzero(self._sizes)
        shards = filled[permute(np.arange(len(filled)), len(filled), key("shards", self.seed, epoch))]
        starts = np.cumsum(self._sizes[shards]) - self._sizes[shards]
        origin = key("origin", self.seed, epoch) % self.length
        lane_bounds = self._first_slot * self.steps
        cuts = np.union1d((starts - origin) % self.length, lane_bounds)
        cuts = cuts[cuts <= lane_bounds[-1]]
        lane = np.searchsorted(lane_bounds, cuts, "right") - 1
        nth_in_lane = np.arange(len(cuts)) - np.searchsorted(cuts, lane_bounds)[lane]
        return _Tape(shards, starts, origin, cuts[nth_in_lane % self._window == 0])

    def _locate(self, tape: _Tape, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each position's place on the tape before shuffling, and the window of that place."""
        step, slot = np.divmod(positions, self.batch_size)
        lane = slot * self._lanes // self.batch_size
        first, width = self._first_slot[lane], np.diff(self._first_slot)[lane]
        place = first * self.steps + step * width + slot - first
        return place, np.searchsorted(tape.windows, place, "right") - 1

    def indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        tape = self._tape(epoch)
        place, window = self._locate(tape, positions)
        start, end = tape.windows[window], tape.windows[window + 1]
        shuffled = start + permute(place - start, end - start, hashed(key("window", self.seed, epoch), window))
        place = (shuffled + tape.origin) % self.length
        nth = np.searchsorted(tape.starts, place, "right") - 1
        return self._first_index[tape.shards[nth]] + place - tape.starts[nth]

    def shards_ahead(self, epoch: int, positions: np.ndarray) -> tuple[list[int], list[int]]:
        tape = self._tape(epoch)
        now = np.unique(self._locate(tape, positions)[1])
        lane_bounds = self._first_slot * self.steps
        # Counted from each lane's earliest window, so that a step across two does not call for a third.
        earliest = now[np.unique(np.searchsorted(lane_bounds, tape.windows[now], "right"), return_index=True)[1]]
        following = earliest[~np.isin(tape.windows[earliest + 1], lane_bounds)] + 1
        return self._shards_in(tape, now), self._shards_in(tape, following)

    def _shards_in(self, tape: _Tape, windows: np.ndarray) -> list[int]:
        def nth(places: np.ndarray) -> np.ndarray:
            laps, places = np.divmod(places + tape.origin, self.length)
            return laps * len(tape.shards) + np.searchsorted(tape.starts, places, "right") - 1

        spans = zip(nth(tape.windows[windows]), nth(tape.windows[windows + 1] - 1), strict=True)
        return [int(tape.shards[n % len(tape.shards)]) for first, last in spans for n in range(first, last + 1)]
