"""Muon (Jordan et al., 2024) for a model's hidden weights, and AdamW for the rest.

torch's own takes no convolutions, and works in bf16, which is very slow on a CPU that lacks it.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


def orthogonalized(matrix: Tensor) -> Tensor:
    """`matrix` with its singular values moved to about 1, by Newton-Schulz iterations."""
    if len(matrix) > matrix.shape[1]:  # the smaller Gram matrix is the cheaper one
        return orthogonalized(matrix.T).T
    linear, cubic, quintic = _QUINTIC
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix


class Muon(torch.optim.Optimizer):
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
        for group in self.param_groups:
            learning = [parameter for parameter in group["params"] if parameter.grad is not None]
            for weight in filter(self._hidden.__contains__, learning):
                self._muon(weight, group)
            self._adamw([parameter for parameter in learning if parameter not in self._hidden], group)

    def _muon(self, weight: Any, group: dict[str, Any]) -> None:
        if not (state := self.state[weight]):
            state["momentum_buffer"] = torch.zeros_like(weight)
        average = state["momentum_buffer"].lerp_(weight.grad, 1 - group["momentum"])
        update = orthogonalized(weight.grad.lerp(average, group["momentum"]).flatten(1))
        # This gives the update the size of AdamW's, so that one rate and one decay serve both (Liu et al., 2025).
        size = 0.2 * math.sqrt(max(update.shape))
        weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.reshape_as(weight), alpha=group["lr"] * size)

    def _adamw(self, parameters: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                zeros = torch.zeros_like(parameter)
                state.update(step=torch.zeros(()), exp_avg=zeros, exp_avg_sq=zeros.clone())
        adamw(
            parameters,
            grads=[parameter.grad for parameter in parameters],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )
