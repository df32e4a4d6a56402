"""One float target for each sample, or several."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dtrain.config import DataConfig, OptimConfig
from dtrain.config.sections import DEFAULT_TEMPERATURE
from dtrain.errors import UserError, abbreviate
from dtrain.tasks.base import Analysis, LabelledData, Loss, Losses, Task, significant_digits
from dtrain.tasks.metrics.base import Metric, SampleMean
from dtrain.tasks.reports import MISTAKES_SHOWN
from dtrain.tasks.resampling import Statistic, weighted_means

_LOSSES: dict[str, Loss] = {"huber": F.huber_loss, "l1": F.l1_loss, "mse": F.mse_loss}
_MOST_TARGETS_SHOWN = 10


class Regression(Task):
    """Labels, targets and outputs are all float32 [N], or [N, K] with K targets. `class_names` then names those."""

    name = "regression"
    label_dtype = torch.float32
    loss_names = tuple(_LOSSES)
    default_best_by = "mae"
    metric_names = ("rmse", "r2")

    def __init__(self, num_outputs: int, class_names: Sequence[str] = ()) -> None:
        super().__init__(num_outputs, class_names)
        self._label_shape = (num_outputs,) if num_outputs > 1 else ()
        self._target_names = self.class_names or [str(number) for number in range(num_outputs)]

    @classmethod
    def for_data(cls, config: DataConfig, data: LabelledData, class_list: Sequence[str]) -> Self:
        shape = data.label_shape()
        if shape:
            return cls(len(class_list) or shape[0], class_list)
        if data.classes:
            raise UserError(f"--task regression needs numbers as labels, but {data.name} has named classes.")
        return cls(num_outputs=1)

    def describe(self) -> str:
        return f"regression, {self.num_outputs:,} targets" if self._label_shape else "regression"

    def find_bad_label(self, labels: np.ndarray) -> tuple[int, str] | None:
        if len(labels) and labels.shape[1:] != self._label_shape:
            return 0, (
                f"has a label of {labels[0].size} value(s), but the model has {self.num_outputs} output(s). "
                "Give every split the same targets, with --label-field."
            )
        return None

    def example_labels(self, count: int) -> Tensor:
        return torch.linspace(0.5, 1.5, count * self.num_outputs).view(count, *self._label_shape)

    def readable_label(self, label: Any) -> float | str:
        if self._label_shape:
            return " ".join(str(_readable(value)) for value in label)
        return _readable(label)

    def summarize_labels(self, labels: np.ndarray | None) -> str:
        if labels is None or not self._label_shape:
            return super().summarize_labels(labels)
        ranges = [
            f"{name} ({values.min():g} to {values.max():g})"
            for name, values in zip(self._target_names, labels.T, strict=True)
        ]
        return f"targets: {abbreviate(ranges, most=_MOST_TARGETS_SHOWN)}"

    def outputs_from(self, logits: Tensor) -> Tensor:
        # Against [N] targets, [N, 1] outputs would broadcast to [N, N] and give a plausible, wrong loss.
        return logits.float().reshape(len(logits), *self._label_shape)

    def losses(self, name: str, config: OptimConfig, train_data: LabelledData | None) -> Losses:
        return Losses(train=_LOSSES[name], evaluation=_LOSSES[name])

    def distillation_loss(self, label_loss: Loss, temperature: float) -> Loss:
        """The teacher's values are simply further targets."""
        if temperature != DEFAULT_TEMPERATURE:
            raise UserError("--temperature softens probabilities, and a regression has none. Leave it out.")
        return label_loss

    def default_metrics(self, topk: Sequence[int]) -> list[Metric]:
        return [SampleMean("mae", F.l1_loss, higher_is_better=False)]

    def why_undefined(self, key: str, labels: np.ndarray) -> str:
        return "whose targets are all equal" if key == "r2" and not np.ptp(labels, 0).all() else ""

    def trivial_scores(self, labels: np.ndarray) -> tuple[str, dict[str, float]]:
        mae = np.abs(labels - np.median(labels, 0)).mean()
        return "always giving the same value", {"mae": mae, "rmse": labels.std(0).mean(), "r2": 0}

    def statistic(
        self, key: str, labels: np.ndarray, outputs: np.ndarray | None, likeliest: np.ndarray | None
    ) -> Statistic | None:
        """With several targets, each is scored by itself and the scores are averaged, as in scikit-learn."""
        if outputs is None:
            return None
        targets = labels.reshape(len(labels), -1).astype(np.float64)
        squared_errors = np.square(outputs.reshape(targets.shape) - targets)
        centred = targets - targets.mean(0)

        def r2(weights: np.ndarray) -> np.ndarray:
            variances = weighted_means(centred**2, weights) - weighted_means(centred, weights) ** 2
            variances[variances <= 1e-12 * targets.var(0)[:, None]] = math.nan  # the drawn targets are all equal
            return (1 - weighted_means(squared_errors, weights) / variances).mean(0)

        rmse = Statistic(lambda weights: np.sqrt(weighted_means(squared_errors, weights)).mean(0), low=0)
        return {"rmse": rmse, "r2": Statistic(r2, high=1)}.get(key)

    def predictions(self, outputs: Tensor, top: int) -> list[Any]:
        if self._label_shape:
            return [[significant_digits(value) for value in row] for row in outputs.tolist()]
        return [significant_digits(value) for value in outputs.tolist()]

    def prediction_record(self, prediction: Any) -> dict[str, Any]:
        if self._label_shape:
            return {"values": dict(zip(self._target_names, prediction, strict=True))}
        return {"value": prediction}

    def prediction_row(self, prediction: Any) -> dict[str, Any]:
        if self._label_shape:
            return {f"value_{name}": value for name, value in zip(self._target_names, prediction, strict=True)}
        return {"value": prediction}

    def analyse(
        self, keys: Sequence[str], labels: np.ndarray, outputs: np.ndarray | None, likeliest: np.ndarray | None
    ) -> Analysis:
        """The largest errors. With several targets, also each one's own scores, as their units may differ."""
        assert outputs is not None
        errors = self.label_doubts(torch.from_numpy(outputs), labels)
        worst = [row for row in np.argsort(-errors, kind="stable")[:MISTAKES_SHOWN].tolist() if errors[row] > 0]
        mistakes = [(keys[row], *(self.readable_label(of[row].tolist()) for of in (labels, outputs))) for row in worst]
        captions = {row: f"{_brief(labels[row])}\nas {_brief(outputs[row])}" for row in worst}
        tables: dict[str, list[Sequence[Any]]] = {"mistakes": [("key", "true", "predicted"), *mistakes]}
        if self._label_shape:
            tables["per_target"] = self._per_target(labels, outputs)
        return Analysis(tables, mistakes=captions)

    def _per_target(self, labels: np.ndarray, outputs: np.ndarray) -> list[Sequence[Any]]:
        rows: list[Sequence[Any]] = [("target", "mae", "rmse", "r2")]
        differences = outputs.astype(np.float64) - labels
        for name, targets, errors in zip(self._target_names, labels.T, differences.T, strict=True):
            squared_error = np.square(errors).mean()
            r2 = 1 - squared_error / targets.var() if np.ptp(targets) else math.nan
            rows.append((name, *map(significant_digits, (abs(errors).mean(), math.sqrt(squared_error), r2))))
        return rows


def _brief(values: np.ndarray) -> str:
    return " ".join(f"{value:.4g}" for value in np.atleast_1d(values))


def _readable(value: float) -> float:
    return round(value, 6) if abs(value) >= 0.1 else significant_digits(value)
