"""Putting the runs of a row together, sample by sample.

A *repeat* is one pass over the data with one seed: the validation sets of all its folds, joined. Without folds, and on
a test set, each run is a repeat. A row's score is the mean of its repeats' scores. A resample gives a sample the same
weight in every repeat and in every row, so three seeds do not pass for three times the data.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dtrain.commands.compare.predictions import samples_of
from dtrain.commands.compare.rows import Estimate, Row
from dtrain.errors import UserError
from dtrain.tasks.resampling import Bootstrap, Statistic, difference
from dtrain.tasks.scored_samples import ScoredSamples


class Pool:
    """Every sample that any of `repeats` has scored, sorted by key, so that pools of the same samples line up.

    Attributes:
        samples: Each sample once, without outputs or scores.
        coverage: For each, the share of the repeats that have it. That is below 1 if they drew other validation sets.
    """

    def __init__(self, repeats: Sequence[ScoredSamples], name: str) -> None:
        self.name = name
        self._repeats = repeats
        everything = ScoredSamples.joined([replace(repeat, outputs=None, scores={}) for repeat in repeats])
        names = np.concatenate([_distinct_names(repeat.keys) for repeat in repeats])
        _, firsts, places, counts = np.unique(names, return_index=True, return_inverse=True, return_counts=True)
        groups = None if everything.groups is None else everything.groups[firsts]
        keys, labels = everything.keys[firsts], everything.labels[firsts]
        self.samples = ScoredSamples(everything.task, keys, groups, labels, outputs=None, scores={})
        self.coverage = counts / len(repeats)
        self._places = np.split(places, np.cumsum([len(repeat.keys) for repeat in repeats])[:-1])
        if not np.array_equal(self.samples.labels[places], everything.labels):
            raise UserError(f"The runs of {name} have different labels for one sample. Train them on the same data.")

    def statistic(self, key: str) -> Statistic | None:
        """The mean of the score over the repeats. None for a user's own score, and if the outputs are not finite."""
        parts = [part for repeat in self._repeats if (part := repeat.statistic(key))]
        if len(parts) < len(self._repeats):
            return None

        def mean(weights: np.ndarray) -> np.ndarray:
            return np.mean([part.of_weights(weights[own]) for part, own in zip(parts, self._places, strict=True)], 0)

        return replace(parts[0], of_weights=mean, low=min(part.low for part in parts))

    def estimate(self, key: str) -> Estimate:
        return _estimate(self.samples.bootstrap(), self.statistic(key))

    def mean_outputs(self) -> np.ndarray:
        """Each sample's outputs, averaged over the repeats that have it. The pool must have been made with those."""
        outputs = [repeat.outputs for repeat in self._repeats if repeat.outputs is not None]
        total = np.zeros((len(self.coverage), *outputs[0].shape[1:]), np.float32)
        counts = np.zeros((len(total), *[1] * (total.ndim - 1)), np.float32)
        for values, places in zip(outputs, self._places, strict=True):
            total[places] += values
            counts[places] += 1
        total /= counts
        return total


def pool_of(row: Row, split: str, eval_flags: dict[str, Any], with_outputs: bool) -> Pool:
    """It evaluates the row's runs, if that has not been done."""
    repeats = defaultdict(list)
    for run in row.runs:
        is_a_part = split == "val" and run.fold is not None
        repeats[run.seeds if is_a_part else run.folder].append(samples_of(run, split, eval_flags, with_outputs))
    if len({_meaning(fold) for folds in repeats.values() for fold in folds}) > 1:
        raise UserError(f"The runs of {row.name} have different classes. Train them all on the same data.")
    return Pool([ScoredSamples.joined(folds) for folds in repeats.values()], row.name)


def paired_differences(pool: Pool, baseline: Pool, keys: Sequence[str]) -> dict[str, Estimate]:
    """`pool`'s scores less `baseline`'s. Both are scored on each resample, so the luck of the draw mostly cancels."""
    ours, theirs = pool.samples, baseline.samples
    problem = None
    if not (np.array_equal(ours.keys, theirs.keys) and np.array_equal(pool.coverage, baseline.coverage)):
        problem = "were not scored on the same samples. Give them the same data, folds and --split-seed"
    elif _meaning(ours) != _meaning(theirs) or not np.array_equal(ours.labels, theirs.labels):
        problem = "have different classes or labels. Give them the same data"
    if problem:
        raise UserError(f"There is no paired difference: {pool.name} and {baseline.name} {problem}.")

    bootstrap = (ours if theirs.groups is None else theirs).bootstrap()
    differences = {}
    for key in keys:
        first, second = pool.statistic(key), baseline.statistic(key)
        differences[key] = _estimate(bootstrap, difference(first, second) if first and second else None)
    return differences


def _estimate(bootstrap: Bootstrap, statistic: Statistic | None) -> Estimate:
    if statistic is None:
        return Estimate(math.nan, math.nan, math.nan)
    return Estimate(bootstrap.estimate(statistic), *bootstrap.interval(statistic))


def _meaning(samples: ScoredSamples) -> tuple[str, int, tuple[str, ...]]:
    return samples.task.name, samples.task.num_outputs, tuple(samples.task.class_names)


def _distinct_names(keys: np.ndarray) -> np.ndarray:
    """Each key, with the number of samples before it that have the same key."""
    seen: Counter[str] = Counter()
    names = []
    for key in keys.tolist():
        names.append(f"{key}\0{seen[key]}")
        seen[key] += 1
    return np.array(names)
