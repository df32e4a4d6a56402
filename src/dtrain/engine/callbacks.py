"""Calling the user's callbacks, in a way that cannot change the run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn


@dataclass(frozen=True)
class Report:
    """What a callback gets, on rank 0, after each report.

    Attributes:
        step: The steps done, so the first is 1.
        epoch: The epoch that this step belongs to, from 0, as in `metrics.jsonl`.
        ends_epoch: Whether this step was its epoch's last.
        values: The reported numbers by TensorBoard tag, such as `train/loss`, and `val/top1` after a validation.
        model: The model that is being trained, without DDP, on its device and in evaluation mode.
        out: The run's folder.
    """

    step: int
    epoch: int
    ends_epoch: bool
    values: dict[str, float]
    model: nn.Module
    out: Path


Callback = Callable[[Report], object]


def call_back(callbacks: Sequence[Callback], report: Report) -> None:
    """Only rank 0 calls this, so a callback must use no collective."""
    for callback in callbacks:
        with _lent(report.model):
            callback(report)


@contextmanager
def _lent(model: nn.Module) -> Iterator[None]:
    """Undo what looking at a model can do to it: a change of mode, new batch-norm statistics, and gradients."""
    modes = {module: module.training for module in model.modules()}
    buffers = {buffer: buffer.clone() for buffer in model.buffers()}
    model.eval()
    yield
    for module, training in modes.items():
        module.training = training
    with torch.no_grad():
        for buffer, value in buffers.items():
            buffer.copy_(value)
    model.zero_grad()
