"""A torchmetrics object as a metric of dtrain's.

torchmetrics can synchronise by itself, but with a collective for each tensor of its state. A rank that saw no sample
holds other tensors than the rest, or none, and the job then hangs. So the states travel in one gather instead.
"""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torchmetrics
from torch import Tensor, nn
from torchmetrics.classification import MulticlassConfusionMatrix

from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runtime.logs import log
from dtrain.tasks.metrics.base import Metric, as_scores

State = list[dict[str, Any]]  # for each torchmetrics.Metric within the object: its state's tensors, or lists of them


class TorchMetric(Metric):
    """Works on the CPU, on its own copy of `metric`, which is a `torchmetrics.Metric` or `MetricCollection`.

    `prepare` turns the model's outputs into what the metric takes.
    """

    def __init__(self, name: str, metric: nn.Module, prepare: Callable[[Tensor], Tensor]) -> None:
        self.keys = [name]
        self._name = name
        self._metric: Any = copy.deepcopy(metric).cpu()
        self._prepare = prepare
        self._takes_whole_labels = any(type(part).__name__.startswith("Multilabel") for part in metric.modules())
        self._parts = [part for part in self._metric.modules() if isinstance(part, torchmetrics.Metric)]
        for part in self._parts:
            part.distributed_available_fn = lambda: False
        self.higher_is_better = getattr(metric, "higher_is_better", None)
        self._has_samples = False

    def reset(self, split_size: int) -> None:
        self._metric.reset()
        self._has_samples = False

    def update(self, outputs: Tensor, labels: Tensor) -> None:
        labels = labels.cpu().long() if self._takes_whole_labels else labels.cpu()
        self._metric.update(self._prepare(outputs.cpu()), labels)
        self._has_samples = True

    def compute(self, world: World) -> dict[str, float]:
        own_state = [part.metric_state for part in self._parts] if self._has_samples else None
        states = world.gather(own_state)
        scores = {}
        if world.rank == 0:
            self._merge([state for state in states if state is not None])
            scores = {key: value.item() for key, value in self._scores().items()}
        self._metric.reset()
        return world.broadcast(scores)

    def _merge(self, states: list[State]) -> None:
        """Combine the ranks' states by the reductions that the metric itself declared for them."""
        for number, part in enumerate(self._parts):
            reductions: dict[str, Any] = part._reductions
            for name, reduce in reductions.items():
                values = [state[number][name] for state in states]
                if isinstance(values[0], list):
                    setattr(part, name, [item for value in values for item in value])
                elif reduce is torchmetrics.utilities.dim_zero_cat:
                    setattr(part, name, reduce(values))
                else:
                    stacked = torch.stack(values)
                    setattr(part, name, reduce(stacked) if reduce else stacked)

    def _scores(self) -> dict[str, Tensor]:
        with warnings.catch_warnings(action="ignore"):  # of absent classes, and of a rank 0 that saw no sample
            return as_scores(self._metric.compute(), self._name)


class UsersTorchMetric(TorchMetric):
    """As a user's function does, a user's torchmetrics object also gets a `train/` curve."""

    def of_batch(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        self.reset(len(labels))
        try:
            self.update(outputs, labels)
            return self._scores()
        except Exception:  # some refuse a batch that is too small, or not finite
            return {}
        finally:
            self._metric.reset()

    def direction_of(self, key: str) -> bool | None:
        if isinstance(self._metric, torchmetrics.MetricCollection):
            return getattr(dict(self._metric.items()).get(key), "higher_is_better", None)
        return self.higher_is_better

    def try_out(self, outputs: Tensor, labels: Tensor) -> list[str]:
        is_collection = isinstance(self._metric, torchmetrics.MetricCollection)
        reported = self._metric.values() if is_collection else [self._metric]
        if any(type(part) is MulticlassConfusionMatrix for part in reported):  # Cohen's kappa is a subclass
            raise UserError(
                f"The metric {self._name} gives a confusion matrix, and a score must be a number. Leave it out: "
                "`dtrain eval` writes the matrix as confusion.csv."
            )
        try:
            self.update(outputs, labels)
            keys = list(self._scores())
        except UserError:
            raise
        except (ValueError, RuntimeError, IndexError) as error:
            cure = "Build it for this task and this number of classes."
            if outputs.shape[1:] == (2,):
                cure += " Two classes have two outputs, so they take a Multiclass metric with num_classes=2."
            raise UserError(
                f"The metric {self._name} fails on outputs shaped {list(outputs.shape)} and labels shaped "
                f"{list(labels.shape)}: {str(error).rstrip('.')}. {cure}"
            ) from error
        self._warn_of_vectors()
        return keys

    def _warn_of_vectors(self) -> None:
        with warnings.catch_warnings(action="ignore"):
            result = self._metric.compute()
        for key, value in (result if isinstance(result, dict) else {self._name: result}).items():
            if isinstance(value, Tensor) and value.numel() > 1:
                log.warning(
                    f"The metric {key} gives {value.numel()} values, and their mean is reported. For a score of each "
                    "class, wrap it in torchmetrics.ClasswiseWrapper."
                )


def takes_probabilities(metric: nn.Module) -> bool:
    """Whether `metric` is, or holds, one of torchmetrics' own classification metrics.

    Given logits, those decide for each batch whether to apply a softmax, by whether a value lies outside 0 to 1.
    Their result would then depend on how the batches fell.
    """
    return any(type(part).__module__.startswith("torchmetrics.classification") for part in metric.modules())
