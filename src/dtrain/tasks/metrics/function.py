"""A user's function as a metric: it is called once, with the whole split."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from dtrain.distributed.world import World
from dtrain.runtime.logs import log
from dtrain.tasks.base import Task
from dtrain.tasks.metrics.arguments import HOW_TO_NAME, Reading, readings_of
from dtrain.tasks.metrics.base import Metric, as_scores, doubt_about_result
from dtrain.tasks.metrics.whole_split import SplitRows

# What a sound function may raise on anything but its real split. Other errors, such as a NameError, are bugs.
_UNDEFINED_ON_MADE_UP_OUTPUTS = (ValueError, ArithmeticError, LookupError, RuntimeError, AssertionError)
_WRONG_KIND_OF_ARGUMENT = (TypeError, AttributeError)


class UsersFunction(Metric):
    """Rank 0 gathers all outputs and labels, in the split's order, and calls `function` on them."""

    def __init__(self, name: str, function: Callable[[Any, Any], Any], task: Task) -> None:
        self.kept_bytes = task.bytes_of_a_sample()
        self.gathered_bytes = self.kept_bytes + task.example_labels(1).nbytes
        self._name = name
        self._score = function
        self._task = task
        self._reading = Reading()

    def reset(self, split_size: int) -> None:
        self._outputs, self._labels = SplitRows(split_size), SplitRows(split_size)

    def update(self, outputs: Tensor, labels: Tensor) -> None:
        self._outputs.add(outputs.cpu().numpy())
        self._labels.add(self._task.kept_labels(labels))

    def compute(self, world: World) -> dict[str, float]:
        all_outputs, all_labels = self._outputs.gather(world), self._labels.gather(world)
        scores = {}
        if world.rank == 0:
            outputs = torch.as_tensor(all_outputs, device=world.device)
            labels = torch.as_tensor(all_labels, dtype=self._task.label_dtype, device=world.device)
            result = self._score(*self._reading.arguments(outputs, labels, self._task))
            scores = {key: value.item() for key, value in as_scores(result, self._name).items()}
        return world.broadcast(scores)

    def of_batch(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return as_scores(self._call_quietly(self._reading, outputs, labels), self._name)

    def try_out(self, outputs: Tensor, labels: Tensor) -> list[str]:
        """It also settles how the function is called."""
        groups = readings_of(self._score, self._task)
        is_plain = groups in ([[Reading()]], [[Reading(form="probabilities")]], [[Reading(form="predicted classes")]])
        expected_errors: tuple[type[Exception], ...] = _UNDEFINED_ON_MADE_UP_OUTPUTS
        if not is_plain:
            expected_errors += _WRONG_KIND_OF_ARGUMENT
        failures = []
        for group in groups:
            results = {}
            for reading in group:
                try:
                    results[reading] = self._call_quietly(reading, outputs, labels)
                except expected_errors as error:
                    failures.append(f"{reading} ({type(error).__name__}: {str(error)[:200]})")
            if len(results) > 1:
                heeding = {key: value for key, value in results.items() if self._heeds(key, value, outputs, labels)}
                results = heeding or results
            if results:
                return self._settle(results)

        problem = f"The metric {self._name} fails on made-up {failures[0]}, for outputs shaped {list(outputs.shape)}."
        self._reading = groups[0][0]
        if is_plain:
            log.warning(f"{problem} If it fails on the whole split too, the run will stop.")
        else:
            self.doubt = f"{problem} {HOW_TO_NAME}"
        return []

    def _heeds(self, reading: Reading, result: Any, outputs: Tensor, labels: Tensor) -> bool:
        """Whether other outputs change the score. `y_true == y_pred` runs on probabilities too, and is always false."""
        try:
            others = [self._call_quietly(reading, 1.5 * outputs.roll(shift, 0), labels) for shift in (1, 2, 3)]
        except _UNDEFINED_ON_MADE_UP_OUTPUTS:
            return True
        return not all(_agree(as_scores(result, self._name), as_scores(other, self._name)) for other in others)

    def _settle(self, results: Mapping[Reading, Any]) -> list[str]:
        (self._reading, result), *others = results.items()
        scores = as_scores(result, self._name)
        self.doubt = doubt_about_result(result, self._name)
        for reading, other in others:
            if not _agree(scores, as_scores(other, self._name)):
                self.doubt = (
                    f"The metric {self._name} could be a function of {self._reading} or of {reading}, and the two give "
                    f"different scores. {HOW_TO_NAME}"
                )
                break
        if self._reading.form == "probabilities":
            self.gathered_bytes += 16 * self._task.num_outputs  # the outputs in float64, and their probabilities
        return list(scores)

    def _call_quietly(self, reading: Reading, outputs: Tensor, labels: Tensor) -> Any:
        with warnings.catch_warnings(action="ignore"):  # scikit-learn warns of each batch that lacks a class
            return self._score(*reading.arguments(outputs.clone(), labels.clone(), self._task))


def _agree(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> bool:
    if ours.keys() != theirs.keys():
        return False
    return all(torch.isclose(ours[key], theirs[key], rtol=1e-4, equal_nan=True) for key in ours)
