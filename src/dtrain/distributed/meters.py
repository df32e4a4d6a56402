"""Averages that add up on the device, and cross ranks only when they are reported."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from dtrain.distributed.world import World

Number = float | torch.Tensor


class AverageMeter:
    """The latest value and the weighted average of a series.

    Args:
        name: What `str(meter)` starts with.
        fmt: How `str(meter)` writes numbers, such as ":.3f".

    Example:
        losses = dtrain.AverageMeter("loss")
        for images, labels in loader:
            losses.update(criterion(model(images), labels), len(labels))
        losses.all_reduce()
        print(losses.avg)
    """

    def __init__(self, name: str = "", fmt: str = ":f") -> None:
        self.name = name
        self.fmt = fmt
        self.reset()

    def reset(self) -> None:
        """Forget every value."""
        self._val: Number = 0.0
        # What has been all-reduced already is kept apart from this rank's newer values, so that it counts only once.
        self._shared_sum: float = 0.0
        self._shared_count: float = 0
        self._own_sum: Any = 0.0
        self._own_count: Any = 0

    def update(self, val: Number, n: Number = 1) -> None:
        """Add the mean `val` of `n` samples. A tensor stays on its device, so this does not wait for a GPU."""
        self._val = val.detach().reshape(()).double() if isinstance(val, torch.Tensor) else val
        self._own_sum = self._own_sum + self._val * n
        self._own_count = self._own_count + n

    @property
    def val(self) -> float:
        """This rank's latest value."""
        return float(self._val)

    @property
    def sum(self) -> float:
        """The values, each times its `n`, added up."""
        return self._shared_sum + float(self._own_sum)

    @property
    def count(self) -> float:
        """The number of samples."""
        count = self._shared_count + float(self._own_count)
        return int(count) if count.is_integer() else count

    @property
    def avg(self) -> float:
        """`sum / count`, or 0 before the first value."""
        return self.sum / self.count if self.count else 0.0

    def all_reduce(self) -> None:
        """Every rank must call this. It makes `sum`, `count` and `avg` cover all ranks; twice is harmless."""
        _share([self], _sum_in_default_group)

    def state_dict(self) -> dict[str, float]:
        """The sum and the count. Call `all_reduce` first, so that they are the same on every rank."""
        return {"sum": self.sum, "count": self.count}

    def load_state_dict(self, state: dict[str, float]) -> None:
        """Go on from what `state_dict` gave, on any number of ranks."""
        self.reset()
        self._shared_sum = state["sum"]
        self._shared_count = state["count"]

    def __str__(self) -> str:
        spec = self.fmt.lstrip(":")
        return f"{self.name} {self.val:{spec}} ({self.avg:{spec}})".lstrip()


def _sum_in_default_group(own: torch.Tensor) -> torch.Tensor:
    if not dist.is_initialized():
        return own
    # Such as "cpu:gloo,cuda:nccl". `get_backend` would only say "undefined" if the group was made without naming one.
    devices = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    total = own.to("cpu" if "cpu" in devices else devices[0])
    dist.all_reduce(total)
    return total


def _share(meters: Iterable[AverageMeter], sum_over_ranks: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Every rank must call this. It reduces several meters in one collective.

    Ranks exchange sums and counts. Averaging their averages would be wrong whenever their counts differ.
    """
    meters = list(meters)
    own = torch.tensor([[float(meter._own_sum), float(meter._own_count)] for meter in meters], dtype=torch.float64)
    totals = sum_over_ranks(own)
    for meter, (total, count) in zip(meters, totals.tolist(), strict=True):
        meter._shared_sum += total
        meter._shared_count += count
        meter._own_sum = 0.0
        meter._own_count = 0


class NamedAverages(dict[str, AverageMeter]):
    """Meters that are made at their first use. One rank may have names that another has not met."""

    def __init__(self) -> None:
        super().__init__()
        self._agreed: list[str] = []

    def __missing__(self, name: str) -> AverageMeter:
        self[name] = AverageMeter(name)
        return self[name]

    def all_reduce(self, world: World) -> None:
        """Every rank must call this. Afterwards all have the same names, in the same order, and the same averages."""
        has_new_names = len(self) > len(self._agreed)
        if world.any(has_new_names):
            of_ranks = world.gather(list(self))
            self._agreed = world.broadcast(list(dict.fromkeys(name for names in of_ranks for name in names)))
            in_order = {name: self[name] for name in self._agreed}
            self.clear()
            self.update(in_order)
        if world.size > 1 and self:
            _share(self.values(), world.all_reduce)
