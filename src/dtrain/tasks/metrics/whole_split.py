"""Scores that are no means over samples, such as F1 or R². Rank 0 works them out from the whole split."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from dtrain.distributed.world import World
from dtrain.errors import abbreviate
from dtrain.runtime.logs import log
from dtrain.runtime.selected_rows import in_pieces
from dtrain.tasks.base import LOWER_IS_BETTER, Task
from dtrain.tasks.metrics.base import Metric
from dtrain.tasks.resampling import Bootstrap


class SplitRows:
    """An array with a row for each sample of a split. Each rank adds its own rows, and rank 0 then gets them all.

    The array is allocated whole, which costs no memory until it is written to. So rank 0 never holds two copies.
    """

    def __init__(self, split_size: int) -> None:
        self._split_size = split_size
        self._rows = np.empty(0)
        self._count = 0

    def add(self, rows: np.ndarray | None) -> None:
        if rows is not None:
            self._put(self._count, rows)
            self._count += len(rows)

    def _put(self, start: int, rows: np.ndarray) -> None:
        if not len(self._rows):
            self._rows = np.empty((self._split_size, *rows.shape[1:]), rows.dtype)
        self._rows[start : start + len(rows)] = rows

    def gather(self, world: World) -> np.ndarray | None:
        """Every rank must call this, once. On rank 0 it returns all rows in the split's order, if there are any."""
        counts = world.gather(self._count)
        starts = np.cumsum([0, *counts])
        pieces = list(in_pieces(self._rows[: self._count])) if world.rank else []  # to gather takes several copies
        (most_pieces,) = world.all_reduce_max(len(pieces))
        for _ in range(most_pieces):
            for rank, piece in enumerate(world.gather(pieces.pop(0) if pieces else None)):
                if piece is not None:
                    self._put(starts[rank], piece)
                    starts[rank] += len(piece)
        rows, self._rows = self._rows, np.empty(0)
        return rows[: sum(counts)] if any(counts) else None


class BuiltInScores(Metric):
    """The scores `names`, of the task's `metric_names`. It keeps the outputs only if one of them needs those."""

    def __init__(self, names: Sequence[str], task: Task) -> None:
        self.keys = list(names)
        self._task = task
        self._keeps_outputs = task.needs_outputs(names)
        self._said: set[str] = set()
        if self._keeps_outputs:
            self.kept_bytes = self.gathered_bytes = task.bytes_of_a_sample()

    def direction_of(self, key: str) -> bool:
        return key not in LOWER_IS_BETTER

    def reset(self, split_size: int) -> None:
        self._labels, self._outputs, self._likeliest = (SplitRows(split_size) for _ in range(3))

    def update(self, outputs: Tensor, labels: Tensor) -> None:
        self._labels.add(self._task.kept_labels(labels))
        self._likeliest.add(self._task.likeliest(outputs))
        if self._keeps_outputs:
            self._outputs.add(outputs.cpu().numpy())

    def compute(self, world: World) -> dict[str, float]:
        labels, outputs, likeliest = (rows.gather(world) for rows in (self._labels, self._outputs, self._likeliest))
        return world.broadcast({} if labels is None else self._scores(labels, outputs, likeliest))

    def _scores(self, labels: np.ndarray, outputs: np.ndarray | None, likeliest: np.ndarray | None) -> dict[str, float]:
        scores = dict.fromkeys(self.keys, math.nan)
        split = self._task.one_against_rest(labels, outputs, likeliest)
        for key in self.keys:
            statistic = self._task.statistic(key, labels, outputs, likeliest)
            lack = self._task.why_undefined(key, labels)
            if lack:
                self._say_once(f"{key} is not defined on a split {lack}, and is reported as nan.")
            elif statistic:
                scores[key] = Bootstrap(len(labels)).estimate(statistic)
            elif split and split.is_finite():
                scores[key] = self._macro_average(key, split.by_class(key))
        return scores

    def _macro_average(self, key: str, by_class: np.ndarray) -> float:
        left_out = [self._task.class_names[number] for number in np.flatnonzero(np.isnan(by_class))]
        if left_out:
            self._say_once(
                f"On this split {abbreviate(left_out, 20)} can have no {key}, which is therefore the mean over the "
                f"other {len(by_class) - len(left_out):,} of the {len(by_class):,} classes."
            )
        return float(np.nanmean(by_class))

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            log.warning(line)
