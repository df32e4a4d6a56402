"""Keeping the byte cache's folder within its limit, without looking at all of its files for each new one.

The processes of a node share a running total, the *tally*, in a lock file. It is raised before a file grows and
lowered after one has shrunk, so a process that is killed in between leaves it too high, never too low.

The files are counted afresh when the tally is missing, and when a process has used up its list of files to evict.
Evicting a whole cache therefore counts it about once.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from dtrain.runtime.files import is_at, locked, try_lock

_TALLY_NAME = ".room"
_TALLY = struct.Struct("<q")


class _File(NamedTuple):
    """A file in the cache. Files sort in the order of their eviction."""

    last_wanted_ns: int
    size: int
    name: str


class Room:
    """The bytes in `folder`. Whatever removes, renames or resizes a file there does so within `held`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tally = -1  # the lock file's descriptor; this and `_used` are current only within `held`
        self._used = 0
        self._evictable: list[_File] = []  # as they were at the latest count, the next to go last

    def used(self) -> int:
        """Count the bytes in use. This needs no lock."""
        return sum(file.size for file in self._list_files())

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold the node's lock on the room, which the other methods need."""
        with locked(self._folder / _TALLY_NAME) as file:
            self._tally = file.fileno()
            try:
                (self._used,) = _TALLY.unpack(os.pread(self._tally, _TALLY.size, 0))
            except struct.error:
                self._count()
            yield
            self._write_tally()

    def resize(self, file: BinaryIO, size: int, limit: int) -> bool:
        """Make `file` so long, evicting others to stay within `limit`. Returns False if too few can be evicted."""
        growth = size - os.fstat(file.fileno()).st_size
        if growth > 0:
            self._evict_down_to(limit - growth)
            if self._used + growth > limit:
                self._count()
                self._evict_down_to(limit - growth)
            if self._used + growth > limit:
                return False
        self._used += growth
        if growth > 0:
            self._write_tally()
        os.ftruncate(file.fileno(), size)
        return True

    def remove(self, name: str) -> None:
        """Delete a file, unless it is locked, as one is while it is being written."""
        path = self._folder / name
        with suppress(FileNotFoundError), path.open("r+b") as file:
            if try_lock(file) and is_at(file, path):
                path.unlink()
                self._used -= os.fstat(file.fileno()).st_size

    def _evict_down_to(self, most: int) -> None:
        while self._used > most and self._evictable:
            file = self._evictable.pop()
            # A file that was wanted or made after the count is newer than all the rest of the list, so they go first.
            with suppress(FileNotFoundError):
                if (self._folder / file.name).stat().st_mtime_ns == file.last_wanted_ns:
                    self.remove(file.name)

    def _count(self) -> None:
        self._evictable = sorted(self._list_files(), reverse=True)
        self._used = sum(file.size for file in self._evictable)

    def _list_files(self) -> list[_File]:
        files = []
        for name in set(os.listdir(self._folder)) - {_TALLY_NAME}:
            with suppress(FileNotFoundError):  # another process has just evicted it
                status = os.stat(f"{self._folder}/{name}")
                files.append(_File(status.st_mtime_ns, status.st_size, name))
        return files

    def _write_tally(self) -> None:
        os.pwrite(self._tally, _TALLY.pack(self._used), 0)  # one small write in place, which a kill cannot cut in two
