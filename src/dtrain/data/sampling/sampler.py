"""Which samples a rank takes in each step.

With a global batch of 10 on 3 ranks, step 2 covers positions 20 to 29 of the epoch. Rank 0 takes 20 to 22, rank 1
takes 23 to 25, and rank 2 takes 26 to 29. The `Order` then says which sample stands at each position. It knows nothing
of ranks, so the global batch is the same for any number of them.
"""

import functools
import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler

from dtrain.config import ImageConfig
from dtrain.data.sampling.order import Order

_CHUNK = 8192  # positions that are worked out at once, since NumPy's cost is mostly per call


class LocalBatch(NamedTuple):
    """One rank's part of a global batch."""

    epoch: int
    positions: np.ndarray  # in the epoch; they seed the augmentation
    indices: np.ndarray  # in the data set


def split_evenly(length: int, parts: int, group_size: int = 1) -> list[range]:
    """Cut `range(length)` into consecutive ranges of nearly equal size, only at multiples of `group_size`.

    For example, `split_evenly(10, 3)` has the sizes 3, 3 and 4, and `split_evenly(10, 3, 2)` has 2, 4 and 4.
    """
    groups = math.ceil(length / group_size)
    bounds = [min(length, groups * part // parts * group_size) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in pairwise(bounds)]


def mixing_group_size(config: ImageConfig) -> int:
    """Return how many consecutive samples must stay on one rank and in one micro-batch: 2 if mixing, else 1."""
    return 2 if config.mixup or config.cutmix else 1


def micro_batches(length: int, largest: int | None, group_size: int) -> list[range]:
    """The rows of a local batch, in as few even pieces of at most `largest` as can be."""
    if largest is None:
        return [range(length)]
    groups = math.ceil(length / group_size)
    groups_in_a_piece = max(1, largest // group_size)
    return split_evenly(length, math.ceil(groups / groups_in_a_piece), group_size)


class Cursor:
    """Where a `dtrain.Loader` stands. Its sampler holds it, so that `set_epoch` works on either."""

    def __init__(self) -> None:
        self.epoch = 0
        self.step = 0  # within the epoch
        self._restored: tuple[int, int] | None = None

    def restore(self, epoch: int, step: int) -> None:
        self.epoch, self.step = self._restored = epoch, step

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. A place that was just restored in that same epoch is kept.

        Training loops call `set_epoch` at the top of every epoch, and so also right after they load a checkpoint.
        """
        if (epoch, self.step) != self._restored:
            self.step = 0
        self.epoch = epoch
        self._restored = None


class TrainSampler(DistributedSampler[int]):
    """A `DistributedSampler` that never pads with repeated samples, and that gives any step's batch at once.

    Methods that take a `step` count it from the start of the run, across epochs.

    Args:
        order: Which sample stands at each position of an epoch.
        rank: This rank.
        world_size: The number of ranks.
        group_size: 2 under Mixup and CutMix, whose pairs must stay on one rank.
        steps: The steps of an epoch, if it ends before the order does.
    """

    def __init__(self, order: Order, rank: int, world_size: int, group_size: int = 1, steps: int | None = None):
        super().__init__(range(order.length), world_size, rank, seed=order.seed)  # type: ignore[arg-type]
        self.order = order
        self.steps = steps or order.steps
        self.slots = split_evenly(order.batch_size, world_size, group_size)[rank]  # its rows of each global batch
        self.local_batch_size = len(self.slots)
        # DDP averages over ranks. Multiplying this rank's mean loss by this makes that the mean over the global batch.
        self.loss_weight = len(self.slots) * world_size / order.batch_size
        self.stop: int | None = None  # nothing is read ahead from this step on
        self.cursor = Cursor()
        self._steps_in_a_chunk = max(1, _CHUNK // len(self.slots))
        self._chunk = functools.lru_cache(maxsize=2)(self._work_out_chunk)

    def local_batch(self, step: int) -> LocalBatch:
        epoch, step_in_epoch = divmod(step, self.steps)
        chunk, row = divmod(step_in_epoch, self._steps_in_a_chunk)
        positions, indices = self._chunk(epoch, chunk)
        return LocalBatch(epoch, positions[row], indices[row])

    def _work_out_chunk(self, epoch: int, chunk: int) -> tuple[np.ndarray, np.ndarray]:
        """The positions and the indices of several steps, each [steps, local batch]."""
        first = chunk * self._steps_in_a_chunk
        positions = self._positions(np.arange(first, min(self.steps, first + self._steps_in_a_chunk)))
        return positions, self.order.indices(epoch, positions.ravel()).reshape(positions.shape)

    def _positions(self, steps_in_epoch: np.ndarray | int) -> np.ndarray:
        return np.add.outer(steps_in_epoch * self.order.batch_size, np.arange(self.slots.start, self.slots.stop))

    def after(self, step: int) -> int | None:
        """The step to read ahead after `step`, if there is one."""
        if self.stop is not None and step + 1 >= self.stop:
            return None
        return step + 1

    def blocks_ahead(self, step: int) -> list[int]:
        """The blocks to have at hand from `step` on, the most urgent first."""
        epoch, step_in_epoch = divmod(step, self.steps)
        now, later = self.order.blocks_ahead(epoch, self._positions(step_in_epoch))
        last_step_of_epoch = (epoch + 1) * self.steps - 1
        if not later and self.after(last_step_of_epoch):
            later, _ = self.order.blocks_ahead(epoch + 1, self._positions(0))
        return list(dict.fromkeys(now + later))

    def set_epoch(self, epoch: int) -> None:
        """Move this sampler, and the loader that it belongs to, to the start of `epoch`."""
        self.epoch = epoch
        self.cursor.set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        for step in range(self.steps):
            yield from self.local_batch(self.epoch * self.steps + step).indices.tolist()

    def __len__(self) -> int:
        return self.steps * len(self.slots)


class EvalSampler:
    """Gives each rank one consecutive range of a split, without padding. Ranks may differ in their number of steps.

    `batch_size` is over all ranks, and `block_sizes` is the split's `Source.block_sizes`.
    """

    loss_weight = 1.0

    def __init__(self, length: int, batch_size: int, rank: int, world_size: int, block_sizes: np.ndarray | None):
        self._range = split_evenly(length, world_size)[rank]
        self.local_batch_size = max(1, min(len(self._range), math.ceil(batch_size / world_size)))
        self.steps = math.ceil(len(self._range) / self.local_batch_size)
        self._block_sizes = np.zeros(0, np.int64) if block_sizes is None else block_sizes

    def local_batch(self, step: int) -> LocalBatch:
        rows = self._range[step * self.local_batch_size : (step + 1) * self.local_batch_size]
        indices = np.arange(rows.start, rows.stop)
        return LocalBatch(0, indices, indices)

    def after(self, step: int) -> int | None:
        """Reading ahead goes round again, so that the next validation starts at once."""
        return (step + 1) % self.steps

    def blocks_ahead(self, step: int) -> list[int]:
        """The block that `step` starts in, and this rank's next one."""
        ends = np.cumsum(self._block_sizes)
        starts = ends - self._block_sizes
        next_index = self._range[step * self.local_batch_size]
        is_ahead = (ends > next_index) & (starts < self._range.stop) & (self._block_sizes > 0)
        return np.flatnonzero(is_ahead)[:2].tolist()

    def set_epoch(self, epoch: int) -> None:
        """Evaluation is the same in every epoch. This is here for loops that call it on every sampler."""
