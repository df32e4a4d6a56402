"""Telling apart two sets of image files that have the same names and labels, such as photos and their blurred copies.

A run's identity knows a folder or a manifest only by its names and labels, because reading every file at each start
would take too long, and because a damaged file may be repaired while the run goes on. So a checkpoint also keeps the
digests of a few images of each split. If most of those differ, the data is another, and so is the run.
"""

import os

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.index.archive.opening import names_archive
from dtrain.runs.dataset import Dataset
from dtrain.runs.trained_on import content_of

ImageDigests = dict[str, list[str | None]]  # by split, with None for a file that cannot be read
_COMPARED = 16  # images of each split


def sample_digests(dataset: Dataset, config: DataConfig) -> ImageDigests:
    """Digest evenly spaced images of each split that is read from files. It uses no collective."""
    named = [text for text in (config.data, config.val_data, config.test_data) if text]
    if not any(os.path.exists(text) or names_archive(text) for text in named):
        return {}  # generated images, which another Pillow may draw differently
    digests = {}
    for name, source in dataset.splits.items():
        if not source.shards and not source.runs_user_code:  # the identity has the content of those
            indices = np.unique(np.linspace(0, len(source) - 1, _COMPARED).astype(np.int64)).tolist()
            digests[name] = [content_of(source, index) for index in indices]
    return digests


def replaced_splits(before: ImageDigests, now: ImageDigests) -> list[str]:
    """The splits in which several of the sampled images, and more than half of them, have other bytes."""
    replaced = []
    for name in sorted(before.keys() & now.keys()):
        changed = [old for old, new in zip(before[name], now[name], strict=False) if old and new and old != new]
        if len(changed) > max(1, len(before[name]) / 2):
            replaced.append(name)
    return replaced
