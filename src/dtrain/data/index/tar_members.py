"""Listing the files in a tar archive, for shards and archives alike. A member's name never becomes a path on the disk.

`tarfile` reads the headers. It stops silently at a header that is cut or damaged, so an archive counts as whole only
if it ends in the block of zeros that every writer closes it with.
"""

import io
import os
import posixpath
import tarfile
from collections.abc import Iterator

from dtrain.data.index.table import EXTENSIONS
from dtrain.data.store.reader import MAX_FILE_BYTES

BLOCK = tarfile.BLOCKSIZE
MAX_MEMBERS = 3_000_000
MAX_NAME_BYTES = 4096
MAX_FIELD_BYTES = 1_000_000  # of a label, or of an extended header
_MAX_PADDING = 4_000_000

Span = tuple[int, int]  # the offset of a member's data in the archive, and its size


class Damage(Exception):
    """What is wrong with an archive. The text completes "NAME is unusable: "."""


def list_files(descriptor: int, size: int, start: int = 0) -> Iterator[tuple[str, Span]]:
    """The path and the span of each regular file in the open archive, and of each link to an earlier one.

    The archive lies between the offsets `start` and `size` of the file. Several threads may list it at once.

    Raises:
        Damage: It is cut, damaged or past a limit.
    """
    file = _Window(descriptor, size)
    spans: dict[str, Span] = {}  # of the regular files so far, for links to them
    for count, member in enumerate(_members(file, start), 1):
        if count > MAX_MEMBERS:
            raise Damage(f"it has more than {MAX_MEMBERS:,} members, the limit")
        if max(len(member.name), len(member.linkname)) > MAX_NAME_BYTES:
            raise Damage(f"a member's name is over the limit of {MAX_NAME_BYTES} bytes")
        path = _plain(member.name)
        if member.issparse() or member.size > MAX_FILE_BYTES:
            raise Damage(f"{path} is sparse, or over the limit of {MAX_FILE_BYTES:,} bytes")

        if member.isreg():
            spans[path] = member.offset_data, member.size
            yield path, spans[path]
        elif member.islnk() or member.issym():
            target = _plain(member.linkname)
            if member.issym():  # its target starts from its own folder, a hard link's from the archive's root
                target = posixpath.normpath(posixpath.join(posixpath.dirname(path), target))
            if target in spans:
                yield path, spans[target]
            elif path.lower().endswith(EXTENSIONS):
                raise Damage(f"{path} is a link to {target}, which is not in it. Write it with tar -h")


def _plain(name: str) -> str:
    """A path up to its first NUL, without a leading `/` or `./`."""
    return name.partition("\0")[0].lstrip("/").removeprefix("./")


def _members(file: "_Window", offset: int) -> Iterator[tarfile.TarInfo]:
    """The members from `offset` on, with those of any archive that `cat` has appended."""
    last = "its start"
    while True:
        file.seek(offset)
        try:
            archive = tarfile.TarFile(fileobj=file, encoding="utf-8", errors="surrogateescape")
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # it would keep every header
                if member.size < 0 or not offset < archive.offset <= file.size:  # that is where the next one starts
                    break
                last, offset = _plain(member.name), archive.offset
                yield member
        except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError):
            pass  # there are no zeros at `offset`, then

        zeros = _count_zero_blocks(file, offset, last)
        if not zeros:
            raise Damage(f"it is cut short, or has no valid tar header, after {last}")
        offset += zeros * BLOCK
        if offset + BLOCK > file.size:
            return


def _count_zero_blocks(file: "_Window", offset: int, last: str) -> int:
    file.seek(offset)
    for count in range(_MAX_PADDING // BLOCK):
        if file.read(BLOCK) != bytes(BLOCK):
            return count
    raise Damage(f"it is all zeros after {last}")


class _Window(io.RawIOBase):
    """The first `size` bytes of an open file, with a position of its own."""

    def __init__(self, descriptor: int, size: int) -> None:
        self.size = size
        self._descriptor = descriptor
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset
        return offset

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> bytes:
        if not 0 <= size <= MAX_FIELD_BYTES:  # `tarfile` would read an extended header of any size into memory
            raise Damage(f"a header is over the limit of {MAX_FIELD_BYTES:,} bytes")
        if self._position >= self.size:
            return b""
        data = os.pread(self._descriptor, min(size, self.size - self._position), self._position)
        self._position += len(data)
        return data
