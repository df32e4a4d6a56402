"""A progress bar on a terminal, and `value (average)` lines in a log."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from dtrain.runtime.logs import Bar, duration, log, on_terminal
from dtrain.trackers.base import Scalars, Tracker

_COLUMNS = 100  # of a progress line


def format_scores(
    scores: Mapping[str, float | None],
    hidden: Collection[str] = (),
    intervals: Mapping[str, Sequence[float]] | None = None,
) -> str:
    """A line such as `count 512  loss 0.1234  top1 96.09`, without the scores in `hidden`."""
    parts = []
    for name, value in scores.items():
        if name in hidden:
            continue
        part = f"{name} {_format(name, value)}"
        if intervals and name in intervals:
            low, high = intervals[name]
            part += f" (95% interval {_format(name, low)} to {_format(name, high)})"
        parts.append(part)
    return "  ".join(parts)


def final_scores(summary: Mapping[str, Any], hidden: Collection[str]) -> list[str]:
    """An indented line each for the `best` and the `test` scores of a run's summary, with their `intervals`."""
    intervals = summary.get("intervals") or {}
    names = [name for name in ("best", "test") if summary[name]]
    return [f"  {name}: {format_scores(summary[name], hidden, intervals.get(name))}" for name in names]


def _format(name: str, value: float | None) -> str:
    if value is None:  # how JSON holds a number that is not finite
        return "nan"
    if name == "count":
        return f"{value:,.0f}"
    if name == "step":
        return f"{value:.0f}"
    if name.removeprefix("knn_").startswith("top"):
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
        self._bar = Bar("", total_steps, done=step) if total_steps and on_terminal() else None

    def _epoch(self, step: int) -> str:
        return f"epoch {math.ceil(step / self._steps_per_epoch)}/{math.ceil(self._total_steps / self._steps_per_epoch)}"

    def advance(self, step: int) -> None:
        if self._bar:
            self._bar.what = self._epoch(step)
            self._bar.advance(1)

    def log_scalars(self, scalars: Scalars) -> None:
        if scalars.step:
            self._show_training(scalars)
        stage = self._epoch(scalars.step) if scalars.step else "probe"
        for name in ("val_raw", "val"):
            scores = _under(f"{name}/", scalars.values)
            if scores:
                log.info(f"{stage}  step {scalars.step}  {name}: {format_scores(scores, self._hidden)}")

    def _show_training(self, scalars: Scalars) -> None:
        """The loss, with the epoch's average in brackets, and the first score. The other trackers have every curve."""
        step, _, values, averages = scalars
        curves = _under("train/", averages)
        scores = [f"train: loss {_format('loss', values['train/loss'])} ({_format('loss', curves['loss'])})"]
        others = [name for name in curves if name not in ("loss", "grad_norm", *self._hidden)]
        scores += [format_scores({name: values[f"train/{name}"]}) for name in others[:1]]
        speed = f"{values['speed/images_per_second']:,.0f} images/s"
        time_left = duration((self._total_steps - step) * averages["speed/step_seconds"])

        parts = [self._epoch(step), f"step {step}/{self._total_steps}", *scores, speed, f"{time_left} left"]
        if len("  ".join(parts)) > _COLUMNS:
            del parts[0]  # each validation's line has the epoch too
        while len("  ".join(parts)) > _COLUMNS:
            parts.pop()
        log.log(logging.DEBUG if self._bar else logging.INFO, "  ".join(parts))  # beside a bar, only log.txt gets it
        if self._bar:
            self._bar.remark = f"train loss {values['train/loss']:.3f}  {speed}"

    def close(self) -> None:
        if self._bar:
            self._bar.close()
