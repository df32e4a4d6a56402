"""Seeded choices of samples: an epoch's order, the validation fraction and subsets. They are in the stored format.

A *position* counts the samples that an epoch has served. With a global batch of 4, step 0 holds positions 0 to
3, and position 9 is *slot* 1 of step 2. An order turns positions into *indices* of the source. It computes them
without listing the epoch, so a run can start at any step. Nothing here knows about ranks.
"""

import functools
from typing import NamedTuple

import numpy as np

from dtrain.data.sources.base import Source
from dtrain.data.sources.view import View
from dtrain.errors import UserError
from dtrain.runtime.seeding import hashed, key, permute, uniforms


class Order:
    """The samples as they are stored, and the base of the other orders.

    Args:
        length: The number of samples.
        batch_size: The global batch. An epoch is whole batches, and leaves the remainder out.
        seed: The run's seed.
    """

    def __init__(self, length: int, batch_size: int, seed: int) -> None:
        self.length = length
        self.batch_size = batch_size
        self.seed = seed
        self.steps = length // batch_size

    def indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """Return the index of the sample at each of `positions`. Both are int64 [N]."""
        return positions

    def blocks_ahead(self, epoch: int, positions: np.ndarray) -> tuple[list[int], list[int]]:
        """Return the blocks that `positions` read from and the blocks that come next, if the order knows them."""
        return [], []


class FullShuffle(Order):
    """A new permutation of all the samples in each epoch."""

    def indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        return permute(positions, self.length, key("order", self.seed, epoch))


class ClassBalanced(Order):
    """Each position draws a class, then one of its samples, both uniformly. `labels`, [samples], are the classes."""

    def __init__(self, labels: np.ndarray, batch_size: int, seed: int) -> None:
        super().__init__(len(labels), batch_size, seed)
        self._by_class = np.argsort(labels, kind="stable")
        _, self._class_starts, self._class_sizes = np.unique(
            labels[self._by_class], return_index=True, return_counts=True
        )

    def indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        draws = uniforms(key("balance", self.seed, epoch), positions, 2)
        classes = (draws[:, 0] * len(self._class_sizes)).astype(np.int64)
        within_class = (draws[:, 1] * self._class_sizes[classes]).astype(np.int64)
        return self._by_class[self._class_starts[classes] + within_class]


class Repeated(Order):
    """Repeated augmentation: each sample appears several times in a batch, and is augmented anew each time.

    With a batch of 12 and 3 repeats, `lap` is an order with a batch of 4. Its batch a b c d becomes
    a b c d a b c d a b c d. The copies are kept apart so that Mixup, which pairs neighbours, does not mix a
    sample with itself.
    """

    def __init__(self, lap: Order, batch_size: int) -> None:
        super().__init__(lap.length, batch_size, lap.seed)
        self._lap = lap

    def _lap_positions(self, positions: np.ndarray) -> np.ndarray:
        step, slot = np.divmod(positions, self.batch_size)
        return step * self._lap.batch_size + slot % self._lap.batch_size

    def indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        return self._lap.indices(epoch, self._lap_positions(positions))

    def blocks_ahead(self, epoch: int, positions: np.ndarray) -> tuple[list[int], list[int]]:
        return self._lap.blocks_ahead(epoch, self._lap_positions(positions))


class _Tape(NamedTuple):
    """One epoch's blocks, end to end. Its arrays grow with the number of blocks, not of samples."""

    blocks: np.ndarray  # the blocks that hold samples, in this epoch's order
    block_starts: np.ndarray  # where each of them begins on the tape
    origin: int  # where lane 0 begins on the tape
    window_bounds: np.ndarray  # the place at which each window begins, and last the place at which all end


class Lanes(Order):
    """A shuffle that needs only a few blocks at a time, for data that has to be fetched (see `Source.block_sizes`).

    Take 8 blocks, a batch of 4, 2 lanes and a window of 2. An epoch shuffles the blocks and lays them end to
    end, as a *tape*. The tape is cut into *lanes*: stretches that are read side by side, each for its own
    slots of every batch. A lane is cut into *windows*: a few consecutive blocks, whose samples are shuffled
    together and used up before the next window's.

        tape      5  2  7  0  3  6  1  4
        windows  [5  2][7  0][3  6][1  4]
        lanes    [slots 0, 1][slots 2, 3]

    The first half of this epoch reads blocks 5, 2, 3 and 6. A rank holds consecutive slots, so it needs only
    its own lanes' blocks, and yet the order does not depend on the number of ranks.

    The tape is really a loop, on which lane 0 begins at a random sample, the *origin*. So the remainder that
    fills no batch, which lies just before the origin, differs between epochs. A lane may therefore begin or end
    inside a block, and that part counts as a block of its window. A *place* counts samples from the origin.

    Args:
        block_sizes: int64 [blocks], the number of samples in each.
        batch_size: The global batch.
        seed: The run's seed.
        lanes: The number of lanes. No more are used than the batch has slots.
        window: The number of blocks in a window.
    """

    def __init__(self, block_sizes: np.ndarray, batch_size: int, seed: int, lanes: int, window: int) -> None:
        super().__init__(int(block_sizes.sum()), batch_size, seed)
        self._block_sizes = block_sizes
        self._first_index = np.cumsum(block_sizes) - block_sizes  # of each block, in the source
        self._blocks_per_window = window
        self._lanes = min(lanes, batch_size)
        # Slot j reads lane j * lanes // batch_size, so lane n's first slot is n * batch_size / lanes, rounded up.
        self._first_slot = (np.arange(self._lanes + 1) * batch_size + self._lanes - 1) // self._lanes
        self._lane_bounds = self._first_slot * self.steps  # as places
        self._tape = functools.lru_cache(maxsize=2)(self._lay_tape)  # this epoch's, and the next one's

    def _lay_tape(self, epoch: int) -> _Tape:
        filled = np.flatnonzero(self._block_sizes)
        blocks = filled[permute(np.arange(len(filled)), len(filled), key("shards", self.seed, epoch))]
        sizes = self._block_sizes[blocks]
        block_starts = np.cumsum(sizes) - sizes
        origin = key("origin", self.seed, epoch) % self.length

        # Cut wherever a block or a lane begins. A window begins at a lane's first cut, and at every few after it.
        cuts = np.union1d((block_starts - origin) % self.length, self._lane_bounds)
        cuts = cuts[cuts <= self._lane_bounds[-1]]
        first_cut_of_lane = np.searchsorted(cuts, self._lane_bounds)
        nth_in_lane = np.arange(len(cuts)) - first_cut_of_lane[_interval_of(cuts, self._lane_bounds)]
        return _Tape(blocks, block_starts, origin, window_bounds=cuts[nth_in_lane % self._blocks_per_window == 0])

    def _places(self, positions: np.ndarray) -> np.ndarray:
        """Return the place that each position would read if the windows were not shuffled."""
        step, slot = np.divmod(positions, self.batch_size)
        lane = slot * self._lanes // self.batch_size
        slots_in_lane = np.diff(self._first_slot)[lane]
        return self._lane_bounds[lane] + step * slots_in_lane + (slot - self._first_slot[lane])

    def indices(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        tape = self._tape(epoch)
        places = self._places(positions)
        windows = _interval_of(places, tape.window_bounds)
        start, end = tape.window_bounds[windows], tape.window_bounds[windows + 1]
        window_keys = hashed(key("window", self.seed, epoch), windows)
        shuffled = start + permute(places - start, end - start, window_keys)

        on_tape = (shuffled + tape.origin) % self.length
        nth_block = _interval_of(on_tape, tape.block_starts)
        within_block = on_tape - tape.block_starts[nth_block]
        return self._first_index[tape.blocks[nth_block]] + within_block

    def blocks_ahead(self, epoch: int, positions: np.ndarray) -> tuple[list[int], list[int]]:
        tape = self._tape(epoch)
        current = np.unique(_interval_of(self._places(positions), tape.window_bounds))
        # Look ahead from each lane's earliest window, so that a step across two windows does not call for a third.
        lanes = _interval_of(tape.window_bounds[current], self._lane_bounds)
        _, first_of_each_lane = np.unique(lanes, return_index=True)
        following = current[first_of_each_lane] + 1
        is_past_its_lane = np.isin(tape.window_bounds[following], self._lane_bounds)
        return self._blocks_in(tape, current), self._blocks_in(tape, following[~is_past_its_lane])

    def _blocks_in(self, tape: _Tape, windows: np.ndarray) -> list[int]:
        def nth_block(places: np.ndarray) -> np.ndarray:
            # The count goes on past the tape's end, so that a window across the end is still one range.
            turns, on_tape = np.divmod(places + tape.origin, self.length)
            return turns * len(tape.blocks) + _interval_of(on_tape, tape.block_starts)

        firsts = nth_block(tape.window_bounds[windows])
        lasts = nth_block(tape.window_bounds[windows + 1] - 1)
        blocks = []
        for first, last in zip(firsts, lasts, strict=True):
            blocks += [int(tape.blocks[n % len(tape.blocks)]) for n in range(first, last + 1)]
        return blocks


def _interval_of(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the interval that holds each value. With `starts` [0, 10, 30], the values 9 and 10 give 0 and 1."""
    return np.searchsorted(starts, values, side="right") - 1


def hold_out(source: Source, strata: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """bool [samples], whether each sample of `source` goes into the validation set.

    `strata` gives each sample a *stratum*, such as its class. About `fraction` of every stratum is held out, and every
    stratum keeps at least one sample for training.
    """
    order = _shuffled(len(source), key("hold-out", seed))
    places, stratum_sizes = _places_in_strata(strata[order])
    # Taking samples in the order of their quantile within their stratum takes from all strata in proportion.
    quantiles = (places + 0.5) / stratum_sizes
    quantiles[places == stratum_sizes - 1] = np.inf
    spare = int(np.isfinite(quantiles).sum())
    if not spare:
        raise UserError(f"--val-fraction: {source.name} has no class with a sample to spare. Give --val-data.")
    count = min(max(1, round(fraction * len(source))), spare)
    is_held_out = np.zeros(len(source), bool)
    is_held_out[order[np.argsort(quantiles, kind="stable")[:count]]] = True
    return is_held_out


def subset_rows(source: Source, count: int | None, seed: int, balanced: bool) -> np.ndarray | None:
    """The indices of `count` of the samples, in ascending order; or None, if the source has no more than that."""
    if count is None or count >= len(source):
        return None
    return np.sort(choose(source, count, seed, "balanced" if balanced else "random"))


def subset(source: Source, count: int | None, seed: int, balanced: bool) -> Source:
    """The samples that `subset_rows` names."""
    rows = subset_rows(source, count, seed, balanced)
    return source if rows is None else View(source, rows)


def choose(source: Source, count: int, seed: int, how: str) -> np.ndarray:
    """`count` indices: the "first" ones, "random" ones, or ones that are "balanced" by class.

    A larger `count` starts with the same indices.
    """
    if how == "first":
        return np.arange(count)
    if how == "balanced":
        order = choose(source, len(source), seed, "random")
        places, _ = _places_in_strata(source.labels[order])
        return order[np.argsort(places, kind="stable")[:count]]  # each class's first, then each one's second, ...
    if source.block_sizes is not None:
        return _choose_block_by_block(source.block_sizes, count, seed)
    return permute(np.arange(count), len(source), key("subset", seed))


def _choose_block_by_block(sizes: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Use up one block before the next, so that few need to be fetched."""
    starts = np.cumsum(sizes) - sizes
    chosen = []
    for block in _shuffled(len(sizes), key("subset", seed)).tolist():
        taken = min(count, int(sizes[block]))
        if taken:
            chosen.append(starts[block] + permute(np.arange(taken), sizes[block], key("subset", seed, block)))
            count -= taken
    return np.concatenate(chosen)


def _shuffled(length: int, stream: int) -> np.ndarray:
    return permute(np.arange(length), length, stream)


def _places_in_strata(strata: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each sample: how many of its stratum come before it, and the size of its stratum."""
    _, stratum_of, sizes = np.unique(strata, axis=0, return_inverse=True, return_counts=True)
    stratum_starts = np.cumsum(sizes) - sizes
    places = np.empty(len(strata), np.int64)
    places[np.argsort(stratum_of, kind="stable")] = np.arange(len(strata)) - np.repeat(stratum_starts, sizes)
    return places, sizes[stratum_of]
