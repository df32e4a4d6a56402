"""ROC and precision-recall curves, with a line for each class against the rest."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from dtrain.config.labels import UNKNOWN
from dtrain.runtime import line_charts
from dtrain.tasks.one_against_rest import RANKED, OneAgainstRest, from_counts


def draw_curves(split: OneAgainstRest, names: Sequence[str]) -> dict[str, Image.Image]:
    """The pictures `roc` and `precision_recall`. If the classes are too many, they show those of the lowest F1."""
    counts = split.counts()
    classes = np.flatnonzero(counts[0])
    note = ""
    if len(classes) > line_charts.MOST_LINES:
        note = f": the {line_charts.MOST_LINES} classes of the lowest F1, of {len(classes):,}"
        classes = classes[np.argsort(from_counts("f1", *counts)[classes], kind="stable")[: line_charts.MOST_LINES]]

    roc, precision_recall = [], []
    for number in classes.tolist():
        scores, marks = split.column(number)
        true, false = _counts_at_thresholds(scores[marks != UNKNOWN], marks[marks != UNKNOWN] == 1)
        if not false[-1]:
            continue
        recall = np.append(0, true / true[-1])
        auroc, average_precision = (100 * split.ranked(name, number) for name in RANKED)
        roc.append(line_charts.Line(f"{auroc:.1f} {names[number]}", np.append(0, false / false[-1]), recall))
        # As steps, whose area is the average precision. A straight line between two points would flatter the model.
        steps = np.repeat(recall, 2)[1:-1], np.repeat(true / (true + false), 2)
        precision_recall.append(line_charts.Line(f"{average_precision:.1f} {names[number]}", *steps))
    if not roc:
        return {}
    return {
        "roc": line_charts.draw(roc, f"ROC, with AUROC{note}", "false positive rate", "true positive rate"),
        "precision_recall": line_charts.draw(
            precision_recall, f"Precision and recall, with average precision{note}", "recall", "precision"
        ),
    }


def _counts_at_thresholds(scores: np.ndarray, is_positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The true and the false positives, as the threshold falls past each distinct score."""
    order = np.argsort(-scores)
    ranked = scores[order]
    ends_of_ties = np.flatnonzero(np.append(ranked[1:] != ranked[:-1], True))
    true = np.cumsum(is_positive[order])[ends_of_ties]
    return true, ends_of_ties + 1 - true
