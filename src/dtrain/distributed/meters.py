"""Averages that add up on the device and cross ranks only when they are reported."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

Number = float | torch.Tensor


def accuracy(output: torch.Tensor, target: torch.Tensor, topk: Sequence[int] = (1,)) -> list[torch.Tensor]:
    """Top-k accuracy in percent for each k, as float64 scalars. output: [N, classes]; target: [N]."""
    if target.ndim == 2:
        target = target.argmax(1)
    guesses = output.detach().topk(min(max(topk), output.shape[1]), dim=1).indices
    hits = guesses == target[:, None]
    return [hits[:, :k].sum(dtype=torch.float64) * 100 / max(1, len(target)) for k in topk]


class AverageMeter:
    """The latest value and the weighted average. `update` takes tensors without waiting for them."""

    def __init__(self, name: str = "", fmt: str = ":f") -> None:
        self.name, self.fmt = name, fmt
        self.reset()

    def reset(self) -> None:
        self._val: Number = 0.0
        self._own: list[Any] = [0.0, 0]  # this rank's sum and count since the last all-reduce
        self._shared: list[Any] = [0.0, 0]  # all ranks' up to it, kept apart so as to be reduced only once

    def update(self, val: Number, n: Number = 1) -> None:
        self._val = val.detach().reshape(()).double() if isinstance(val, torch.Tensor) else val
        self._own = [self._own[0] + self._val * n, self._own[1] + n]

    @property
    def val(self) -> float:
        return float(self._val)

    @property
    def sum(self) -> float:
        return self._shared[0] + float(self._own[0])

    @property
    def count(self) -> float:
        count = self._shared[1] + float(self._own[1])
        return int(count) if count.is_integer() else count

    @property
    def avg(self) -> float:
        return self.sum / self.count if self.count else 0.0

    def all_reduce(self) -> None:
        """Make `sum`, `count` and `avg` cover all ranks. Every rank must call it; twice is harmless."""
        all_reduce([self])

    def state_dict(self) -> dict[str, float]:
        return {"sum": self.sum, "count": self.count}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.reset()
        self._shared = [state["sum"], state["count"]]

    def __str__(self) -> str:
        spec = self.fmt.lstrip(":")
        return f"{self.name} {self.val:{spec}} ({self.avg:{spec}})".lstrip()


def all_reduce(meters: Iterable[AverageMeter]) -> None:
    """Reduce several meters in one collective."""
    meters = list(meters)
    device = "cuda" if dist.is_initialized() and "nccl" in dist.get_backend() else "cpu"
    totals = torch.tensor([[float(part) for part in meter._own] for meter in meters], dtype=torch.float64)
    if dist.is_initialized():
        totals = totals.to(device)
        dist.all_reduce(totals)
    for meter, (total, count) in zip(meters, totals.tolist(), strict=True):
        meter._shared = [meter._shared[0] + total, meter._shared[1] + count]
        meter._own = [0.0, 0]
