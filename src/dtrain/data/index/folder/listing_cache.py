"""Keeping a large folder's listing in the node's cache, so that ranks and later runs need not walk it again."""

import importlib.util
import json
import os
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from dtrain.config import DataConfig
from dtrain.data import format1
from dtrain.data.index.archive.path import AnyPath, ArchivePath
from dtrain.data.index.folder.listing import LeftOut, Listing, Rules, scan
from dtrain.data.index.strings import Strings
from dtrain.runtime.files import DAMAGED_ARRAYS, atomic, cache_folder, locked, using_cache
from dtrain.runtime.seeding import digest

FORMAT = 2
_WORTH_KEEPING = 10_000  # images
_CLOCK_TICK_NS = 2e9  # the coarsest that a file system's modification times are


def list_images(root: AnyPath, config: DataConfig) -> Listing:
    """The images under `root`, from the cache if no folder has changed since they were listed.

    Adding, removing or renaming a file changes its folder's modification time, so only folders need checking.
    """
    rules = _rules(config)
    if isinstance(root, ArchivePath):  # its names are in memory already
        return scan(root, rules)[0]
    entry = cache_folder(config.cache_dir, "folders") / digest(FORMAT, root.resolve(), *rules)[:32]
    # One process walks while the others wait. Entries share 16 locks, so that lock files do not pile up.
    with using_cache(entry.parent), locked(entry.parent / f"{entry.name[0]}.lock"):
        kept = _load_if_current(entry, root)
        if kept is not None:
            return kept
        began = time.time_ns()
        listing, folders = scan(root, rules)
        times = _modification_times(root, folders)
        settled = times.max() < began - _CLOCK_TICK_NS  # a second change within the same tick would go unseen
        if len(listing.paths) >= _WORTH_KEEPING and settled:
            _save(entry, listing, folders, times)
        return listing


def _rules(config: DataConfig) -> Rules:
    rules = format1.rules(config)
    return Rules(
        takes_heif=rules.heic_photos_are_images and importlib.util.find_spec("pillow_heif") is not None,
        takes_own_output=not rules.own_output_is_left_out,
    )


def _load_if_current(entry: Path, root: Path) -> Listing | None:
    """None if the entry is missing, damaged or out of date."""
    with suppress(*DAMAGED_ARRAYS), np.load(entry) as kept:
        if np.array_equal(_modification_times(root, Strings(kept["folders"])), kept["times"]):
            return Listing(
                paths=Strings(kept["paths"]),
                tops=kept["tops"].tolist(),
                counts=kept["counts"],
                left_out=LeftOut(*json.loads(str(kept["left_out"]))),
            )
    return None


def _save(entry: Path, listing: Listing, folders: Strings, times: np.ndarray) -> None:
    with suppress(OSError), atomic(entry, durable=False) as file:  # the run can do without the cache
        np.savez(
            file,
            allow_pickle=False,
            folders=folders.text,
            times=times,
            paths=listing.paths.text,
            tops=listing.tops,
            counts=listing.counts,
            left_out=json.dumps(listing.left_out),
        )


def _modification_times(root: Path, folders: Strings) -> np.ndarray:
    return np.array([os.stat(root / folder).st_mtime_ns for folder in folders])
