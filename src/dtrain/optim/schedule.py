"""The learning rate as a pure function of the step, so that there is no scheduler state to store."""

import math
from collections.abc import Callable

from dtrain.config import OptimConfig


def peak_lr(config: OptimConfig, batch_size: int) -> float:
    assert config.lr is not None
    scale = batch_size / (config.lr_batch_size or batch_size)
    return config.lr * (math.sqrt(scale) if config.lr_scaling == "sqrt" else scale)


def total_steps(config: OptimConfig, steps_per_epoch: int) -> int:
    return config.steps or config.epochs * steps_per_epoch


def lr_factor(config: OptimConfig, steps_per_epoch: int, peak: float) -> Callable[[int], float]:
    """step (from 0) -> that step's rate over the peak."""
    total = total_steps(config, steps_per_epoch)
    warmup = round(config.warmup_epochs * steps_per_epoch) if config.warmup_steps is None else config.warmup_steps
    floor = config.min_lr / peak if peak else 0

    def cosine(start: float, end: float, progress: float) -> float:
        return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2

    def one_cycle(step: int) -> float:
        """torch's OneCycleLR at its defaults; a warm-up replaces its 30% rise."""
        top = (warmup or 0.3 * total) - 1
        if step < top:
            return cosine(1 / 25, 1, step / top)
        return cosine(1, 1 / 25e4, (step - top) / max(1e-9, total - 1 - top))

    def factor(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        progress = (step - warmup) / max(1, total - warmup)
        match config.schedule:
            case "cosine":
                return cosine(1, floor, progress)
            case "linear":
                return 1 + (floor - 1) * progress
            case "step":
                return config.lr_step_gamma ** (step // steps_per_epoch // config.lr_step_epochs)
        return 1

    return one_cycle if config.schedule == "one-cycle" else factor
