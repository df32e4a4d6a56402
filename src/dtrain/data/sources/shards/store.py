"""The node's bounded cache of shards. Its ranks, workers and other runs share it through file locks.

Whatever was wanted least recently goes first; a file's modification time says when that was. Readers hold nothing
open between samples and fetch again what they miss, so eviction can cost time but never correctness.

There are two kinds of lock. An entry's own is held while it is written, as NAME.part. The "room" lock is held while
files are counted, evicted, grown or renamed.
"""

import fcntl
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from dtrain.errors import UserError, format_bytes
from dtrain.runtime.files import cache_folder, locked

_PART = ".part"
_WAIT_FOR_ROOM_SECONDS = 120


class _Entry(NamedTuple):
    """A file in the cache. Entries sort in the order of their eviction."""

    last_wanted_ns: int
    size: int
    name: str


class Writer:
    """Writes one entry, and claims room before it uses it.

    A file's length is its claim, so the cache is within its limit at every moment.
    """

    def __init__(self, store: "Store", file: BinaryIO) -> None:
        self._store = store
        self._file = file
        self._claimed = 0

    def claim(self, size: int) -> None:
        """Make sure that the entry has room for `size` bytes in all."""
        if size > self._claimed:
            self._store.grow(self._file, size)
            self._claimed = size

    def write(self, data: bytes) -> None:
        """Append `data`, claiming more room if need be."""
        end = self._file.tell() + len(data)
        if end > self._claimed:
            with_margin = min(end + end // 8, self._store.limit)  # so that not every write takes the lock
            self.claim(max(end, with_margin))
        try:
            self._file.write(data)
        except OSError as error:
            raise UserError(
                f"Cannot write to {self._store.folder}: {error.strerror}. Lower --cache-size, or move --cache-dir."
            ) from None

    def rewind(self) -> None:
        """Start the entry again. It keeps the room that it has claimed."""
        self._file.seek(0)


class Store:
    """A folder of named entries, each made by the first process that asks for it.

    Args:
        cache_dir: The node's cache folder, or None for the default.
        limit: The most bytes that the entries may take. The default is half of the disk space open to them.
    """

    def __init__(self, cache_dir: str | None, limit: int | None) -> None:
        self.folder = cache_folder(cache_dir, "shards")
        self._locks = cache_folder(cache_dir, "locks")
        self.limit = limit or self._default_limit()

    def open(self, name: str, produce: Callable[[Writer], None]) -> int:
        """A file descriptor of the entry `name`, which the caller closes.

        If the entry is missing, one process on the node writes it with `produce`, and the others wait.
        """
        path = f"{self.folder}/{name}"
        with suppress(FileNotFoundError):
            return os.open(path, os.O_RDONLY)
        with locked(self._locks / name):
            with suppress(FileNotFoundError):  # another process may have made it while this one waited
                return os.open(path, os.O_RDONLY)
            return self._create(path, produce)

    def touch(self, name: str) -> bool:
        """Mark the entry as wanted just now. Returns whether it exists."""
        now = time.time_ns()  # the kernel's own clock for files is too coarse to order them
        try:
            os.utime(f"{self.folder}/{name}", ns=(now, now))
        except FileNotFoundError:
            return False
        return True

    def remove(self, name: str) -> None:
        """Delete the entry, if it exists. Whoever has it open can go on reading."""
        (self.folder / name).unlink(missing_ok=True)

    def grow(self, file: BinaryIO, size: int) -> None:
        """Lengthen an entry that is being written to `size` bytes, evicting others to make room."""
        deadline = time.monotonic() + _WAIT_FOR_ROOM_SECONDS
        while size <= self.limit and time.monotonic() < deadline:
            with locked(self._locks / "room"):
                if self._make_room(size, for_entry=os.path.basename(file.name)):
                    os.ftruncate(file.fileno(), size)
                    return
            time.sleep(0.1)  # other transfers hold the rest
        raise UserError(
            f"--cache-size {format_bytes(self.limit)} has no room for a shard of at least {format_bytes(size)}. "
            "Raise it."
        )

    def _create(self, path: str, produce: Callable[[Writer], None]) -> int:
        part = Path(path + _PART)
        try:
            with part.open("wb") as file:
                produce(Writer(self, file))
                file.truncate()  # gives back the room that was claimed and not used
                file.flush()
                os.fsync(file.fileno())  # after a power cut, a name must not lead to half a file
            with locked(self._locks / "room"):  # or it could be evicted before it is open
                part.replace(path)
                return os.open(path, os.O_RDONLY)
        finally:
            part.unlink(missing_ok=True)

    def _make_room(self, size: int, for_entry: str) -> bool:
        """Evict until `for_entry` can have `size` bytes, and return whether it can. The caller holds the room lock."""
        others = sorted(entry for entry in self._entries() if entry.name != for_entry)
        excess = size + sum(entry.size for entry in others) - self.limit
        for entry in others:
            if excess > 0 and not self._is_being_written(entry.name):
                self.remove(entry.name)
                excess -= entry.size
        return excess <= 0

    def _is_being_written(self, name: str) -> bool:
        """A part whose lock nobody holds was left by a process that died."""
        if not name.endswith(_PART):
            return False
        with (self._locks / name.removesuffix(_PART)).open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            fcntl.flock(lock, fcntl.LOCK_UN)
        return False

    def _entries(self) -> list[_Entry]:
        entries = []
        for file in os.scandir(self.folder):
            with suppress(FileNotFoundError):  # another process has just evicted it
                status = file.stat()
                entries.append(_Entry(status.st_mtime_ns, status.st_size, file.name))
        return entries

    def _default_limit(self) -> int:
        in_use = sum(entry.size for entry in self._entries())
        return (shutil.disk_usage(self.folder).free + in_use) // 2
