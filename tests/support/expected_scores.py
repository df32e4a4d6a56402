"""What scikit-learn, or arithmetic by hand, makes of a whole split's outputs."""

import math

import numpy as np
from sklearn import metrics as sk


def expected_of_classes(logits, labels):
    """Every built-in score. Macro averages are over the classes that `labels` has."""
    probabilities, labels = logits.double().softmax(1).numpy(), labels.numpy()
    guesses, present = probabilities.argmax(1), np.unique(labels)
    macro = {"labels": present, "average": "macro", "zero_division": 0}
    against_the_rest = [(labels == number, probabilities[:, number]) for number in present]
    every_class = range(logits.shape[1])
    shares = {
        "top1": sk.accuracy_score(labels, guesses),
        "top5": sk.top_k_accuracy_score(labels, probabilities, k=5, labels=every_class),
        "balanced_accuracy": sk.balanced_accuracy_score(labels, guesses),
        "precision": sk.precision_score(labels, guesses, **macro),
        "recall": sk.recall_score(labels, guesses, **macro),
        "f1": sk.f1_score(labels, guesses, **macro),
        "auroc": np.mean([sk.roc_auc_score(*pair) for pair in against_the_rest]),
        "average_precision": np.mean([sk.average_precision_score(*pair) for pair in against_the_rest]),
        "ece": calibration_error(probabilities.max(1), guesses == labels),
    }
    in_percent = {key: 100 * share for key, share in shares.items()}
    return {"count": len(labels), "loss": sk.log_loss(labels, probabilities, labels=every_class), **in_percent}


def expected_of_each_tag(logits, labels):
    """For each score, its value for each class on which it is defined, over the samples for which that is known."""
    scores = {"average_precision": {}, "auroc": {}, "precision": {}, "recall": {}, "f1": {}}
    for number, (column, truth) in enumerate(zip(logits.T, labels.T, strict=True)):
        column, truth = column[truth != -1], truth[truth != -1]
        if truth.any():
            scores["average_precision"][number] = 100 * sk.average_precision_score(truth, column)
            scores["precision"][number] = 100 * sk.precision_score(truth, column > 0, zero_division=0)
            scores["recall"][number] = 100 * sk.recall_score(truth, column > 0)
            scores["f1"][number] = 100 * sk.f1_score(truth, column > 0)
        if truth.any() and not truth.all():
            scores["auroc"][number] = 100 * sk.roc_auc_score(truth, column)
    return scores


def expected_of_tags(logits, labels):
    """Every built-in score of a multi-label run."""
    logits, labels = logits.double().numpy(), labels.numpy()
    means = {key: np.mean(list(values.values())) for key, values in expected_of_each_tag(logits, labels).items()}
    losses = np.logaddexp(0, np.where(labels == 1, -logits, logits))
    return {"count": len(labels), "loss": losses[labels != -1].sum() / labels.size, **means}


def calibration_error(confidences, is_correct):
    """Over 15 equal bins of confidence: the gap between a bin's confidence and its accuracy, weighted by its size."""
    bins = np.array([min(14, math.floor(15 * confidence)) for confidence in confidences])
    error = 0
    for number in set(bins):
        inside = bins == number
        error += inside.mean() * abs(confidences[inside].mean() - is_correct[inside].mean())
    return error


def expected_of_values(outputs, targets):
    """Every built-in score of a run with `--loss mse`."""
    outputs, targets = outputs.double().numpy(), targets.double().numpy()
    return {
        "count": len(targets),
        "loss": sk.mean_squared_error(targets, outputs),
        "mae": sk.mean_absolute_error(targets, outputs),
        "rmse": sk.root_mean_squared_error(targets, outputs),
        "r2": sk.r2_score(targets, outputs),
    }
