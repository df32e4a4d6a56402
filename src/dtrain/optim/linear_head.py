"""Fitting a linear layer to features that are spread over the ranks, with a weight decay chosen by cross-validation.

The problem is convex and every step sees all samples, so the result does not depend on which rank holds which. Rank 0
runs L-BFGS. The other ranks only add their samples' loss and gradient when asked, and so never need to agree with it,
to the last bit, on when to stop.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dtrain.distributed.world import World

FOLDS = 5
NEVER_HELD_OUT = FOLDS  # one more fold, which every fit trains on
_ENOUGH_IN_ONE_FOLD = 2000  # with so many samples, the other folds need not have their turn
_DECAYS = [0.1 / 4**power for power in range(12)]  # for features whose variances add up to 1
_DECAY_WITHOUT_EVIDENCE = _DECAYS[5]  # about what pretrained features choose when samples can be held out
_MOST_ITERATIONS = 200
_ROUGH, _FINE = 1e-5, 1e-12  # a fit ends when the loss falls by less: in cross-validation, and for the head itself
_TYPICAL_CURVATURE = 0.003  # of the loss in a logit, near a good fit. It changes only how soon L-BFGS gets there.
_ROWS_AT_ONCE = 8192


class Samples(NamedTuple):
    """One rank's, on the host."""

    features: Tensor  # [N, features]
    labels: Tensor
    folds: Tensor  # [N], from 0 to FOLDS - 1, or NEVER_HELD_OUT


class LinearHead(NamedTuple):
    weight: Tensor  # [outputs, features]
    bias: Tensor  # [outputs]
    decay: float


def fit_linear_head(
    samples: Samples,
    outputs: int,
    loss: Callable[[Tensor, Tensor], Tensor],
    world: World,
    may_stop: Callable[[], object] = lambda: None,
) -> LinearHead:
    """Every rank must call this, and gets the same head.

    Args:
        samples: This rank's.
        outputs: The head's width.
        loss: The mean over some samples, from their logits, [N, outputs], and their labels.
        world: The ranks.
        may_stop: All ranks call it before each pass over the features. It may end the fit by raising on all of them.
    """
    objective = _Objective(samples, outputs, loss, world, may_stop)
    head = None
    if world.rank == 0:
        head = _cross_validated(objective)
        world.broadcast(None)  # no more questions
    else:
        while (folds := world.broadcast(None)) is not None:
            objective.add_up(objective.zeros(), folds)
    return world.broadcast(head)  # type: ignore[return-value]


class _Objective:
    """The loss of a layer over all ranks' samples. A *layer* is [features + 1, outputs], with the bias in its last row.

    Every rank must build one.
    """

    def __init__(
        self,
        samples: Samples,
        outputs: int,
        loss: Callable[[Tensor, Tensor], Tensor],
        world: World,
        may_stop: Callable[[], object],
    ) -> None:
        self._samples, self._loss, self._world, self._may_stop = samples, loss, world, may_stop
        self._shape = samples.features.shape[1] + 1, outputs
        self._dtype = torch.float64 if world.device.type == "cpu" else torch.float32  # most GPUs are slow in float64
        self._rows = [(samples.folds == fold).nonzero()[:, 0].split(_ROWS_AT_ONCE) for fold in range(FOLDS + 1)]

        self.fold_sizes: list[int] = self._sum(samples.folds.bincount(minlength=FOLDS + 1).to(world.device)).tolist()
        count, width = sum(self.fold_sizes), samples.features.shape[1]
        sums = torch.zeros(width + 1, width, dtype=torch.float64, device=world.device)
        for piece in samples.features.split(_ROWS_AT_ONCE):
            features = piece.to(sums)
            sums += torch.cat([features.T @ features, features.sum(0, keepdim=True)])
        moments = self._sum(sums) / count
        self.mean = moments[-1]
        self.covariance = moments[:-1] - self.mean.outer(self.mean)

    def zeros(self) -> Tensor:
        return torch.zeros(self._shape, dtype=torch.float64, device=self._world.device)

    def ask(self, layer: Tensor, folds: Sequence[int]) -> tuple[Tensor, Tensor]:
        """For rank 0. The mean loss of `layer` over the samples of `folds`, and its gradient."""
        self._world.broadcast(folds)
        return self.add_up(layer.detach().contiguous(), folds)

    def add_up(self, layer: Tensor, folds: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Every rank must call this. Rank 0's `layer` counts."""
        self._may_stop()
        self._world.broadcast_tensors([layer])
        layer = layer.to(self._dtype).requires_grad_()
        sums = torch.zeros(layer.numel() + 1, dtype=torch.float64, device=layer.device)
        for rows in (rows for fold in folds for rows in self._rows[fold] if len(rows)):
            features = self._samples.features[rows].to(layer.device).to(self._dtype)
            labels = self._samples.labels[rows].to(layer.device)
            labels = labels.to(self._dtype) if labels.is_floating_point() else labels
            total = self._loss(torch.addmm(layer[-1], features, layer[:-1]), labels) * len(rows)
            sums[0] += total.detach()
            sums[1:] += torch.autograd.grad(total, layer)[0].flatten()
        means = self._sum(sums) / sum(self.fold_sizes[fold] for fold in folds)
        return means[0], means[1:].view(self._shape)

    def _sum(self, tensor: Tensor) -> Tensor:
        if self._world.size > 1:
            dist.all_reduce(tensor)
        return tensor


def _cross_validated(objective: _Objective) -> LinearHead:
    """Weaken the decay for as long as the held-out loss falls. Each fit starts from the one before."""
    solver = _Solver(objective)
    filled = [fold for fold, size in enumerate(objective.fold_sizes) if size]
    turns = [fold for fold in filled if fold != NEVER_HELD_OUT and len(filled) > 1]
    if objective.fold_sizes[0] >= _ENOUGH_IN_ONE_FOLD:
        turns = turns[:1]
    weights = {fold: objective.zeros() for fold in turns}
    lowest, chosen, start = math.inf, _DECAY_WITHOUT_EVIDENCE, objective.zeros()
    for decay in _DECAYS if turns else ():
        held_out = 0.0
        for fold in turns:
            others = [other for other in filled if other != fold]
            weights[fold] = solver.minimise(weights[fold], decay, others, _ROUGH)
            held_out += objective.ask(solver.to_layer @ weights[fold], [fold])[0].item()
        if not held_out < lowest:
            break
        lowest, chosen, start = held_out, decay, weights[turns[0]]
    layer = (solver.to_layer @ solver.minimise(start, chosen, filled, _FINE)).cpu()
    return LinearHead(layer[:-1].T, layer[-1], chosen)


class _Solver:
    """It works on the principal components of the centred features, where L-BFGS can be told each one's scale.

    Attributes:
        to_layer: The matrix that turns weights for those components, and a bias, into a layer for the raw features.
    """

    def __init__(self, objective: _Objective) -> None:
        self._objective = objective
        variances, components = torch.linalg.eigh(objective.covariance)
        total_variance = variances.sum().clamp(min=1e-12)
        components = components / total_variance.sqrt()
        self.to_layer = torch.block_diag(components, components.new_ones(1, 1))
        self.to_layer[-1, :-1] = -objective.mean @ components
        self._variances = torch.cat([variances.clamp(min=0) / total_variance, variances.new_ones(1)])[:, None]

    def minimise(self, start: Tensor, decay: float, folds: Sequence[int], tolerance: float) -> Tensor:
        """The weights with the lowest loss on `folds`, plus `decay` times half the sum of their squares."""
        scales = (_TYPICAL_CURVATURE * self._variances + decay).rsqrt()
        scaled = (start / scales).contiguous()
        lbfgs = torch.optim.LBFGS(
            [scaled],
            max_iter=_MOST_ITERATIONS,
            tolerance_change=tolerance,
            history_size=10,
            line_search_fn="strong_wolfe",
        )

        def loss_with_gradient() -> Tensor:
            weights = scaled * scales
            loss, gradient = self._objective.ask(self.to_layer @ weights, folds)
            scaled.grad = (self.to_layer.T @ gradient + decay * weights) * scales
            return loss + decay / 2 * weights.square().sum()

        lbfgs.step(loss_with_gradient)
        return scaled * scales
