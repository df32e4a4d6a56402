"""Tables and pictures by tag: how many samples have each, and where a multi-label model goes wrong."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dtrain.config.labels import UNKNOWN
from dtrain.runtime import pictures
from dtrain.runtime.selected_rows import in_pieces
from dtrain.tasks.base import Analysis, significant_digits
from dtrain.tasks.one_against_rest import RANKED, Tags, from_counts

SCORES = ("average_precision", "auroc", "precision", "recall", "f1")
_MOST_TAGS_LISTED = 200
_MISTAKES_SHOWN = 32


def count_by_class(labels: np.ndarray, value: int) -> np.ndarray:
    """int64 [classes]: how many samples have this `value` for each class."""
    return sum(((piece == value).sum(0) for piece in in_pieces(labels)), np.zeros(labels.shape[1], np.int64))


def count_table(labels: Mapping[str, np.ndarray], names: Sequence[str]) -> list[str]:
    """Lines of text: a row for each tag, and for each split its positives and, if there are any, its unknowns."""
    columns = {}
    for split, values in labels.items():
        columns[split], unknown = count_by_class(values, 1), count_by_class(values, UNKNOWN)
        if unknown.any():
            columns[f"{split} unknown"] = unknown
    listed, lines = list(range(len(names))), []
    if len(listed) > _MOST_TAGS_LISTED:
        lines.append(f"The {_MOST_TAGS_LISTED} rarest of {len(names):,} tags:")
        listed = np.argsort(next(iter(columns.values())), kind="stable")[:_MOST_TAGS_LISTED].tolist()
    width = max(len(name) for name in ["tag", *(names[number] for number in listed)])
    lines.append("tag".ljust(width) + "".join(f"{title:>15}" for title in columns))
    for number in listed:
        lines.append(names[number].ljust(width) + "".join(f"{counts[number]:>15,}" for counts in columns.values()))
    return lines


def analyse(keys: Sequence[str], labels: np.ndarray, logits: np.ndarray, names: Sequence[str]) -> Analysis:
    """Every score of each class, and the most confident mistakes. `labels` and `logits` are [N, classes]."""
    split = Tags(len(names), labels, logits)
    three_counts = split.counts()
    scores = {}
    for name in SCORES:
        if name in RANKED:
            scores[name] = [100 * split.ranked(name, number) for number in range(len(names))]
        else:
            scores[name] = (100 * from_counts(name, *three_counts)).tolist()
    counts = [count_by_class(labels, value).tolist() for value in (1, 0, UNKNOWN)]
    cells = [["" if math.isnan(score) else round(score, 4) for score in column] for column in scores.values()]
    per_class = list(zip(names, *counts, *cells, strict=True))

    # A sample is listed once, with its worst class.
    largest_errors = np.array([_errors(*pair).max() for pair in zip(logits, labels, strict=True)])
    worst = [row for row in np.argsort(-largest_errors, kind="stable")[:_MISTAKES_SHOWN] if largest_errors[row] > 0]
    mistakes, captions = [], {}
    for row in map(int, worst):
        number = int(_errors(logits[row], labels[row]).argmax())
        probability = (1 + math.tanh(logits[row, number] / 2)) / 2  # the sigmoid, which cannot overflow this way
        mistakes.append((keys[row], names[number], int(labels[row, number]), significant_digits(probability)))
        captions[row] = f"{'missed' if labels[row, number] else 'false'} {probability:.0%}\n{names[number]}"

    tables: dict[str, list[Sequence[Any]]] = {
        "per_class": [("class", "positive", "negative", "unknown", *scores), *per_class],
        "mistakes": [("key", "class", "true", "probability"), *mistakes],
    }
    scored = [pair for pair in zip(names, scores["average_precision"], strict=True) if not math.isnan(pair[1])]
    return Analysis(tables, {"per_class": pictures.bars(sorted(scored, key=lambda pair: pair[1]))}, captions)


def _errors(logits: np.ndarray, label: np.ndarray) -> np.ndarray:
    """How far each of a sample's logits lies on the wrong side of 0."""
    return np.where(label == UNKNOWN, -np.inf, np.where(label == 1, -logits, logits))
