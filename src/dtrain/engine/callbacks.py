"""Calling the user's callbacks, in a way that cannot change the run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from dtrain.runtime.process_state import copy_of


@dataclass(frozen=True)
class Report:
    """What a callback gets, on rank 0, after each report.

    Attributes:
        step: The steps done, so the first is 1.
        epoch: The epoch that this step belongs to, from 0, as in `metrics.jsonl`.
        ends_epoch: Whether this step was its epoch's last.
        values: The reported numbers by TensorBoard tag, such as `train/loss`, and `val/top1` after a validation.
        model: The model that is being trained, without DDP, on its device and in evaluation mode. Whatever a
            callback does to its weights, buffers, gradients or mode is undone when the callback returns.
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
        _call_on_copies(callback, replace(report, values=dict(report.values)))


def _call_on_copies(callback: Callback, report: Report) -> None:
    """While the callback runs, the model holds copies of its parameters and buffers. Its modes are put back after.

    So new batch-norm statistics and gradients go away with the copies. Clearing the gradients would not be enough:
    DDP has a hook on each real parameter, and would count a callback's backward pass as part of the next step.
    """
    caller = _Caller(report.model)
    tensors = dict(caller.named_parameters()) | dict(caller.named_buffers())
    modes = {module: module.training for module in report.model.modules()}
    report.model.eval()
    try:
        torch.func.functional_call(caller, {name: copy_of(old) for name, old in tensors.items()}, (callback, report))
    finally:
        for module, training in modes.items():
            module.training = training


class _Caller(nn.Module):
    """`functional_call` swaps a module's tensors for the length of its forward pass. This one's is the callback."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, callback: Callback, report: Report) -> None:
        callback(report)
