"""A torchmetrics object as a metric of dtrain's.

torchmetrics can synchronise by itself, but with a collective for each tensor of its state. A rank that saw no sample
holds other tensors than the rest, or none, and the job then hangs. So the states travel in one gather instead.
"""

import copy
import warnings
from typing import Any

import torch
import torchmetrics
from torch import Tensor, nn

from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.tasks.base import Task
from dtrain.tasks.metrics.arguments import Reading, readings_of
from dtrain.tasks.metrics.base import Metric, as_scores, doubt_about_result

State = list[dict[str, Any]]  # for each torchmetrics.Metric within the object: its state's tensors, or lists of them
_COPIES_ON_RANK_0 = 5  # of a state that grows: its own, as it arrives, unpickled, joined, and sorted


class TorchMetric(Metric):
    """Works on the CPU, on its own copy of `metric`, which is a `torchmetrics.Metric` or `MetricCollection`."""

    def __init__(self, name: str, metric: nn.Module, task: Task) -> None:
        self.keys = [name]
        self._name = name
        self._metric: Any = copy.deepcopy(metric).cpu()
        self._task = task
        self._parts = [part for part in self._metric.modules() if isinstance(part, torchmetrics.Metric)]
        for part in self._parts:
            part.distributed_available_fn = lambda: False
        self._reading = self._choose_reading()
        self.higher_is_better = getattr(metric, "higher_is_better", None)
        self._has_samples = False

    def _choose_reading(self) -> Reading:
        if any(type(part).__module__.startswith("torchmetrics.classification") for part in self._parts):
            # Given logits, those decide for each batch whether to apply a softmax, by whether a value lies outside
            # 0 to 1. Their result would then depend on how the batches fell.
            return Reading(form="probabilities", whole_labels=True)
        is_collection = isinstance(self._metric, torchmetrics.MetricCollection)
        members = self._metric.values() if is_collection else [self._metric]
        first, *others = (readings_of(member.update, self._task)[0][0]._replace(as_arrays=False) for member in members)
        if any(other != first for other in others):
            self.doubt = f"The members of the metric {self._name} take different arguments. Give each by itself."
        return first

    def reset(self, split_size: int) -> None:
        self._metric.reset()
        self._has_samples = False

    def update(self, outputs: Tensor, labels: Tensor) -> None:
        self._metric.update(
            *self._reading.arguments(outputs.to("cpu", copy=True), labels.to("cpu", copy=True), self._task)
        )
        self._has_samples = True

    def compute(self, world: World) -> dict[str, float]:
        own_state = [part.metric_state for part in self._parts] if self._has_samples else None
        states = world.gather(own_state)
        scores = {}
        if world.rank == 0:
            self._merge([state for state in states if state is not None])
            scores = {key: value.item() for key, value in as_scores(self._result(), self._name).items()}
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

    def _result(self) -> Any:
        with warnings.catch_warnings(action="ignore"):  # of absent classes, and of a rank 0 that saw no sample
            return self._metric.compute()

    def of_batch(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        self._metric.reset()
        self.update(outputs, labels)
        return as_scores(self._result(), self._name)

    def direction_of(self, key: str) -> bool | None:
        if isinstance(self._metric, torchmetrics.MetricCollection):
            return getattr(dict(self._metric.items()).get(key), "higher_is_better", None)
        return self.higher_is_better

    def try_out(self, outputs: Tensor, labels: Tensor) -> list[str]:
        try:
            self.update(outputs, labels)
            lists = [state for part in self._parts for state in part.metric_state.values() if isinstance(state, list)]
            self.kept_bytes = sum(getattr(item, "nbytes", 0) for items in lists for item in items) // len(labels)
            result = self._result()
        except (ValueError, RuntimeError, IndexError) as error:
            cure = "Build it for this task and this number of classes."
            if outputs.shape[1:] == (2,):
                cure += " Two classes have two outputs, so they take a Multiclass metric with num_classes=2."
            raise UserError(
                f"The metric {self._name} fails on outputs shaped {list(outputs.shape)} and labels shaped "
                f"{list(labels.shape)}: {str(error).rstrip('.')}. {cure}"
            ) from error
        keys = list(as_scores(result, self._name))
        self.doubt = self.doubt or doubt_about_result(result, self._name)
        self.gathered_bytes = _COPIES_ON_RANK_0 * self.kept_bytes
        return keys
