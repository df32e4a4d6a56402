"""The running averages behind the `train/` and `speed/` curves."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dtrain.distributed.meters import NamedAverages
from dtrain.distributed.world import World
from dtrain.tasks.metrics.base import rounded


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
