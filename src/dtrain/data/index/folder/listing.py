"""Finding the images under a folder, in an order that is the same on every system.

Hidden files, links that loop and dtrain's own output are left out. A long listing is kept in the table cache.
"""

import importlib.util
import json
import os
import re
import time
from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.index.any_path import AnyPath
from dtrain.data.index.spelling import nfc
from dtrain.data.index.table import Strings, is_heif_name, is_image_name
from dtrain.data.store.blame import raise_unless_of_the_file
from dtrain.data.store.table_cache import TableCache, is_settled
from dtrain.errors import UserError
from dtrain.runtime.logs import track

_SYSTEM_FOLDERS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}

_WORTH_KEEPING = 10_000  # images

_RUN_ENTRIES = {"config.toml", "summary.json", "metrics.jsonl", "log.txt", ".lock", "checkpoints", "tensorboard"}
_RUN_ENTRIES |= {"dtrain-events.jsonl"}
_REPLAY_FILES = {"batch.pt", "batch.png", "samples.csv"}
_EVAL_TABLES = {"predictions.csv", "per_class.csv", "confusion.csv", "mistakes.csv", "samples.npz"}
_EVAL_PICTURES = {"confusion.png", "per_class.png", "mistakes.png", "roc.png", "precision_recall.png"}
_EVAL_EVENTS_SUFFIX = ".dtrain-eval"
# A shard, or a split's table: `train-000012.tar`, `train.index.npy`.
_PACKED_FILE = re.compile(r"(train|val|test|shard)-\d{6}\.tar|(train|val|test|all)\.(index|facts)\.npy")
_CACHE = re.compile(r"dtrain-\d+")  # the byte cache of the user with that id


class AnyEntry(Protocol):
    """An `os.DirEntry`, or its like in an archive."""

    @property
    def name(self) -> str: ...

    def is_dir(self) -> bool: ...


class Listing(NamedTuple):
    """The images under a root, in sorted order: first those loose in the root, then each top folder's.

    Attributes:
        paths: Each image's path, relative to the root.
        tops: "" for the root itself, then the names of the folders directly in it.
        counts: The number of images under each of `tops`.
        left_out: How much else was found of each kind: an extension such as ".txt", "hidden", or a folder's path.
    """

    paths: Strings
    tops: list[str]
    counts: np.ndarray
    left_out: dict[str, int]


def visible(folder: AnyPath) -> list[AnyEntry]:
    """The entries of `folder`, sorted by name, without hidden files and what operating systems leave behind."""
    return [entry for entry in _entries(folder) if not _is_hidden(entry.name)]


def is_folder(entry: AnyEntry) -> bool:
    """Whether `entry` is a folder, or a link to one."""
    try:
        return entry.is_dir()
    except OSError:  # a link that leads back to itself
        return False


def holds_images(folder: AnyPath) -> bool:
    """Whether any image of the user's is under `folder`. It stops at the first, or where it cannot list a folder."""
    with suppress(UserError):
        return any(_Walk(folder, takes_heif=True).images())
    return False


def _kind_of_file(name: str) -> str:
    """What a file that is no sample is counted as in `Listing.left_out`."""
    if _is_hidden(name):
        return "hidden"
    return os.path.splitext(name)[1].lower() or "no extension"


def scan(root: AnyPath, takes_heif: bool) -> tuple[Listing, Strings]:
    """Walk `root`, following links. Returns its listing, and the relative path of every folder that was visited."""
    walk = _Walk(root, takes_heif)
    paths = Strings.of(track(walk.images(), None, f"Listing {root}"))
    return Listing(paths, walk.tops, np.array(walk.counts), dict(walk.left_out)), Strings.of(walk.folders)


class _Walk:
    """One walk through a root. `images` yields the paths, and fills in the other attributes as it goes."""

    def __init__(self, root: AnyPath, takes_heif: bool) -> None:
        self._root = root
        self._takes_heif = takes_heif
        self.counts: list[int] = []
        self.folders: list[str] = []
        self.left_out: Counter[str] = Counter()

        ancestors = _ancestors(root)
        top_folders = [
            entry
            for entry in self._users_entries("")
            if is_folder(entry) and not _is_hidden(entry.name) and _inode(root / entry.name) not in ancestors
        ]
        self.left_out.clear()  # the walk lists the root again
        # A link to a folder above would loop, and one to another class would repeat its samples.
        self._barred = ancestors | {_inode(root / entry.name) for entry in top_folders}
        self.tops = ["", *(entry.name for entry in top_folders)]

    def images(self) -> Iterator[str]:
        for top in self.tops:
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
            walked_by_themselves = set() if folder else set(self.tops)
            subfolders = []
            for entry in self._users_entries(folder):
                if not is_folder(entry):
                    if self._is_sample(entry.name):
                        self.counts[-1] += 1
                        yield prefix + entry.name
                    else:
                        self.left_out[_kind_of_file(entry.name)] += 1
                elif entry.name not in walked_by_themselves:
                    inode = _inode(self._root / folder / entry.name)
                    if _is_hidden(entry.name) or inode in self._barred or inode in visited:
                        self.left_out[f"folder {prefix}{entry.name}"] += 1
                    else:
                        visited.add(inode)
                        subfolders.append(prefix + entry.name)
            pending += reversed(subfolders)

    def _users_entries(self, folder: str) -> list[AnyEntry]:
        """The folder's entries, without those that dtrain wrote."""
        entries = _entries(self._root / folder)
        own = own_names({entry.name for entry in entries})
        if own:
            self.left_out["of dtrain's own output"] += len(own)
        return [entry for entry in entries if entry.name not in own]

    def _is_sample(self, name: str) -> bool:
        if _is_hidden(name) or not is_image_name(name):
            return False
        return self._takes_heif or not is_heif_name(name)


def _entries(folder: AnyPath) -> list[AnyEntry]:
    if not isinstance(folder, Path):
        return sorted(folder.entries(), key=_sort_key)
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=_sort_key)
    except OSError as error:
        raise_unless_of_the_file(error, str(folder))
        raise UserError(f"Cannot list {folder}: {error.strerror}. Check the path and its permissions.") from None


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FOLDERS


def _sort_key(entry: AnyEntry) -> tuple[str, str]:
    return nfc(entry.name), entry.name


def _ancestors(root: AnyPath) -> set[Hashable]:
    """`root` and the folders above it, to which a link could lead back. An archive has no links to folders."""
    if not isinstance(root, Path):
        return set()
    return {_inode(path) for start in (root.resolve(), root.absolute()) for path in (start, *start.parents)}


def _inode(path: AnyPath) -> Hashable:
    """What identifies a folder, whichever link leads to it."""
    if not isinstance(path, Path):
        return path.parts
    status = os.stat(path)
    return status.st_dev, status.st_ino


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


def own_names(names: Collection[str]) -> set[str]:
    """Those of a folder's `names` that dtrain wrote. `names` includes the hidden ones.

    Each kind of output is known by names that occur together. Only dtrain's own entries are picked out, since `--out`
    may be a folder that also holds the user's files.
    """
    own: set[str] = set()
    if "summary.json" in names and "config.toml" in names and "metrics.jsonl" in names:
        own |= _RUN_ENTRIES
    if "batch.pt" in names and "batch.png" in names:
        own |= _REPLAY_FILES
    if "predictions.csv" in names:
        events = {name for name in names if name.endswith(_EVAL_EVENTS_SUFFIX)}
        if events or "confusion.csv" in names:
            own |= _EVAL_TABLES | _EVAL_PICTURES | events
    if "index.json" in names or ".packing" in names:
        packed = {name for name in names if _PACKED_FILE.fullmatch(name)}
        if packed:
            own |= packed | {"index.json", ".packing"}
    own |= {name for name in names if name.startswith("dtrain-") and _CACHE.fullmatch(name)}
    return own.intersection(names)
