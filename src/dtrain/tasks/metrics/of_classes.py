"""The metrics that `--metric` names for single-label classification, in percent, on torchmetrics.

To add one, give it a row in `_PER_CLASS` or a branch in `build`, and a name in `Classification.metric_names`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torchmetrics
from torch import Tensor
from torchmetrics import classification

from dtrain.distributed.world import World
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import log
from dtrain.tasks.metrics.accuracy import ECE_BINS
from dtrain.tasks.metrics.adapter import TorchMetric
from dtrain.tasks.metrics.base import Metric

# Each gives a value for each class against the rest. Balanced accuracy is another name for macro recall.
_PER_CLASS: dict[str, Callable[..., torchmetrics.Metric]] = {
    "balanced_accuracy": classification.MulticlassRecall,
    "precision": classification.MulticlassPrecision,
    "recall": classification.MulticlassRecall,
    "f1": classification.MulticlassF1Score,
    "auroc": classification.MulticlassAUROC,
    "average_precision": classification.MulticlassAveragePrecision,
}


def build(names: Sequence[str], class_names: Sequence[str], softmax: Callable[[Tensor], Tensor]) -> list[Metric]:
    """The metrics `names`, for a head with these classes."""
    if len(class_names) < 2:
        raise UserError(f"--metric {names[0]} needs at least two classes, and the data has one. Leave it out.")
    adapt = partial(TorchMetric, prepare=softmax)
    metrics: list[Metric] = []
    for name in names:
        if name == "ece":
            metrics.append(adapt(name, _CalibrationError()))
        else:
            per_class = _PER_CLASS[name](num_classes=len(class_names), average=None, validate_args=False)
            fewest_classes = 2 if name == "auroc" else 1  # a ROC curve needs negatives too
            metrics.append(adapt(name, _MacroAverage(per_class, len(class_names), fewest_classes)))
    averaged = [name for name in names if name in _PER_CLASS]
    if averaged:
        metrics.append(_AbsentClasses(class_names, averaged))
    return metrics


class _MacroAverage(torchmetrics.Metric):
    """The mean of a per-class metric over the classes that the split has.

    torchmetrics' own macro averages differ from one another in how they treat a class without samples.
    """

    higher_is_better = True
    support: Tensor  # the samples of each class
    not_finite: Tensor

    def __init__(self, per_class: torchmetrics.Metric, num_classes: int, fewest_classes: int) -> None:
        super().__init__()
        self.per_class = per_class
        self._fewest_classes = fewest_classes
        self.add_state("support", torch.zeros(num_classes, dtype=torch.int64), dist_reduce_fx="sum")
        self.add_state("not_finite", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, probabilities: Tensor, labels: Tensor) -> None:
        self.per_class.update(probabilities, labels)
        self.support += labels.bincount(minlength=len(self.support))
        self.not_finite += probabilities.isnan().sum()

    def compute(self) -> Tensor:
        present = self.support > 0
        if self.not_finite or present.sum() < self._fewest_classes:
            return torch.tensor(math.nan)
        return 100 * self.per_class.compute().double()[present].mean()

    def reset(self) -> None:
        super().reset()
        self.per_class.reset()


class _CalibrationError(classification.BinaryCalibrationError):
    """Expected calibration error: the gap between confidence and accuracy, averaged over equal bins of confidence.

    torchmetrics' multi-class form sums in float32, which loses most of a small gap over a large split.
    """

    def __init__(self) -> None:
        super().__init__(n_bins=ECE_BINS, validate_args=False)

    def update(self, probabilities: Tensor, labels: Tensor) -> None:
        confidences, guesses = probabilities.max(1)
        # A confidence of exactly 1 belongs in the last bin, and torchmetrics would give it one of its own.
        super().update(confidences.clamp(max=math.nextafter(1, 0)), guesses == labels)

    def compute(self) -> Tensor:
        if torchmetrics.utilities.dim_zero_cat(self.confidences).isnan().any():
            return torch.tensor(math.nan)
        return 100 * super().compute()


class _AbsentClasses(Metric):
    """Has no score. It names the classes that the macro averages leave out."""

    higher_is_better = None

    def __init__(self, class_names: Sequence[str], averaged: Sequence[str]) -> None:
        self.keys = []
        self._class_names = class_names
        self._averaged = averaged
        self._already_named: list[list[str]] = []

    def reset(self, split_size: int) -> None:
        self._present = torch.zeros(len(self._class_names), dtype=torch.int64)

    def update(self, outputs: Tensor, labels: Tensor) -> None:
        self._present[labels.cpu()] = 1

    def compute(self, world: World) -> dict[str, float]:
        present = world.all_reduce_max(*self._present.tolist())
        absent = [name for name, is_present in zip(self._class_names, present, strict=True) if not is_present]
        if absent and absent not in self._already_named:
            self._already_named.append(absent)
            log.warning(
                f"This split has no sample of {abbreviate(absent, 20)}, so {', '.join(self._averaged)} "
                f"cover only the other {sum(present)} of the {len(present)} classes."
            )
            if sum(present) == 1 and "auroc" in self._averaged:
                log.warning("auroc is not defined on a split with a single class, and is reported as nan.")
        return {}
