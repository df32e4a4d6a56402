"""The train step: the loss of one micro-batch, given the model and the batch.

A user's own step has the same form as the default one here. The engine does the rest: autocast, the backward pass,
accumulation and the all-reduce.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dtrain.distributed.launch import autocast
from dtrain.errors import UserError
from dtrain.models.head_and_stem import logits_of
from dtrain.tasks.base import Loss, Task


@dataclass(frozen=True)
class TrainBatch:
    """One micro-batch, as a train step gets it. The tensors are on the device.

    Attributes:
        images: float32 [N, C, H, W], augmented, normalised and mixed.
        labels: Each sample's own label, before mixing: int64 [N] for classes, float32 [N] or [N, K] otherwise.
        targets: What the loss should compare with. They are the labels, or under Mixup and CutMix their blend,
            which for classes is float32 [N, classes]. `torch.nn.functional.cross_entropy` takes both forms.
        step: The optimizer steps done before this one, so the first is 0.
    """

    images: Tensor
    labels: Tensor
    targets: Tensor
    step: int
    _indices: np.ndarray = field(repr=False)
    _key_of: Callable[[int], str] = field(repr=False)

    @cached_property
    def keys(self) -> list[str]:
        """Each sample's name in the data set, such as its path."""
        return _keys(self._key_of, self._indices)

    def rows(self, rows: range) -> "TrainBatch":
        """A consecutive part of this batch."""
        part = slice(rows.start, rows.stop)
        return replace(
            self,
            images=self.images[part],
            labels=self.labels[part],
            targets=self.targets[part],
            _indices=self._indices[part],
        )


@torch.compiler.disable
def _keys(key_of: Callable[[int], str], indices: np.ndarray) -> list[str]:
    return [key_of(index) for index in indices.tolist()]


TrainStep = Callable[[nn.Module, TrainBatch], Mapping[str, Any]]


def auxiliary_weight(count: int) -> float:
    """The weight of each of `count` auxiliary heads: Inception's for its one, and GoogLeNet's for its two."""
    return 0.4 if count == 1 else 0.3


def default_train_step(task: Task, loss_function: Loss) -> TrainStep:
    """The step of a run that brings none of its own. The trial has checked that further outputs are auxiliary heads."""

    def train_step(model: nn.Module, batch: TrainBatch) -> dict[str, Tensor]:
        logits, auxiliary = logits_of(model(batch.images))
        with autocast(logits.device, torch.float32):  # the loss is cheap, and deserves float32
            loss = loss_function(task.outputs_from(logits), batch.targets)
            if not auxiliary:
                return {"loss": loss, "logits": logits}
            weight = auxiliary_weight(len(auxiliary))
            extra = torch.stack([weight * loss_function(task.outputs_from(x), batch.targets) for x in auxiliary]).sum()
        # The heads are trained, but train/loss leaves them out so that it compares with val/loss.
        return {"loss": loss + _gradient_only(extra), "logits": logits, "auxiliary_loss": extra}

    return train_step


def _gradient_only(term: Tensor) -> Tensor:
    """A tensor with the value 0 and the gradient of `term`. In a sum, it changes the backward pass alone."""
    return term - term.detach()


class StepOutput(NamedTuple):
    """What a train step returned. Only `loss` carries a gradient."""

    loss: Tensor  # a float32 scalar
    logits: Tensor | None
    scalars: dict[str, Tensor]  # to be logged as train/NAME


def checked_output(returned: Any) -> StepOutput:
    """A train step's result in one form, or a message that says what is wrong with it."""
    if not isinstance(returned, Mapping) or "loss" not in returned:
        raise UserError(f"--train-step returned {returned!r:.80}. It must return a dict such as {{'loss': loss}}.")
    loss, logits = returned["loss"], returned.get("logits")
    if not isinstance(loss, Tensor) or not loss.requires_grad:
        raise UserError(
            "The loss has no gradient. It must be a tensor computed from the model's trainable parameters, "
            "without .item() or .detach()."
        )
    if logits is not None and not isinstance(logits, Tensor):
        raise UserError(f"--train-step returned {type(logits).__name__} as 'logits'. Return a tensor, or leave it out.")
    scalars = {str(name): _scalar(name, value) for name, value in returned.items() if name not in ("loss", "logits")}
    return StepOutput(loss.float().mean(), None if logits is None else logits.detach(), scalars)


def _scalar(name: str, value: Any) -> Tensor:
    if isinstance(value, int | float | np.number):
        return torch.tensor(value, dtype=torch.float64)
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().reshape(())
    raise UserError(
        f"--train-step returned {name!r}, which is not a single number and so cannot be logged. "
        "Return its mean, or leave it out."
    )
