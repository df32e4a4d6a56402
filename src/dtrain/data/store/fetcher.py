"""Fetching shards into the node's cache before they are needed."""

import os
import queue
import threading
from collections.abc import Sequence

import numpy as np

from dtrain.data.sources.shard_set import ShardBytes
from dtrain.data.store.shard_files import ShardFiles
from dtrain.errors import UserError, format_bytes

_FETCH_THREADS = 4
# About what a shard's table takes in the cache, beside the shard.
_TABLE_BYTES_PER_SAMPLE = 64
_TABLE_HEADER_BYTES = 768


class ShardFetcher:
    """The `Fetcher` of a source whose shards are remote or compressed.

    It only saves time: a reader that finds its shard missing fetches it for itself.

    Args:
        source_name: What messages call the source.
        files: Its shards.
        counts: int64 [shards], the number of samples in each.
    """

    def __init__(self, source_name: str, files: ShardFiles, counts: np.ndarray) -> None:
        self.cache_limit = files.store.limit
        self._source_name = source_name
        self._files = files
        self._counts = counts
        self._wanted: Sequence[int] = ()
        self._queue: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._pending: set[int] = set()  # in the queue, or being fetched
        self._free_threads = threading.Semaphore(_FETCH_THREADS)

    def prefetch(self, shards: Sequence[int]) -> None:
        """Start fetching the shards with these numbers, the most urgent first, and keep them. Returns at once."""
        self._wanted = shards
        # All are marked as wanted before any fetch can look for something to evict.
        absent = [number for number in shards if not self._files.keep(number)]
        for number in absent:
            if number not in self._pending:
                self._pending.add(number)
                self._queue.put(number)
        while not self._queue.empty() and self._free_threads.acquire(blocking=False):
            threading.Thread(target=self._work_through_queue, name="dtrain-fetch", daemon=True).start()

    def _work_through_queue(self) -> None:
        try:
            while True:
                self._fetch_if_wanted(self._queue.get_nowait())
        except queue.Empty:
            pass
        finally:
            self._free_threads.release()

    def _fetch_if_wanted(self, number: int) -> None:
        try:
            if number in self._wanted:
                os.close(self._files.open(number).descriptor)
        except UserError:
            pass  # the step that needs this shard will meet the error itself
        finally:
            self._pending.discard(number)

    def check_room(self, count: int, purpose: str) -> None:
        """Raise a `UserError` if the cache cannot hold the `count` largest shards. `purpose` goes into the message."""
        largest_first = np.sort(self.shard_bytes().cached)[::-1]
        needed = largest_first[:count].sum()
        limit = self.cache_limit
        if needed > limit:
            raise UserError(
                f"The shard cache may hold {format_bytes(limit)}, but {purpose} needs {format_bytes(needed)} for "
                f"{count} shards of {self._source_name}. Give --cache-size {format_bytes(needed)}, on a --cache-dir "
                "with that much room."
            )

    def shard_bytes(self) -> ShardBytes:
        """The shards' sizes. Where they are not known, one shard is fetched and the rest are estimated."""
        unpacked = self._unpacked_sizes()
        stated = np.array([shard.size or 0 for shard in self._files.shards], np.float64)
        tables = _TABLE_BYTES_PER_SAMPLE * self._counts + _TABLE_HEADER_BYTES
        return ShardBytes(fetched=np.where(stated > 0, stated, unpacked), cached=unpacked + tables)

    def _unpacked_sizes(self) -> np.ndarray:
        shards = self._files.shards
        sizes = np.array([shard.size or 0 for shard in shards], np.float64)
        first_filled = int(np.flatnonzero(self._counts)[0])
        if sizes.all() and self._files.container.keeps_its_size(shards[first_filled]):
            return sizes
        opened = self._files.open(first_filled)
        os.close(opened.descriptor)
        return self._counts * (opened.size / self._counts[first_filled])
