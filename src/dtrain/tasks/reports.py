"""Tables and pictures by class: how many samples each has, and where a model goes wrong."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from dtrain.config.labels import UNKNOWN
from dtrain.runtime import line_charts, pictures
from dtrain.runtime.selected_rows import in_pieces
from dtrain.tasks.base import Analysis, significant_digits
from dtrain.tasks.one_against_rest import RANKED, OneAgainstRest, SingleClasses, Tags

TAG_SCORES = ("average_precision", "auroc", "precision", "recall", "f1")
MISTAKES_SHOWN = 32
_MOST_CLASSES_LISTED = 200


def count_by_class(labels: np.ndarray, value: int) -> np.ndarray:
    """int64 [classes]: how many samples of a table of tags have this `value` for each class."""
    return sum(((piece == value).sum(0) for piece in in_pieces(labels)), np.zeros(labels.shape[1], np.int64))


def count_table(columns: Mapping[str, np.ndarray], names: Sequence[str]) -> list[str]:
    """Lines of text with a row for each class that occurs. `columns` has the classes' counts, by title."""
    counts = np.stack(list(columns.values()), 1)
    listed, lines = np.flatnonzero(counts.any(1)).tolist(), []
    if len(listed) > _MOST_CLASSES_LISTED:
        lines.append(f"The {_MOST_CLASSES_LISTED} rarest of {len(listed):,} classes:")
        listed = sorted(listed, key=lambda number: counts[number, 0])[:_MOST_CLASSES_LISTED]
    width = max(len(name) for name in ["class", *(names[number] for number in listed)])
    lines.append("class".ljust(width) + "".join(f"{title:>15}" for title in columns))
    for number in listed:
        lines.append(names[number].ljust(width) + "".join(f"{count:>15,}" for count in counts[number]))
    return lines


def analyse_classes(keys: Sequence[str], split: SingleClasses, names: Sequence[str]) -> Analysis:
    """Scores by class, the confusion matrix, and the most confident mistakes."""
    labels, guesses, confidences = split.labels, split.likeliest["class"], split.likeliest["probability"]
    counts, _, correct = split.counts
    precision, recall, f1 = (split.by_class(name).round(4) for name in ("precision", "recall", "f1"))
    per_class = [row for row in zip(names, counts, correct, recall, precision, recall, f1, strict=False) if row[1]]
    pairs = Counter(zip(labels.tolist(), guesses.tolist(), strict=True))
    confusion = [(names[true], names[guess], count) for (true, guess), count in sorted(pairs.items())]

    wrong = np.flatnonzero(labels != guesses)
    worst = wrong[np.argsort(-confidences[wrong], kind="stable")][:MISTAKES_SHOWN].tolist()
    mistakes = [
        (keys[row], names[labels[row]], names[guesses[row]], significant_digits(confidences[row])) for row in worst
    ]
    captions = [f"{true}\nas {guess} {confidence:.0%}" for _, true, guess, confidence in mistakes]

    tables: dict[str, list[Sequence[Any]]] = {
        "per_class": [("class", "count", "correct", "top1", "precision", "recall", "f1"), *per_class],
        "confusion": [("true", "predicted", "count"), *confusion],
        "mistakes": [("key", "true", "predicted", "probability"), *mistakes],
    }
    drawn = {"per_class": _weakest_first(names, recall), "confusion": pictures.confusion(labels, guesses, names)}
    return Analysis(tables, drawn, dict(zip(worst, captions, strict=True)))


def analyse_tags(keys: Sequence[str], split: Tags, names: Sequence[str]) -> Analysis:
    """Every score of each class, and the most confident mistakes."""
    labels, logits = split.labels, split.outputs
    scores = {name: split.by_class(name) for name in TAG_SCORES}
    counts = [count_by_class(labels, value).tolist() for value in (1, 0, UNKNOWN)]
    cells = [["" if math.isnan(score) else round(score, 4) for score in column] for column in scores.values()]
    per_class = list(zip(names, *counts, *cells, strict=True))

    # A sample is listed once, with its worst class.
    largest_errors = np.array([_errors(*pair).max() for pair in zip(logits, labels, strict=True)])
    worst = [row for row in np.argsort(-largest_errors, kind="stable")[:MISTAKES_SHOWN] if largest_errors[row] > 0]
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
    return Analysis(tables, {"per_class": _weakest_first(names, scores["average_precision"])}, captions)


def _errors(logits: np.ndarray, label: np.ndarray) -> np.ndarray:
    """How far each of a sample's logits lies on the wrong side of 0."""
    return np.where(label == UNKNOWN, -np.inf, np.where(label == 1, -logits, logits))


def _weakest_first(names: Sequence[str], scores: np.ndarray) -> Image.Image:
    order = np.argsort(scores, kind="stable")
    return pictures.bars([(names[number], scores[number]) for number in order if not np.isnan(scores[number])])


def draw_curves(split: OneAgainstRest, names: Sequence[str]) -> dict[str, Image.Image]:
    """The pictures `roc` and `precision_recall`. If the classes are too many, they show those of the lowest F1."""
    classes = np.flatnonzero(split.counts[0])
    note = ""
    if len(classes) > line_charts.MOST_LINES:
        note = f": the {line_charts.MOST_LINES} classes of the lowest F1, of {len(classes):,}"
        classes = np.argsort(split.by_class("f1"), kind="stable")[: line_charts.MOST_LINES]

    roc, precision_recall = [], []
    everyone = split.ones.sum(0, dtype=np.float64)
    for number in classes.tolist():
        ranking = split.ranking(number)
        auroc, average_precision = (100 * ranking.score(name, split.ones, everyone)[0] for name in RANKED)
        if math.isnan(auroc):
            continue
        positives, false, tied, unknown = (sums[..., 0] for sums in ranking.at_thresholds(split.ones))
        true = positives.cumsum()
        # Each threshold gives two points: just before its samples count, and just after.
        recall = np.stack([true - positives, true], 1).ravel() / true[-1]
        false_rate = np.stack([false - tied, false], 1).ravel() / (everyone - unknown - true[-1])
        roc.append(line_charts.Line(f"{auroc:.1f} {names[number]}", np.r_[0, false_rate, 1], np.r_[0, recall, 1]))
        # As steps, whose area is the average precision. A straight line between two points would flatter the model.
        precision = np.repeat(true / (true + false), 2)
        precision_recall.append(line_charts.Line(f"{average_precision:.1f} {names[number]}", recall, precision))
    if not roc:
        return {}
    return {
        "roc": line_charts.draw(roc, f"ROC, with AUROC{note}", "false positive rate", "true positive rate"),
        "precision_recall": line_charts.draw(
            precision_recall, f"Precision and recall, with average precision{note}", "recall", "precision"
        ),
    }
