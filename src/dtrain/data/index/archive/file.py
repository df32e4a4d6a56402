"""An archive as an open file, from which threads and forked workers read members at the same time."""

import lzma
import os
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.index.archive import zip_format
from dtrain.data.index.archive.members import Member, most_unpacked_bytes, unusable
from dtrain.data.index.tar_members import BLOCK
from dtrain.data.store.byte_cache import ByteCache, Opened, Writer
from dtrain.data.store.compression import decompressor_for, is_plain_tar
from dtrain.errors import UserError, format_bytes
from dtrain.runtime.logs import log, track
from dtrain.runtime.seeding import digest

_CHUNK_BYTES = 1 << 20


class ArchiveFile:
    """A zip or a tar file. A compressed tar has no random access, so it is read from a plain copy in the node's cache.

    Attributes:
        path: The archive, as the user named it.
        size: Its bytes.
        is_zip: Whether it is a zip file, by its first bytes or else by its name.
        is_compressed: Whether it is a compressed tar file.
        stamp: A hash that changes when the file does.
    """

    def __init__(self, path: Path, config: DataConfig) -> None:
        self.path = path
        self._absolute_path = path.absolute()
        self._cache = (config.cache_dir, config.cache_size)
        self._opened: Opened | None = None
        with os.fdopen(self._open_in_place(), "rb") as file:
            status = os.fstat(file.fileno())
            start = file.read(BLOCK)
        self.size = status.st_size
        self._version = (status.st_size, status.st_mtime_ns)
        self._decompress = decompressor_for(start)
        self.is_compressed = self._decompress is not None
        is_tar = self.is_compressed or is_plain_tar(start)
        self.is_zip = not is_tar and (start.startswith(zip_format.LOCAL_HEADER_MAGIC) or path.suffix.lower() == ".zip")
        self._name = digest("archive", path.resolve())[:16]
        self.stamp = f"{self._name}-{digest(*self._version, status.st_ctime_ns)[:16]}"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": None}  # another rank opens it for itself

    def open(self) -> Opened:
        """The archive or its copy. It stays open as long as this object lives, even if the cache evicts the copy."""
        if self._opened is None:
            if self.is_compressed:
                opened = ByteCache(*self._cache).open(self.stamp, self._write_copy, replaces=self._name)
            else:
                opened = Opened(self._open_in_place(), self.size)
            weakref.finalize(self, os.close, opened.descriptor)
            self._opened = opened
        return self._opened

    def open_copy(self, _path: str) -> int:
        return os.dup(self.open().descriptor)

    def ranges(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The offset and the size of the bytes that `unpack` needs, for each row of `members`."""
        offsets, sizes, packed_sizes, *_ = members.T
        if self.is_zip:
            return offsets, zip_format.record_sizes(offsets, packed_sizes, self.size)
        return offsets, sizes

    def unpack(self, data: bytes, member: Member) -> bytes:
        """Raises `BadImage` if the member is damaged."""
        return zip_format.unpack(data, member) if self.is_zip else data

    def read(self, member: Member) -> bytes:
        """The member's unpacked bytes. Raises `BadImage` if they are damaged."""
        size = member.packed_size + (zip_format.MOST_HEADER_BYTES if self.is_zip else 0)
        return self.unpack(os.pread(self.open().descriptor, size, member.offset), member)

    def decompressed(self) -> Iterator[bytes]:
        """A compressed tar's plain bytes, a chunk at a time."""
        assert self._decompress
        with os.fdopen(self._open_in_place(), "rb") as file:
            try:
                with self._decompress(file) as stream:
                    while chunk := stream.read(_CHUNK_BYTES):
                        yield chunk
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                raise unusable(self.path, f"it is cut short or damaged ({error})") from None
            status = os.fstat(file.fileno())
        if (status.st_size, status.st_mtime_ns) != self._version:
            raise UserError(f"The archive {self.path} has changed since dtrain listed it. Run the same command again.")

    def discard_copy(self) -> None:
        """Take a compressed tar's copy out of the cache."""
        if self.is_compressed:
            ByteCache(*self._cache).remove(self.stamp)

    def _open_in_place(self) -> int:
        try:
            return os.open(self._absolute_path, os.O_RDONLY)
        except OSError as error:
            raise UserError(f"Cannot open {self.path}: {error.strerror}. Check the path and its permissions.") from None

    def _write_copy(self, writer: Writer) -> None:
        log.info(f"{self.path} is compressed, so it is read from a plain copy in the cache.")
        limit = most_unpacked_bytes(self.size)
        written = 0
        for chunk in track(self.decompressed(), None, f"Unpacking {self.path}, in MB"):
            written += len(chunk)
            if written > limit:
                raise unusable(self.path, f"it unpacks to more than {format_bytes(limit)}, the limit for its size")
            writer.write(chunk)
