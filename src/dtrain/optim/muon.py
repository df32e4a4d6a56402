"""Muon (Jordan et al., 2024) for a model's hidden weights, and AdamW for the rest.

Muon is SGD with Nesterov momentum, except that it orthogonalizes each weight matrix's update, so that a few
dominant directions do not drown the others. `torch.optim.Muon` is not used because it takes no convolutions, and
because it computes in bfloat16, which is very slow on a CPU that lacks it.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

# One Newton-Schulz iteration maps each singular value s to a*s + b*s**3 + c*s**5. These are a, b and c.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMW_UPDATE_RMS = 0.2  # the typical root mean square of an AdamW update (Liu et al., 2025)


def orthogonalized(matrix: Tensor) -> Tensor:
    """A 2-D `matrix` with its singular values moved to about 1, by Newton-Schulz iterations."""
    rows, columns = matrix.shape
    if rows > columns:  # the transpose has a smaller Gram matrix, which is cheaper
        return orthogonalized(matrix.T).T
    a, b, c = _COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-7)  # the iteration needs singular values of at most 1
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        polynomial = gram.addmm(gram, gram, beta=b, alpha=c)  # b * gram + c * gram @ gram
        matrix = matrix.addmm(polynomial, matrix, beta=a)  # a * matrix + polynomial @ matrix
    return matrix


class Muon(torch.optim.Optimizer):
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
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if parameter in self._hidden:
                    self._muon_step(parameter, parameter.grad, group)
                else:
                    for_adamw.append(parameter)
            self._adamw_step(for_adamw, group)

    def _muon_step(self, weight: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        lr, momentum = group["lr"], group["momentum"]
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)

        state["momentum_buffer"].lerp_(grad, 1 - momentum)
        nesterov = grad.lerp(state["momentum_buffer"], momentum)
        update = orthogonalized(nesterov.flatten(1))  # a convolution's weight becomes a matrix with a row per filter
        # This gives the update the size of AdamW's, so that one learning rate and one decay serve both methods.
        scale = _ADAMW_UPDATE_RMS * math.sqrt(max(update.shape))

        weight.mul_(1 - lr * group["weight_decay"])
        weight.sub_(update.reshape_as(weight), alpha=lr * scale)

    def _adamw_step(self, parameters: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["step"] = torch.zeros(())
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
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
        )
