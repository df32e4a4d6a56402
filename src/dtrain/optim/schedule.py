"""The learning rate as a pure function of the step, so that there is no scheduler state to store."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from dtrain.config import OptimConfig
from dtrain.errors import UserError

OwnSchedule = Callable[[int, int], float]  # (step, total_steps) -> the factor on the peak rate


def peak_lr(config: OptimConfig, lr: float, batch_size: int) -> float:
    """`lr`, scaled from `--lr-batch-size` to the run's own batch."""
    scale = batch_size / (config.lr_batch_size or batch_size)
    if config.lr_scaling == "sqrt":
        scale = math.sqrt(scale)
    return lr * scale


def total_steps(config: OptimConfig, steps_per_epoch: int) -> int:
    return config.epochs * steps_per_epoch if config.steps is None else config.steps


@dataclass(frozen=True)
class Schedule:
    """Called with a step, counted from 0, it gives that step's rate as a share of the peak."""

    config: OptimConfig
    steps_per_epoch: int
    peak: float
    own: OwnSchedule | None = None  # the user's function, in place of `config.schedule`

    @property
    def total_steps(self) -> int:
        return total_steps(self.config, self.steps_per_epoch)

    @property
    def warmup_steps(self) -> int:
        if self.config.warmup_steps is not None:
            return self.config.warmup_steps
        return round(self.config.warmup_epochs * self.steps_per_epoch)

    def __call__(self, step: int) -> float:
        if not self.total_steps:  # a run that only fits a probe
            return 0.0
        if self.own:
            ramp = min(1, (step + 1) / max(1, self.warmup_steps))
            return ramp * _checked(self.own(step, self.total_steps), step)
        if self.config.schedule == "one-cycle":
            return self._one_cycle(step)
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        progress = (step - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps)
        floor = self.config.min_lr / self.peak if self.peak else 0
        match self.config.schedule:
            case "cosine":
                return _cosine(1, floor, progress)
            case "linear":
                return 1 + (floor - 1) * progress
            case "step":
                drops = step // self.steps_per_epoch // self.config.lr_step_epochs
                return self.config.lr_step_gamma**drops
        return 1

    def check(self) -> None:
        """Try the user's function on a spread of steps, so that a mistake shows before training and not during it."""
        last = max(0, self.total_steps - 1)
        for step in (*range(0, last, 1 + last // 1000), last):
            self(step)

    def _one_cycle(self, step: int) -> float:
        """torch's OneCycleLR at its defaults. A warm-up replaces its rise over the first 30% of the run."""
        top = (self.warmup_steps or 0.3 * self.total_steps) - 1
        if step < top:
            return _cosine(1 / 25, 1, step / top)
        return _cosine(1, 1 / 25e4, (step - top) / max(1e-9, self.total_steps - 1 - top))


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def _checked(factor: float, step: int) -> float:
    """As a Python float: a NumPy number would end up in the optimizer's state, and so in the checkpoint."""
    try:
        if 0 <= factor < math.inf:
            return float(factor)
    except (TypeError, ValueError, RuntimeError):  # it is no number, or is an array or a tensor of several
        pass
    raise UserError(f"--schedule returned {factor!r:.60} for step {step}. It must return a number of at least 0.")
