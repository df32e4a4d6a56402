"""The metrics that `--metric` names for regression, on torchmetrics."""

import math
from collections.abc import Sequence

import torch
import torchmetrics
from torch import Tensor

from dtrain.runtime.logs import log
from dtrain.tasks.metrics.adapter import TorchMetric
from dtrain.tasks.metrics.base import Metric


def build(names: Sequence[str]) -> list[Metric]:
    """The metrics `names`. They add up in float64, so the order of the batches does not show in the result."""
    known = {"rmse": torchmetrics.MeanSquaredError(squared=False), "r2": _R2()}
    return [TorchMetric(name, known[name].set_dtype(torch.float64), prepare=Tensor.double) for name in names]


class _R2(torchmetrics.Metric):
    """The coefficient of determination: 1 less the squared error over the targets' variance.

    torchmetrics' own takes any sum of squares below 1e-4 for zero, which misreads targets on a small scale.
    """

    higher_is_better = True
    squared_error: Tensor
    targets: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("squared_error", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("targets", [], dist_reduce_fx="cat")

    def update(self, outputs: Tensor, targets: Tensor) -> None:
        self.squared_error += (outputs - targets).square().sum()
        self.targets.append(targets.double())

    def compute(self) -> Tensor:
        targets = torch.cat(self.targets)
        if targets.min() == targets.max():
            log.warning("r2 is not defined on a split whose targets are all equal, and is reported as nan.")
            return torch.tensor(math.nan)
        return 1 - self.squared_error / (targets - targets.mean()).square().sum()
