"""Listing the files in a tar archive from its headers. A member's name never becomes a path on the disk.

An archive is a row of 512-byte blocks. Each member has a header block and then its data, padded to whole blocks, and
blocks of zeros end the archive. What does not fit in a header, such as a long name, comes in an *extension*: a member
of a special kind just before the one that it describes.

The standard library's `tarfile` is not used, because it takes an archive that is cut at a header for a whole one.
"""

import os
import posixpath
import re
import zlib
from collections.abc import Iterator

from dtrain.data.index.image_files import EXTENSIONS
from dtrain.data.store.reader import MAX_FILE_BYTES

BLOCK = 512
MAX_MEMBERS = 3_000_000
MAX_NAME_BYTES = 4096
MAX_FIELD_BYTES = 1_000_000  # of a label, or of an extension
_MAX_NAMES_BYTES = 300_000_000  # of all members together
_MAX_PADDING = 4_000_000
_MAX_SIZE_DIGITS = 19
_ZEROS = bytes(BLOCK)
_START = "its start"  # where messages place damage that comes before any member

# The parts of a header.
_NAME = slice(0, 100)
_SIZE = slice(124, 136)
_CHECKSUM = slice(148, 156)
_KIND = slice(156, 157)
_LINK_TARGET = slice(157, 257)
_MAGIC = slice(257, 263)
_NAME_PREFIX = slice(345, 500)  # only where the magic is POSIX's

# The kinds of member.
_REGULAR_KINDS = {b"0", b"\0", b"7"}
_HARD_LINK = b"1"
_SYMBOLIC_LINK = b"2"
_KINDS_WITHOUT_DATA = {_HARD_LINK, _SYMBOLIC_LINK, b"3", b"4", b"5", b"6"}  # also devices, folders and named pipes
_SPARSE = b"S"
_PAX = b"x"
_PAX_GLOBAL = b"g"
_GNU_LONG_NAME = b"L"
_GNU_LONG_LINK = b"K"
_EXTENSION_KINDS = {_PAX, _PAX_GLOBAL, _GNU_LONG_NAME, _GNU_LONG_LINK}

_POSIX_MAGIC = b"ustar\0"
_COMPRESSION_MAGICS = (b"\x1f\x8b", b"\xfd7zXZ", b"BZh")
_BINARY_SIZE = 0x80  # a size that starts with this byte is in base 256, not in octal digits
# A line of a PAX extension that matters here, which starts with its own length: `21 path=dogs/001.jpg`.
_PAX_RECORD = re.compile(rb"^\d+ (path|linkpath|size|GNU\.sparse\.major)=(.*)$", re.MULTILINE)

Span = tuple[int, int]  # the offset of a member's data in the archive, and its size


class Damage(Exception):
    """What is wrong with a shard. The text completes "The shard NAME is unusable: "."""


def list_files(descriptor: int, size: int | None = None, start: int = 0) -> Iterator[tuple[str, Span]]:
    """The path and the span of each regular file in the open archive, and of each link to an earlier one.

    The archive lies between the offsets `start` and `size` of the file, which by default is all of it.
    """
    if size is None:
        size = os.fstat(descriptor).st_size
    return _Walk(descriptor, size).files(start)


class _Walk:
    """One pass through an archive's headers."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor = descriptor
        self._archive_size = size
        self._last_path = _START
        self._spans: dict[str, Span] = {}  # of the regular files so far, for links to them
        self._member_count = 0
        self._names_bytes = 0
        # What extensions have said of the next member, by PAX's keys, and whether there has been any.
        self._overrides: dict[bytes, bytes] = {}
        self._after_extension = False

    def files(self, offset: int) -> Iterator[tuple[str, Span]]:
        zero_bytes = 0  # since the last member
        while True:
            header = os.pread(self._descriptor, BLOCK, offset)
            if len(header) < BLOCK or offset + BLOCK > self._archive_size:
                break
            offset += BLOCK
            if header == _ZEROS:  # the end, unless another archive was appended
                zero_bytes += BLOCK
                if zero_bytes > _MAX_PADDING:
                    raise Damage(f"it is all zeros after {self._last_path}")
                continue
            zero_bytes = 0

            kind = header[_KIND]
            size = self._data_size(header, kind)
            if offset + size > self._archive_size:
                raise Damage(f"it is cut short after {self._last_path}")
            self._count_member(kind)
            if kind in _EXTENSION_KINDS:
                self._read_extension(kind, offset, size)
            else:
                span = self._read_member(header, kind, offset, size)
                if span:
                    yield self._last_path, span
            padding = -size % BLOCK
            offset += size + padding
        if not zero_bytes:
            raise Damage(f"it is cut short after {self._last_path}")

    def _data_size(self, header: bytes, kind: bytes) -> int:
        """The bytes of data that follow `header`, which is checked on the way."""
        size = _size_if_valid(header)
        if size is None:
            if self._last_path == _START and header.startswith(_COMPRESSION_MAGICS):
                raise Damage("it is compressed, but not named .tar.gz, .tar.xz or .tar.bz2")
            raise Damage(f"it has no valid tar header after {self._last_path}")
        if kind in _KINDS_WITHOUT_DATA:
            return 0
        if b"size" in self._overrides and kind not in _EXTENSION_KINDS:
            digits = self._overrides[b"size"]
            if not digits.isdigit() or len(digits) > _MAX_SIZE_DIGITS:
                raise Damage(f"it is cut short after {self._last_path}")
            return int(digits)
        return size

    def _count_member(self, kind: bytes) -> None:
        # A member's first extension is a part of it. Further ones count, or an endless row of them would pass.
        if kind in (_PAX, _GNU_LONG_NAME) and not self._after_extension:
            return
        self._member_count += 1
        if self._member_count > MAX_MEMBERS:
            raise Damage(f"it has more than {MAX_MEMBERS:,} members, the limit")

    def _read_extension(self, kind: bytes, offset: int, size: int) -> None:
        if kind == _PAX_GLOBAL:  # it describes the archive, not the next member
            return
        if size > MAX_FIELD_BYTES:
            raise Damage(f"a header after {self._last_path} is over the limit of {MAX_FIELD_BYTES:,} bytes")
        data = os.pread(self._descriptor, size, offset)
        if kind == _PAX:
            self._overrides.update(_PAX_RECORD.findall(data))
        elif kind == _GNU_LONG_NAME:
            self._overrides[b"path"] = data
        else:
            self._overrides[b"linkpath"] = data
        self._after_extension = True

    def _read_member(self, header: bytes, kind: bytes, offset: int, size: int) -> Span | None:
        """Note the member's path, and return where its data is. None for a folder, say."""
        overrides = self._overrides
        self._overrides = {}
        self._after_extension = False

        path = _decode_path(overrides.get(b"path") or _path_in_header(header))
        self._last_path = path
        self._names_bytes += len(path)
        if self._names_bytes > _MAX_NAMES_BYTES:
            raise Damage(f"its members' names are over the limit of {_MAX_NAMES_BYTES:,} bytes")
        if kind == _SPARSE or b"GNU.sparse.major" in overrides or size > MAX_FILE_BYTES:
            raise Damage(f"{path} is sparse, or over the limit of {MAX_FILE_BYTES:,} bytes")

        if kind in _REGULAR_KINDS:
            span = (offset, size)
            self._spans[path] = span
            return span
        if kind in (_HARD_LINK, _SYMBOLIC_LINK):
            target = _decode_path(overrides.get(b"linkpath") or header[_LINK_TARGET])
            return self._follow_link(path, kind, target)
        return None

    def _follow_link(self, path: str, kind: bytes, target: str) -> Span | None:
        if kind == _SYMBOLIC_LINK:  # its target starts from its own folder, a hard link's from the archive's root
            target = posixpath.normpath(posixpath.join(posixpath.dirname(path), target))
        if target not in self._spans and path.lower().endswith(EXTENSIONS):
            raise Damage(f"{path} is a link to {target}, which is not in it. Write it with tar -h")
        return self._spans.get(target)


def _size_if_valid(header: bytes) -> int | None:
    """The size that `header` gives, or None if that or its checksum is wrong."""
    size_field = header[_SIZE]
    try:
        stored_checksum = int(header[_CHECKSUM].strip(b"\0 "), 8)
        if size_field[0] == _BINARY_SIZE:
            size = int.from_bytes(size_field[1:])
        else:
            size = int(size_field.strip(b"\0 ") or b"0", 8)
    except ValueError:
        return None
    if size < 0 or stored_checksum != _checksum(header):
        return None
    return size


def _checksum(header: bytes) -> int:
    """The sum of the header's bytes, with spaces in place of the checksum's own eight."""
    total = 8 * ord(" ")
    # Adler-32's low half is 1 + the sum of the bytes, and it is several times faster than sum(). It wraps at 65,521,
    # so it is given fewer than 256 bytes at a time.
    for part in (header[:148], header[156:340], header[340:]):
        total += (zlib.adler32(part) & 0xFFFF) - 1
    return total


def _path_in_header(header: bytes) -> bytes:
    prefix = b""
    if header[_MAGIC] == _POSIX_MAGIC:
        prefix = header[_NAME_PREFIX].partition(b"\0")[0]
    return prefix + b"/" + header[_NAME]


def _decode_path(raw: bytes) -> str:
    """A path up to its first NUL, without a leading `/` or `./`."""
    raw = raw.partition(b"\0")[0]
    if len(raw) > MAX_NAME_BYTES:
        raise Damage(f"a member's name is over the limit of {MAX_NAME_BYTES} bytes")
    return raw.decode(errors="surrogateescape").lstrip("/").removeprefix("./")
