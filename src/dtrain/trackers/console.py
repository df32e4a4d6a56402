"""A progress bar on a terminal; `value (average)` lines in a log."""

import logging
from collections.abc import Mapping

from rich import progress

from dtrain.runtime.logs import duration, log, on_terminal


def _number(name: str, value: float | None) -> str:
    spec = {"count": ",.0f", "step": ".0f"}.get(name, ".2f" if name.startswith("top") else ".4f")
    return "nan" if value is None else format(value, spec)


def scores(values: Mapping[str, float | None]) -> str:
    return "  ".join(f"{name} {_number(name, value)}" for name, value in values.items() if name != "bad_samples")


def _section(values: Mapping[str, float], prefix: str) -> dict[str, float]:
    return {tag.removeprefix(prefix): value for tag, value in values.items() if tag.startswith(prefix)}


class Console:
    def __init__(self, step: int, total_steps: int, steps_per_epoch: int) -> None:
        self._total, self._per_epoch = total_steps, steps_per_epoch
        self._bar = None
        if on_terminal():
            self._bar = progress.Progress(
                "{task.description}", progress.BarColumn(None), progress.MofNCompleteColumn(),
                progress.TextColumn("{task.fields[latest]}", markup=False), progress.TimeRemainingColumn(), "left",
                transient=True, refresh_per_second=2, expand=True,
            )  # fmt: skip
            self._task = self._bar.add_task("", total=total_steps, completed=step, latest="")
            self._bar.start()

    def _epoch(self, step: int) -> str:
        return f"epoch {(step - 1) // self._per_epoch + 1}/{-(-self._total // self._per_epoch)}"

    def advance(self, step: int) -> None:
        if self._bar:
            self._bar.update(self._task, completed=step, description=self._epoch(step))

    def report(self, step: int, values: dict[str, float], averages: dict[str, float]) -> None:
        speed = f"{values['speed/images_per_second']:,.0f} images/s"
        parts = [self._epoch(step), f"step {step}/{self._total}"]
        for tag, average in averages.items():
            name = tag.partition("/")[2]
            parts.append(f"{name.replace('_seconds', '_s')} {_number(name, values[tag])} ({_number(name, average)})")
        left = duration((self._total - step) * averages["speed/step_seconds"])
        line = "  ".join([*parts, f"lr {values['train/lr']:.3g}", speed, f"{left} left"])
        log.log(logging.DEBUG if self._bar else logging.INFO, line)
        if self._bar:
            self._bar.update(self._task, latest=f"loss {values['train/loss']:.3f}  {speed}")
        for name in ("val_raw", "val"):
            if found := _section(values, f"{name}/"):
                log.info(f"{self._epoch(step)}  step {step}  {name}: {scores(found)}")

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
