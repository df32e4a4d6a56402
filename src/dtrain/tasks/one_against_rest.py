"""A split seen as one yes-or-no question for each class, which suits single classes and tags alike.

The scores here take a weight for each sample, and the samples are sorted only once. That is what makes hundreds of
resamples of a large split affordable.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F

from dtrain.tasks.resampling import Statistic

ByClass = Callable[[np.ndarray], np.ndarray]  # from weights [samples, resamples] to scores [classes, resamples]


@dataclass(frozen=True)
class OneAgainstRest:
    """Each array is [classes, samples].

    Attributes:
        scores: Higher where the model takes the class to be likelier.
        is_positive: Whether the sample has the class.
        is_known: Whether the label says so, either way.
        is_predicted: Whether the model names the class, where that is known.
    """

    scores: np.ndarray
    is_positive: np.ndarray
    is_known: np.ndarray
    is_predicted: np.ndarray

    def by_class(self, name: str) -> ByClass | None:
        """The score `name`, from 0 to 1, and NaN for a class without positives. None if it is no such score."""
        if name in ("auroc", "average_precision"):
            return getattr(self._ranking, name)
        if name not in ("precision", "recall", "balanced_accuracy", "f1"):
            return None
        counters = [
            _by_row(mask) for mask in (self.is_positive, self.is_predicted, self.is_positive & self.is_predicted)
        ]

        def score(weights: np.ndarray) -> np.ndarray:
            positive, predicted, true = (count(weights) for count in counters)
            if name == "precision":
                divisor = predicted
            elif name == "f1":
                divisor = (positive + predicted) / 2
            else:  # recall, whose mean over the classes is the balanced accuracy
                divisor = positive
            # A divisor is 0 only where `true` is, and a class that is never predicted then has the precision 0.
            return np.where(positive > 0, true / np.maximum(divisor, 0.5), np.nan)

        return score

    def macro_average(self, name: str) -> Statistic | None:
        """The mean of the score `name` over the classes that have one, in percent."""
        by_class = self.by_class(name)
        counts = self.is_positive.sum(1)
        if by_class is None or not counts.any():
            return None

        def average(weights: np.ndarray) -> np.ndarray:
            scores = by_class(weights)
            return 100 * np.nansum(scores, 0) / np.isfinite(scores).sum(0)

        counts = counts[counts > 0]
        trials = len(counts) ** 2 / (1 / counts).sum()  # a rare class's few samples weigh as much as any other class's
        work = self._ranking.work if name in ("auroc", "average_precision") else 0
        return Statistic(average, low=0, high=100, work=work, trials=trials)

    @cached_property
    def _ranking(self) -> "_Ranking":
        return _Ranking(self)


class _Sums:
    """Adds up the weights of the samples in each of many sets. `members` lists them set by set."""

    def __init__(self, members: np.ndarray, sizes: np.ndarray) -> None:
        self._members = torch.from_numpy(members.astype(np.int32))
        self._starts = torch.from_numpy((np.cumsum(sizes) - sizes).astype(np.int32))

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        """float64 [sets, resamples]. The weights are whole numbers, so the order of a sum does not show."""
        return F.embedding_bag(self._members, torch.from_numpy(weights), self._starts, mode="sum").double().numpy()


def _by_row(mask: np.ndarray) -> _Sums:
    rows, members = np.divmod(np.flatnonzero(mask), mask.shape[1])
    return _Sums(members, np.bincount(rows, minlength=len(mask)))


class _Ranking:
    """Each class's *thresholds* are the distinct scores of its positives, from the highest down.

    A threshold has three sets of samples: its positives, the negatives that tie with them, and the negatives that
    lie between it and the threshold before. Negatives below a class's last threshold, which are most, are in no set.
    """

    def __init__(self, split: OneAgainstRest) -> None:
        self._classes = np.flatnonzero(split.is_positive.any(1))
        self._class_count = len(split.scores)
        members, sizes = [], []
        for number in self._classes:
            scores, is_positive = split.scores[number], split.is_positive[number]
            thresholds = np.unique(-scores[is_positive])  # negated, so that they ascend
            rows = np.flatnonzero((-scores <= thresholds[-1]) & split.is_known[number])
            places = np.searchsorted(thresholds, -scores[rows])
            kinds = np.select([is_positive[rows], thresholds[places] == -scores[rows]], [0, 1], 2)
            sets = (3 * places + kinds).astype(np.min_scalar_type(3 * len(thresholds)))  # small numbers sort faster
            members.append(rows[np.argsort(sets, kind="stable")].astype(np.int32))
            sizes.append(np.bincount(sets, minlength=3 * len(thresholds)))
        self._sums = _Sums(np.concatenate(members), np.concatenate(sizes))
        self._unknown = _by_row(~split.is_known[self._classes])
        self._lengths = np.array([len(of_class) // 3 for of_class in sizes])
        self._starts = np.cumsum(self._lengths) - self._lengths
        self.work = sum(map(len, members))

    def average_precision(self, weights: np.ndarray) -> np.ndarray:
        positives, tied, above = self._at_thresholds(weights)
        precision = self._running(positives) / np.maximum(self._running(positives + tied + above), 1)
        return self._of_all_classes(self._total(positives * precision) / self._total(positives))

    def auroc(self, weights: np.ndarray) -> np.ndarray:
        positives, tied, above = self._at_thresholds(weights)
        all_positives = self._total(positives)
        all_negatives = weights.sum(0, dtype=np.float64) - self._unknown(weights) - all_positives
        misordered_pairs = self._total(positives * (self._running(tied + above) - tied / 2))
        return self._of_all_classes(1 - misordered_pairs / (all_positives * all_negatives))

    def _at_thresholds(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        sums = self._sums(weights)
        return sums[0::3], sums[1::3], sums[2::3]

    def _running(self, values: np.ndarray) -> np.ndarray:
        """The cumulative sums, which start again with each class."""
        sums = np.cumsum(values, 0)
        return sums - np.repeat(sums[self._starts] - values[self._starts], self._lengths, 0)

    def _total(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self._starts, 0)

    def _of_all_classes(self, scores: np.ndarray) -> np.ndarray:
        padded = np.full((self._class_count, scores.shape[1]), np.nan)
        padded[self._classes] = scores
        return padded
