"""Finding the images under a folder, in an order that is the same on every system."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dtrain.data.sources.image_files import is_image_name
from dtrain.data.sources.spelling import nfc
from dtrain.data.sources.strings import Strings
from dtrain.errors import UserError
from dtrain.runtime.logs import track

_SYSTEM_FOLDERS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}


class Listing(NamedTuple):
    """The images under a root, in sorted order: first those loose in the root, then each top folder's.

    Attributes:
        paths: Each image's path, relative to the root.
        tops: "" for the root itself, then the names of the folders directly in it.
        counts: The number of images under each of `tops`.
        strays: The number of files that are not images.
    """

    paths: Strings
    tops: list[str]
    counts: np.ndarray
    strays: int

    @property
    def loose_count(self) -> int:
        """The number of images that lie directly in the root."""
        return int(self.counts[0])


def visible(folder: str | Path) -> list[os.DirEntry[str]]:
    """The entries of `folder`, sorted by name, without hidden files and what operating systems leave behind."""
    try:
        with os.scandir(folder) as entries:
            kept = [
                entry
                for entry in entries
                if not entry.name.startswith(".") and entry.name.lower() not in _SYSTEM_FOLDERS
            ]
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. Check the path and its permissions.") from None
    return sorted(kept, key=lambda entry: (nfc(entry.name), entry.name))


def is_folder(entry: os.DirEntry[str]) -> bool:
    """Whether `entry` is a folder, or a link to one."""
    try:
        return entry.is_dir()
    except OSError:  # a link that leads back to itself
        return False


def scan(root: Path) -> tuple[Listing, Strings]:
    """Walk `root`, following links. Returns its listing, and the relative path of every folder that was visited."""
    walk = _Walk(root)
    paths = Strings.of(walk.images())
    listing = Listing(paths=paths, tops=walk.tops, counts=np.array(walk.counts), strays=walk.strays)
    return listing, Strings.of(walk.folders)


class _Walk:
    """One walk through a root. `images` yields the paths, and fills in the counts as it goes."""

    def __init__(self, root: Path) -> None:
        self._root = root
        ancestors = {_inode(path) for start in (root.resolve(), root.absolute()) for path in (start, *start.parents)}
        top_folders = [entry for entry in visible(root) if is_folder(entry) and _inode(entry) not in ancestors]
        # A link to a folder above would loop, and one to another class would repeat its samples.
        self._barred = ancestors | {_inode(entry) for entry in top_folders}
        self.tops = ["", *(entry.name for entry in top_folders)]
        self.counts: list[int] = []
        self.folders: list[str] = []
        self.strays = 0

    def images(self) -> Iterator[str]:
        for top in track(self.tops, len(self.tops), f"Indexing {self._root}"):
            self.counts.append(0)
            yield from self._images_under(top)

    def _images_under(self, top: str) -> Iterator[str]:
        """Depth first: a folder's own images, then those of each folder in it."""
        pending = [top]
        visited = set()
        while pending:
            folder = pending.pop()
            self.folders.append(folder)
            prefix = f"{folder}/" if folder else ""
            subfolders = []
            for entry in visible(self._root / folder):
                if is_folder(entry):
                    inode = _inode(entry)
                    if inode not in self._barred and inode not in visited:
                        visited.add(inode)
                        subfolders.append(prefix + entry.name)
                elif is_image_name(entry.name):
                    self.counts[-1] += 1
                    yield prefix + entry.name
                else:
                    self.strays += 1
            pending += reversed(subfolders)


def _inode(path: os.PathLike[str]) -> tuple[int, int]:
    """What identifies a folder, whichever link leads to it."""
    status = os.stat(path)
    return status.st_dev, status.st_ino
