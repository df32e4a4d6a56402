"""Seeded choices of samples: the validation fraction and subsets. Part of the stored format."""

import numpy as np

from dtrain.data.sources.base import Source
from dtrain.data.sources.view import View
from dtrain.errors import UserError
from dtrain.runtime.seeding import key, permute


def _shuffled(length: int, stream: int) -> np.ndarray:
    return permute(np.arange(length), length, stream)


def _rank_in_class(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each sample: how many of its class come before it, and the size of its class."""
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    ranks = np.empty(len(labels), np.int64)
    ranks[np.argsort(classes, kind="stable")] = np.arange(len(labels)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return ranks, sizes[classes]


def hold_out(source: Source, fraction: float, seed: int) -> tuple[Source, Source]:
    """(train, validation): disjoint, and stratified unless the labels are floats."""
    order = _shuffled(len(source), key("hold-out", seed))
    labels = source.labels[order]
    ranks, sizes = _rank_in_class(labels if labels.dtype.kind == "i" else np.zeros(len(labels)))
    # Samples go in the order of their quantile in their class, and every class keeps one for training.
    quantiles = np.where(ranks + 1 < sizes, (ranks + 0.5) / sizes, np.inf)
    count = min(max(1, round(fraction * len(source))), int(np.isfinite(quantiles).sum()))
    if not count:
        raise UserError(f"--val-fraction: {source.name} has no class with a sample to spare. Give --val-data.")
    order = order[np.argsort(quantiles, kind="stable")]
    return View(source, np.sort(order[count:])), View(source, np.sort(order[:count]))


def candidates(source: Source, count: int, seed: int, how: str = "random") -> np.ndarray:
    """`count` indices, best first. A larger `count` starts with the same ones, except when balanced."""
    if how == "first":
        return np.arange(count)
    if how == "balanced":
        order = candidates(source, len(source), seed)
        return order[np.argsort(_rank_in_class(source.labels[order])[0], kind="stable")[:count]]
    if source.shards is None:
        return permute(np.arange(count), len(source), key("subset", seed))
    sizes, chosen = source.shards.sizes, []
    starts = np.cumsum(sizes) - sizes
    for shard in _shuffled(len(sizes), key("subset", seed)).tolist():  # shard by shard, so as to fetch few
        if taken := min(count, int(sizes[shard])):
            chosen.append(starts[shard] + permute(np.arange(taken), sizes[shard], key("subset", seed, shard)))
            count -= taken
    return np.concatenate(chosen)


def subset(source: Source, count: int | None, seed: int, balanced: bool) -> Source:
    if count is None or count >= len(source):
        return source
    return View(source, np.sort(candidates(source, count, seed, "balanced" if balanced else "random")))
