"""The node's bounded cache of shards. Its ranks, workers and other runs share it through file locks.

Whatever was wanted least recently goes first. Readers hold nothing open between samples and fetch
again what they miss, so eviction can cost time but never correctness.
"""

import fcntl
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from dtrain.errors import UserError, format_bytes
from dtrain.runtime.files import cache_folder, locked

_WAIT_FOR_ROOM_SECONDS = 120


class Writer:
    """Claims room before it uses it. A file's length is its claim, so the limit holds at every moment."""

    def __init__(self, store: "Store", file: BinaryIO) -> None:
        self._store, self._file, self._claimed = store, file, 0

    def claim(self, size: int) -> None:
        if size > self._claimed:
            self._store.grow(self._file, size)
            self._claimed = size

    def write(self, data: bytes) -> None:
        if (end := self._file.tell() + len(data)) > self._claimed:
            self.claim(max(end, min(end + end // 8, self._store.limit)))
        try:
            self._file.write(data)
        except OSError as error:
            raise UserError(
                f"Cannot write to {self._store.folder}: {error.strerror}. Lower --cache-size, or move --cache-dir."
            ) from None

    def rewind(self) -> None:
        self._file.seek(0)


class Store:
    def __init__(self, cache_dir: str | None, limit: int | None) -> None:
        self.folder, self._locks = cache_folder(cache_dir, "shards"), cache_folder(cache_dir, "locks")
        self.limit = limit or (shutil.disk_usage(self.folder).free + sum(size for _, size, _ in self._entries())) // 2

    def _entries(self) -> list[tuple[int, int, str]]:
        found = []
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError):
                found.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
        return found

    def touch(self, name: str) -> bool:
        try:
            os.utime(f"{self.folder}/{name}", ns=(time.time_ns(),) * 2)  # the kernel's own clock is too coarse
        except FileNotFoundError:
            return False
        return True

    def open(self, name: str, produce: Callable[[Writer], None]) -> int:
        """A descriptor of the entry. One process on the node makes it; the others wait."""
        path = f"{self.folder}/{name}"
        with suppress(FileNotFoundError):
            return os.open(path, os.O_RDONLY)
        with locked(self._locks / name):
            with suppress(FileNotFoundError):
                return os.open(path, os.O_RDONLY)
            part = Path(path + ".part")
            try:
                with part.open("wb") as file:
                    produce(Writer(self, file))
                    file.truncate()
                    file.flush()
                    os.fsync(file.fileno())  # after a power cut, a name must not lead to half a file
                with locked(self._locks / "room"):
                    part.replace(path)
                    return os.open(path, os.O_RDONLY)
            finally:
                part.unlink(missing_ok=True)

    def grow(self, file: BinaryIO, size: int) -> None:
        own, deadline = os.path.basename(file.name), time.monotonic() + _WAIT_FOR_ROOM_SECONDS
        while size <= self.limit and time.monotonic() < deadline:
            with locked(self._locks / "room"):
                entries = sorted(entry for entry in self._entries() if entry[2] != own)
                excess = size + sum(size for _, size, _ in entries) - self.limit
                for _, freed, name in entries:
                    if excess > 0 and not self._being_written(name):
                        (self.folder / name).unlink(missing_ok=True)
                        excess -= freed
                if excess <= 0:
                    return os.ftruncate(file.fileno(), size)
            time.sleep(0.1)  # other transfers hold the rest
        raise UserError(
            f"--cache-size {format_bytes(self.limit)} has no room for a shard of at least {format_bytes(size)}. Raise it."
        )

    def _being_written(self, name: str) -> bool:
        if not name.endswith(".part"):
            return False
        with (self._locks / name.removesuffix(".part")).open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            fcntl.flock(lock, fcntl.LOCK_UN)
        return False
