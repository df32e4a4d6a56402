"""A loss's weight for each class."""

import torch
from torch import Tensor

from dtrain.config import OptimConfig
from dtrain.errors import UserError


class ClassWeights:
    """A weight for each class, or None. It moves to the outputs' device at its first use."""

    def __init__(self, weights: Tensor | None) -> None:
        self._weights = weights

    def beside(self, outputs: Tensor) -> Tensor | None:
        if self._weights is not None and self._weights.device != outputs.device:
            self._weights = self._weights.to(outputs.device)
        return self._weights


def given_weights(config: OptimConfig, num_classes: int) -> Tensor | None:
    """`--class-weights`, if it was given."""
    if not config.class_weights:
        return None
    if len(config.class_weights) != num_classes:
        raise UserError(
            f"--class-weights has {len(config.class_weights)} values for {num_classes} classes. Give one each."
        )
    return torch.tensor(config.class_weights)
