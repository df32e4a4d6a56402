"""Copying one shard into the node's cache as a plain tar file, and checking it on the way."""

import bz2
import gzip
import hashlib
import io
import lzma
from collections.abc import Callable
from typing import Any

from dtrain.data.index.shards.index import Shard
from dtrain.data.index.shards.tar_headers import BLOCK
from dtrain.data.store import transfer
from dtrain.data.store.byte_cache import Writer
from dtrain.runtime.progress import note_progress

_BUFFER_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 20
_TAR_MAGICS = (b"ustar\0", b"ustar  \0")  # POSIX's and GNU's
_TAR_MAGIC_AT = 257
_MOST_COMPRESSIONS = 2  # the file's own, and a server's `Content-Encoding` around that
# By the bytes that each kind of compressed file starts with.
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    transfer.GZIP_MAGIC: gzip.open,
    b"\xfd7zXZ": lzma.open,
    b"BZh": bz2.open,
}


class _MeasuredStream(io.RawIOBase):
    """Passes on a stream's bytes, and keeps their count; and their checksum too, if `hashes`."""

    def __init__(self, stream: Any, hashes: bool) -> None:
        self._stream = stream
        self._hashes = hashes
        self.size = 0
        self.sha256 = hashlib.sha256()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        self.size += len(data)
        if self._hashes:
            self.sha256.update(data)
        note_progress()
        return len(data)


def download(shard: Shard, writer: Writer, timeout: float) -> None:
    """Write `shard`, decompressed, to `writer`. A transfer that fails or differs from the index is tried again."""
    writer.claim(shard.size or 0)
    transfer.retrying(shard.location, lambda: _download_once(shard, writer, timeout))


def _download_once(shard: Shard, writer: Writer, timeout: float) -> None:
    writer.rewind()
    with transfer.reader(shard.location, timeout) as stream:
        layers: list[_MeasuredStream] = []  # what arrives, and what each decompression makes of it
        while True:
            layers.append(_MeasuredStream(stream, hashes=shard.sha256 is not None))
            buffered = io.BufferedReader(layers[-1], _BUFFER_BYTES)
            decompress = decompressor_for(buffered.peek(BLOCK))
            if not decompress or len(layers) > _MOST_COMPRESSIONS:
                break
            stream = decompress(buffered)
        while chunk := buffered.read(_CHUNK_BYTES):
            writer.write(chunk)
    _check(shard, layers)


def _check(shard: Shard, layers: list[_MeasuredStream]) -> None:
    """Raise `Mismatch` unless one of the `layers` is the file that the index describes.

    `Content-Encoding: gzip` does not tell which. Some servers send it with a file that they have compressed on the
    way, and others with any `.tar.gz`.
    """
    received = layers[0]
    of_right_size = [layer for layer in layers if shard.size in (None, layer.size)]
    if not of_right_size:
        raise transfer.Mismatch(f"it has {received.size:,} bytes, not {shard.size:,}")
    if shard.sha256 is not None and all(layer.sha256.hexdigest() != shard.sha256 for layer in of_right_size):
        raise transfer.Mismatch("its checksum is not the index's, so it is damaged or has been packed again")
    if shard.size is None and len(layers) == 1 and received.size % BLOCK != 0:
        raise transfer.Mismatch("it is cut short")


def is_plain_tar(first_bytes: bytes) -> bool:
    """Ask this before any other format's magic: a tar file starts with a member's name, which may be "BZh..."."""
    return first_bytes.startswith(_TAR_MAGICS, _TAR_MAGIC_AT)


def decompressor_for(first_bytes: bytes) -> Callable[[Any], Any] | None:
    """What opens a file that starts with this block, such as `gzip.open`; or None if it is not compressed."""
    if is_plain_tar(first_bytes):
        return None
    for magic, decompress in _DECOMPRESSORS.items():
        if first_bytes.startswith(magic):
            return decompress
    return None
