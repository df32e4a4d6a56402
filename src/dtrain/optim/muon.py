"""Muon (Jordan et al., 2024) for a model's hidden weights, and AdamW for the rest.

Muon is SGD with Nesterov momentum, except that it orthogonalizes each weight matrix's update, so that a few
dominant directions do not drown the others. `torch.optim.Muon` is not used because it takes no convolutions, and
because it always computes in bfloat16, which is very slow on a CPU that lacks it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from dtrain.optim.skipping import SkippingOptimizer, kept_gradients, update_average

# One Newton-Schulz iteration maps each singular value s to a*s + b*s**3 + c*s**5. These are a, b and c.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMW_UPDATE_RMS = 0.2  # the typical root mean square of an AdamW update (Liu et al., 2025)


def orthogonalized(matrices: Tensor) -> Tensor:
    """`matrices`, [count, rows, columns], with their singular values moved to about 1 by Newton-Schulz iterations."""
    _, rows, columns = matrices.shape
    if rows > columns:  # the transpose has a smaller Gram matrix, which is cheaper
        return orthogonalized(matrices.mT).mT
    a, b, c = _COEFFICIENTS
    # The iteration needs singular values of at most 1.
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    if matrices.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        matrices = matrices.bfloat16()  # it tolerates the rounding, and runs on the tensor cores
    for _ in range(_ITERATIONS):
        gram = matrices.bmm(matrices.mT)
        polynomial = gram.baddbmm(gram, gram, beta=b, alpha=c)  # b * gram + c * gram @ gram
        matrices = matrices.baddbmm(polynomial, matrices, beta=a)  # a * matrices + polynomial @ matrices
    return matrices


class Muon(SkippingOptimizer):
    """Updates the `hidden` weights with Muon, and every other parameter with AdamW.

    Args:
        groups: Parameter groups, as for any optimizer. A group may hold both kinds of parameter.
        hidden: The weights of the linear and convolutional layers, apart from the head's.
        lr: The learning rate of both methods.
        momentum: Muon's momentum.
        betas: AdamW's betas.
        weight_decay: The decoupled weight decay of both methods.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        hidden: Iterable[Tensor],
        lr: float,
        momentum: float,
        betas: tuple[float, float],
        weight_decay: float,
    ) -> None:
        super().__init__(groups, {"lr": lr, "momentum": momentum, "betas": betas, "weight_decay": weight_decay})
        self._hidden = set(hidden)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient."""
        for group in self.param_groups:
            for_adamw = []
            for_muon = defaultdict(list)  # weights of one shape are orthogonalized in one batch
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if parameter in self._hidden:
                    for_muon[parameter.shape].append(parameter)
                else:
                    for_adamw.append(parameter)
            for weights in for_muon.values():
                self._muon_step(weights, group)
            if for_adamw:
                self._adamw_step(for_adamw, group)

    def _muon_step(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        momentum = group["momentum"]
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        averages = [self.state[weight]["momentum_buffer"] for weight in weights]
        keep = self.keep(weights[0].device)

        # `updates` and `matrices` are two views of the same memory. A convolution's weight is a row for each filter.
        flat, updates = kept_gradients(weights, keep)
        matrices = flat.view(len(weights), len(weights[0]), -1)
        update_average(averages, updates, momentum, keep)
        torch._foreach_lerp_(updates, averages, momentum)  # Nesterov's look ahead
        torch.mul(orthogonalized(matrices), keep, out=matrices)
        self._apply(weights, updates, group, keep)

    def _apply(self, weights: list[Tensor], updates: list[Tensor], group: dict[str, Any], keep: Tensor) -> None:
        """Move `weights`, which have one shape, against their orthogonalized `updates`."""
        lr, (rows, *columns) = group["lr"], weights[0].shape
        # This gives the update the size of AdamW's, so that one learning rate and one decay serve both methods.
        scale = _ADAMW_UPDATE_RMS * math.sqrt(max(rows, math.prod(columns)))
        torch._foreach_mul_(weights, 1 - keep * (lr * group["weight_decay"]))
        torch._foreach_add_(weights, updates, alpha=-lr * scale)

    def _adamw_step(self, parameters: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), device=parameter.device)
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
            state["step"] = state["step"].to(parameter.device, non_blocking=True)  # a checkpoint's is on the CPU
        beta1, beta2 = group["betas"]
        adamw(
            parameters,
            grads=[parameter.grad for parameter in parameters],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
            fused=True,
            found_inf=self.found_inf,
        )


class NormalizedMuon(Muon):
    """Muon on weights of a fixed size, as in airbench (Jordan, 2024). It takes the arguments of `Muon`.

    Before each update, a hidden weight is rescaled so that its filters have a root mean square length of 1. The
    update's filters are about as long, so `lr` is the share of a weight that a step replaces, and such a weight needs
    no decay. It suits a model in which a norm follows every hidden layer, since their scale has no effect there.

    AdamW divides the rate of the head's weight by its number of inputs, so that one step moves a logit about as far
    as it moves a bias. `weight_decay` applies only to AdamW's parameters.
    """

    def _apply(self, weights: list[Tensor], updates: list[Tensor], group: dict[str, Any], keep: Tensor) -> None:
        norms = torch.stack(torch._foreach_norm(weights)).clamp(min=1e-7)
        factors = torch.where(keep.bool(), math.sqrt(len(weights[0])) / norms, 1)
        torch._foreach_mul_(weights, factors.unbind())
        torch._foreach_add_(weights, updates, alpha=-group["lr"])

    def _adamw_step(self, parameters: list[Any], group: dict[str, Any]) -> None:
        by_inputs = defaultdict(list)
        for parameter in parameters:
            by_inputs[math.prod(parameter.shape[1:])].append(parameter)
        for inputs, alike in by_inputs.items():
            # AdamW multiplies the decay by the rate, and that product is to stay the same.
            scaled = {"lr": group["lr"] / inputs, "weight_decay": group["weight_decay"] * inputs}
            super()._adamw_step(alike, group | scaled)
