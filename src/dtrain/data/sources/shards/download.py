"""Copying one shard into the node's cache as a plain tar file, and checking it on the way."""

import bz2
import gzip
import hashlib
import io
import lzma
from collections.abc import Callable
from typing import Any

from dtrain.data.sources.shards import transfer
from dtrain.data.sources.shards.index import Shard
from dtrain.data.sources.shards.store import Writer
from dtrain.data.sources.shards.tar_headers import BLOCK

_BUFFER_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 20
# By the bytes that each kind of compressed file starts with.
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"\xfd7zXZ": lzma.open,
    b"BZh": bz2.open,
}


class _MeasuredStream(io.RawIOBase):
    """Passes on a stream's bytes, and keeps their count and their checksum."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.size = 0
        self.sha256 = hashlib.sha256()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        self.size += len(data)
        self.sha256.update(data)
        return len(data)


def download(shard: Shard, writer: Writer, timeout: float) -> None:
    """Write `shard`, decompressed, to `writer`. A transfer that fails or differs from the index is tried again."""
    writer.claim(shard.size or 0)
    transfer.retrying(shard.location, lambda: _download_once(shard, writer, timeout))


def _download_once(shard: Shard, writer: Writer, timeout: float) -> None:
    writer.rewind()
    with transfer.reader(shard.location, timeout) as raw:
        received = _MeasuredStream(raw)
        buffered = io.BufferedReader(received, _BUFFER_BYTES)
        decompress = _decompressor_for(buffered.peek(8))
        stream = decompress(buffered) if decompress else buffered
        while chunk := stream.read(_CHUNK_BYTES):
            writer.write(chunk)

    if shard.size is not None and received.size != shard.size:
        raise transfer.Mismatch(f"it has {received.size:,} bytes, not {shard.size:,}")
    if shard.sha256 is not None and received.sha256.hexdigest() != shard.sha256:
        raise transfer.Mismatch("its checksum is not the index's, so it is damaged or has been packed again")
    if shard.size is None and not decompress and received.size % BLOCK != 0:
        raise transfer.Mismatch("it is cut short")


def _decompressor_for(first_bytes: bytes) -> Callable[[Any], Any] | None:
    for magic, decompress in _DECOMPRESSORS.items():
        if first_bytes.startswith(magic):
            return decompress
    return None
