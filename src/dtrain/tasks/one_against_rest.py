"""Samples seen as one yes-or-no question for each class, which suits single classes and tags alike.

There are two kinds of score. Precision, recall and F1 come from three counts a class. AUROC and average precision rank
the samples, class by class. Neither builds anything as large as the outputs.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dtrain.config.labels import UNKNOWN

COUNTED = ("balanced_accuracy", "precision", "recall", "f1")
RANKED = ("auroc", "average_precision")
LIKELIEST = np.dtype([("class", np.int64), ("probability", np.float64)])


@dataclass(frozen=True)
class OneAgainstRest(ABC):
    """A batch or a split. Its `outputs`, float32 [N, classes], are None where they were not kept."""

    class_count: int
    labels: np.ndarray
    outputs: np.ndarray | None

    @abstractmethod
    def is_finite(self) -> bool:
        """Whether the outputs can be scored at all."""

    @abstractmethod
    def counts(self) -> np.ndarray:
        """int64 [3, classes]: how many samples have the class, are said to have it, and both."""

    @abstractmethod
    def members(self) -> Iterator[np.ndarray]:
        """For each of the three rows of `counts`, the samples that it counts, class after class."""

    @abstractmethod
    def columns(self, classes: slice) -> tuple[np.ndarray, np.ndarray]:
        """Two arrays [N, these classes]: scores, which are higher where a class is likelier; and 1, 0 or `UNKNOWN`."""

    def column(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        scores, marks = self.columns(slice(number, number + 1))
        return np.ascontiguousarray(scores[:, 0]), np.ascontiguousarray(marks[:, 0])

    def ranked(self, name: str, number: int) -> float:
        """The score `name`, one of `RANKED`, of one class."""
        scores, marks = self.column(number)
        positives = scores[marks == 1]
        return from_rivals(name, positives, count_rivals(positives, scores[marks == 0]))


@dataclass(frozen=True)
class SingleClasses(OneAgainstRest):
    """Labels are class numbers, and the scores are softmax probabilities. `likeliest` is of the type `LIKELIEST`."""

    likeliest: np.ndarray

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.likeliest["probability"]).all())

    def counts(self) -> np.ndarray:
        guesses = self.likeliest["class"]
        counted = self.labels, guesses, guesses[guesses == self.labels]
        return np.stack([np.bincount(classes, minlength=self.class_count) for classes in counted])

    def members(self) -> Iterator[np.ndarray]:
        guesses, by_label = self.likeliest["class"], np.argsort(self.labels)
        yield from (by_label, np.argsort(guesses), by_label[(guesses == self.labels)[by_label]])

    def columns(self, classes: slice) -> tuple[np.ndarray, np.ndarray]:
        assert self.outputs is not None
        # In float32, every confident prediction would round to 1, and tie with the others in a ranking.
        highest = self.outputs[np.arange(len(self.labels)), self.likeliest["class"]].astype(np.float64)
        scores = np.exp(self.outputs[:, classes] - highest[:, None]) * self.likeliest["probability"][:, None]
        return scores, (self.labels[:, None] == np.arange(*classes.indices(self.class_count))).view(np.int8)


class Tags(OneAgainstRest):
    """Labels are 1, 0 or `UNKNOWN`, [N, classes]. The scores are the logits, which a sigmoid would round into ties."""

    outputs: np.ndarray

    def is_finite(self) -> bool:
        return not np.isnan(self.outputs.max())

    def _mask(self, kind: int) -> np.ndarray:
        if kind == 0:
            return self.labels == 1
        return (self.outputs > 0) & (self.labels != UNKNOWN if kind == 1 else self.labels == 1)

    def counts(self) -> np.ndarray:
        return np.stack([self._mask(kind).sum(0) for kind in range(3)])

    def members(self) -> Iterator[np.ndarray]:
        for kind in range(3):
            yield np.concatenate([np.flatnonzero(column).astype(np.int32) for column in self._mask(kind).T])

    def columns(self, classes: slice) -> tuple[np.ndarray, np.ndarray]:
        return self.outputs[:, classes], self.labels[:, classes]


def from_counts(name: str, positive: np.ndarray, predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
    """The score `name`, one of `COUNTED`, of each class. It is from 0 to 1, and NaN for a class without positives."""
    if name == "precision":
        divisor = predicted
    elif name == "f1":
        divisor = (positive + predicted) / 2
    else:  # recall, whose mean over the classes is the balanced accuracy
        divisor = positive
    # A divisor is 0 only where `true` is, and a class that is never predicted then has the precision 0.
    return np.where(positive > 0, true / np.maximum(divisor, 0.5), np.nan)


def count_rivals(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """From the scores of one class's positives and negatives, the counts that its ranking comes down to.

    Returns:
        int64 [2 * positives + 1]: for each positive, the negatives above it; then for each, those above it or tied with
        it; and last all the negatives. These add up, so each rank can count among its own negatives.
    """
    ascending = np.sort(negatives)
    not_above, below = np.searchsorted(ascending, positives, "right"), np.searchsorted(ascending, positives, "left")
    return len(negatives) - np.concatenate([not_above, below, [0]])


def from_rivals(name: str, positives: np.ndarray, rivals: np.ndarray) -> float:
    """The score `name`, one of `RANKED`, from 0 to 1. It is NaN without positives, and AUROC without negatives too."""
    (above, level), negatives = rivals[:-1].reshape(2, -1), rivals[-1]
    if not len(positives) or (name == "auroc" and not negatives):
        return math.nan
    if name == "auroc":
        return float(1 - (above + level).mean() / 2 / negatives)  # a tie counts half
    true = len(positives) - np.searchsorted(np.sort(positives), positives, "left")
    return float((true / (true + level)).mean())
