"""The 95% interval of each score that `dtrain eval` reports."""

import math
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np
import torch

from dtrain.distributed.world import World
from dtrain.runtime.logs import log, quiet
from dtrain.tasks.metrics.collection import Metrics
from dtrain.tasks.resampling import FEW_GROUPS, FEWEST_RESAMPLES, Statistic
from dtrain.tasks.scored_samples import ScoredSamples
from dtrain.trackers.console import format_scores

Intervals = dict[str, tuple[float, float]]
_MOST_VALUES_RESCORED = 5_000_000  # samples times outputs


def find_intervals(
    scores: Mapping[str, float], samples: ScoredSamples, metrics: Metrics, device: torch.device
) -> Intervals:
    """It uses no collective. A score that has no interval gets NaN at both ends."""
    intervals = {}
    for key, score in scores.items():
        if key == "count":
            continue
        interval = None
        if key in samples.task.uninformative_scores():  # top-5 of five classes is 100 in any sample
            interval = score, score
        elif math.isfinite(score):
            interval = samples.interval(key, score)
            if interval is None and (slow_way := _by_scoring_again(key, samples, metrics, device)):
                interval = samples.interval(key, score, slow_way)
        intervals[key] = interval or (math.nan, math.nan)
    return intervals


def _by_scoring_again(key: str, samples: ScoredSamples, metrics: Metrics, device: torch.device) -> Statistic | None:
    """For a metric that takes no weights, each resample is a copy of the split in which samples repeat."""
    if samples.outputs is None or samples.outputs.size > _MOST_VALUES_RESCORED:
        log.info(f"{key} gets no interval: it would be called {FEWEST_RESAMPLES} times, on too many outputs.")
        return None
    outputs = torch.from_numpy(samples.outputs).to(device)
    labels = torch.from_numpy(samples.labels).to(device, samples.task.label_dtype)
    alone = World(device=device)
    every_row = np.arange(len(labels))

    def score_of(rows: np.ndarray) -> float:
        # A resample may lack a class, on which a sound metric may fail.
        with suppress(Exception), quiet(), warnings.catch_warnings(action="ignore"):
            return metrics.score_once(key, outputs[rows], labels[rows], alone)
        return math.nan

    def of_weights(weights: np.ndarray) -> np.ndarray:
        scores = [score_of(np.repeat(every_row, times_drawn)) for times_drawn in weights.T.astype(np.int64)]
        score_of(every_row)  # a metric may save or plot what it sees, so its last call must be with the real split
        return np.array(scores, np.float64)

    return Statistic(of_weights, is_slow=True)


def log_intervals(
    scores: Mapping[str, float], intervals: Intervals, samples: ScoredSamples, hidden: Collection[str]
) -> None:
    count = samples.bootstrap().group_count
    lines = [f"95% intervals, from resampling the {count:,} {'samples' if samples.groups is None else 'groups'}:"]
    for key, ends in intervals.items():
        if key not in hidden:
            low, high = (format_scores({key: end}).removeprefix(f"{key} ") for end in ends)
            lines.append(f"{format_scores({key: scores[key]})} ({low} to {high})")
    log.info("\n  ".join(lines))
    if samples.groups is not None and count < FEW_GROUPS:
        log.warning(f"With only {count} group(s), the intervals are rough.")
