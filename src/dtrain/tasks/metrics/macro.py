"""The built-in scores that are means over classes, in percent, for single classes and for tags."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from dtrain.distributed.world import World
from dtrain.errors import abbreviate
from dtrain.runtime.logs import log, track
from dtrain.tasks.base import Task
from dtrain.tasks.metrics.base import Metric
from dtrain.tasks.one_against_rest import RANKED, OneAgainstRest, count_rivals, from_counts, from_rivals

_VALUES_AT_ONCE = 2**18
_FEWEST_CLASSES_AT_ONCE = 16  # whose outputs fill a line of the processor's cache


class MacroAverages(Metric):
    """The means of the scores `names` over the classes that the split has.

    A rank holds three counts a class. For a score in `RANKED` it also keeps its own outputs, which never leave it:
    only the positives' scores travel.
    """

    higher_is_better = True

    def __init__(self, names: Sequence[str], task: Task) -> None:
        self.keys = list(names)
        self._task = task
        self._ranked = [name for name in names if name in RANKED]
        self._has_tags = task.label_form == "tags"
        self._said: set[str] = set()
        if self._ranked:
            self.kept_bytes = task.bytes_of_a_sample()

    def reset(self, split_size: int) -> None:
        self._split_size = split_size
        self._counts = np.zeros((3, self._task.num_outputs), np.int64)
        self._is_finite = True
        self._batches: list[OneAgainstRest] = []

    def update(self, outputs: Tensor, labels: Tensor) -> None:
        likeliest = self._task.likeliest(outputs)
        kept = outputs.to("cpu", copy=True).numpy() if self._ranked or likeliest is None else None
        batch = self._task.one_against_rest(self._task.kept_labels(labels), kept, likeliest)
        assert batch is not None
        self._counts += batch.counts()
        self._is_finite &= batch.is_finite()
        if self._ranked:
            self._batches.append(batch)

    def compute(self, world: World) -> dict[str, float]:
        batches, self._batches = self._batches, []
        if world.any(not self._is_finite):
            return dict.fromkeys(self.keys, math.nan)
        world.all_reduce_array(self._counts)
        ranked = self._rank(batches, world) if self._ranked else {}
        by_class = {name: ranked[name] if name in ranked else from_counts(name, *self._counts) for name in self.keys}

        is_absent = self._counts[0] == 0
        self._name_left_out(is_absent, "no positive sample" if self._has_tags else "no sample", self.keys)
        if "auroc" in ranked and (np.isnan(ranked["auroc"]) != is_absent).any():
            self._name_left_out(np.isnan(ranked["auroc"]), "no positive or no negative sample", ["auroc"])
        defined = {name: scores[~np.isnan(scores)] for name, scores in by_class.items()}
        return {name: 100 * float(scores.mean()) if len(scores) else math.nan for name, scores in defined.items()}

    def _rank(self, batches: Sequence[OneAgainstRest], world: World) -> dict[str, np.ndarray]:
        """Every rank must call this. It returns the ranked scores of each class."""
        by_class = {name: np.full(self._task.num_outputs, math.nan) for name in self._ranked}
        width = max(_FEWEST_CLASSES_AT_ONCE, _VALUES_AT_ONCE // self._split_size)
        starts = range(0, self._task.num_outputs, width)
        for start in track(starts, len(starts), "Ranking"):
            block = slice(start, start + width)
            present = np.flatnonzero(self._counts[0, block])
            if not len(present):
                continue
            columns = [batch.columns(block) for batch in batches] or [(np.empty((0, width), np.float32),) * 2]
            scores, marks = (np.concatenate(parts).T[present] for parts in zip(*columns, strict=True))
            everyones = world.all_gather([row[mark == 1] for row, mark in zip(scores, marks, strict=True)])
            positives = [np.concatenate(parts) for parts in zip(*everyones, strict=True)]
            negatives = (row[mark == 0] for row, mark in zip(scores, marks, strict=True))
            own_rivals = list(map(count_rivals, positives, negatives))
            summed = np.concatenate(own_rivals)
            world.all_reduce_array(summed)
            rivals = np.split(summed, np.cumsum([len(part) for part in own_rivals])[:-1])
            for name, found in by_class.items():
                found[start + present] = [from_rivals(name, *pair) for pair in zip(positives, rivals, strict=True)]
        return by_class

    def _name_left_out(self, is_left_out: np.ndarray, lack: str, keys: Sequence[str]) -> None:
        names = [self._task.class_names[number] for number in np.flatnonzero(is_left_out)]
        line = (
            f"This split has {lack} of {abbreviate(names, 20)}, so {', '.join(keys)} cover(s) the other "
            f"{len(is_left_out) - len(names):,} of the {len(is_left_out):,} classes."
        )
        if names and line not in self._said:
            self._said.add(line)
            log.warning(line)
