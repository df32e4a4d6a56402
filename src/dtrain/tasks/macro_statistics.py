"""Macro averages as functions of a weight for each sample, for their intervals.

The samples are sorted only once. That is what makes hundreds of resamples of a large split affordable.
"""

from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F

from dtrain.config.labels import UNKNOWN
from dtrain.tasks.one_against_rest import COUNTED, RANKED, OneAgainstRest, from_counts
from dtrain.tasks.resampling import Statistic


class MacroStatistics:
    def __init__(self, split: OneAgainstRest) -> None:
        self._split = split
        self._counts = split.counts()

    def statistic(self, name: str) -> Statistic | None:
        """The mean of the score `name` over the classes that have one, in percent. None if the split cannot give it."""
        can_rank = name in RANKED and self._split.outputs is not None
        positives = self._counts[0][self._counts[0] > 0]
        if not (name in COUNTED or can_rank) or not len(positives):
            return None

        def average(weights: np.ndarray) -> np.ndarray:
            if can_rank:
                everyone = weights.sum(0, dtype=np.float64)
                scores = np.stack([ranking.score(name, weights, everyone) for ranking in self._rankings])
            else:
                scores = from_counts(name, *(count(weights) for count in self._counters))
            return 100 * np.nansum(scores, 0) / np.isfinite(scores).sum(0)

        trials = len(positives) ** 2 / (1 / positives).sum()  # a rare class's few samples weigh as much as any other's
        work = sum(ranking.work for ranking in self._rankings) if can_rank else 0
        return Statistic(average, low=0, high=100, work=work, trials=trials)

    @cached_property
    def _counters(self) -> list["_Sums"]:
        return list(map(_Sums, self._split.members(), self._counts))

    @cached_property
    def _rankings(self) -> list["_Ranking"]:
        return [_Ranking(*self._split.column(number)) for number in np.flatnonzero(self._counts[0]).tolist()]


class _Sums:
    """Adds up the weights of the samples in each of many sets. `members` lists them set by set."""

    def __init__(self, members: np.ndarray, sizes: np.ndarray) -> None:
        dtype = np.int32 if len(members) < 2**31 else np.int64
        self._members = torch.from_numpy(members.astype(dtype, copy=False))
        self._starts = torch.from_numpy((np.cumsum(sizes) - sizes).astype(dtype))

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        """float64 [sets, resamples]. The weights are whole numbers, so the order of a sum does not show."""
        return F.embedding_bag(self._members, torch.from_numpy(weights), self._starts, mode="sum").double().numpy()


class _Ranking:
    """One class. Its *thresholds* are the distinct scores of its positives, from the highest down.

    A threshold has three sets of samples: its positives, the negatives that tie with them, and the negatives that
    lie between it and the threshold before. Negatives below the last threshold, which are most, are in no set.
    A last set holds the samples for which the class is unknown.
    """

    def __init__(self, scores: np.ndarray, marks: np.ndarray) -> None:
        thresholds = np.unique(-scores[marks == 1])  # negated, so that they ascend
        rows = np.flatnonzero((-scores <= thresholds[-1]) & (marks != UNKNOWN))
        places = np.searchsorted(thresholds, -scores[rows])
        kinds = np.select([marks[rows] == 1, thresholds[places] == -scores[rows]], [0, 1], 2)
        sets = (3 * places + kinds).astype(np.min_scalar_type(3 * len(thresholds)))  # small numbers sort faster
        unknown = np.flatnonzero(marks == UNKNOWN)
        sizes = np.append(np.bincount(sets, minlength=3 * len(thresholds)), len(unknown))
        self._sums = _Sums(np.concatenate([rows[np.argsort(sets, kind="stable")], unknown]), sizes)
        self.work = len(rows)

    def score(self, name: str, weights: np.ndarray, everyone: np.ndarray) -> np.ndarray:
        """The score of each resample, whose weights add up to `everyone`."""
        sums = self._sums(weights)
        positives, tied, above, unknown = sums[:-1:3], sums[1::3], sums[2::3], sums[-1]
        true, false = positives.cumsum(0), (tied + above).cumsum(0)
        if name == "average_precision":
            return (positives * true / np.maximum(true + false, 1)).sum(0) / true[-1]
        misordered_pairs = (positives * (false - tied / 2)).sum(0)
        return 1 - misordered_pairs / (true[-1] * (everyone - unknown - true[-1]))
