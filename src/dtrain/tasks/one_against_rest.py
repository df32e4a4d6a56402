"""A split seen as one yes-or-no question for each class, which suits single classes and tags alike.

There are two kinds of score. Precision, recall and F1 come from three counts a class. AUROC and average precision rank
the samples, class by class. Both take `weights`, float32 [samples, resamples], so the same code gives a score and its
interval: the split itself is the resample in which every weight is 1.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F

from dtrain.config.labels import UNKNOWN
from dtrain.runtime.logs import track
from dtrain.runtime.selected_rows import in_pieces
from dtrain.tasks.resampling import Statistic

COUNTED = ("balanced_accuracy", "precision", "recall", "f1")
RANKED = ("auroc", "average_precision")
LIKELIEST = np.dtype([("class", np.int64), ("probability", np.float64)])


class Ranking:
    """One class. Its *thresholds* are the distinct scores of its positives, from the highest down.

    A threshold has three sets of samples: its positives, the negatives that tie with them, and the negatives that
    lie between it and the threshold before. Negatives below the last threshold, which are most, are in no set.
    A last set holds the samples for which the class is unknown. A resample then only adds up the sets' weights.
    """

    def __init__(self, scores: np.ndarray, marks: np.ndarray) -> None:
        thresholds = np.unique(-scores[marks == 1])  # negated, so that they ascend
        rows = np.flatnonzero((-scores <= thresholds[-1]) & (marks != UNKNOWN))
        places = np.searchsorted(thresholds, -scores[rows])
        sets = 3 * places + np.select([marks[rows] == 1, thresholds[places] == -scores[rows]], [0, 1], 2)
        unknown = np.flatnonzero(marks == UNKNOWN)
        sizes = np.bincount(sets, minlength=3 * len(thresholds))
        self._members = torch.from_numpy(np.concatenate([rows[np.argsort(sets)], unknown])).int()  # set by set
        self._starts = torch.from_numpy(np.append(0, sizes.cumsum())).int()

    def at_thresholds(self, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        """The positives at each threshold, the negatives down to it, those of them that tie, and the unknown ones."""
        # The weights are whole numbers, so the order of a sum does not show.
        sums = F.embedding_bag(self._members, torch.from_numpy(weights), self._starts, mode="sum").double().numpy()
        positives, tied, above, unknown = sums[:-1:3], sums[1::3], sums[2::3], sums[-1]
        return positives, (tied + above).cumsum(0), tied, unknown

    def score(self, name: str, weights: np.ndarray, everyone: np.ndarray) -> np.ndarray:
        """The score `name`, one of `RANKED`, of each resample, whose weights add up to `everyone`."""
        positives, false, tied, unknown = self.at_thresholds(weights)
        true = positives.cumsum(0)
        with np.errstate(invalid="ignore"):  # it is NaN without positives, and AUROC without negatives too
            if name == "average_precision":
                return (positives * true / np.maximum(true + false, 1)).sum(0) / true[-1]
            misordered_pairs = (positives * (false - tied / 2)).sum(0)  # a tie counts half
            return 1 - misordered_pairs / (true[-1] * (everyone - unknown - true[-1]))


@dataclass(frozen=True)
class OneAgainstRest(ABC):
    """A split. Its `outputs`, float32 [N, classes], are None where they were not kept."""

    class_count: int
    labels: np.ndarray
    outputs: np.ndarray | None

    @abstractmethod
    def is_finite(self) -> bool:
        """Whether the outputs can be scored at all."""

    @abstractmethod
    def weighted_counts(self, weights: np.ndarray) -> np.ndarray:
        """float64 [3, classes, resamples]: how many samples have the class, are said to have it, and both."""

    @abstractmethod
    def ranking(self, number: int) -> Ranking:
        """The ranking of a class that some sample has. It needs the outputs."""

    @cached_property
    def ones(self) -> np.ndarray:
        """The weights of the split itself."""
        return np.ones((len(self.labels), 1), np.float32)

    @cached_property
    def counts(self) -> np.ndarray:
        """int64 [3, classes]: the `weighted_counts` of the split itself."""
        return self.weighted_counts(self.ones)[..., 0].astype(np.int64)

    def by_class(self, name: str) -> np.ndarray:
        """Each class's score `name`, in percent. It is NaN for a class that has none."""
        if name in COUNTED:
            return 100 * _from_counts(name, *self.counts)
        scores = np.full(self.class_count, np.nan)
        everyone = self.ones.sum(0, dtype=np.float64)
        scores[self.counts[0] > 0] = [ranking.score(name, self.ones, everyone)[0] for ranking in self._each_ranking()]
        return 100 * scores

    def statistic(self, name: str) -> Statistic | None:
        """The mean of the score `name` over the classes that have one, in percent. None if the split cannot give it."""
        can_rank = name in RANKED and self.outputs is not None
        positives = self.counts[0][self.counts[0] > 0]
        if not (name in COUNTED or can_rank) or not len(positives):
            return None

        def average(weights: np.ndarray) -> np.ndarray:
            if can_rank:
                everyone = weights.sum(0, dtype=np.float64)
                scores = np.stack([ranking.score(name, weights, everyone) for ranking in self._rankings])
            else:
                scores = _from_counts(name, *self.weighted_counts(weights))
            return 100 * np.nansum(scores, 0) / np.isfinite(scores).sum(0)

        trials = len(positives) ** 2 / (1 / positives).sum()  # a rare class's few samples weigh as much as any other's
        return Statistic(average, low=0, high=100, trials=trials)

    def _each_ranking(self) -> Iterator[Ranking]:
        present = np.flatnonzero(self.counts[0]).tolist()
        return map(self.ranking, track(present, len(present), "Ranking"))

    @cached_property
    def _rankings(self) -> list[Ranking]:
        """Sorting the samples only once is what makes hundreds of resamples of a large split affordable."""
        return list(self._each_ranking())


@dataclass(frozen=True)
class SingleClasses(OneAgainstRest):
    """Labels are class numbers, and the scores are softmax probabilities. `likeliest` is of the type `LIKELIEST`."""

    likeliest: np.ndarray

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.likeliest["probability"]).all())

    def weighted_counts(self, weights: np.ndarray) -> np.ndarray:
        guesses = self.likeliest["class"]
        counted = (self.labels, weights), (guesses, weights), (guesses, weights * (guesses == self.labels)[:, None])
        counts = torch.zeros(3, self.class_count, weights.shape[1])
        for sums, (classes, of_samples) in zip(counts, counted, strict=True):
            sums.index_add_(0, torch.tensor(classes), torch.from_numpy(of_samples))
        return counts.double().numpy()

    def ranking(self, number: int) -> Ranking:
        assert self.outputs is not None
        # In float32, every confident prediction would round to 1, and tie with the others in a ranking.
        highest = self.outputs[np.arange(len(self.labels)), self.likeliest["class"]].astype(np.float64)
        scores = np.exp(self.outputs[:, number] - highest) * self.likeliest["probability"]
        return Ranking(scores, (self.labels == number).view(np.int8))


class Tags(OneAgainstRest):
    """Labels are 1, 0 or `UNKNOWN`, [N, classes]. The scores are the logits, which a sigmoid would round into ties."""

    outputs: np.ndarray

    def is_finite(self) -> bool:
        return not np.isnan(self.outputs.max())

    def weighted_counts(self, weights: np.ndarray) -> np.ndarray:
        counts = np.zeros((3, self.class_count, weights.shape[1]))
        for labels, outputs in zip(in_pieces(self.labels), in_pieces(self.outputs), strict=True):
            has, is_said = labels == 1, (outputs > 0) & (labels != UNKNOWN)
            for sums, is_counted in zip(counts, (has, is_said, has & is_said), strict=True):
                sums += is_counted.T.astype(np.float32) @ weights[: len(labels)]
            weights = weights[len(labels) :]
        return counts

    def ranking(self, number: int) -> Ranking:
        return Ranking(self.outputs[:, number].copy(), self.labels[:, number].copy())  # a column's copy is contiguous


def _from_counts(name: str, positive: np.ndarray, predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
    """The score `name`, one of `COUNTED`, of each class. It is from 0 to 1, and NaN for a class without positives."""
    if name == "precision":
        divisor = predicted
    elif name == "f1":
        divisor = (positive + predicted) / 2
    else:  # recall, whose mean over the classes is the balanced accuracy
        divisor = positive
    # A divisor is 0 only where `true` is, and a class that is never predicted then has the precision 0.
    return np.where(positive > 0, true / np.maximum(divisor, 0.5), np.nan)
