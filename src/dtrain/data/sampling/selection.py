"""Seeded choices of samples: the validation fraction and subsets. They are part of the stored format."""

import numpy as np

from dtrain.data.sources.base import Source
from dtrain.data.sources.view import View
from dtrain.errors import UserError
from dtrain.runtime.seeding import key, permute


def hold_out(source: Source, strata: np.ndarray, fraction: float, seed: int) -> tuple[Source, Source]:
    """Divide `source` into (train, validation).

    `strata` gives each sample a group, such as its class. About `fraction` of every group is held out, and every
    group keeps at least one sample for training.
    """
    order = _shuffled(len(source), key("hold-out", seed))
    places, group_sizes = _places_in_groups(strata[order])
    # Taking samples in the order of their quantile within their group takes from all groups in proportion.
    quantiles = (places + 0.5) / group_sizes
    quantiles[places == group_sizes - 1] = np.inf
    spare = int(np.isfinite(quantiles).sum())
    if not spare:
        raise UserError(f"--val-fraction: {source.name} has no class with a sample to spare. Give --val-data.")
    count = min(max(1, round(fraction * len(source))), spare)
    order = order[np.argsort(quantiles, kind="stable")]
    return View(source, np.sort(order[count:])), View(source, np.sort(order[:count]))


def subset(source: Source, count: int | None, seed: int, balanced: bool) -> Source:
    """`count` of the samples, in their stored order; or the source itself, if it has no more than that."""
    if count is None or count >= len(source):
        return source
    return View(source, np.sort(choose(source, count, seed, "balanced" if balanced else "random")))


def choose(source: Source, count: int, seed: int, how: str) -> np.ndarray:
    """`count` indices: the "first" ones, "random" ones, or ones that are "balanced" by class.

    A larger `count` starts with the same indices.
    """
    if how == "first":
        return np.arange(count)
    if how == "balanced":
        order = choose(source, len(source), seed, "random")
        places, _ = _places_in_groups(source.labels[order])
        return order[np.argsort(places, kind="stable")[:count]]  # each class's first, then each one's second, ...
    if source.shards:
        return _choose_shard_by_shard(source.shards.sizes, count, seed)
    return permute(np.arange(count), len(source), key("subset", seed))


def _choose_shard_by_shard(sizes: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Use up one shard before the next, so that few need to be fetched."""
    starts = np.cumsum(sizes) - sizes
    chosen = []
    for shard in _shuffled(len(sizes), key("subset", seed)).tolist():
        taken = min(count, int(sizes[shard]))
        if taken:
            chosen.append(starts[shard] + permute(np.arange(taken), sizes[shard], key("subset", seed, shard)))
            count -= taken
    return np.concatenate(chosen)


def _shuffled(length: int, stream: int) -> np.ndarray:
    return permute(np.arange(length), length, stream)


def _places_in_groups(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each sample: how many of its group come before it, and the size of its group."""
    _, group_of, sizes = np.unique(groups, axis=0, return_inverse=True, return_counts=True)
    group_starts = np.cumsum(sizes) - sizes
    places = np.empty(len(groups), np.int64)
    places[np.argsort(group_of, kind="stable")] = np.arange(len(groups)) - np.repeat(group_starts, sizes)
    return places, sizes[group_of]
