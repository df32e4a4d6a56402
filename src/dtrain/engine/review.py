"""A closer look at the weights that a run ends with: the main score's interval, and pictures of what goes wrong.

It costs no forward pass. Each rank keeps its samples' results from the best validation and from the test, and rank 0
gathers them once, at the end. Only a start whose best weights come from an earlier one validates those again.
"""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from torch import Tensor

from dtrain.config.values import names_code
from dtrain.data.loading.prefetch import Batch, Prefetcher
from dtrain.distributed.world import World
from dtrain.engine.kept_samples import KeptSamples, draw_mistakes
from dtrain.errors import UserError
from dtrain.runs.plan import Plan
from dtrain.tasks.base import significant_digits
from dtrain.tasks.scored_samples import ScoredSamples
from dtrain.trackers import Tracker

Intervals = dict[str, list[float]]  # by score
# Past these, resampling would take rank 0 minutes, and is left to `dtrain eval`.
_MOST_SAMPLES = 1_000_000
_MOST_OUTPUTS = 10_000_000
_MOST_SHARDS_FETCHED_AGAIN = 8  # each of the mistakes may lie in a shard of its own


class _Pass(NamedTuple):
    samples: KeptSamples
    stream: Prefetcher


class Review:
    """Every rank has one, and calls its methods in the same order."""

    def __init__(self, plan: Plan, world: World) -> None:
        self._plan = plan
        self._world = world
        # The user's own loss and metrics would have to be called again for each sample, or for each resample.
        self._keys = {plan.task.default_best_by, plan.best_by.key}
        if plan.best_by.own_metrics or (plan.best_by.key == "loss" and names_code(plan.config.loss)):
            self._keys = {plan.task.default_best_by}
        self._passes: dict[str, _Pass] = {}
        self._best_step: int | None = None

    def watch(
        self, name: str, stream: Prefetcher, batches: Iterable[tuple[Batch, Tensor]]
    ) -> Iterable[tuple[Batch, Tensor]]:
        """`batches` of `stream` with their outputs, as they are. The passes "val", "best" and "test" are kept."""
        if name not in ("val", "best", "test") or not self._can_afford(stream):
            return batches
        task, source = self._plan.task, stream.source
        with_outputs = task.needs_outputs(list(self._keys)) and len(source) * task.num_outputs <= _MOST_OUTPUTS
        samples = KeptSamples(source, task, self._plan.metrics, self._keys, with_outputs)
        self._passes[name] = _Pass(samples, stream)
        return samples.watch(batches)

    def _can_afford(self, stream: Prefetcher) -> bool:
        task, count = self._plan.task, len(stream.source)
        return count <= _MOST_SAMPLES and (not task.needs_outputs([]) or count * task.num_outputs <= _MOST_OUTPUTS)

    def note_best(self, step: int) -> None:
        """The validation at `step`, which has just ended, is the best so far."""
        if "val" in self._passes:
            self._passes["best"], self._best_step = self._passes.pop("val"), step

    def lacks_best(self, step: int, stream: Prefetcher) -> bool:
        """Whether the weights of `step` should go over the validation set `stream` again, as the pass "best"."""
        return step != self._best_step and self._can_afford(stream)

    def conclude(
        self, scores: Mapping[str, Mapping[str, float] | None], tracker: Tracker, step: int
    ) -> dict[str, Intervals]:
        """Every rank must call this. It logs the pictures, and returns intervals for `scores`: "best" and "test"."""
        intervals = {}
        for name, prefix in (("best", "val"), ("test", "test")):
            if name in self._passes and (of_split := scores[name]):
                kept, stream = self._passes.pop(name)
                if samples := kept.gather(self._world):
                    intervals[name] = self._intervals(samples, of_split)
                    _log_pictures(samples, stream, tracker, prefix, step)
        splits = self._plan.dataset.splits
        if "best" in intervals and splits.get("test") is splits["val"]:
            intervals["test"] = intervals["best"]
        return self._world.broadcast(intervals)

    def _intervals(self, samples: ScoredSamples, scores: Mapping[str, float]) -> Intervals:
        found = {key: samples.interval(key, score) for key, score in scores.items() if key in self._keys}
        return {
            key: [significant_digits(end) for end in ends]
            for key, ends in found.items()
            if ends and all(map(math.isfinite, ends))
        }


def _log_pictures(samples: ScoredSamples, stream: Prefetcher, tracker: Tracker, prefix: str, step: int) -> None:
    analysis, source = samples.analyse(), stream.source
    drawn = dict(analysis.pictures)
    shards_to_fetch = len(source.block_sizes) if source.is_fetched and source.block_sizes is not None else 0
    if analysis.mistakes and shards_to_fetch <= _MOST_SHARDS_FETCHED_AGAIN:
        with suppress(UserError):  # an image that can no longer be read must not fail a run that is done
            drawn["mistakes"] = draw_mistakes(analysis, samples.keys, stream)
    for name, picture in drawn.items():
        tracker.log_picture(f"{prefix}/{name}", picture, step)
