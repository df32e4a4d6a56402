"""Listing a zip file's members, and reading one by its offset.

`zipfile` parses the directory at the file's end. It does not read the members, because it keeps an object for each,
which every forked worker would copy, and because its readers share one position in the file.
"""

import os
import stat
import struct
import zipfile
import zlib
from bisect import bisect_right
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from dtrain.data.doubts import doubt
from dtrain.data.index.archive.limits import check_growth
from dtrain.data.index.table import is_image_name
from dtrain.data.index.tar_members import MAX_MEMBERS, MAX_NAME_BYTES, Damage
from dtrain.data.store.byte_cache import Opened
from dtrain.data.store.reader import MAX_FILE_BYTES
from dtrain.errors import BadImage

MAGIC = b"PK\x03\x04"
_MOST_TAIL_BYTES = 66_000  # the last records, and the longest comment that may follow them
# The header before a member's bytes ends in the lengths of the name and of the extra field that follow it.
_LOCAL_HEADER = struct.Struct("<26xHH")
_ENCRYPTED_FLAG = 0x1
_UTF8_FLAG = 0x800
_READABLE_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_UNICODE_PATH_FIELD = 0x7075  # it holds a version, the CRC-32 of the name that it stands for, and that name in UTF-8
_MADE_ON_UNIX = 3


class Member(NamedTuple):
    """One file in a zip.

    Attributes:
        offset: Where its *record* starts: a header, and then its packed bytes.
        length: How far it is from there to the next record. Only the header knows its own size.
        size: Its bytes once it is unpacked.
        method: The zip's number for its compression.
        crc: The CRC-32 of its unpacked bytes.
        name_crc: The CRC-32 of its name in the directory. The header has the name again.
    """

    offset: int
    length: int
    size: int
    method: int
    crc: int
    name_crc: int


def list_members(opened: Opened, name: str) -> list[tuple[str, Member]]:
    """The path and the place of each file in the open zip file `name`. Raises `Damage`."""
    try:
        with open(opened.descriptor, "rb", closefd=False) as file, zipfile.ZipFile(file) as archive:
            entries, end = archive.infolist(), archive.start_dir
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, OSError, struct.error) as error:
        raise Damage(f"it is cut short or damaged, or is no whole zip file ({str(error)[:200]})") from None
    if len(entries) > MAX_MEMBERS:
        raise Damage(f"it has more than {MAX_MEMBERS:,} members, the limit")
    if not _is_stated_count(opened.descriptor, opened.size, len(entries)):
        raise Damage("its directory is damaged, and does not list as many members as it says")
    check_growth(opened.size, sum(entry.file_size for entry in entries))
    starts = sorted([end, *(entry.header_offset for entry in entries)])
    members = []
    in_a_code_page = []
    for entry in entries:
        raw_name = entry.orig_filename.encode("utf-8" if entry.flag_bits & _UTF8_FLAG else "cp437")
        path = _true_name(entry, raw_name)
        if path is None:
            path = entry.orig_filename
            if is_image_name(path):
                in_a_code_page.append(raw_name)
        if entry.create_system != _MADE_ON_UNIX or "/" not in path:  # some Windows tools write backslashes
            path = path.replace("\\", "/")
        is_folder = not path or path.endswith("/")
        if "\0" in path or (is_folder and entry.file_size) or not 0 <= entry.header_offset < end:
            raise Damage(f"its directory is damaged at {path[:200]!r}")
        if is_folder:
            continue
        _check(entry, path)
        offset = entry.header_offset
        length = starts[bisect_right(starts, offset)] - offset
        member = Member(offset, length, entry.file_size, entry.compress_type, entry.CRC, _name_crc(raw_name))
        members.append((path, member))
    if in_a_code_page:
        doubt(
            f"{name} has names in a code page that it does not state, such as {in_a_code_page[0][:80]!r}. Unpack it "
            "with that code page, as in `unzip -O cp932`, and give the folder as --data."
        )
    return members


def unpack(record: bytes, row: np.ndarray) -> bytes:
    """The bytes of the `Member` `row`, which are never more than it declares. Raises `BadImage` if they are damaged."""
    member = Member(*row.tolist())
    if len(record) < _LOCAL_HEADER.size:
        raise BadImage("the zip file lacks it")
    name_length, extra_length = _LOCAL_HEADER.unpack_from(record)
    name_end = _LOCAL_HEADER.size + name_length
    if _name_crc(record[_LOCAL_HEADER.size : name_end]) != member.name_crc:  # the name is also its label
        raise BadImage("the zip file is damaged at its header")
    data = record[name_end + extra_length :]
    if member.method == zipfile.ZIP_DEFLATED:
        try:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, max(member.size, 1))
        except zlib.error:
            raise BadImage("the zip file is damaged there, and does not decompress") from None
    data = data[: member.size]
    if zlib.crc32(data) != member.crc:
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


def _true_name(entry: zipfile.ZipInfo, raw_name: bytes) -> str | None:
    """None if the name is in a code page, or has lost letters to one. macOS and Linux write UTF-8 without saying so."""
    extra = entry.extra
    while len(extra) >= 4:
        kind, length = struct.unpack_from("<HH", extra)
        field, extra = extra[4 : 4 + length], extra[4 + length :]
        if kind == _UNICODE_PATH_FIELD and field[5:] and field[:5] == struct.pack("<BI", 1, zlib.crc32(raw_name)):
            raw_name = field[5:]
            break
    if b"?" in raw_name and entry.create_system != _MADE_ON_UNIX:  # no name on Windows has one
        return None
    with suppress(UnicodeError):
        return raw_name.decode()
    return None


def _check(entry: zipfile.ZipInfo, path: str) -> None:
    if len(path.encode()) > MAX_NAME_BYTES:
        raise Damage(f"a member's name is over the limit of {MAX_NAME_BYTES} bytes")
    if entry.flag_bits & _ENCRYPTED_FLAG:
        raise Damage(f"{path} needs a password")
    if not is_image_name(path):
        return
    if max(entry.file_size, entry.compress_size) > MAX_FILE_BYTES:
        raise Damage(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes")
    if entry.compress_type not in _READABLE_METHODS:
        raise Damage(f"{path} is compressed with another method than Deflate")
    if stat.S_ISLNK(entry.external_attr >> 16):
        raise Damage(f"{path} is a link, as `zip -y` writes them")
