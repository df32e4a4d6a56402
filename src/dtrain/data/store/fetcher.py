"""Bringing shards into the byte cache: ahead of time, or while a reader waits for one.

Only threads of the process that opened the data ever fetch. gRPC, on which gcsfs stands, and fsspec's event loop hang
or crash in a forked child. So a forked worker that misses a shard asks its parent: it sends the shard's number through
a socket that it has inherited, with a pipe for the answer.
"""

import errno
import os
import pickle
import socket
import struct
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import suppress
from contextvars import ContextVar
from multiprocessing.connection import Connection, Pipe

from dtrain.errors import StoppedWaiting
from dtrain.runtime.forks import for_another_process
from dtrain.runtime.logs import last_progress, progress_bar
from dtrain.runtime.signals import stop_was_requested

_THREADS_AHEAD = 4
_POLL_SECONDS = 0.2
_PATIENT_POLLS = 25  # after a stop signal
_NUMBER = struct.Struct("q")

#: A thread that puts an event here stops waiting for shards once the event is set.
is_dismissed: ContextVar[threading.Event | None] = ContextVar("is_dismissed", default=None)


class Fetcher:
    """Makes the copies of one split's shards, each in a thread of its own that nobody has to wait for at exit.

    Args:
        copy: Makes the copy of the shard with a number, unless it is there.
        keep: Makes that copy the last that the cache evicts, and returns False if it has yet to be made.
    """

    def __init__(self, copy: Callable[[int], None], keep: Callable[[int], bool]) -> None:
        self._copy = copy
        self._keep = keep
        self._under_way: dict[int, Future[None]] = {}
        self._queue: deque[int] = deque()
        self._failed: set[int] = set()  # these are left to the step that needs them, which tries again
        self._free_threads = threading.Semaphore(_THREADS_AHEAD)

        self._owner = os.getpid()
        self._to_owner, from_workers = socket.socketpair()
        weakref.finalize(self, self._to_owner.close)  # which ends the thread
        _in_background(_serve_workers, from_workers, weakref.ref(self))

    def fetch_ahead(self, numbers: Sequence[int]) -> None:
        """Start fetching the shards with these numbers, the most urgent first, and keep them. Returns at once."""
        # All are marked as wanted before any fetch can look for something to evict.
        absent = [number for number in numbers if not self._keep(number)]
        self._queue = deque(number for number in absent if number not in self._under_way and number not in self._failed)
        while self._queue and self._free_threads.acquire(blocking=False):
            _in_background(self._work_through_queue)

    def fetch(self, number: int, name: str) -> None:
        """Wait until the shard `name` has been fetched, or raise what its transfer raised. A worker may call this."""
        if os.getpid() != self._owner:
            self._ask_owner(number)
            return
        transfer = self._start(number)
        if threading.current_thread() is threading.main_thread():
            _wait_in_view(transfer, name)
        dismissed = is_dismissed.get()
        while not wait([transfer], _POLL_SECONDS).done:
            if dismissed and dismissed.is_set():
                raise CancelledError
        transfer.result()

    def _start(self, number: int) -> Future[None]:
        """Return the shard's transfer. All who want it at the same time share one."""
        new: Future[None] = Future()
        transfer = self._under_way.setdefault(number, new)
        if transfer is new:
            _in_background(self._transfer, number)
        return transfer

    def _transfer(self, number: int) -> None:
        try:
            self._copy(number)
        except BaseException as error:
            self._under_way.pop(number).set_exception(error)
        else:
            self._under_way.pop(number).set_result(None)

    def _work_through_queue(self) -> None:
        with suppress(IndexError):  # the queue is empty
            while True:
                number = self._queue.popleft()
                if self._start(number).exception():
                    self._failed.add(number)
        self._free_threads.release()

    def _ask_owner(self, number: int) -> None:
        answers, for_the_owner = Pipe(duplex=False)
        with answers:
            with for_the_owner:
                socket.send_fds(self._to_owner, [_NUMBER.pack(number)], [for_the_owner.fileno()])
            try:
                error = pickle.loads(answers.recv_bytes())
            except EOFError:  # the owner could not take the pipe
                error = OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if error:
            raise error

    def _answer(self, number: int, pipe: Connection) -> None:
        error = self._start(number).exception()
        with pipe, suppress(BrokenPipeError):  # the worker has been stopped meanwhile
            pipe.send_bytes(pickle.dumps(error and for_another_process(error)))


def _serve_workers(requests: socket.socket, reference: "weakref.ref[Fetcher]") -> None:
    with requests:
        while True:
            message, descriptors, _, _ = socket.recv_fds(requests, _NUMBER.size, maxfds=1)
            if not message:
                return
            if descriptors and (fetcher := reference()):
                _in_background(fetcher._answer, *_NUMBER.unpack(message), Connection(descriptors[0], readable=False))
                del fetcher


def _wait_in_view(transfer: Future[None], name: str) -> None:
    """The main thread waits only before training. It shows a bar, and a stop signal ends a long wait."""
    seen = last_progress()
    patience = _PATIENT_POLLS
    with progress_bar(f"Fetching {name}") as advance:
        while not wait([transfer], _POLL_SECONDS).done:
            if last_progress() > seen:  # waiting alone is no progress
                advance(0)
                seen = last_progress()
            if stop_was_requested():
                patience -= 1
            if patience == 0:
                raise StoppedWaiting(f"Told to stop while waiting for {name}. Run the same command to continue.")


def _in_background(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, name="dtrain-fetch", daemon=True).start()
