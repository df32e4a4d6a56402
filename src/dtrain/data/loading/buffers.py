"""Memory for batches on the host, used again once nobody refers to it."""

import math
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch

_MIN_POOLED_BYTES = 2**20  # malloc reuses smaller blocks well enough
_MAX_FREE_BLOCKS = 4


class BufferPool:
    """Stands in for `torch.empty` where a large tensor is made at every step.

    glibc hands a large block back to the system as soon as it is freed, so each batch would pay for a page
    fault every 4 KB. Tuning malloc cures that, but changes the whole process, which a library must not do.

    A block returns to the pool only when the last tensor, view or array that shares it is gone. So a batch
    that somebody keeps is never overwritten.
    """

    def __init__(self) -> None:
        self._free: deque[np.ndarray] = deque(maxlen=_MAX_FREE_BLOCKS)

    def empty(self, shape: Sequence[int], dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        """Return an uninitialised, contiguous tensor on the host."""
        size = math.prod(shape) * dtype.itemsize
        if size < _MIN_POOLED_BYTES:
            return torch.empty(shape, dtype=dtype, device="cpu")
        block = self._take_block(size)
        # The tensor's storage holds the only reference to this view, so the two die together.
        lent = block[:size]
        weakref.finalize(lent, _give_back, weakref.ref(self), block)
        return torch.frombuffer(lent, dtype=dtype).view(*shape)

    def _take_block(self, size: int) -> np.ndarray:
        while self._free:
            block = self._free.pop()
            if len(block) >= size:  # a smaller one is dropped: under progressive resizing, batches only grow
                return block
        return torch.empty(size, dtype=torch.uint8, device="cpu").numpy()  # aligned, as torch's kernels like it


def _give_back(pool_reference: "weakref.ref[BufferPool]", block: np.ndarray) -> None:
    # The reference is weak so that a batch that outlives its loader does not keep the free blocks alive.
    pool = pool_reference()
    if pool is not None:
        pool._free.append(block)
