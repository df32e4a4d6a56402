"""One float target for each sample."""

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from dtrain.config import DataConfig, OptimConfig
from dtrain.errors import UserError
from dtrain.tasks.base import LabelledData, Loss, Losses, Task, significant_digits
from dtrain.tasks.metrics.base import Metric, SampleMean

_LOSSES: dict[str, Loss] = {"huber": F.huber_loss, "l1": F.l1_loss, "mse": F.mse_loss}


class Regression(Task):
    """Labels, targets and outputs are all float32 [N]."""

    name = "regression"
    label_dtype = torch.float32
    loss_names = tuple(_LOSSES)
    default_best_by = "mae"
    metric_names = ("rmse", "r2")

    @classmethod
    def suits(cls, config: DataConfig, data: LabelledData) -> bool:
        if data.classes or config.classes or config.num_classes:
            return False
        return data.labels.ndim == 1 and data.labels.dtype.kind == "f"

    @classmethod
    def for_data(cls, config: DataConfig, data: LabelledData, class_list: Sequence[str]) -> Self:
        if data.classes:
            raise UserError(f"--task regression needs numbers as labels, but {data.name} has named classes.")
        return cls(num_outputs=1)

    def example_labels(self, count: int) -> Tensor:
        return torch.linspace(0.5, 1.5, count)

    def readable_label(self, label: Any) -> float:
        return round(label, 6) if abs(label) >= 0.1 else significant_digits(label)

    def outputs_from(self, logits: Tensor) -> Tensor:
        # Against [N] targets, [N, 1] outputs would broadcast to [N, N] and give a plausible, wrong loss.
        return logits.float().reshape(len(logits))

    def losses(self, name: str, config: OptimConfig, train_data: LabelledData | None) -> Losses:
        return Losses(train=_LOSSES[name], evaluation=_LOSSES[name])

    def default_metrics(self, topk: Sequence[int]) -> list[Metric]:
        return [SampleMean("mae", F.l1_loss, higher_is_better=False)]

    def named_metrics(self, names: Sequence[str]) -> list[Metric]:
        from dtrain.tasks.metrics.of_values import build  # imports torchmetrics, which takes seconds

        return build(names)

    def predictions(self, outputs: Tensor, top: int) -> list[float]:
        return [significant_digits(value) for value in outputs.tolist()]
