"""A digest that tells one dataset of the user's from another, such as two folds: its length and some samples."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils.data import Subset

from dtrain.data.sources.base import Sample
from dtrain.runtime.logs import track
from dtrain.runtime.seeding import digest, key, permute, preserve_global_rng, seed_global_rng

SAMPLES_READ = 64


def version(dataset: Any, read: Callable[[int], Sample]) -> str:
    """The digest of a map-style dataset, whose samples `read` returns. It leaves out where the files lie.

    The global generators are seeded for each sample. Images or labels that still differ on a second reading come from
    a generator of the dataset's own, and are left out.
    """
    length = len(dataset)
    indices = permute(np.arange(min(length, SAMPLES_READ)), length, key("content")).tolist() if length else []
    with preserve_global_rng():
        readings = [_digests(read, index) for index in track(2 * indices, 2 * len(indices), "Reading samples")]
    first, second = (zip(*half, strict=True) for half in (readings[: len(indices)], readings[len(indices) :]))
    repeatable = [column for column, again in zip(first, second, strict=True) if column == again]
    chosen = np.asarray(dataset.indices, np.int64) if isinstance(dataset, Subset) else None
    return digest(length, chosen, *repeatable)


def _digests(read: Callable[[int], Sample], index: int) -> tuple[str, str]:
    """Of one sample's images, and of its label."""
    seed_global_rng(key("content", index))
    try:
        images, label = read(index)
    except Exception:  # the loader reports it, with the sample's name, if the run needs this sample
        return "", ""
    return digest(*images), digest(np.asarray(label, np.float64))
