"""How many bytes the shard cache holds, and which of its files goes next, without looking at all of them each time.

The processes of a node share a running total in a small file, the *tally*. It is raised before a file grows and
lowered after one has shrunk, so a process that is killed in between leaves it too high, never too low.

The files are counted afresh when the tally is missing or cut, when the folder has changed behind its back, and when a
process has used up its list of files to evict. Evicting a whole cache therefore counts it about once.
"""

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from dtrain.runtime.files import locked

PART = ".part"  # ends the name of an entry that is being written
_TALLY = struct.Struct("<qq")  # the bytes in use, and the folder's modification time when that was so


class _File(NamedTuple):
    """A file in the cache. Files sort in the order of their eviction."""

    last_wanted_ns: int
    size: int
    name: str


class Room:
    """The bytes in the cache's `folder`. Whatever adds, removes, renames or resizes a file there does so in `held`.

    Args:
        folder: The entries.
        locks: The folder of the lock files, which also has the tally.
    """

    def __init__(self, folder: Path, locks: Path) -> None:
        self._folder = folder
        self._locks = locks
        self._tally = locks / "room.tally"
        self._used = 0  # it is current only within `held`
        self._evictable: list[_File] = []  # as they were at the latest count, the next to go last

    def used(self) -> int:
        """The bytes in use. This needs no lock, and so no right to write."""
        tallied = self._read_tally()
        if tallied is None:
            return sum(file.size for file in self._list_files())
        return tallied

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold the node's lock on the room, which `make`, `resize` and `remove` need."""
        with locked(self._locks / "room"):
            tallied = self._read_tally()
            if tallied is None:
                self._count()
            else:
                self._used = tallied
            yield
            self._write_tally()

    def make(self, more: int, limit: int) -> bool:
        """Evict files until `more` bytes can be added within `limit`. Returns whether they can."""
        self._evict_down_to(limit - more)
        if self._used + more > limit:
            self._count()
            self._evict_down_to(limit - more)
        return self._used + more <= limit

    def resize(self, file: BinaryIO, size: int) -> None:
        """Make an entry that is being written `size` bytes long."""
        growth = size - os.fstat(file.fileno()).st_size
        self._used += growth
        if growth > 0:
            self._write_tally()
        os.ftruncate(file.fileno(), size)

    def remove(self, name: str) -> None:
        """Delete a file, if it exists."""
        path = self._folder / name
        with suppress(FileNotFoundError):
            size = path.stat().st_size
            path.unlink()
            self._used -= size

    def _evict_down_to(self, most: int) -> None:
        while self._used > most and self._evictable:
            file = self._evictable.pop()
            if self._is_as_counted(file) and not self._is_being_written(file.name):
                self.remove(file.name)

    def _is_as_counted(self, file: _File) -> bool:
        """A file that was wanted or made after the count is newer than all the rest of the list, so they go first."""
        try:
            return (self._folder / file.name).stat().st_mtime_ns == file.last_wanted_ns
        except FileNotFoundError:
            return False

    def _is_being_written(self, name: str) -> bool:
        """A part whose lock nobody holds was left by a process that died."""
        if not name.endswith(PART):
            return False
        with (self._locks / name.removesuffix(PART)).open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            fcntl.flock(lock, fcntl.LOCK_UN)
        return False

    def _count(self) -> None:
        self._evictable = sorted(self._list_files(), reverse=True)
        self._used = sum(file.size for file in self._evictable)

    def _list_files(self) -> list[_File]:
        files = []
        for name in os.listdir(self._folder):
            with suppress(FileNotFoundError):  # another process has just evicted it
                status = os.stat(f"{self._folder}/{name}")
                files.append(_File(status.st_mtime_ns, status.st_size, name))
        return files

    def _read_tally(self) -> int | None:
        """None if there is no tally, or if the folder has gained or lost files that it does not know of."""
        with suppress(OSError, struct.error):
            used, changed_at = _TALLY.unpack(self._tally.read_bytes())
            if used >= 0 and changed_at == self._folder.stat().st_mtime_ns:
                return int(used)
        return None

    def _write_tally(self) -> None:
        # One small write in place, which a kill cannot cut in two.
        descriptor = os.open(self._tally, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            os.pwrite(descriptor, _TALLY.pack(self._used, self._folder.stat().st_mtime_ns), 0)
        finally:
            os.close(descriptor)
