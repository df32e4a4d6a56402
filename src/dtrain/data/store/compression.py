"""Telling a compressed file by its first bytes."""

import bz2
import gzip
import lzma
from collections.abc import Callable
from typing import Any

GZIP_MAGIC = b"\x1f\x8b\x08"
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {GZIP_MAGIC: gzip.open, b"\xfd7zXZ": lzma.open, b"BZh": bz2.open}
_TAR_MAGICS = (b"ustar\0", b"ustar  \0")  # POSIX's and GNU's
_TAR_MAGIC_AT = 257


def is_plain_tar(first_bytes: bytes) -> bool:
    """Ask this before any other format's magic: a tar file starts with a member's name, which may be "BZh..."."""
    return first_bytes.startswith(_TAR_MAGICS, _TAR_MAGIC_AT)


def decompressor_for(first_bytes: bytes) -> Callable[[Any], Any] | None:
    """What opens a file that starts with these 512 bytes, such as `gzip.open`; or None if it is not compressed."""
    if is_plain_tar(first_bytes):
        return None
    for magic, decompress in _DECOMPRESSORS.items():
        if first_bytes.startswith(magic):
            return decompress
    return None
