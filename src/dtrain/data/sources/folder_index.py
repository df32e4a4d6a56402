"""Listing the images under a folder, once per node if there are many."""

import os
import time
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dtrain.data.sources.image_files import is_image_name
from dtrain.data.sources.spelling import nfc
from dtrain.data.sources.strings import Strings
from dtrain.errors import UserError
from dtrain.runtime.files import atomic, cache_folder, locked
from dtrain.runtime.logs import track
from dtrain.runtime.seeding import digest

FORMAT = 1
_WORTH_KEEPING = 10_000  # files
_SYSTEM_FOLDERS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}


class Listing(NamedTuple):
    """Images in sorted order: first those loose in the root, then each top folder's."""

    paths: Strings
    tops: list[str]  # '' for the root itself, then the top folders
    counts: np.ndarray  # images under each of those
    strays: int  # files that are not images


def visible(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            kept = [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _SYSTEM_FOLDERS]
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. Check the path and its permissions.") from None
    return sorted(kept, key=lambda entry: (nfc(entry.name), entry.name))


def is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that leads back to itself
        return False


def list_images(root: Path, cache_dir: str | None) -> Listing:
    """A kept listing holds while no folder's time has changed: adding or renaming a file changes it."""
    entry = cache_folder(cache_dir, "folders") / digest(FORMAT, root.resolve())[:32]
    with locked(entry.parent / f"{entry.name[0]}.lock"):
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(entry) as kept:
            if np.array_equal(_times(root, Strings(kept["folders"])), kept["times"]):
                return Listing(Strings(kept["paths"]), kept["tops"].tolist(), kept["counts"], int(kept["strays"]))
        began = time.time_ns()
        listing, folders = _scan(root)
        times = _times(root, folders)
        settled = times.max() < began - 2e9  # a change within the clock's last tick would go unseen
        if len(listing.paths) >= _WORTH_KEEPING and settled:
            with suppress(OSError), atomic(entry, durable=False) as file:
                arrays = listing._asdict() | {"paths": listing.paths.text}
                np.savez(file, allow_pickle=False, folders=folders.text, times=times, **arrays)
        return listing


def _times(root: Path, folders: Strings) -> np.ndarray:
    return np.array([os.stat(root / folders[n]).st_mtime_ns for n in range(len(folders))])


def _scan(root: Path) -> tuple[Listing, Strings]:
    def identity(path: os.PathLike[str]) -> tuple[int, int]:
        status = os.stat(path)
        return status.st_dev, status.st_ino

    above = {identity(path) for start in (root.resolve(), root.absolute()) for path in (start, *start.parents)}
    tops = [entry for entry in visible(root) if is_folder(entry) and identity(entry) not in above]
    # A link to a folder above, to another class or to one already walked would loop or repeat samples.
    barred = above | {identity(top) for top in tops}
    folders, counts, strays = [], [], 0

    def images() -> Iterator[str]:
        nonlocal strays
        for top in track(["", *(top.name for top in tops)], len(tops) + 1, f"Indexing {root}"):
            counts.append(0)
            pending, walked = [top], set()
            while pending:
                folders.append(folder := pending.pop())
                below = []
                for entry in visible(root / folder):
                    path = f"{folder}/{entry.name}" if folder else entry.name
                    if is_folder(entry):
                        if (found := identity(entry)) not in barred and found not in walked:
                            walked.add(found)
                            below.append(path)
                    elif is_image_name(entry.name):
                        counts[-1] += 1
                        yield path
                    else:
                        strays += 1
                pending += reversed(below)

    paths = Strings.of(images())
    return Listing(paths, ["", *(top.name for top in tops)], np.array(counts), strays), Strings.of(folders)
