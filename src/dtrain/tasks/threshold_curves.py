"""ROC and precision-recall curves, with a line for each class against the rest."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from dtrain.runtime import line_charts
from dtrain.tasks.metrics.of_tags import SCORES, counts_at_thresholds
from dtrain.tasks.one_against_rest import OneAgainstRest


def draw_curves(split: OneAgainstRest, names: Sequence[str]) -> dict[str, Image.Image]:
    """The pictures `roc` and `precision_recall`. If the classes are too many, they show those of the lowest F1."""
    positives, known = split.is_positive.sum(1), split.is_known.sum(1)
    classes = np.flatnonzero((positives > 0) & (positives < known))
    if not len(classes):
        return {}
    note = ""
    if len(classes) > line_charts.MOST_LINES:
        note = f": the {line_charts.MOST_LINES} classes of the lowest F1, of {len(classes):,}"
        true = (split.is_positive & split.is_predicted).sum(1)[classes]
        f1 = 2 * true / (positives + split.is_predicted.sum(1))[classes]
        classes = classes[np.argsort(f1, kind="stable")[: line_charts.MOST_LINES]]

    roc, precision_recall = [], []
    for number in classes.tolist():
        is_known = split.is_known[number]
        scores, is_positive = split.scores[number, is_known], split.is_positive[number, is_known]
        true, false = counts_at_thresholds(scores, is_positive)
        recall = np.append(0, true / true[-1])
        auroc, average_precision = (100 * SCORES[name](scores, is_positive) for name in ("auroc", "average_precision"))
        roc.append(line_charts.Line(f"{auroc:.1f} {names[number]}", np.append(0, false / false[-1]), recall))
        # As steps, whose area is the average precision. A straight line between two points would flatter the model.
        steps = np.repeat(recall, 2)[1:-1], np.repeat(true / (true + false), 2)
        precision_recall.append(line_charts.Line(f"{average_precision:.1f} {names[number]}", *steps))
    return {
        "roc": line_charts.draw(roc, f"ROC, with AUROC{note}", "false positive rate", "true positive rate"),
        "precision_recall": line_charts.draw(
            precision_recall, f"Precision and recall, with average precision{note}", "recall", "precision"
        ),
    }
