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
        self._pending: set[int] = set()  # in the queue, being fetched, or failed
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
                number = self._queue.get_nowait()
                with suppress(UserError):  # it stays pending, and the step that needs it meets the error itself
                    if number in self._wanted:
                        with self._files.reading(number):
                            pass
                    self._pending.discard(number)
        except queue.Empty:
            pass
        finally:
            self._free_threads.release()
