"""Keeping a large folder's listing in the table cache, so that later starts need not walk it again."""

import importlib.util
import json
import os
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.index.any_path import AnyPath
from dtrain.data.index.folder.listing import Listing, scan
from dtrain.data.index.strings import Strings
from dtrain.data.store.table_cache import TableCache, is_settled

_WORTH_KEEPING = 10_000  # images


def list_images(root: AnyPath, config: DataConfig) -> Listing:
    """The images under `root`, from the cache if no folder has changed since they were listed.

    Adding, removing or renaming a file changes its folder's times, so only folders need checking. `tar -x` and
    `rsync -a` set the mtime back, but nothing can set the ctime.
    """
    takes_heif = importlib.util.find_spec("pillow_heif") is not None
    if not isinstance(root, Path):  # an archive's names are in memory already
        return scan(root, takes_heif)[0]
    cache, name = TableCache(config.cache_dir), ("folder listing", root.resolve(), takes_heif)
    kept = cache.load(name)
    if kept and np.array_equal(_times(root, Strings(kept["folders"])), kept["times"]):
        left_out = json.loads(str(kept["left_out"]))
        return Listing(Strings(kept["paths"]), kept["tops"].tolist(), kept["counts"], left_out)

    began = time.time_ns()
    listing, folders = scan(root, takes_heif)
    times = _times(root, folders)
    if len(listing.paths) >= _WORTH_KEEPING and is_settled(times[:, 1], began).all():
        arrays = {"paths": listing.paths.text, "tops": listing.tops, "counts": listing.counts}
        cache.save(name, arrays | {"left_out": json.dumps(listing.left_out), "folders": folders.text, "times": times})
    return listing


def _times(root: Path, folders: Strings) -> np.ndarray:
    """int64 [folders, 2]: the mtime and the ctime of each, or zeros if it is gone."""
    times = np.zeros((len(folders), 2), np.int64)
    for number, folder in enumerate(folders):
        with suppress(OSError):
            status = os.stat(root / folder)
            times[number] = status.st_mtime_ns, status.st_ctime_ns
    return times
