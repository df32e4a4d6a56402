"""One rank's share of each batch, at any step."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler

from dtrain.data.sampling.order import Order

_BLOCK = 8192  # positions worked out at once, since numpy's cost is mostly per call


class LocalBatch(NamedTuple):
    epoch: int
    positions: np.ndarray
    indices: np.ndarray


def split_evenly(length: int, parts: int, unit: int = 1) -> list[range]:
    """`parts` contiguous, near-equal ranges that cover range(length) and split no run of `unit`."""
    units = -(-length // unit)
    bounds = [min(length, units * part // parts * unit) for part in range(parts + 1)]
    return [range(bounds[part], bounds[part + 1]) for part in range(parts)]


def micro_batches(length: int, cap: int | None, unit: int) -> list[range]:
    units, per_batch = -(-length // unit), max(1, (cap or length + 1) // unit)
    return split_evenly(length, -(-units // per_batch), unit)


class TrainSampler(DistributedSampler[int]):
    """A `DistributedSampler` that never pads, and that can seek. Steps count on across epochs."""

    def __init__(self, order: Order, rank: int, world_size: int, unit: int = 1, steps: int | None = None):
        super().__init__(range(order.length), world_size, rank, seed=order.seed)  # type: ignore[arg-type]
        self.order = order
        self.steps = steps or order.steps
        self.slots = split_evenly(order.batch_size, world_size, unit)[rank]
        self.local_batch_size = len(self.slots)
        # DDP averages over ranks; this turns that into the mean over the global batch.
        self.loss_weight = len(self.slots) * world_size / order.batch_size
        self.stop: int | None = None  # nothing is read ahead from this step on
        self._start = 0
        self._block_steps = max(1, _BLOCK // len(self.slots))
        self._block = functools.lru_cache(maxsize=2)(self._work_out)

    def _positions(self, steps: np.ndarray | int) -> np.ndarray:
        return np.add.outer(steps * self.order.batch_size, np.arange(self.slots.start, self.slots.stop))

    def _work_out(self, epoch: int, block: int) -> tuple[np.ndarray, np.ndarray]:
        first = block * self._block_steps
        positions = self._positions(np.arange(first, min(self.steps, first + self._block_steps)))
        return positions, self.order.indices(epoch, positions.ravel()).reshape(positions.shape)

    def local_batch(self, step: int) -> LocalBatch:
        epoch, step = divmod(step, self.steps)
        block, row = divmod(step, self._block_steps)
        positions, indices = self._block(epoch, block)
        return LocalBatch(epoch, positions[row], indices[row])

    def after(self, step: int) -> int | None:
        return step + 1 if self.stop is None or step + 1 < self.stop else None

    def shards_ahead(self, step: int) -> list[int]:
        """The shards to have at hand from `step` on, the most urgent first."""
        epoch, step = divmod(step, self.steps)
        now, later = self.order.shards_ahead(epoch, self._positions(step))
        if not later and self.after((epoch + 1) * self.steps - 1):
            later, _ = self.order.shards_ahead(epoch + 1, self._positions(0))
        return list(dict.fromkeys(now + later))

    def set_epoch(self, epoch: int) -> None:
        self.seek(epoch * self.steps)

    def seek(self, step: int) -> None:
        self.epoch, self._start = divmod(step, self.steps)

    def __iter__(self) -> Iterator[int]:
        for step in range(self._start, self.steps):
            yield from self.local_batch(self.epoch * self.steps + step).indices.tolist()

    def __len__(self) -> int:
        return (self.steps - self._start) * len(self.slots)


class EvalSampler:
    """One contiguous, unpadded range of the split. Ranks may differ in their number of steps."""

    loss_weight = 1.0

    def __init__(self, length: int, batch_size: int, rank: int, world_size: int, shard_sizes: np.ndarray | None):
        self._range = split_evenly(length, world_size)[rank]
        self.local_batch_size = max(1, min(len(self._range), -(-batch_size // world_size)))
        self.steps = -(-len(self._range) // self.local_batch_size)
        self._sizes = np.zeros(0, np.int64) if shard_sizes is None else shard_sizes

    def local_batch(self, step: int) -> LocalBatch:
        part = self._range[step * self.local_batch_size : (step + 1) * self.local_batch_size]
        indices = np.arange(part.start, part.stop)
        return LocalBatch(0, indices, indices)

    def after(self, step: int) -> int | None:
        return (step + 1) % self.steps  # round again, so that the next validation starts at once

    def shards_ahead(self, step: int) -> list[int]:
        ends = np.cumsum(self._sizes)
        ahead = (ends > self._range[step * self.local_batch_size]) & (ends - self._sizes < self._range.stop)
        return np.flatnonzero(ahead & (self._sizes > 0))[:2].tolist()
