"""Moves to benchmarks/cores.py."""

import math

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

_FORWARD_FLOPS_PER_SECOND = 2500 * 8.18e9  # a ResNet-50's forward pass at 224 pixels has 8.18 GFLOPs
_SHORTEST_STEP_SECONDS = 0.015  # however small a step is, launching its kernels takes about this long


def gpu_speed(model: nn.Module, input_shape: tuple[int, int, int], local_batch_size: float) -> float:
    """Guess the images a second on which one GPU trains `model`. It leaves the model in evaluation mode."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model.eval()(torch.zeros(2, *input_shape))
    step_seconds = local_batch_size * counter.get_total_flops() / 2 / _FORWARD_FLOPS_PER_SECOND
    return local_batch_size / max(step_seconds, _SHORTEST_STEP_SECONDS)


def cores_needed(images_per_second: float, seconds_per_image: float) -> int:
    """The cores that load so many images, and one more that launches the GPU's kernels."""
    return math.ceil(images_per_second * seconds_per_image) + 1
