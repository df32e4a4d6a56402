"""Tables and pictures by tag: how many samples have each, and where a multi-label model goes wrong."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dtrain.config.labels import UNKNOWN
from dtrain.runtime import pictures
from dtrain.tasks.base import Analysis, significant_digits
from dtrain.tasks.metrics.of_tags import SCORES, by_class

_MOST_TAGS_LISTED = 200
_MISTAKES_SHOWN = 32


def count_table(labels: Mapping[str, np.ndarray], names: Sequence[str]) -> list[str]:
    """Lines of text: a row for each tag, and for each split its positives and, if there are any, its unknowns."""
    columns = {}
    for split, values in labels.items():
        columns[split] = (values == 1).sum(0)
        if (values == UNKNOWN).any():
            columns[f"{split} unknown"] = (values == UNKNOWN).sum(0)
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
    scores = {name: by_class(name, logits, labels).tolist() for name in SCORES}
    counts = [(labels == value).sum(0).tolist() for value in (1, 0, UNKNOWN)]
    cells = [["" if math.isnan(score) else round(score, 4) for score in column] for column in scores.values()]
    per_class = list(zip(names, *counts, *cells, strict=True))

    # How far each logit lies on the wrong side of 0. A sample is listed once, with its worst class.
    errors = np.select([labels == 1, labels == 0], [-logits, logits], -np.inf)
    largest_errors = errors.max(1)
    worst = [row for row in np.argsort(-largest_errors, kind="stable")[:_MISTAKES_SHOWN] if largest_errors[row] > 0]
    mistakes, captions = [], {}
    for row in map(int, worst):
        number = errors[row].argmax()
        probability = (1 + math.tanh(logits[row, number] / 2)) / 2  # the sigmoid, which cannot overflow this way
        mistakes.append((keys[row], names[number], int(labels[row, number]), significant_digits(probability)))
        captions[row] = f"{'missed' if labels[row, number] else 'false'} {probability:.0%}\n{names[number]}"

    tables: dict[str, list[Sequence[Any]]] = {
        "per_class": [("class", "positive", "negative", "unknown", *scores), *per_class],
        "mistakes": [("key", "class", "true", "probability"), *mistakes],
    }
    scored = [pair for pair in zip(names, scores["average_precision"], strict=True) if not math.isnan(pair[1])]
    return Analysis(tables, {"per_class": pictures.bars(sorted(scored, key=lambda pair: pair[1]))}, captions)
