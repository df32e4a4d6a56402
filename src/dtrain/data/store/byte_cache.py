"""The node's bounded cache of shards. Its ranks, workers and other runs share it through file locks.

Whatever was wanted least recently goes first; a file's modification time says when that was. Readers hold nothing
open between samples and fetch again what they miss, so eviction can cost time but never correctness.

There are two kinds of lock. An entry's own is held while it is written, as NAME.part. The "room" lock is held while
files are made, evicted, resized or renamed (see room.py).

An entry ends in a trailer that holds its checksum and its size. A file that was cut has none, and is made again.
"""

import hashlib
import os
import shutil
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from dtrain.data.store.room import PART, Room
from dtrain.errors import format_bytes
from dtrain.runtime.files import CacheError, cache_folder, locked, using_cache

_WAIT_FOR_ROOM_SECONDS = 120
_TRAILER = struct.Struct("<32sQ8s")  # the contents' SHA-256, their size, and _TRAILER_MARK
_TRAILER_MARK = b"dtrain\0\1"


class Opened(NamedTuple):
    """An open file, which the caller closes.

    Attributes:
        descriptor: Its file descriptor.
        size: The bytes of its contents. Whatever follows them is not part of it.
        checksum: The SHA-256 of its contents when they were cached; empty for a file outside the cache.
    """

    descriptor: int
    size: int
    checksum: bytes = b""


class Writer:
    """Writes one entry, and claims room before it uses it.

    A file's length is its claim, so the cache is within its limit at every moment.
    """

    def __init__(self, store: "Store", file: BinaryIO) -> None:
        self._store = store
        self._file = file
        self._claimed = -1  # not even the trailer has room yet
        self._sha256 = hashlib.sha256()

    def claim(self, size: int) -> None:
        """Make sure that the entry has room for contents of `size` bytes in all."""
        if size > self._claimed:
            with using_cache(self._store.folder):
                self._store.grow(self._file, size + _TRAILER.size)
            self._claimed = size

    def write(self, data: bytes) -> None:
        """Append `data`, claiming more room if need be."""
        end = self._file.tell() + len(data)
        if end > self._claimed:
            # The margin spares most writes the lock.
            with_margin = min(end + end // 8, self._store.limit - _TRAILER.size)
            self.claim(max(end, with_margin))
        with using_cache(self._store.folder):  # or a download would take the error for its server's
            self._file.write(data)
        self._sha256.update(data)

    def rewind(self) -> None:
        """Start the entry again. It keeps the room that it has claimed."""
        with using_cache(self._store.folder):
            self._file.seek(0)
        self._sha256 = hashlib.sha256()

    def finish(self) -> tuple[int, bytes]:
        """Write the trailer, and give back the room that was not used. Returns the contents' size and checksum."""
        size, checksum = self._file.tell(), self._sha256.digest()
        self.claim(size)
        self._file.write(_TRAILER.pack(checksum, size, _TRAILER_MARK))
        self._file.flush()
        if size < self._claimed:
            self._store.shrink(self._file, size + _TRAILER.size)
        os.fsync(self._file.fileno())  # after a power cut, a name must not lead to half a file
        return size, checksum


class Store:
    """A folder of named entries, each made by the first process that asks for it.

    Args:
        cache_dir: The node's cache folder, or None for the default.
        limit: The most bytes that the entries may take. The default is half of the disk space open to them.
    """

    def __init__(self, cache_dir: str | None, limit: int | None) -> None:
        self.folder = cache_folder(cache_dir, "shards")
        self._locks = cache_folder(cache_dir, "locks")
        self._room = Room(self.folder, self._locks)
        self._limit_was_given = bool(limit)
        with using_cache(self.folder):
            self.limit = limit or (shutil.disk_usage(self.folder).free + self._room.used()) // 2

    def open(self, name: str, produce: Callable[[Writer], None]) -> Opened:
        """Open the entry `name`. If it is missing or cut, one process on the node writes it with `produce`.

        Raises:
            CacheError: The cache has no room, or is not this user's to use.
        """
        path = f"{self.folder}/{name}"
        with suppress(OSError):  # it is explained below, off this path that every sample takes
            opened = _open_if_whole(path)
            if opened:
                return opened
        with using_cache(self.folder), locked(self._locks / name):
            # Another process may have made it while this one waited.
            return _open_if_whole(path) or self._create(name, produce)

    def touch(self, name: str) -> bool:
        """Mark the entry as wanted just now. Returns whether it exists."""
        now = time.time_ns()  # the kernel's own clock for files is too coarse to order them
        try:
            os.utime(f"{self.folder}/{name}", ns=(now, now))
        except OSError:  # it is missing; or it is another user's, which `open` will find out
            return False
        return True

    def remove(self, name: str) -> None:
        """Delete the entry, if it exists. Whoever has it open can go on reading."""
        with using_cache(self.folder), self._room.held():
            self._room.remove(name)

    def grow(self, file: BinaryIO, size: int) -> None:
        """Lengthen an entry that is being written to `size` bytes, evicting others to make room."""
        deadline = time.monotonic() + _WAIT_FOR_ROOM_SECONDS
        while size <= self.limit and time.monotonic() < deadline:
            with self._room.held():
                if self._room.make(size - os.fstat(file.fileno()).st_size, self.limit):
                    self._room.resize(file, size)
                    return
            time.sleep(0.1)  # other transfers hold the rest
        if not self._limit_was_given:
            raise CacheError(
                f"The disk of the cache in {self.folder} has too little room for a file of {format_bytes(size)}. "
                "Make room on that disk, or set --cache-dir to a folder on another."
            )
        raise CacheError(
            f"--cache-size {format_bytes(self.limit)} has no room for a shard of at least {format_bytes(size)}. "
            "Raise it."
        )

    def shrink(self, file: BinaryIO, size: int) -> None:
        """Shorten an entry that is being written to `size` bytes."""
        with self._room.held():
            self._room.resize(file, size)

    def _create(self, name: str, produce: Callable[[Writer], None]) -> Opened:
        path, part = self.folder / name, self.folder / (name + PART)
        try:
            with self._room.held():
                self._room.remove(path.name)  # a cut entry
                self._room.remove(part.name)  # what a killed writer left
                part.touch()
            with part.open("r+b") as file:
                writer = Writer(self, file)
                produce(writer)
                size, checksum = writer.finish()
            with self._room.held():  # or it could be evicted before it is open
                part.replace(path)
                return Opened(os.open(path, os.O_RDONLY), size, checksum)
        except BaseException:
            # Without the lock, which may be what failed. The tally is then too high until the next count.
            part.unlink(missing_ok=True)
            raise


def _open_if_whole(path: str) -> Opened | None:
    """None if the entry is missing, or does not end in its trailer."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return None
    size = os.fstat(descriptor).st_size - _TRAILER.size
    trailer = os.pread(descriptor, _TRAILER.size, max(size, 0))
    if len(trailer) == _TRAILER.size:
        checksum, stated_size, mark = _TRAILER.unpack(trailer)
        if (stated_size, mark) == (size, _TRAILER_MARK):
            return Opened(descriptor, size, checksum)
    os.close(descriptor)
    return None
