"""The memory that a rank shares with its worker processes: one *slot* for each batch that is under way.

It is an anonymous mapping, which forked workers inherit. So the size of /dev/shm, often 64 MB in a container, does
not matter, and nothing is left behind by a process that is killed. A page takes memory only once it is written.
"""

import math
import mmap
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from dtrain.data.loading.workers import Shape
from dtrain.data.sampling.sampler import LocalBatch


class Slot(NamedTuple):
    """One batch. The arrays are views of the shared memory."""

    samples: LocalBatch
    pixels: np.ndarray  # uint8 [N, H, W, C]
    parts: int


class Ring:
    """The rank writes into a slot which samples it wants, and the workers write their pixels.

    Args:
        slots: The most batches that are under way at once.
        largest_shape: That of the largest batch.

    Attributes:
        cancelled: bool [slots]. The rank sets it when it has no more use for a slot's batch.
    """

    def __init__(self, slots: int, largest_shape: Shape) -> None:
        self.cancelled = _shared_array((slots,), bool)
        self._headers = _shared_array((slots, 6), np.int64)  # the epoch, the number of parts, and the shape
        self._positions = _shared_array((slots, largest_shape[0]), np.int64)
        self._indices = _shared_array((slots, largest_shape[0]), np.int64)
        self._pixels = _shared_array((slots, math.prod(largest_shape)), np.uint8)

    def assign(self, slot: int, samples: LocalBatch, shape: Shape, parts: int) -> None:
        """Give a slot, in which no worker is busy, to another batch."""
        count = shape[0]
        self.cancelled[slot] = False
        self._headers[slot] = (samples.epoch, parts, *shape)
        self._positions[slot, :count] = samples.positions
        self._indices[slot, :count] = samples.indices

    def __getitem__(self, slot: int) -> Slot:
        epoch, parts, *shape = self._headers[slot].tolist()
        count = shape[0]
        samples = LocalBatch(epoch, self._positions[slot, :count], self._indices[slot, :count])
        return Slot(samples, self._pixels[slot, : math.prod(shape)].reshape(shape), parts)


def _shared_array(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    mapping = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(mapping, dtype).reshape(shape)
