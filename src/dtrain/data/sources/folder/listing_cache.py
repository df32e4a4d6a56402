"""Keeping a large folder's listing in the node's cache, so that ranks and later runs need not walk it again."""

import os
import time
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from dtrain.data.sources.folder.listing import Listing, scan
from dtrain.data.sources.strings import Strings
from dtrain.runtime.files import atomic, cache_folder, locked
from dtrain.runtime.seeding import digest

FORMAT = 1
_WORTH_KEEPING = 10_000  # images
_CLOCK_TICK_NS = 2e9  # the coarsest that a file system's modification times are


def list_images(root: Path, cache_dir: str | None) -> Listing:
    """The images under `root`, from the cache if no folder has changed since they were listed.

    Adding, removing or renaming a file changes its folder's modification time, so only folders need checking.
    """
    entry = cache_folder(cache_dir, "folders") / digest(FORMAT, root.resolve())[:32]
    # One process walks while the others wait. Entries share 16 locks, so that lock files do not pile up.
    with locked(entry.parent / f"{entry.name[0]}.lock"):
        kept = _load_if_current(entry, root)
        if kept is not None:
            return kept
        began = time.time_ns()
        listing, folders = scan(root)
        times = _modification_times(root, folders)
        settled = times.max() < began - _CLOCK_TICK_NS  # a second change within the same tick would go unseen
        if len(listing.paths) >= _WORTH_KEEPING and settled:
            _save(entry, listing, folders, times)
        return listing


def _load_if_current(entry: Path, root: Path) -> Listing | None:
    """None if the entry is missing, damaged or out of date."""
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(entry) as kept:
        if np.array_equal(_modification_times(root, Strings(kept["folders"])), kept["times"]):
            return Listing(
                paths=Strings(kept["paths"]),
                tops=kept["tops"].tolist(),
                counts=kept["counts"],
                strays=int(kept["strays"]),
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
            strays=listing.strays,
        )


def _modification_times(root: Path, folders: Strings) -> np.ndarray:
    return np.array([os.stat(root / folder).st_mtime_ns for folder in folders])
