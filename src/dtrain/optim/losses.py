"""Losses, as the mean over the samples given, so that shares of a batch add up exactly."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dtrain.config import OptimConfig
from dtrain.errors import UserError, did_you_mean
from dtrain.runtime import user_code

# (float32 outputs [N, classes], targets): labels [N], or class probabilities [N, classes] under mixing.
Loss = Callable[[Tensor, Tensor], Tensor]
_REGRESSION: dict[str, Loss] = {"huber": F.huber_loss, "l1": F.l1_loss, "mse": F.mse_loss}
_CLASSIFICATION = ("cross-entropy", "bce")


def build_losses(
    config: OptimConfig, regression: bool, weights: Tensor | None, given: Loss | None
) -> tuple[Loss, Loss]:
    """(for training, for evaluation). The latter is plain cross-entropy, so that recipes compare."""
    name = config.loss or ""
    if given is not None or user_code.split_reference(name):
        own = given or user_code.load_callable(name, "--loss")
        assert own is not None

        def mean(output: Tensor, target: Tensor) -> Tensor:
            return own(output, target).mean()

        return mean, mean
    known = _REGRESSION if regression else _CLASSIFICATION
    if name not in known:
        task = "regression" if regression else "classification"
        raise UserError(
            f"--loss {name}: {task} takes {', '.join(known)} or file.py:function.{did_you_mean(name, known)}"
        )
    if regression:
        return _REGRESSION[name], _REGRESSION[name]

    def cross_entropy(output: Tensor, target: Tensor) -> Tensor:
        # Over N, not over the weights' sum as torch's default is: that would differ from rank to rank.
        return F.cross_entropy(output, target, weights, reduction="sum", label_smoothing=config.label_smoothing) / len(
            output
        )

    def bce(output: Tensor, target: Tensor) -> Tensor:
        target = target if target.ndim == 2 else one_hot(target, output.shape[1])
        target = target * (1 - config.label_smoothing) + config.label_smoothing / output.shape[1]
        if config.bce_threshold is not None:
            target = (target > config.bce_threshold).float()
        return F.binary_cross_entropy_with_logits(output, target, weights)

    return bce if name == "bce" else cross_entropy, F.cross_entropy


def one_hot(labels: Tensor, classes: int) -> Tensor:
    return torch.zeros(len(labels), classes, device=labels.device).scatter_(1, labels[:, None], 1)


def class_weights(config: OptimConfig, classes: int, labels: Callable[[], np.ndarray]) -> Tensor | None:
    if config.balance_loss:  # so that the mean weight over the training set is 1
        counts = np.bincount(labels().astype(np.int64), minlength=classes)
        return torch.from_numpy(counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)).float()
    if config.class_weights and len(config.class_weights) != classes:
        raise UserError(f"--class-weights has {len(config.class_weights)} values for {classes} classes. Give one each.")
    return torch.tensor(config.class_weights) if config.class_weights else None
