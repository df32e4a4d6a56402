"""An exponential moving average (EMA) of a model's parameters and buffers."""

import copy

import torch
from torch import Tensor, nn


class Ema:
    """Keeps, as `self.model`, a copy of a model whose weights trail the trained ones. It often scores better.

    DDP keeps the parameters equal on all ranks, so each rank computes their average without communicating.

    Args:
        model: The model that is being trained, already on its device.
        decay: The share of the old average that an update keeps, such as 0.999.
        every: The number of optimizer steps from one update to the next.
    """

    def __init__(self, model: nn.Module, decay: float, every: int) -> None:
        self.model = copy.deepcopy(model).requires_grad_(False).eval()
        self._decay = decay
        self._every = every
        self._averaged_floats, self._copied_others = _floats_and_others(self.model)
        self._live_floats, self._live_others = _floats_and_others(model)

    @torch.no_grad()
    def update(self, steps_done: int) -> None:
        """Move the average towards the trained weights, if an update is due after `steps_done` optimizer steps."""
        if steps_done % self._every != 0:
            return
        update_number = steps_done // self._every
        # The decay rises from 0, or a short run's average would be mostly its random start.
        decay = min(self._decay, (update_number - 1) / (update_number + 9))
        torch._foreach_lerp_(self._averaged_floats, self._live_floats, 1 - decay)
        if self._copied_others:
            torch._foreach_copy_(self._copied_others, self._live_others)


def _floats_and_others(model: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    """The model's floating-point tensors, and those that cannot be averaged, such as batch norm's count of batches."""
    tensors = [*model.parameters(), *model.buffers()]
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    others = [tensor for tensor in tensors if not tensor.is_floating_point()]
    return floats, others
