"""Listing a zip file's members, and reading one by its offset.

`zipfile` parses the directory at the file's end. It does not read the members, because it keeps an object for each,
which every forked worker would copy, and because its readers share one position in the file.
"""

import io
import os
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from dtrain.data.index.archive.members import Member, most_unpacked_bytes
from dtrain.data.index.image_files import is_image_name
from dtrain.data.index.tar_members import MAX_MEMBERS, MAX_NAME_BYTES, Damage
from dtrain.data.store.reader import MAX_FILE_BYTES
from dtrain.errors import BadImage, format_bytes

_MAX_DIRECTORY_BYTES = 600_000_000
_MOST_TAIL_BYTES = 66_000  # the last records, and the longest comment that may follow them
_DIRECTORY_ENTRY_MAGIC = b"PK\x01\x02"
# The header before a member's bytes: its magic, and the lengths of the name and of the extra field that follow it.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
LOCAL_HEADER_MAGIC = b"PK\x03\x04"  # which also begins the file
_MOST_HEADER_BYTES = _LOCAL_HEADER.size + 2 * 0xFFFF
_ENCRYPTED_FLAG = 0x1
_UTF8_FLAG = 0x800
_READABLE_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_OTHER_METHODS = {9: "Deflate64", 12: "bzip2", 14: "LZMA", 93: "Zstandard", 95: "xz", 98: "PPMd"}


class _LimitedFile(io.FileIO):
    """Refuses a directory that is past the limits as `zipfile` reads it, and so before the slow work of parsing it."""

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > _MAX_DIRECTORY_BYTES:
            raise Damage(f"its directory is over the limit of {format_bytes(_MAX_DIRECTORY_BYTES)}")
        data = super().read(size)
        if data.count(_DIRECTORY_ENTRY_MAGIC) > MAX_MEMBERS:
            raise Damage(f"it has more than {MAX_MEMBERS:,} members, the limit")
        return data


def list_members(descriptor: int, size: int) -> Iterator[tuple[str, Member]]:
    """The path and the place of each file in the open zip file of `size` bytes. Raises `Damage`."""
    try:
        with _LimitedFile(descriptor, closefd=False) as file, zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, OSError, struct.error) as error:
        raise Damage(f"it is cut short or damaged, or is no whole zip file ({str(error)[:200]})") from None
    if not _is_stated_count(descriptor, size, len(entries)):
        raise Damage("its directory is damaged, and does not list as many members as it says")
    limit = most_unpacked_bytes(size)
    if sum(entry.file_size for entry in entries) > limit:
        raise Damage(f"it unpacks to more than {format_bytes(limit)}, the limit for its size")
    for entry in entries:
        path = _path_of(entry)
        is_folder = not path or path.endswith("/")
        if "\0" in entry.orig_filename or (is_folder and entry.file_size):
            raise Damage(f"its directory is damaged at {path[:200]!r}")
        if is_folder:
            continue
        _check(entry, path, size)
        raw_name = entry.orig_filename.encode("utf-8" if entry.flag_bits & _UTF8_FLAG else "cp437")
        sizes = (entry.file_size, entry.compress_size)
        yield path, Member(entry.header_offset, *sizes, entry.compress_type, entry.CRC, _name_crc(raw_name))


def record_sizes(offsets: np.ndarray, packed_sizes: np.ndarray, archive_size: int) -> np.ndarray:
    """How many bytes from each member's offset on hold its header and its data. Only the header knows its own size."""
    starts = np.append(np.unique(offsets), archive_size)
    next_starts = starts[np.searchsorted(starts[:-1], offsets, side="right")]
    return np.minimum(next_starts - offsets, packed_sizes + _MOST_HEADER_BYTES)


def read_member(descriptor: int, member: Member) -> bytes:
    return unpack(os.pread(descriptor, member.packed_size + _MOST_HEADER_BYTES, member.offset), member)


def unpack(record: bytes, member: Member) -> bytes:
    """The member's unpacked bytes, which are never more than it declares. Raises `BadImage` if they are damaged."""
    if len(record) < _LOCAL_HEADER.size or not record.startswith(LOCAL_HEADER_MAGIC):
        raise BadImage("the zip file is damaged at its header")
    _, name_length, extra_length = _LOCAL_HEADER.unpack_from(record)
    name_end = _LOCAL_HEADER.size + name_length
    if _name_crc(record[_LOCAL_HEADER.size : name_end]) != member.name_crc:  # the name is also its label
        raise BadImage("the zip file is damaged, and has two names for it")
    data = record[name_end + extra_length : name_end + extra_length + member.packed_size]
    if member.method not in _READABLE_METHODS:
        raise BadImage(f"it is compressed with {_method_name(member.method)}")
    if member.method == zipfile.ZIP_DEFLATED:
        try:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, member.size + 1)
        except zlib.error:
            raise BadImage("the zip file is damaged there, and does not decompress") from None
    if len(data) != member.size or zlib.crc32(data) != member.crc:
        raise BadImage("the zip file is damaged there, as its checksum shows")
    return data


def _is_stated_count(descriptor: int, size: int, count: int) -> bool:
    """Whether the file's last record says that it has `count` members. `zipfile` does not compare the two."""
    tail = os.pread(descriptor, _MOST_TAIL_BYTES, max(0, size - _MOST_TAIL_BYTES))
    zip64_record, record = tail.rfind(b"PK\x06\x06"), tail.rfind(b"PK\x05\x06")
    stated = int.from_bytes(tail[record + 10 : record + 12], "little")
    if stated == 0xFFFF and zip64_record >= 0:
        return int.from_bytes(tail[zip64_record + 32 : zip64_record + 40], "little") == count
    return stated in (count & 0xFFFF, 0xFFFF)  # old tools let the 16 bits overflow


def _name_crc(raw_name: bytes) -> int:
    return zlib.crc32(raw_name.replace(b"\\", b"/"))


def _path_of(entry: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 without saying so, and some Windows tools write backslashes."""
    path = entry.filename
    if not entry.flag_bits & _UTF8_FLAG and not path.isascii():
        with suppress(UnicodeError):
            path = path.encode("cp437").decode()
    return path.replace("\\", "/")


def _check(entry: zipfile.ZipInfo, path: str, archive_size: int) -> None:
    if len(path.encode()) > MAX_NAME_BYTES:
        raise Damage(f"a member's name is over the limit of {MAX_NAME_BYTES} bytes")
    if not 0 <= entry.header_offset <= archive_size - entry.compress_size:
        raise Damage(f"{path} lies outside it, so a part is missing")
    if entry.flag_bits & _ENCRYPTED_FLAG:
        raise Damage(f"{path} needs a password")
    if not is_image_name(path):
        return
    if max(entry.file_size, entry.compress_size) > MAX_FILE_BYTES:
        raise Damage(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes")
    if entry.compress_type not in _READABLE_METHODS:
        raise Damage(f"{path} is compressed with {_method_name(entry.compress_type)}, and dtrain reads only Deflate")
    if stat.S_ISLNK(entry.external_attr >> 16):
        raise Damage(f"{path} is a link, as `zip -y` writes them")


def _method_name(method: int) -> str:
    return _OTHER_METHODS.get(method, f"method {method}")
