"""Persistent workers that write samples straight into a batch.

There are three kinds, which are used alike:

    buffer = workers.buffer((64, 224, 224, 3))
    future = workers.submit(buffer, slice(0, 64), samples)   # or some rows for each worker
    rows_read = workers.result(future)
    pixels = workers.take(buffer)

Threads need no copy and no fork, and decoding and resizing release the GIL. But several threads still wait for
it, so processes are as fast or faster. Processes write to an anonymous shared mapping, so the size of /dev/shm,
often 64 MB in a container, does not matter.
"""

import math
import mmap
import multiprocessing
import os
import threading
import warnings
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.queues import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch

from dtrain.data.loading.buffers import BufferPool
from dtrain.data.loading.reading import RowsRead, SampleReader
from dtrain.data.sampling.sampler import LocalBatch
from dtrain.errors import UserError
from dtrain.runtime.resources import reuse_freed_memory
from dtrain.runtime.seeding import key, seed_global_rng
from dtrain.runtime.signals import ignore_signals, leave_with

_WORKER_DIED = (
    "A loader worker died. If the system killed it for memory, lower --workers. "
    "Run the same command to continue from the last checkpoint."
)


class Workers:
    """No workers, and the base of the other kinds: `submit` does the work itself, so nothing is read ahead.

    Args:
        reader: Does the work.
        pin_memory: Whether to put batches in page-locked memory, from which a GPU copies without the host waiting.
    """

    count = 0

    def __init__(self, reader: SampleReader, pin_memory: bool) -> None:
        self._reader = reader
        self._pin_memory = pin_memory
        self._buffers = BufferPool()

    def _empty_batch(self, shape: tuple[int, ...]) -> torch.Tensor:
        if self._pin_memory:  # torch has a pool of its own for pinned memory
            return torch.empty(shape, dtype=torch.uint8, pin_memory=True)
        return self._buffers.empty(shape)

    def buffer(self, shape: tuple[int, ...]) -> Any:
        """Reserve room for a uint8 batch of `shape`, [N, H, W, C]. Return a handle for `submit` and `take`."""
        return self._empty_batch(shape)

    def submit(self, buffer: Any, rows: slice, samples: LocalBatch) -> Future[RowsRead]:
        """Have a worker render `samples` into those rows of the buffer."""
        future: Future[RowsRead] = Future()
        future.set_result(self._reader.read_into(buffer.numpy()[rows], samples))
        return future

    def result(self, future: Future[RowsRead]) -> RowsRead:
        """Wait for what `submit` started, and raise what the worker raised."""
        return future.result()

    def take(self, buffer: Any) -> torch.Tensor:
        """Give up the buffer, once its workers are done, and return the batch. Nothing writes to that again."""
        return buffer

    def close(self) -> None:
        """Stop the workers, and drop the work that they have not begun."""


class Threads(Workers):
    """`count` threads in this process."""

    def __init__(self, reader: SampleReader, pin_memory: bool, count: int) -> None:
        super().__init__(reader, pin_memory)
        self.count = count
        self._executor = ThreadPoolExecutor(count, thread_name_prefix="dtrain-loader")
        self._give_each_thread_one_core()

    def _give_each_thread_one_core(self) -> None:
        """Keep the workers' kernels from starting thread teams of their own, which would fight for the cores."""
        own_threads = torch.get_num_threads()
        all_running = threading.Barrier(self.count)  # so that no thread takes two of the tasks

        def use_one_core() -> None:
            torch.get_num_threads()  # a thread's first use of torch would otherwise undo the next line
            torch.set_num_threads(1)
            all_running.wait()

        futures = [self._executor.submit(use_one_core) for _ in range(self.count)]
        for future in futures:
            future.result()
        torch.set_num_threads(own_threads)  # the workers' calls also set the default for threads yet to start

    def submit(self, buffer: torch.Tensor, rows: slice, samples: LocalBatch) -> Future[RowsRead]:
        return self._executor.submit(self._reader.read_into, buffer.numpy()[rows], samples)

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)


class _SharedBuffer(NamedTuple):
    """Names one batch's room in the shared memory. Only this is sent to a worker, never the pixels."""

    number: int
    shape: tuple[int, ...]

    def view(self, shared_memory: np.ndarray) -> np.ndarray:
        return shared_memory[self.number, : math.prod(self.shape)].reshape(self.shape)


class Processes(Workers):
    """Forked processes, which inherit the reader, so that a user's data set need not be picklable.

    Args:
        reader: Does the work.
        pin_memory: As for `Workers`.
        count: The number of processes.
        buffers: The most batches that are under way at once.
        buffer_bytes: The size of the largest batch.
        seed: Seeds each process's global generators, together with its number.
    """

    def __init__(
        self, reader: SampleReader, pin_memory: bool, count: int, buffers: int, buffer_bytes: int, seed: int
    ) -> None:
        super().__init__(reader, pin_memory)
        self.count = count
        self._owner = os.getpid()
        mapping = mmap.mmap(-1, buffers * buffer_bytes)
        self._shared_memory = np.frombuffer(mapping, np.uint8).reshape(buffers, buffer_bytes)
        self._free_buffers = list(range(buffers))

        context = multiprocessing.get_context("fork")
        worker_numbers = context.SimpleQueue()
        for number in range(count):
            worker_numbers.put(number)
        self._executor = ProcessPoolExecutor(
            count,
            mp_context=context,
            initializer=_start_process,
            initargs=(reader, self._shared_memory, self._owner, seed, worker_numbers),
        )
        other_children = set(multiprocessing.active_children())
        # The first task makes the executor fork. Python warns of that in a process with threads, as torch's has.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self._executor.submit(os.getpid)
        self._processes = set(multiprocessing.active_children()) - other_children

    def buffer(self, shape: tuple[int, ...]) -> _SharedBuffer:
        return _SharedBuffer(self._free_buffers.pop(), shape)

    def submit(self, buffer: _SharedBuffer, rows: slice, samples: LocalBatch) -> Future[RowsRead]:
        try:
            return self._executor.submit(_read_in_process, buffer, rows, samples)
        except BrokenProcessPool:
            raise UserError(_WORKER_DIED) from None

    def result(self, future: Future[RowsRead]) -> RowsRead:
        try:
            return future.result()
        except BrokenProcessPool:
            raise UserError(_WORKER_DIED) from None

    def take(self, buffer: _SharedBuffer) -> torch.Tensor:
        batch = self._empty_batch(buffer.shape)
        batch.numpy()[...] = buffer.view(self._shared_memory)  # a copy, because a later batch gets this room
        self._free_buffers.append(buffer.number)
        return batch

    def close(self) -> None:
        if os.getpid() != self._owner:  # a forked child has a copy of this object, but not its workers
            return
        self._executor.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.kill()  # they ignore SIGTERM
            process.join()


def become_worker(parent: int) -> None:
    """Set up a forked worker: it leaves signals to the process `parent`, uses one core, and never outlives it."""
    ignore_signals()
    torch.set_num_threads(1)
    reuse_freed_memory(up_to=2**27)  # this process is dtrain's own, so its allocator may be tuned
    leave_with(parent)


# What a worker process inherited from its parent. They are set in worker processes only.
_process_reader: SampleReader
_process_shared_memory: np.ndarray


def _start_process(
    reader: SampleReader, shared_memory: np.ndarray, parent: int, seed: int, worker_numbers: "SimpleQueue[int]"
) -> None:
    global _process_reader, _process_shared_memory
    become_worker(parent)
    seed_global_rng(key("worker", seed, worker_numbers.get()))
    _process_reader = reader
    _process_shared_memory = shared_memory


def _read_in_process(buffer: _SharedBuffer, rows: slice, samples: LocalBatch) -> RowsRead:
    return _process_reader.read_into(buffer.view(_process_shared_memory)[rows], samples)
