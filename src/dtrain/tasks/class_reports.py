"""Tables and pictures by class: how many samples each has, and where a classifier goes wrong."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dtrain.runtime import pictures
from dtrain.tasks.base import Analysis

_MOST_CLASSES_LISTED = 200
_MISTAKES_SHOWN = 32


def count_table(labels: Mapping[str, np.ndarray], names: Sequence[str]) -> list[str]:
    """Lines of text: a row for each class, and a column for each split of `labels`."""
    counts = [Counter(values.tolist()) for values in labels.values()]
    listed = [number for number in range(len(names)) if any(count[number] for count in counts)]
    lines = []
    if len(listed) > _MOST_CLASSES_LISTED:
        half = _MOST_CLASSES_LISTED // 2
        lines.append(f"The {half} smallest and largest of {len(listed):,} classes:")
        by_size = sorted(listed, key=lambda number: counts[0][number])
        listed = by_size[:half] + by_size[-half:]
    width = max(len(name) for name in ["class", *(names[number] for number in listed)])
    lines.append("class".ljust(width) + "".join(f"{split:>10}" for split in labels))
    for number in listed:
        lines.append(names[number].ljust(width) + "".join(f"{count[number]:>10,}" for count in counts))
    return lines


def analyse(
    keys: Sequence[str], labels: np.ndarray, guesses: np.ndarray, confidences: np.ndarray, names: Sequence[str]
) -> Analysis:
    """Scores by class, the confusion matrix, and the most confident mistakes. Each array has a row a sample."""
    counts = np.bincount(labels, minlength=len(names))
    correct = np.bincount(labels[labels == guesses], minlength=len(names))
    predicted = np.bincount(guesses, minlength=len(names))
    per_class = []
    for number in np.flatnonzero(counts).tolist():
        divisors = max(predicted[number], 1), counts[number], (predicted[number] + counts[number]) / 2
        precision, recall, f1 = (round(100 * correct[number] / divisor, 4) for divisor in divisors)
        per_class.append((names[number], counts[number], correct[number], recall, precision, recall, f1))
    pairs = Counter(zip(labels.tolist(), guesses.tolist(), strict=True))
    confusion = [(names[true], names[guess], count) for (true, guess), count in sorted(pairs.items())]

    wrong = np.flatnonzero(labels != guesses)
    worst = wrong[np.argsort(-confidences[wrong], kind="stable")][:_MISTAKES_SHOWN].tolist()
    mistakes = [(keys[row], names[labels[row]], names[guesses[row]], confidences[row]) for row in worst]
    captions = [f"{true}\nas {guess} {confidence:.0%}" for _, true, guess, confidence in mistakes]

    tables: dict[str, list[Sequence[Any]]] = {
        "per_class": [("class", "count", "correct", "top1", "precision", "recall", "f1"), *per_class],
        "confusion": [("true", "predicted", "count"), *confusion],
        "mistakes": [("key", "true", "predicted", "probability"), *mistakes],
    }
    weakest_first = sorted(((name, top1) for name, _, _, top1, *_ in per_class), key=lambda pair: pair[1])
    drawn = {"per_class": pictures.bars(weakest_first), "confusion": pictures.confusion(labels, guesses, names)}
    return Analysis(tables, drawn, dict(zip(worst, captions, strict=True)))
