"""What a run has done so far, besides its weights: its step, its curves, its best score, and what it skipped."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtrain.data.loading.reading import BadSamples
from dtrain.distributed.meters import NamedAverages
from dtrain.distributed.world import World
from dtrain.engine.trainer import StepResult
from dtrain.runs.plan import Plan
from dtrain.tasks.metrics.base import rounded

_STORED_AS_THEY_ARE = ("step", "val", "best", "stalls")


class Curves:
    """Two averages for each tag: over the *window* since the last report, and over the epoch so far."""

    def __init__(self) -> None:
        self._window = NamedAverages()
        self._epoch = NamedAverages()
        # For each set of tags that came together: their sums and their counts, as one float64 [2, tags] tensor.
        self._on_device: dict[tuple[str, ...], Tensor] = {}

    def add(self, means: Mapping[str, Tensor], samples: Tensor) -> None:
        """Add means over `samples` samples, without waiting for the device. What is not finite is left out."""
        values = torch.stack([mean.to(samples.device, torch.float64, non_blocking=True) for mean in means.values()])
        counts = samples.where(values.isfinite(), 0)
        totals = torch.stack([values.nan_to_num(0, 0, 0) * counts, counts])
        tags = tuple(means)
        self._on_device[tags] = totals + self._on_device.get(tags, 0)

    def add_seconds(self, tag: str, seconds: float) -> None:
        self._window[tag].update(seconds)

    def _all_reduce(self, world: World) -> None:
        for tags, totals in self._on_device.items():
            for tag, total, count in zip(tags, *totals.tolist(), strict=True):
                self._window[tag].update(total / count if count else 0, count)
        self._on_device.clear()
        self._window.all_reduce(world)

    def close_window(self, world: World, epoch_ends: bool) -> tuple[dict[str, float], dict[str, float]]:
        """Every rank must call this. It returns the window's and the epoch's averages over all ranks, by tag."""
        self._all_reduce(world)
        all_skipped = not self._window["train/loss"].count
        of_window, of_epoch = {}, {}
        for tag, window in self._window.items():
            epoch = self._epoch[tag]
            epoch.update(window.avg, window.count)
            if window.count or all_skipped:
                # Rounding takes away only the last bits, which depend on where the run was interrupted.
                of_window[tag] = rounded(window.avg) if window.count else math.nan
                of_epoch[tag] = rounded(epoch.avg)
            window.reset()
            if epoch_ends:
                epoch.reset()
        return of_window, of_epoch

    def state_dict(self, world: World) -> dict[str, Any]:
        """Every rank must call this. The state covers all ranks, so any number of them can load it."""
        self._all_reduce(world)
        return {tag: [window.state_dict(), self._epoch[tag].state_dict()] for tag, window in self._window.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for tag, (window, epoch) in state.items():
            self._window[tag].load_state_dict(window)
            self._epoch[tag].load_state_dict(epoch)


class Skips(NamedTuple):
    """Counts of the steps that were skipped because their gradient was not finite."""

    total: int
    in_a_row: int  # up to now
    most_in_a_row: int  # since this start


class Progress:
    """It is the same on every rank, and a checkpoint holds all of it."""

    def __init__(self, plan: Plan, world: World) -> None:
        self.step = 0  # steps done. This one counter is also the whole state of the data.
        self.validation_is_pending = False  # the last step is done, but a stop came before its validation ended
        self.val: dict[str, float] | None = None
        self.best: dict[str, float] | None = None
        self.stalls = 0  # validations since the best one
        self.bad_samples = BadSamples(plan.config.max_bad_samples)
        self.curves = Curves()
        self._plan = plan
        self._world = world
        self._skips = torch.zeros(len(Skips._fields), dtype=torch.int64, device=world.device)

    def count_step(self, result: StepResult) -> None:
        """Take note of a step. It works on device tensors throughout, so that the host never waits here."""
        self.step += 1
        for samples, means in result.scores:
            by_tag = {f"train/{name}": mean for name, mean in means.items()}
            counted = torch.where(result.is_finite, samples, 0)
            self.curves.add(by_tag | {"train/grad_norm": result.grad_norm}, counted)
        total, in_a_row, most_in_a_row = self._skips
        total = torch.where(result.is_finite, total, total + 1)
        in_a_row = torch.where(result.is_finite, 0, in_a_row + 1)
        self._skips = torch.stack([total, in_a_row, torch.maximum(most_in_a_row, in_a_row)])

    def skips(self) -> Skips:
        """This waits for the device."""
        return Skips(*self._skips.tolist())

    def update_best(self, val: dict[str, float]) -> bool:
        """Take note of a validation's scores, and return whether they are the best so far."""
        self.val = val
        if not self._plan.picks_best:
            return self.take_last_as_best()
        if self._plan.best_by.is_better(val, self.best) or self._wins_tie(val):
            self.best = val | {"step": self.step}
            self.stalls = 0
            return True
        self.stalls += 1
        return False

    def _wins_tie(self, val: dict[str, float]) -> bool:
        """On a small validation set a probe's score is often only equalled. The lower loss then decides."""
        if not (self._plan.config.probe and self.best):
            return False
        is_better = self._plan.best_by.is_better
        return is_better(val, None) and not is_better(self.best, val) and val["loss"] < self.best["loss"]

    def take_last_as_best(self) -> bool:
        """Let the latest validation stand, whatever its scores. Returns False if its loss is not finite."""
        is_finite = self.val is not None and math.isfinite(self.val["loss"])
        self.best = self.val | {"step": self.step} if self.val and is_finite else None
        return is_finite

    @property
    def is_finished(self) -> bool:
        patience = self._plan.config.patience
        has_stalled = patience is not None and self.stalls >= patience
        return not self.validation_is_pending and (self.step >= self._plan.total_steps or has_stalled)

    def summary(self) -> dict[str, Any]:
        """Its fields of `summary.json`."""
        return {
            "step": self.step,
            "epoch": self.step // self._plan.steps_per_epoch,
            "val": self.val,
            "best": self.best,
            "skipped_steps": self.skips().total,
            "bad_samples": self.bad_samples.known,
        }

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this."""
        skips = self.skips()
        return {name: getattr(self, name) for name in _STORED_AS_THEY_ARE} | {
            "unreported": self.validation_is_pending,
            "meters": self.curves.state_dict(self._world),
            "skips": [skips.total, skips.in_a_row],
            **self.bad_samples.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Every rank must call this. Unreadable images are tried again: they may have been repaired, or moved."""
        for name in _STORED_AS_THEY_ARE:
            setattr(self, name, state[name])
        self.validation_is_pending = state["unreported"]
        self.curves.load_state_dict(state["meters"])
        self._skips.copy_(torch.tensor([*state["skips"], 0]))
        self.bad_samples.load_state_dict(state)
        self.bad_samples.check_again(self._plan.dataset.splits, self._plan.config, self._world)
