"""Seeded choices of samples: the validation fraction and subsets. They are part of the stored format."""

import numpy as np

from dtrain.data.sources.base import Source
from dtrain.data.sources.view import View
from dtrain.errors import UserError
from dtrain.runtime.seeding import key, permute


def hold_out(source: Source, strata: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """bool [samples], whether each sample of `source` goes into the validation set.

    `strata` gives each sample a *stratum*, such as its class. About `fraction` of every stratum is held out, and every
    stratum keeps at least one sample for training.
    """
    order = _shuffled(len(source), key("hold-out", seed))
    places, stratum_sizes = _places_in_strata(strata[order])
    # Taking samples in the order of their quantile within their stratum takes from all strata in proportion.
    quantiles = (places + 0.5) / stratum_sizes
    quantiles[places == stratum_sizes - 1] = np.inf
    spare = int(np.isfinite(quantiles).sum())
    if not spare:
        raise UserError(f"--val-fraction: {source.name} has no class with a sample to spare. Give --val-data.")
    count = min(max(1, round(fraction * len(source))), spare)
    is_held_out = np.zeros(len(source), bool)
    is_held_out[order[np.argsort(quantiles, kind="stable")[:count]]] = True
    return is_held_out


def subset_rows(source: Source, count: int | None, seed: int, balanced: bool) -> np.ndarray | None:
    """The indices of `count` of the samples, in ascending order; or None, if the source has no more than that."""
    if count is None or count >= len(source):
        return None
    return np.sort(choose(source, count, seed, "balanced" if balanced else "random"))


def subset(source: Source, count: int | None, seed: int, balanced: bool) -> Source:
    """The samples that `subset_rows` names."""
    rows = subset_rows(source, count, seed, balanced)
    return source if rows is None else View(source, rows)


def choose(source: Source, count: int, seed: int, how: str) -> np.ndarray:
    """`count` indices: the "first" ones, "random" ones, or ones that are "balanced" by class.

    A larger `count` starts with the same indices.
    """
    if how == "first":
        return np.arange(count)
    if how == "balanced":
        order = choose(source, len(source), seed, "random")
        places, _ = _places_in_strata(source.labels[order])
        return order[np.argsort(places, kind="stable")[:count]]  # each class's first, then each one's second, ...
    if source.block_sizes is not None:
        return _choose_block_by_block(source.block_sizes, count, seed)
    return permute(np.arange(count), len(source), key("subset", seed))


def _choose_block_by_block(sizes: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Use up one block before the next, so that few need to be fetched."""
    starts = np.cumsum(sizes) - sizes
    chosen = []
    for block in _shuffled(len(sizes), key("subset", seed)).tolist():
        taken = min(count, int(sizes[block]))
        if taken:
            chosen.append(starts[block] + permute(np.arange(taken), sizes[block], key("subset", seed, block)))
            count -= taken
    return np.concatenate(chosen)


def _shuffled(length: int, stream: int) -> np.ndarray:
    return permute(np.arange(length), length, stream)


def _places_in_strata(strata: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each sample: how many of its stratum come before it, and the size of its stratum."""
    _, stratum_of, sizes = np.unique(strata, axis=0, return_inverse=True, return_counts=True)
    stratum_starts = np.cumsum(sizes) - sizes
    places = np.empty(len(strata), np.int64)
    places[np.argsort(stratum_of, kind="stable")] = np.arange(len(strata)) - np.repeat(stratum_starts, sizes)
    return places, sizes[stratum_of]
