"""Copying one file into the byte cache, decompressed, and checking it on the way."""

import hashlib
import io
from collections.abc import Callable
from typing import Any

from dtrain.data.store import locations, transfer
from dtrain.data.store.byte_cache import Writer
from dtrain.data.store.compression import decompressor_for
from dtrain.runtime.logs import progress_bar

_BUFFER_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 20
_MOST_COMPRESSIONS = 2  # the file's own, and a server's `Content-Encoding` around that


class _Layer(io.RawIOBase):
    """Passes on a stream's bytes, and keeps their count; and their checksum too, if `hashes`."""

    def __init__(self, stream: Any, hashes: bool, on_read: Callable[[int], None] | None = None) -> None:
        self._stream = stream
        self._hashes = hashes
        self._on_read = on_read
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
        if self._on_read:
            self._on_read(len(data))
        return len(data)


def download(
    location: str,
    writer: Writer,
    timeout: float,
    *,
    size: int | None = None,
    version: str = "",
    sha256: str | None = None,
) -> None:
    """Write the file at `location` to `writer`. A transfer that fails, or brings another file, is tried again.

    `size`, `version` and `sha256` are what is known of the file as it is stored, before it is decompressed.

    Raises:
        transfer.Changed: Every attempt brought another file. For the other errors, see `transfer.retrying`.
    """
    hashes = sha256 is not None

    def attempt() -> None:
        writer.rewind()
        with (
            progress_bar(f"Fetching {locations.name_of(location)}", size) as advance,
            # A checksum says more than a version, which an upload of the same bytes may change.
            transfer.reader(location, timeout, "" if hashes else version, has_checksum=hashes) as stream,
        ):
            layers = [_Layer(stream, hashes, advance)]  # what arrives, and what each decompression makes of it
            while True:
                buffered = io.BufferedReader(layers[-1], _BUFFER_BYTES)
                decompress = decompressor_for(buffered.peek())
                if not decompress or len(layers) > _MOST_COMPRESSIONS:
                    break
                layers.append(_Layer(decompress(buffered), hashes))
            while chunk := buffered.read(_CHUNK_BYTES):
                writer.write(chunk)
        _check(layers, size, sha256)

    writer.claim(size or 0)
    transfer.retrying(location, attempt)


def _check(layers: list[_Layer], size: int | None, sha256: str | None) -> None:
    """Raise `Mismatch` unless one of the `layers` is the file that was expected.

    `Content-Encoding: gzip` does not tell which. Some servers send it with a file that they have compressed on the
    way, and others with any file whose name ends in `.gz`.
    """
    of_right_size = [layer for layer in layers if size in (None, layer.size)]
    if not of_right_size:
        raise transfer.Mismatch(f"it has {layers[0].size:,} bytes, not {size:,}")
    if sha256 is not None and all(layer.sha256.hexdigest() != sha256 for layer in of_right_size):
        raise transfer.Mismatch("its checksum is not the index's, so it is damaged or has been packed again")
