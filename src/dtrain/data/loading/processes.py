"""Loader workers that are forked processes.

A small step on a GPU is bound by the thread that launches its kernels, so that thread does next to nothing here:

1. The step's thread writes a batch's samples into a slot of the `Ring`, and a *ticket* for each of its parts into
   one pipe that all the workers read. That is one system call, however many workers there are.
2. A free worker takes the next ticket, renders those rows into the slot, and sends the labels through its own pipe.
3. Shortly before the batch is needed, the *collector*, a thread of the rank, reads those replies and copies the
   pixels out of the slot, into pinned memory if they are going to a GPU. It does not hold the GIL while it copies.
"""

import multiprocessing
import multiprocessing.util
import os
import pickle
import queue
import selectors
import struct
import threading
import warnings
from collections import defaultdict
from concurrent.futures import Future, wait
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import numpy as np
import torch

from dtrain.data.loading.reading import RowsRead, SampleReader
from dtrain.data.loading.ring import Ring
from dtrain.data.loading.workers import Job, Shape, Workers, become_worker, part_of
from dtrain.data.sampling.sampler import LocalBatch
from dtrain.errors import UserError
from dtrain.runtime.forks import for_another_process
from dtrain.runtime.resources import limit_reached
from dtrain.runtime.seeding import key, seed_global_rng

_WORKER_DIED = (
    "A loader worker died. If the system killed it for memory, lower --workers. "
    "Run the same command to continue from the last checkpoint."
)
# A slot, and the number of a part. Tickets are all of one size, so a read takes exactly one and needs no lock. They
# are so small that a pipe holds all that can be waiting, and a write never blocks.
_TICKET = struct.Struct("HH")


class Processes(Workers):
    """Forked processes, which inherit the reader, so that a user's data set need not be picklable.

    Args:
        reader: Does the work.
        pin_memory: As for `Workers`.
        count: The number of processes.
        slots: The most batches that are under way at once.
        largest_shape: That of the largest batch.
        seed: Seeds each process's global generators, together with its number.
    """

    def __init__(
        self, reader: SampleReader, pin_memory: bool, count: int, slots: int, largest_shape: Shape, seed: int
    ) -> None:
        super().__init__(reader, pin_memory)
        self.count = count
        self._owner = os.getpid()
        self._ring = Ring(slots, largest_shape)
        self._collector = _Collector(self._ring, slots)
        self._ticket_reader, self._ticket_writer = multiprocessing.Pipe(duplex=False)
        self._processes: list[BaseProcess] = []
        # At exit multiprocessing waits for its processes, which never end by themselves. This runs before that.
        # It does nothing in a forked child, which has a copy of this object but not its workers.
        self._stop_once = multiprocessing.util.Finalize(None, self._stop, exitpriority=0)
        try:
            replies = [self._fork_worker(seed=key("worker", seed, number)) for number in range(count)]
        except BaseException as error:
            self.close()
            if cure := limit_reached(error):
                raise UserError(f"Cannot start {count} --workers. {cure}") from None
            raise
        threading.Thread(target=self._collector.run, args=(replies,), name="dtrain-collector", daemon=True).start()

    def _fork_worker(self, seed: int) -> Connection:
        """Start a worker, and return the pipe that its replies come through."""
        reply_reader, reply_writer = multiprocessing.Pipe(duplex=False)
        process = multiprocessing.get_context("fork").Process(target=self._work, args=(reply_writer, seed))
        # Python warns of a fork in a process with threads, as torch's has.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            process.start()
        self._processes.append(process)
        reply_writer.close()  # the worker holds the only other copy, so its death shows as the end of the pipe
        return reply_reader

    def _work(self, replies: Connection, seed: int) -> None:
        """The whole life of a worker process."""
        become_worker(self._owner)
        seed_global_rng(seed)
        while True:
            slot, part = _TICKET.unpack(os.read(self._ticket_reader.fileno(), _TICKET.size))
            try:
                reply = pickle.dumps((slot, part, self._read_part(slot, part)))
            except BaseException as error:  # even a user's `sys.exit` is for the rank to act on
                reply = pickle.dumps((slot, part, for_another_process(error)))
            replies.send_bytes(reply)

    def _read_part(self, slot: int, part: int) -> RowsRead:
        samples, pixels, parts = self._ring[slot]
        rows, own_samples = part_of(samples, part, parts)
        return self._reader.read_into(pixels[rows], own_samples, is_cancelled=lambda: self._ring.cancelled[slot])

    def submit(self, samples: LocalBatch, shape: Shape, parts: int) -> Job:
        self._check_running()
        slot = self._collector.free_slots.get()  # it waits only if a worker has yet to leave a cancelled batch
        self._ring.assign(slot, samples, shape, parts)
        os.write(self._ticket_writer.fileno(), b"".join(_TICKET.pack(slot, part) for part in range(parts)))
        return _JobInRing(self, slot, shape)

    def collect(self, slot: int, out: np.ndarray | None) -> Future[list[RowsRead]]:
        """Have the collector copy a slot's batch to `out` once it is whole, and free the slot. None drops the batch."""
        self._check_running()
        if out is None:
            self._ring.cancelled[slot] = True
        request = _Request(slot, out, Future())
        self._collector.requests.put(request)
        return request.outcome

    def _check_running(self) -> None:
        if os.getpid() != self._owner or not self._stop_once.still_active():
            raise RuntimeError("This loader was closed, or belongs to another process. Make a new one.")

    def close(self) -> None:
        self._stop_once()

    def _stop(self) -> None:
        for process in self._processes:
            process.kill()  # they ignore SIGTERM
        for process in self._processes:
            process.join()
        self._collector.requests.put(None)
        self._ticket_reader.close()
        self._ticket_writer.close()


class _JobInRing:
    """A `Job` that is rendered into a slot. The caller gets a copy, because a later batch gets that slot."""

    def __init__(self, workers: Processes, slot: int, shape: Shape) -> None:
        self._workers = workers
        self._slot = slot
        self._shape = shape
        self._copy: tuple[torch.Tensor, Future[list[RowsRead]]] | None = None

    def _start_copy(self) -> tuple[torch.Tensor, Future[list[RowsRead]]]:
        if self._copy is None:
            # It is allocated by the caller's thread, for which the rank's GPU is the current one.
            pixels = self._workers.empty_batch(self._shape)
            self._copy = pixels, self._workers.collect(self._slot, pixels.numpy())
        return self._copy

    def prepare(self) -> None:
        self._start_copy()

    def wait(self, seconds: float) -> bool:
        _, outcome = self._start_copy()
        return outcome.done() or not wait([outcome], seconds).not_done

    def result(self) -> tuple[torch.Tensor, list[RowsRead]]:
        pixels, outcome = self._start_copy()
        return pixels, outcome.result()

    def cancel(self) -> None:
        if self._copy is None:  # or else the slot is the collector's, and may belong to another batch already
            self._workers.collect(self._slot, out=None)


class _Request(NamedTuple):
    """What the collector is asked to do: see `Processes.collect`."""

    slot: int
    out: np.ndarray | None
    outcome: Future[list[RowsRead]]


class _Collector:
    """The only reader of the workers' replies. It takes its requests in turn, and ends at a None."""

    def __init__(self, ring: Ring, slots: int) -> None:
        self.requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self.free_slots: queue.LifoQueue[int] = queue.LifoQueue()  # so that a short run touches few of them
        for slot in range(slots):
            self.free_slots.put(slot)
        self._ring = ring
        self._replies: dict[int, dict[int, Any]] = defaultdict(dict)  # `RowsRead` or an error, by slot and by part
        self._has_lost_a_worker = False

    def run(self, pipes: list[Connection]) -> None:
        with selectors.DefaultSelector() as selector:
            for pipe in pipes:
                selector.register(pipe, selectors.EVENT_READ, data=pipe)
            for request in iter(self.requests.get, None):
                try:
                    request.outcome.set_result(self._collect(request, selector))
                except BaseException as error:
                    request.outcome.set_exception(error)
        for pipe in pipes:
            pipe.close()

    def _collect(self, request: _Request, selector: selectors.BaseSelector) -> list[RowsRead]:
        _, pixels, parts = self._ring[request.slot]
        try:
            self._receive(selector, timeout=0)  # even if this batch is whole, or a full pipe would stop its worker
            while len(self._replies[request.slot]) < parts:
                self._receive(selector, timeout=None)
            replies = self._replies.pop(request.slot)
            if request.out is not None:
                request.out[...] = pixels
        finally:
            self.free_slots.put(request.slot)
        in_order = [replies[part] for part in range(parts)]
        for reply in in_order:
            if isinstance(reply, BaseException):
                raise reply
        return in_order

    def _receive(self, selector: selectors.BaseSelector, timeout: float | None) -> None:
        """Read a reply from each worker that has sent one, whichever batch it is for."""
        if self._has_lost_a_worker:
            raise UserError(_WORKER_DIED)
        for ready, _ in selector.select(timeout):
            try:
                slot, part, reply = pickle.loads(ready.data.recv_bytes())
            except (EOFError, OSError):
                self._has_lost_a_worker = True
                raise UserError(_WORKER_DIED) from None
            self._replies[slot][part] = reply
