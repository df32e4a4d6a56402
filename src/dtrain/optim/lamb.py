"""LAMB (You et al., 2020): Adam, with each layer's step scaled to the size of that layer's weights.

It gives the results of timm's `Lamb` at its defaults, on which the published recipes rest, and reads that optimizer's
state. It is written out here so that it can skip a step on the device.
"""

from typing import Any

import torch
from torch import Tensor

from dtrain.optim.skipping import SkippingOptimizer, kept_gradients, update_average

_EPSILON = 1e-6
_LARGEST_GRADIENT_NORM = 1.0  # over all parameters


class Lamb(SkippingOptimizer):
    """Scales each parameter's Adam step by its *trust ratio*, except in a group without weight decay."""

    def __init__(self, groups: list[dict[str, Any]], lr: float, betas: tuple[float, float], weight_decay: float):
        super().__init__(groups, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient."""
        learning = [[p for p in group["params"] if p.grad is not None] for group in self.param_groups]
        everyone = [parameter for parameters in learning for parameter in parameters]
        keep = self.keep(everyone[0].device)
        flat, gradients = kept_gradients(everyone, keep)
        norm = torch.linalg.vector_norm(_norms(gradients))
        flat.div_((norm / _LARGEST_GRADIENT_NORM).clamp(min=1))

        remaining = iter(gradients)
        for group, parameters in zip(self.param_groups, learning, strict=True):
            group["step"] = keep + group.get("step", 0)  # the steps taken, which leaves out the skipped ones
            if parameters:
                updates = self._adam_updates(parameters, [next(remaining) for _ in parameters], group, keep)
                _apply(parameters, updates, group, keep)

    def _adam_updates(
        self, parameters: list[Tensor], gradients: list[Tensor], group: dict[str, Any], keep: Tensor
    ) -> list[Tensor]:
        """Move the two moments on, and return the first over the root of the second. It uses up `gradients`."""
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter].update(
                    exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter)
                )
        means = [self.state[parameter]["exp_avg"] for parameter in parameters]
        mean_squares = [self.state[parameter]["exp_avg_sq"] for parameter in parameters]
        beta1, beta2 = group["betas"]
        update_average(means, gradients, beta1, keep)
        torch._foreach_mul_(gradients, gradients)
        update_average(mean_squares, gradients, beta2, keep)

        steps = group["step"].clamp(min=1)
        spreads = torch._foreach_div(mean_squares, 1 - beta2**steps)  # both averages started at 0, which biases them
        torch._foreach_sqrt_(spreads)
        torch._foreach_add_(spreads, _EPSILON)
        updates = gradients
        torch._foreach_copy_(updates, means)
        torch._foreach_div_(updates, 1 - beta1**steps)
        torch._foreach_div_(updates, spreads)
        return updates


def _apply(parameters: list[Tensor], updates: list[Tensor], group: dict[str, Any], keep: Tensor) -> None:
    if group["weight_decay"]:
        torch._foreach_add_(updates, parameters, alpha=group["weight_decay"])
        weight_norms, update_norms = _norms(parameters), _norms(updates)
        trust_ratios = torch.where((weight_norms > 0) & (update_norms > 0), weight_norms / update_norms, 1)
        torch._foreach_mul_(updates, (trust_ratios * keep).unbind())
    else:
        torch._foreach_mul_(updates, keep)
    torch._foreach_add_(parameters, updates, alpha=-group["lr"])


def _norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors))
