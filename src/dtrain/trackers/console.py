"""A progress bar on a terminal, and `value (average)` lines in a log."""

import logging
import math
from collections.abc import Collection, Mapping

from dtrain.runtime.logs import Bar, duration, log, on_terminal
from dtrain.trackers.base import Scalars, Tracker


def format_scores(scores: Mapping[str, float | None], hidden: Collection[str] = ()) -> str:
    """A line such as `count 512  loss 0.1234  top1 96.09`, without the scores in `hidden`."""
    return "  ".join(f"{name} {_format(name, value)}" for name, value in scores.items() if name not in hidden)


def _format(name: str, value: float | None) -> str:
    if value is None:  # how JSON holds a number that is not finite
        return "nan"
    if name == "count":
        return f"{value:,.0f}"
    if name == "step":
        return f"{value:.0f}"
    if name.startswith("top"):
        return f"{value:.2f}"
    if 0 < abs(value) < 0.001 and not name.endswith("_seconds"):  # the errors of targets on a small scale
        return f"{value:.2e}"
    return f"{value:.4f}"


def _under(prefix: str, values: Mapping[str, float]) -> dict[str, float]:
    return {tag.removeprefix(prefix): value for tag, value in values.items() if tag.startswith(prefix)}


class Console(Tracker):
    """`hidden` names the scores that are not worth a place on the screen."""

    def __init__(self, step: int, total_steps: int, steps_per_epoch: int, hidden: Collection[str]) -> None:
        self._total_steps = total_steps
        self._steps_per_epoch = steps_per_epoch
        self._hidden = hidden
        self._bar = Bar("", total_steps, done=step) if on_terminal() else None

    def _epoch(self, step: int) -> str:
        return f"epoch {math.ceil(step / self._steps_per_epoch)}/{math.ceil(self._total_steps / self._steps_per_epoch)}"

    def advance(self, step: int) -> None:
        if self._bar:
            self._bar.what = self._epoch(step)
            self._bar.advance(1)

    def log_scalars(self, scalars: Scalars) -> None:
        step, _, values, averages = scalars
        speed = f"{values['speed/images_per_second']:,.0f} images/s"
        time_left = duration((self._total_steps - step) * averages["speed/step_seconds"])
        parts = [self._epoch(step), f"step {step}/{self._total_steps}"]
        for prefix in ("train/", "speed/"):
            for name, average in _under(prefix, averages).items():
                if name != "grad_norm" and name not in self._hidden:
                    latest = _format(name, values[prefix + name])
                    parts.append(f"{name.replace('_seconds', '_s')} {latest} ({_format(name, average)})")
        parts += [f"lr {values['train/lr']:.3g}", speed, f"{time_left} left"]
        log.log(logging.DEBUG if self._bar else logging.INFO, "  ".join(parts))  # beside a bar, only log.txt gets it
        if self._bar:
            self._bar.remark = f"loss {values['train/loss']:.3f}  {speed}"

        for name in ("val_raw", "val"):
            scores = _under(f"{name}/", values)
            if scores:
                log.info(f"{self._epoch(step)}  step {step}  {name}: {format_scores(scores, self._hidden)}")

    def close(self) -> None:
        if self._bar:
            self._bar.close()
