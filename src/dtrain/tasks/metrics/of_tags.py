"""The metrics of multi-label classification, in percent. Each class is scored on the samples for which it is known.

They rank the logits, because a sigmoid would round confident outputs to 1 and tie them. Average precision picks every
run's best checkpoint, so it is written here, and a run does not wait seconds for torchmetrics to be imported.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dtrain.config.labels import UNKNOWN
from dtrain.distributed.world import World
from dtrain.errors import abbreviate
from dtrain.runtime.logs import log
from dtrain.tasks.metrics.base import Metric

# Each of these takes one class's logits, [N], and whether each sample has the class, bool [N]. At least one has.


def counts_at_thresholds(logits: np.ndarray, is_positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The true and the false positives, as the threshold falls past each distinct logit."""
    order = np.argsort(-logits)
    ranked = logits[order]
    ends_of_ties = np.flatnonzero(np.append(ranked[1:] != ranked[:-1], True))
    true = np.cumsum(is_positive[order])[ends_of_ties]
    return true, ends_of_ties + 1 - true


def _average_precision(logits: np.ndarray, is_positive: np.ndarray) -> float:
    true, false = counts_at_thresholds(logits, is_positive)
    gain_in_recall = np.diff(true, prepend=0) / true[-1]
    return float(gain_in_recall @ (true / (true + false)))


def _auroc(logits: np.ndarray, is_positive: np.ndarray) -> float:
    if is_positive.all():
        return math.nan
    true, false = counts_at_thresholds(logits, is_positive)
    heights = true - np.diff(true, prepend=0) / 2  # of trapezoids, so a tie counts half
    return float(np.diff(false, prepend=0) @ heights / true[-1] / false[-1])


def _precision(logits: np.ndarray, is_positive: np.ndarray) -> float:
    return np.count_nonzero(logits[is_positive] > 0) / max(1, int(np.count_nonzero(logits > 0)))


def _recall(logits: np.ndarray, is_positive: np.ndarray) -> float:
    return np.count_nonzero(logits[is_positive] > 0) / np.count_nonzero(is_positive)


def _f1(logits: np.ndarray, is_positive: np.ndarray) -> float:
    true = np.count_nonzero(logits[is_positive] > 0)
    return 2 * true / (np.count_nonzero(logits > 0) + np.count_nonzero(is_positive))


SCORES: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "average_precision": _average_precision,
    "auroc": _auroc,
    "precision": _precision,
    "recall": _recall,
    "f1": _f1,
}


def by_class(name: str, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The score `name` of each class, [K], from logits and labels that are both [N, K].

    It is NaN for a class that no sample is known to have, and in AUROC also for one that none is known to lack.
    """
    scores = np.full(labels.shape[1], math.nan)
    for number in np.flatnonzero((labels == 1).any(0)):
        is_known = labels[:, number] != UNKNOWN
        scores[number] = 100 * SCORES[name](logits[is_known, number], labels[is_known, number] == 1)
    return scores


def macro_average(scores: np.ndarray) -> float:
    """The mean of `by_class`'s scores, over the classes for which they are defined."""
    defined = scores[~np.isnan(scores)]
    return float(defined.mean()) if len(defined) else math.nan


class TagScores(Metric):
    """The macro averages of the scores `names`. Rank 0 gathers the whole split, since a ranking is no sum."""

    higher_is_better = True

    def __init__(self, names: Sequence[str], class_names: Sequence[str]) -> None:
        self.keys = list(names)
        self._class_names = class_names
        self._warned: set[str] = set()

    def reset(self, split_size: int) -> None:
        self._batches: list[tuple[np.ndarray, np.ndarray]] = []

    def update(self, outputs: Tensor, labels: Tensor) -> None:
        self._batches.append((outputs.to("cpu", copy=True).numpy(), labels.to("cpu", torch.int8).numpy()))

    def compute(self, world: World) -> dict[str, float]:
        batches = [batch for of_rank in world.gather(self._batches) for batch in of_rank]
        self._batches = []
        scores = {}
        if world.rank == 0:
            logits, labels = (np.concatenate(column) for column in zip(*batches, strict=True))
            scores = {name: self._score(name, logits, labels) for name in self.keys}
        return world.broadcast(scores)

    def _score(self, name: str, logits: np.ndarray, labels: np.ndarray) -> float:
        if np.isnan(logits).any():
            return math.nan
        scores = by_class(name, logits, labels)
        left_out = [self._class_names[number] for number in np.flatnonzero(np.isnan(scores)).tolist()]
        lack = "no positive or no negative" if name == "auroc" else "no positive"
        warning = (
            f"This split has {lack} sample of {abbreviate(left_out, 20)}, so {name} covers only the other "
            f"{len(scores) - len(left_out)} of the {len(scores)} classes."
        )
        if left_out and warning not in self._warned:
            self._warned.add(warning)
            log.warning(warning)
        return macro_average(scores)
