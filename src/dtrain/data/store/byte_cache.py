"""The byte cache: the node's bounded folder of downloads, unpacked files and `--cache` files.

It is private to the user, and shared by the ranks, their workers and other runs. An entry is named by what it holds,
so it cannot be stale. Whatever was wanted least recently is evicted first; a file's modification time says when that
was. A reader makes again what it misses, and a file that is open stays readable, so eviction costs only time.

An entry is written as NAME.part, which is also the lock that others wait for. It ends in a trailer that holds its
checksum and its size. A file that was cut has none, and is made again. Only the entries of `--cache`
grow while they are in use, and check their own contents.
"""

import os
import shutil
import struct
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

from dtrain.data.store.room import Room
from dtrain.errors import format_bytes
from dtrain.runtime.files import CacheError, cache_folder, locked, using_cache

_WAIT_FOR_ROOM_SECONDS = 120
_TRAILER = struct.Struct("<16sQ8s")  # the contents' checksum, their size, and _TRAILER_MARK
_TRAILER_MARK = b"dtrain\0\2"


class Opened(NamedTuple):
    """An open file, which the caller closes.

    Attributes:
        descriptor: Its file descriptor.
        size: The bytes of its contents. Whatever follows them is not part of it.
        checksum: Of its contents when they were cached; empty for a file outside the cache.
    """

    descriptor: int
    size: int
    checksum: bytes = b""


class Writer:
    """Writes one entry, and claims room before it uses it.

    A file's length is its claim, so the cache is within its limit at every moment.
    """

    def __init__(self, cache: "ByteCache", file: BinaryIO) -> None:
        self._cache = cache
        self._file = file
        self._claimed = -1  # not even the trailer has room yet
        self._size = 0
        self._hash = xxhash.xxh3_128()

    def claim(self, size: int) -> None:
        """Make sure that the entry has room for contents of `size` bytes in all."""
        if size > self._claimed:
            self._cache.resize(self._file, size + _TRAILER.size)
            self._claimed = size

    def write(self, data: bytes) -> None:
        """Append `data`, claiming more room if need be."""
        end = self._size + len(data)
        if end > self._claimed:
            # The margin spares most writes the lock.
            with_margin = min(end + end // 8, self._cache.limit - _TRAILER.size)
            self.claim(max(end, with_margin))
        with using_cache(self._cache.folder):  # or a download would take the error for its server's
            self._file.write(data)
        self._size = end
        self._hash.update(data)

    def rewind(self) -> None:
        """Start the entry again. It keeps the room that it has claimed."""
        with using_cache(self._cache.folder):
            self._file.seek(0)
        self._size = 0
        self._hash.reset()

    def finish(self) -> None:
        """Write the trailer, and give back the room that was not used."""
        self._cache.resize(self._file, self._size + _TRAILER.size)
        self._file.write(_TRAILER.pack(self._hash.digest(), self._size, _TRAILER_MARK))
        self._file.flush()
        os.fsync(self._file.fileno())  # after a power cut, a name must not lead to half a file


class ByteCache:
    """A folder of named entries, each made by the first process that asks for it.

    Args:
        cache_dir: The value of `--cache-dir`.
        limit: The value of `--cache-size`.
    """

    def __init__(self, cache_dir: str | None, limit: int | None) -> None:
        self.folder = cache_folder(cache_dir, "bytes")
        self._given_limit = limit
        self._room = Room(self.folder)

    @cached_property
    def limit(self) -> int:
        """The most bytes that the entries may take. The default is half of the disk space that is open to them."""
        with using_cache(self.folder):
            return self._given_limit or (shutil.disk_usage(self.folder).free + self._room.used()) // 2

    def find(self, name: str) -> Opened | None:
        """Open the entry `name`, if it is there and whole."""
        try:
            return _open_if_whole(f"{self.folder}/{name}")
        except OSError:  # `open` explains it, off this path that every sample takes
            return None

    def open(self, name: str, write: Callable[[Writer], None], replaces: str = "") -> Opened:
        """Open the entry `name`. If it is missing or cut, one process on the node makes it with `write`.

        Before that, entries whose names begin with `replaces` are deleted: earlier states of the same data.

        Raises:
            CacheError: The cache has no room, or cannot be written.
        """
        if opened := self.find(name):
            return opened
        path = f"{self.folder}/{name}"
        part = self.folder / f"{name}.part"
        with using_cache(self.folder), locked(part) as file:
            try:
                if opened := _open_if_whole(path):  # another process has made it while this one waited
                    part.unlink()
                    return opened
                self.remove(name)
                if replaces:
                    self._remove_earlier(replaces)
                writer = Writer(self, file)
                write(writer)
                writer.finish()
            except BaseException:
                # Without the room's lock, which may be what failed. The tally is then too high until the next count.
                part.unlink(missing_ok=True)
                raise
            with self._room.held():  # or a count could miss it
                part.replace(path)
            self.touch(name)
            opened = _open_if_whole(path)  # it is still locked, so it has not been evicted
            assert opened
            return opened

    def growing_entries(self, name: str, count: int, replaces: str) -> list[str]:
        """The paths of `count` entries that are never finished: their users check them, and `resize` them as they grow.

        They are empty if they are new. `replaces` is as for `open`.
        """
        paths = [self.folder / f"{name}-{number}" for number in range(count)]
        with using_cache(self.folder):
            self._remove_earlier(replaces, but=paths)
            for path in paths:
                path.touch(0o600)
                self.touch(path.name)
        return [str(path) for path in paths]

    def _remove_earlier(self, prefix: str, but: Sequence[Path] = ()) -> None:
        for earlier in set(self.folder.glob(f"{prefix}*")) - set(but):
            self.remove(earlier.name)

    def touch(self, name: str) -> bool:
        """Mark the entry as wanted just now. Returns whether it exists."""
        now = time.time_ns()  # the kernel's own clock for files is too coarse to order them
        try:
            os.utime(f"{self.folder}/{name}", ns=(now, now))
        except OSError:
            return False
        return True

    def remove(self, name: str) -> None:
        """Delete the entry, if it exists. Whoever has it open can go on reading."""
        with using_cache(self.folder), self._room.held():
            self._room.remove(name)

    def resize(self, file: BinaryIO, size: int) -> None:
        """Make an entry that is being written `size` bytes long, evicting others to make room."""
        deadline = time.monotonic() + _WAIT_FOR_ROOM_SECONDS
        while size <= self.limit and time.monotonic() < deadline:
            with using_cache(self.folder), self._room.held():
                if self._room.resize(file, size, self.limit):
                    return
            time.sleep(0.1)  # other writers hold the rest
        if self._given_limit:
            raise CacheError(
                f"--cache-size {format_bytes(self.limit)} has no room for a file of at least {format_bytes(size)}. "
                "Raise it."
            )
        raise CacheError(
            f"The cache in {self.folder} takes at most half of the free disk, which is too little for a file of "
            f"{format_bytes(size)}. Make room on that disk, give --cache-size, or set --cache-dir to another disk."
        )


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
