"""This rank's place among the others, and the few collectives that dtrain needs beside DDP's."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dtrain.runtime import resources

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """The default is a process on its own. `control` is a gloo group, so using it never stalls a GPU."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    cores: int = field(default_factory=resources.cores)
    control: Any = None

    @property
    def nodes(self) -> int:
        return -(-self.size // self.local_size)

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.control is None:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.control)
        return values

    def broadcast(self, value: T, source: int = 0) -> T:
        box = [value if self.rank == source else None]
        if self.control is not None:
            dist.broadcast_object_list(box, source, group=self.control)
        return box[0]  # type: ignore[return-value]

    def all_reduce_max(self, *numbers: int) -> list[int]:
        """The maximum of each number over the ranks."""
        if self.control is None:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.control)
        return tensor.tolist()

    def broadcast_tensors(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrite the device tensors with rank 0's."""
        if self.control is not None:
            for work in [dist.broadcast(tensor, 0, async_op=True) for tensor in tensors]:
                assert work is not None
                work.wait()
