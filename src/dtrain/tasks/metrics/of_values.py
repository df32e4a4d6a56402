"""The metrics that `--metric` names for regression, on torchmetrics."""

import math
from collections.abc import Sequence

import torch
import torchmetrics
from torch import Tensor

from dtrain.runtime.logs import log
from dtrain.tasks.metrics.adapter import TorchMetric
from dtrain.tasks.metrics.base import Metric


def build(names: Sequence[str], num_outputs: int) -> list[Metric]:
    """The metrics `names`. They add up in float64, so the order of the batches does not show in the result.

    With several outputs, each is scored by itself and the scores are averaged, as in scikit-learn.
    """
    known = {"rmse": torchmetrics.MeanSquaredError(squared=False, num_outputs=num_outputs), "r2": _R2(num_outputs)}
    return [TorchMetric(name, known[name].set_dtype(torch.float64), prepare=Tensor.double) for name in names]


class _R2(torchmetrics.Metric):
    """The coefficient of determination: 1 less the squared error over the targets' variance.

    torchmetrics' own takes any sum of squares below 1e-4 for zero, which misreads targets on a small scale.
    """

    higher_is_better = True
    squared_error: Tensor
    targets: list[Tensor]

    def __init__(self, num_outputs: int) -> None:
        super().__init__()
        self.add_state("squared_error", torch.zeros(num_outputs), dist_reduce_fx="sum")
        self.add_state("targets", [], dist_reduce_fx="cat")

    def update(self, outputs: Tensor, targets: Tensor) -> None:
        self.squared_error += (outputs - targets).square().sum(0)
        self.targets.append(targets.double())

    def compute(self) -> Tensor:
        targets = torch.cat(self.targets)
        if (targets.amin(0) == targets.amax(0)).any():
            log.warning("r2 is not defined on a split whose targets are all equal, and is reported as nan.")
            return torch.tensor(math.nan)
        return 1 - self.squared_error / (targets - targets.mean(0)).square().sum(0)
