"""Comparing an export, as it was read back, with the model that it was made from."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dtrain.config import ResolvedConfig
from dtrain.errors import UserError
from dtrain.models.head_and_stem import logits_of

OTHER_FORMATS = "Use --format onnx or --format torch, which need no model code, or --format safetensors."
_TOLERANCE = 1e-3  # of the outputs' own scale
_CHECKED_BATCH_SIZES = (1, 5)  # other sizes than a graph is traced with, to show that any works


def trial_images(config: ResolvedConfig) -> Tensor:
    """A batch of noise in the shape of the model's input."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(max(_CHECKED_BATCH_SIZES), *config.eval_input_shape, generator=generator)


def check_outputs(model: nn.Module, reopened: Callable[[Tensor], Any], images: Tensor, format: str) -> float:
    """Return the largest difference between the two models' outputs. Raise `UserError` if it is more than rounding."""
    expected = logits_of(model(images))[0]
    differences = []
    for batch_size in _CHECKED_BATCH_SIZES:
        actual = logits_of(reopened(images[:batch_size]))[0]
        differences.append((actual - expected[:batch_size]).abs().max())
    gap = float(torch.stack(differences).max())
    allowed = _TOLERANCE * max(1, float(expected.abs().max()))
    if not gap <= allowed:  # a NaN fails too
        raise UserError(
            f"The {format} model's outputs differ from the run's by {gap:.3g}, so it was not written. Try another "
            "--format."
        )
    return gap
