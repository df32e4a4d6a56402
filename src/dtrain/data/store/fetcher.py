"""Bringing shards into the byte cache before they are needed."""

import queue
import threading
from collections.abc import Sequence
from contextlib import suppress

from dtrain.data.store.shard_files import ShardFiles
from dtrain.errors import UserError

_THREADS = 4


class Fetcher:
    """Makes copies of `files` in the background. It only saves time: a reader that misses one makes it for itself."""

    def __init__(self, files: ShardFiles) -> None:
        self._files = files
        self._wanted: Sequence[int] = ()
        self._queue: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._pending: set[int] = set()  # in the queue, or being fetched
        self._free_threads = threading.Semaphore(_THREADS)

    def fetch(self, numbers: Sequence[int]) -> None:
        """Start fetching the shards with these numbers, the most urgent first, and keep them. Returns at once."""
        self._wanted = numbers
        # All are marked as wanted before any fetch can look for something to evict.
        absent = [number for number in numbers if not self._files.keep(number)]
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
                with suppress(UserError), self._files.reading(number):  # a step that needs it meets the error itself
                    pass
        finally:
            self._pending.discard(number)
