"""Dividing one machine among runs that train at the same time. A *slot* is one run's GPUs and cores."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

import torch

from dtrain.config import Config
from dtrain.distributed.launch import uses_gpu
from dtrain.errors import UserError
from dtrain.runtime import resources

T = TypeVar("T")


class Slot(NamedTuple):
    gpus: list[str]  # as CUDA_VISIBLE_DEVICES names them
    cores: list[int]

    def environment(self) -> dict[str, str]:
        """For a process that is to see only this slot's GPUs."""
        variables = dict(os.environ)
        if self.gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus)
        return variables

    def confine(self, pid: int) -> None:
        """Keep a process that has just started to this slot's cores. It then chooses its threads and workers to fit."""
        if hasattr(os, "sched_setaffinity"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(pid, self.cores)

    def __str__(self) -> str:
        cores = f"{len(self.cores)} core(s)"
        return f"GPU {','.join(self.gpus)} and {cores}" if self.gpus else cores


def divide_machine(count: int, ranks: int, configs: Sequence[Config]) -> list[Slot]:
    """`count` slots for runs of `ranks` ranks each. If there are too few GPUs or cores, slots share them."""
    gpus = _visible_gpus() if any(uses_gpu(config.device) for config in configs) else []
    if gpus and ranks > len(gpus):
        raise UserError(f"--ranks-per-run {ranks}: each rank needs a GPU, and there are {len(gpus)}. Ask for fewer.")
    cores = sorted(resources.allowed_cores())
    if count > 1:
        cores = cores[: resources.cores()]  # a cgroup's quota may be less than the affinity mask
    cores_each = max(1, len(cores) // count)
    return [Slot(_share(gpus, number, ranks), _share(cores, number, cores_each)) for number in range(count)]


def _visible_gpus() -> list[str]:
    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed:
        return [name.strip() for name in listed.split(",")][:count]
    return [str(number) for number in range(count)]


def _share(items: Sequence[T], number: int, size: int) -> list[T]:
    """The `number`th run of `size` items. Past the last item it starts again with the first."""
    if not items:
        return []
    return [items[place % len(items)] for place in range(number * size, (number + 1) * size)]
