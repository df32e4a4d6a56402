"""The table cache: what dtrain has found out about data, as arrays, kept so that a later start need not look again.

It is in the user's home, so that a job on another node finds it. A run never depends on it: an entry that is missing
or damaged is worked out again, and one that cannot be written is not kept.
"""

import functools
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dtrain.runtime.files import DAMAGED_ARRAYS, CacheError, atomic, cache_folder
from dtrain.runtime.seeding import digest

_FORMAT = 1  # entries of another one have other names, and are evicted in time
_MOST_BYTES = 2_000_000_000  # ImageNet-1k takes a twentieth of it
_CLOCK_TICK_NS = 1_000_000_000  # some file systems keep whole seconds, and hide a second change within one


class TableCache:
    """Entries are named by a tuple of plain values, which must include all that their content depends on.

    Args:
        cache_dir: The value of `--cache-dir`. Tables go there only if the home is read-only.
    """

    def __init__(self, cache_dir: str | None) -> None:
        self._cache_dir = cache_dir

    def load(self, name: tuple[Any, ...]) -> dict[str, np.ndarray] | None:
        with suppress(CacheError, *DAMAGED_ARRAYS):
            path = self._path(name)
            with np.load(path) as entry:
                arrays = dict(entry)
            os.utime(path)  # the least recently used entries are evicted first
            return arrays
        return None

    def save(self, name: tuple[Any, ...], arrays: Mapping[str, Any]) -> None:
        with suppress(CacheError, OSError):
            path = self._path(name)
            _evict(path.parent, minute=time.monotonic() // 60)
            with atomic(path, durable=False) as file:
                np.savez(file, allow_pickle=False, **arrays)

    def _path(self, name: tuple[Any, ...]) -> Path:
        return self._folder() / digest(_FORMAT, *name)[:32]

    def _folder(self) -> Path:
        user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folder = Path(os.environ.get("DTRAIN_TABLES") or Path(user_cache, "dtrain", "tables"))
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
        return cache_folder(self._cache_dir, "tables")


def is_settled(ctimes: np.ndarray, read_at: int) -> np.ndarray:
    """Whether files that were read from `read_at` on will show any later change. Both times are in nanoseconds."""
    return ctimes < read_at - _CLOCK_TICK_NS


@functools.cache
def _evict(folder: Path, minute: float) -> None:
    """Bring the cache within its limit. Once a minute is enough, and spares a listing for each of many shards."""
    entries = []
    for path in folder.glob("[0-9a-f]" * 32):
        with suppress(FileNotFoundError):
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > _MOST_BYTES:
            path.unlink(missing_ok=True)
