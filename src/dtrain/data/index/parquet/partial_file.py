"""Reading a few parts of a file, such as a Parquet file's footer and its labels, without fetching the rest."""

import io
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from dtrain.config import DataConfig
from dtrain.config.redaction import redact
from dtrain.data.index.shards.index import Shard
from dtrain.data.store import locations, transfer
from dtrain.errors import UserError
from dtrain.runtime.files import DAMAGED_ARRAYS, atomic, cache_folder
from dtrain.runtime.seeding import digest

_THREADS = 8
_MOST_BYTES_SKIPPED = 4096  # parts with no more than this between them are fetched in one request


class SeekableFile(io.RawIOBase):
    """The bookkeeping of a file that pyarrow can read. A subclass defines `read_at`.

    Attributes:
        failure: What `read_at` last raised. It tells a failed transfer from a damaged file, as pyarrow reports both.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.failure: Exception | None = None
        self._position = 0

    def read_at(self, start: int, count: int) -> bytes:
        """The `count` bytes from `start`, all of which lie within the file."""
        raise NotImplementedError

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}[whence]
        return self._position

    def read(self, count: int = -1, /) -> bytes:
        left = self.size - self._position
        if count < 0 or count > left:
            count = left
        if count <= 0:
            return b""
        try:
            data = self.read_at(self._position, count)
        except Exception as error:
            self.failure = error
            raise
        self._position += len(data)
        return data


class PartialFile(SeekableFile):
    """A file at any location, of which only the parts that are read are fetched.

    Args:
        shard: The file, with its size. If it is remote and has a version, `keep` can store its parts.
        config: The run's data settings.
    """

    def __init__(self, shard: Shard, config: DataConfig) -> None:
        if shard.size is None:
            raise UserError(redact(f"The server of {shard.location} does not give its size. Download the files first."))
        super().__init__(shard.size)
        self._ranges = transfer.Ranges(shard.location, config.fetch_timeout)
        self._parts: dict[int, bytes] = {}  # by where they start
        self._has_new_parts = False
        self._kept_in = None
        if locations.is_remote(shard.location) and (shard.sha256 or shard.version):
            name = digest(shard.sha256 or (shard.location, shard.size, shard.version))[:32]
            self._kept_in = cache_folder(config.cache_dir, "parquet") / name
            with suppress(*DAMAGED_ARRAYS), np.load(self._kept_in) as kept:
                self._parts = {int(start): kept[start].tobytes() for start in kept}

    def read_at(self, start: int, count: int) -> bytes:
        found = self._find(start, count)
        if found is None:
            found = self._fetch(start, count)
        return found

    def prefetch(self, spans: Iterable[tuple[int, int]]) -> None:
        """Fetch these parts, each a start and a count, side by side. pyarrow would ask for one after another."""
        joined: list[tuple[int, int]] = []
        for start, count in sorted(spans):
            if joined and start <= sum(joined[-1]) + _MOST_BYTES_SKIPPED:
                first = joined[-1][0]
                joined[-1] = (first, max(sum(joined[-1]), start + count) - first)
            else:
                joined.append((start, count))
        missing = [span for span in joined if 0 < span[1] <= self.size - span[0] and self._find(*span) is None]
        if missing:
            self._fetch(*missing[0])  # alone, since the first request finds out where the server keeps the file
            with ThreadPoolExecutor(_THREADS) as pool:
                list(pool.map(lambda span: self._fetch(*span), missing[1:]))

    def keep(self) -> None:
        """Store the parts that have been read in the node's cache, if it has room, for the next start."""
        if self._kept_in and self._has_new_parts:
            arrays = {str(start): np.frombuffer(part, np.uint8) for start, part in self._parts.items()}
            with suppress(OSError), atomic(self._kept_in, durable=False) as file:
                np.savez(file, allow_pickle=False, **arrays)

    def _find(self, start: int, count: int) -> bytes | None:
        for first, part in self._parts.items():
            if first <= start and start + count <= first + len(part):
                return part[start - first : start - first + count]
        return None

    def _fetch(self, start: int, count: int) -> bytes:
        part = self._parts[start] = self._ranges.read(start, count)
        self._has_new_parts = True
        return part
