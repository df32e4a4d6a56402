"""Which arguments a user's metric takes, by the names of its parameters.

dtrain's own order is `(outputs, labels)`, and torchmetrics' `(preds, target)` is the same. scikit-learn puts `y_true`
first, takes arrays, and means classes by `y_pred` and probabilities by `y_score`. Some names leave several readings
open: Keras means probabilities by `y_pred`. The metric is then tried with each.
"""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from dtrain.tasks.base import Task

Form = Literal["outputs", "probabilities", "predicted classes"]

_LABEL_WORDS = {"label", "labels", "target", "targets", "gt", "actual", "references"}
_PLAIN_WORDS = {"output", "outputs", "out", "logit", "logits", "input", "inputs", "score", "scores", "o"}
_PROBABILITY_WORDS = {"prob", "probs", "proba", "probas", "probability", "probabilities"}
_CLASS_WORDS = {"guess", "guesses"}
_VAGUE_WORDS = {"pred", "preds", "predicted", "prediction", "predictions", "hat", "yhat"}
_MODEL_WORDS = _PLAIN_WORDS | _PROBABILITY_WORDS | _CLASS_WORDS | _VAGUE_WORDS

HOW_TO_NAME = "Write a function of (outputs, labels), (probabilities, labels) or (guesses, labels)."


class Reading(NamedTuple):
    """One way to call a metric. The default is dtrain's own."""

    labels_first: bool = False
    form: Form = "outputs"
    as_arrays: bool = False
    whole_labels: bool = False

    def arguments(self, outputs: Tensor, labels: Tensor, task: Task) -> list[Any]:
        if self.form == "probabilities":
            outputs = task.probabilities(outputs)
            if self.as_arrays and labels.ndim == 1 and outputs.shape[1:] == (2,):
                outputs = outputs[:, 1]  # scikit-learn takes two classes as the probability of the second
        elif self.form == "predicted classes":
            outputs = task.guesses(outputs)
        if self.whole_labels:
            labels = labels.long()
        pair = [labels, outputs] if self.labels_first else [outputs, labels]
        return [tensor.detach().cpu().numpy() for tensor in pair] if self.as_arrays else pair

    def __str__(self) -> str:
        return f"(labels, {self.form})" if self.labels_first else f"({self.form}, labels)"


def readings_of(function: Callable[..., Any], task: Task) -> list[list[Reading]]:
    """The ways in which `function` may be meant, in groups.

    Those of one group are equally likely. A later group counts only if the function fails with all earlier ones.
    """
    origin = function.func if isinstance(function, partial) else function
    module = str(getattr(origin, "__module__", ""))
    if module.startswith("torchmetrics.functional.classification"):
        # Given logits, those decide whether to apply a softmax by whether a value lies outside 0 to 1.
        return [[Reading(form="probabilities", whole_labels=True)]]

    names = _parameter_names(function)
    if names == ["y1", "y2"] and module.startswith("sklearn"):  # Cohen's kappa
        names = ["y_true", "y_pred"]
    if len(names) < 2:
        return [[Reading()]]
    first, second = map(_leaning, names)
    if first == second:  # the names do not tell
        return [[Reading(), Reading(labels_first=True)]]
    labels_first = first > second
    said, truth = names[::-1] if labels_first else names
    words = set(said.split("_"))

    forms: list[list[Form]] = [["outputs"]]
    if words & _PROBABILITY_WORDS or said in ("y_score", "y_scores"):
        forms = [["probabilities"]]
    elif words & _CLASS_WORDS:
        forms = [["predicted classes"]]
    elif words & _VAGUE_WORDS and labels_first:
        forms = [["predicted classes", "probabilities", "outputs"]]
    elif words & _VAGUE_WORDS:
        # A function of class numbers fails on logits, which have another shape. One of tags need not.
        forms = (
            [["outputs", "predicted classes"]] if task.label_form == "tags" else [["outputs"], ["predicted classes"]]
        )
    as_arrays = [False]
    if truth == "y_true":
        as_arrays = [labels_first, not labels_first]
    return [[Reading(labels_first, form, arrays) for form in group] for arrays, group in product(as_arrays, forms)]


def _parameter_names(function: Callable[..., Any]) -> list[str]:
    """Of the first two parameters, as far as they have names."""
    try:
        parameters = inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
    except ValueError:  # some built-in functions do not tell
        return []
    return [name.lower() for name, kind in parameters.items() if kind.kind <= kind.POSITIONAL_OR_KEYWORD][:2]


def _leaning(name: str) -> int:
    """Above 0 for a name of the labels, and below 0 for a name of what the model says."""
    words = set(name.split("_"))
    if words & {"true", "truth"}:
        return 2
    if words & _MODEL_WORDS:
        return -1
    return 1 if words & _LABEL_WORDS else 0
