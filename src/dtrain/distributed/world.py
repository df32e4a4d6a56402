"""This rank's place among the others, and the few collectives that dtrain needs besides DDP's.

A *rank* is one process of a job, and a *collective* is a call that every rank must make, in the same order. If one
rank skips it, the others wait for ever. Each method of `World` is a collective.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from dtrain.runtime import resources
from dtrain.runtime.progress import note_progress

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """`World()` is a process on its own, for which every collective returns at once."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the ranks of this node
    local_size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    cores: int = field(default_factory=resources.cores)
    # A gloo process group for small messages between hosts. Over NCCL, reading the answer would wait for the GPU.
    control: Any = None

    @property
    def nodes(self) -> int:
        return math.ceil(self.size / self.local_size)

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks, on every rank."""
        if self.control is None:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.control)
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks, on rank 0. The other ranks get an empty list."""
        if self.control is None:
            return [value]
        values: list[Any] | None = [None] * self.size if self.rank == 0 else None
        dist.gather_object(value, values, dst=0, group=self.control)
        return values or []

    def broadcast(self, value: T, source: int = 0) -> T:
        """The value of the rank `source`, on every rank."""
        box: list[Any] = [value if self.rank == source else None]
        if self.control is not None:
            dist.broadcast_object_list(box, source, group=self.control)
        return box[0]

    def all_reduce_max(self, *numbers: int) -> list[int]:
        """The maximum of each number over the ranks. For a flag, that tells whether any rank has set it."""
        return self.start_all_reduce_max(*numbers)()

    def start_all_reduce_max(self, *numbers: int) -> Callable[[], list[int]]:
        """`all_reduce_max` in the background. It returns a function that waits for the result."""
        return self._start_all_reduce(numbers, dist.ReduceOp.MAX)

    def all_reduce_sum(self, number: int) -> int:
        wait = self._start_all_reduce([number], dist.ReduceOp.SUM)
        return wait()[0]

    def all_reduce_array(self, array: np.ndarray) -> None:
        """Overwrite `array`, which has the same shape on every rank, with its sum over the ranks."""
        if self.control is not None and array.size:
            dist.all_reduce(torch.from_numpy(array), group=self.control)

    def _start_all_reduce(self, numbers: Sequence[int], operation: Any) -> Callable[[], list[int]]:
        if self.control is None:
            return lambda: list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.int64)
        transfer: Any = dist.all_reduce(tensor, operation, group=self.control, async_op=True)

        def wait() -> list[int]:
            transfer.wait()
            note_progress()  # every rank has come this far
            return tensor.tolist()

        return wait

    def broadcast_tensors(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrite the tensors, which are on the device, with rank 0's."""
        if self.control is None:
            return
        transfers: list[Any] = [dist.broadcast(tensor, 0, async_op=True) for tensor in tensors]
        for transfer in transfers:
            transfer.wait()
