"""An exponential moving average of a model's parameters and buffers."""

import copy

import torch
from torch import nn


class Ema:
    def __init__(self, model: nn.Module, decay: float, every: int) -> None:
        self.model = copy.deepcopy(model).requires_grad_(False).eval()
        self._decay, self._every = decay, every
        pairs = list(
            zip([*self.model.parameters(), *self.model.buffers()], [*model.parameters(), *model.buffers()], strict=True)
        )
        self._averaged = [list(side) for side in zip(*(p for p in pairs if p[0].is_floating_point()), strict=True)]
        self._copied = [list(side) for side in zip(*(p for p in pairs if not p[0].is_floating_point()), strict=True)]

    @torch.no_grad()
    def update(self, steps_done: int) -> None:
        updates, between = divmod(steps_done, self._every)
        if between:
            return
        # The decay rises from 0, or a short run's average would be mostly its random start.
        decay = min(self._decay, (updates - 1) / (updates + 9))
        torch._foreach_lerp_(self._averaged[0], self._averaged[1], 1 - decay)
        if self._copied:
            torch._foreach_copy_(self._copied[0], self._copied[1])
