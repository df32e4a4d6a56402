"""A user's function as a metric: it is called once, with the whole split."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runtime import user_code
from dtrain.runtime.logs import log
from dtrain.tasks.metrics.base import BatchAverage, as_scores

MAX_WHOLE_SPLIT_VALUES = 100_000_000  # samples times outputs: 400 MB, or twice ImageNet's validation set

# What a sound function may raise on anything but its real split. Other errors, such as a NameError, are bugs.
_UNDEFINED_ON_MADE_UP_OUTPUTS = (ValueError, ArithmeticError, LookupError, RuntimeError, AssertionError)


class WholeSplitFunction(BatchAverage):
    """Rank 0 gathers all outputs and labels, in the split's order, and calls `function` on them.

    A split past `MAX_WHOLE_SPLIT_VALUES` might not fit in memory. There the function is averaged over batches.
    """

    higher_is_better = None

    def __init__(self, name: str, function: Callable[[Tensor, Tensor], Any], num_outputs: int) -> None:
        self.keys = [name]
        self._name = name
        self._function = function
        self._num_outputs = num_outputs
        self._warned: set[str] = set()

    def reset(self, split_size: int) -> None:
        super().reset(split_size)
        self._batches: list[tuple[Tensor, Tensor]] = []
        self._fits = split_size * self._num_outputs <= MAX_WHOLE_SPLIT_VALUES
        if not self._fits:
            self._warn_once(
                "size",
                f"The metric {self._name} is averaged over batches, because {split_size:,} samples of "
                f"{self._num_outputs:,} outputs are over the limit of {MAX_WHOLE_SPLIT_VALUES:,} values for one call. "
                "That is exact only for a mean over samples. For any other score, use a torchmetrics object.",
            )

    def update(self, outputs: Tensor, labels: Tensor) -> None:
        if self._fits:
            self._batches.append((outputs.to("cpu", copy=True), labels.to("cpu", copy=True)))
            return
        for key, value in self._call(outputs, labels).items():
            self._averages[key].update(value, len(labels))

    def compute(self, world: World) -> dict[str, float]:
        if not self._fits:
            return super().compute(world)
        batches = [batch for of_rank in world.gather(self._batches) for batch in of_rank]
        self._batches = []
        scores = {}
        if world.rank == 0:
            outputs, labels = (torch.cat(column).to(world.device) for column in zip(*batches, strict=True))
            scores = {key: value.item() for key, value in self._call(outputs, labels).items()}
        return world.broadcast(scores)

    def of_batch(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        try:
            return self._call_quietly(outputs, labels)
        except Exception as error:  # a missing point on a curve is never worth ending a run for
            self._warn_once(
                "batch",
                f"The metric {self._name} fails on a single batch ({type(error).__name__}: {str(error)[:200]}). "
                "Such batches are left out of its train/ curve.",
            )
            return {}

    def try_out(self, outputs: Tensor, labels: Tensor) -> list[str]:
        try:
            keys = list(self._call_quietly(outputs, labels))
        except UserError:
            raise
        except _UNDEFINED_ON_MADE_UP_OUTPUTS as error:
            if self._takes_labels_first():
                raise UserError(self._wrong_order(outputs)) from error
            log.warning(
                f"The metric {self._name} fails on made-up outputs shaped {list(outputs.shape)} "
                f"({type(error).__name__}: {str(error)[:200]}). If it fails on the whole split too, the run will stop."
            )
            return []
        if self._takes_labels_first():  # for a symmetric score, such as the mean absolute error, that does no harm
            log.warning(self._wrong_order(outputs))
        return keys

    def _takes_labels_first(self) -> bool:
        """Whether the function names its arguments as scikit-learn's scores do."""
        with suppress(ValueError):  # some built-in functions do not tell
            return user_code.parameters(self._function)[:1] == ["y_true"]
        return False

    def _wrong_order(self, outputs: Tensor) -> str:
        predictions = "outputs.argmax(1).cpu()" if outputs.ndim == 2 else "outputs.cpu()"
        return (
            f"The metric {self._name} takes y_true first, but dtrain calls it with (outputs, labels). Wrap it, as in "
            f"`def score(outputs, labels): return {self._name}(labels.cpu(), {predictions})`."
        )

    def _call_quietly(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        with warnings.catch_warnings(action="ignore"):  # scikit-learn warns of each batch that lacks a class
            return self._call(outputs.clone(), labels.clone())

    def _call(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return as_scores(self._function(outputs, labels), self._name)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning(message)
