"""What a run has done so far, beside its weights: meters, the best score, and what it skipped."""

import math
from typing import Any

import torch

from dtrain.data.loading.bad_samples import BadSamples
from dtrain.distributed import meters
from dtrain.distributed.meters import AverageMeter
from dtrain.engine.step import Outcome
from dtrain.runs.plan import Plan

_TIMES = ("speed/step_seconds", "speed/data_wait_seconds")


class Progress:
    def __init__(self, score_names: list[str], max_bad_samples: int, device: torch.device, step: int = 0) -> None:
        self.step = step
        self.unreported = False  # the step is done, but a stop came before its validation ended
        self.val: dict[str, float] | None = None
        self.best: dict[str, float] | None = None
        self.stalls = 0  # validations since the best
        self.bad = BadSamples(max_bad_samples)
        self._scores = [f"train/{name}" for name in (*score_names, "grad_norm")]
        self._window = {tag: AverageMeter() for tag in (*self._scores, *_TIMES)}  # since the last report
        self._epoch = {tag: AverageMeter() for tag in self._window}
        self._skips = torch.zeros(3, dtype=torch.int64, device=device)  # in all; in a row; the most in a row

    def add(self, outcome: Outcome, samples: int) -> None:
        self.step += 1
        values = torch.cat([outcome.scores, outcome.grad_norm.double().view(1)]).where(outcome.finite, 0)
        counted = samples * outcome.finite
        for tag, value in zip(self._scores, values, strict=True):
            self._window[tag].update(value, counted)
        total, streak, longest = self._skips
        streak = (streak + 1) * ~outcome.finite
        self._skips = torch.stack([total + ~outcome.finite, streak, torch.maximum(longest, streak)])

    def add_times(self, step_seconds: float, data_wait_seconds: float) -> None:
        for tag, seconds in zip(_TIMES, (step_seconds, data_wait_seconds), strict=True):
            self._window[tag].update(seconds)

    def skips(self) -> list[int]:
        """Non-finite steps: in all, in a row now, and the most in a row. This waits for the device."""
        return self._skips.tolist()

    def close_window(self, epoch_ends: bool) -> tuple[dict[str, float], dict[str, float]]:
        """Averages over all ranks: since the last report, and over the epoch so far. A collective."""
        meters.all_reduce(self._window.values())
        values, averages = {}, {}
        for tag, window in self._window.items():
            self._epoch[tag].update(window.avg, window.count)
            values[tag] = round(window.avg, 10) if window.count else math.nan
            averages[tag] = round(self._epoch[tag].avg, 10)
            window.reset()
            if epoch_ends:
                self._epoch[tag].reset()
        return values, averages

    def update_best(self, val: dict[str, float], best_by: str) -> bool:
        """Take note of a validation. True if it is the best so far."""
        sign = 1 if best_by == "top1" else -1
        improved = math.isfinite(val["loss"]) and (self.best is None or sign * val[best_by] > sign * self.best[best_by])
        self.val, self.stalls = val, 0 if improved else self.stalls + 1
        if improved:
            self.best = val | {"step": self.step}
        return improved

    def is_finished(self, plan: Plan) -> bool:
        stalled = self.stalls >= (plan.config.patience or math.inf)
        return not self.unreported and (self.step >= plan.total_steps or stalled)

    def summary(self, plan: Plan) -> dict[str, Any]:
        return {
            "step": self.step,
            "epoch": self.step // plan.steps_per_epoch,
            "val": self.val,
            "best": self.best,
            "skipped_steps": self.skips()[0],
            "bad_samples": dict(self.bad.known),
        }

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank. A collective."""
        meters.all_reduce(self._window.values())
        plain = {name: getattr(self, name) for name in ("step", "unreported", "val", "best", "stalls")}
        sums = {tag: [self._window[tag].state_dict(), self._epoch[tag].state_dict()] for tag in self._window}
        return plain | {"meters": sums, "skips": self.skips()[:2], "bad_samples": self.bad.known}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in ("step", "unreported", "val", "best", "stalls"):
            setattr(self, name, state[name])
        for tag in self._window.keys() & state["meters"].keys():
            self._window[tag].load_state_dict(state["meters"][tag][0])
            self._epoch[tag].load_state_dict(state["meters"][tag][1])
        self._skips.copy_(torch.tensor([*state["skips"], 0]))
        self.bad.known = dict(state["bad_samples"])
