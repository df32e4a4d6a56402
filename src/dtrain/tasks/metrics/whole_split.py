"""Scores that take a whole split at once: bringing it to rank 0, and making sure beforehand that it will fit."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrain.distributed.world import World
from dtrain.errors import UserError, format_bytes
from dtrain.runtime import resources
from dtrain.tasks.base import Task
from dtrain.tasks.metrics.base import Metric


class WholeSplit(Metric):
    """Rank 0 gathers all outputs and labels, in the split's order, and calls `score` on them, on the CPU."""

    def __init__(
        self, name: str, score: Callable[[Tensor, Tensor], Any], task: Task, higher_is_better: bool | None
    ) -> None:
        self.keys = [name]
        self.higher_is_better = higher_is_better
        self.kept_bytes = task.bytes_of_a_sample()
        self.gathered_bytes = 4 * task.num_outputs + task.example_labels(1).nbytes
        self._score = score
        self._task = task

    def reset(self, split_size: int) -> None:
        self._outputs: list[np.ndarray] = []
        self._labels: list[np.ndarray] = []

    def update(self, outputs: Tensor, labels: Tensor) -> None:
        self._outputs.append(outputs.to("cpu", copy=True).numpy())
        self._labels.append(self._task.kept_labels(labels))

    def compute(self, world: World) -> dict[str, float]:
        outputs, labels = gather_rows(self._outputs, world), gather_rows(self._labels, world)
        scores = {}
        if outputs is not None:
            scores = self._scores(torch.from_numpy(outputs), torch.as_tensor(labels).to(self._task.label_dtype), world)
        return world.broadcast(scores)

    def _scores(self, outputs: Tensor, labels: Tensor, world: World) -> dict[str, float]:
        return {self.keys[0]: float(self._score(outputs, labels))}


def gather_rows(batches: list[np.ndarray], world: World) -> np.ndarray | None:
    """Every rank must call this. It empties `batches`, and on rank 0 returns all ranks' rows in the ranks' order.

    They travel a batch at a time, because gathering them at once would take several copies of the whole.
    """
    ends = np.cumsum(world.gather(sum(map(len, batches))), dtype=np.int64)
    (most_batches,) = world.all_reduce_max(len(batches))
    rows = None
    for _ in range(most_batches):
        for rank, batch in enumerate(world.gather(batches.pop() if batches else None)):
            if batch is not None:
                if rows is None:
                    rows = np.empty((ends[-1], *batch.shape[1:]), batch.dtype)
                rows[ends[rank] - len(batch) : ends[rank]] = batch
                ends[rank] -= len(batch)
    return rows


def check_memory(needs: Mapping[str, float], samples: int, task: Task, world: World) -> None:
    """Every rank must call this. `needs` has the bytes that each score, by name, takes on rank 0's node."""
    total, free = world.broadcast((sum(needs.values()), resources.free_memory()))
    if total > max(free, 0):
        names = ", ".join(name for name, need in needs.items() if need)
        raise UserError(
            f"Scoring {samples:,} samples of {task.num_outputs:,} outputs needs {format_bytes(total)} of memory for "
            f"{names}, and {format_bytes(max(free, 0))} is free. Give the job more memory, or leave such "
            "scores out of --metric and --best-by, or score a smaller split."
        )
