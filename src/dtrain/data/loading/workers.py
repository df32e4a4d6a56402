"""Persistent workers that write samples straight into a batch.

There are three kinds, which are used alike: none, threads, and the processes of `processes.py`.

    job = workers.submit(samples, shape=(64, 224, 224, 3), parts=4)
    job.prepare()  # optional, a step or two before it is needed
    pixels, rows_read = job.result()

A batch is cut into *parts* of consecutive rows. All parts wait in one queue, the oldest first, and whichever worker
is free takes the next. So a worker that meets a slow file holds up nothing but its own part.

Threads need no copy and no fork, and decoding and resizing release the GIL. But several threads still wait for
it, so processes are as fast or faster.
"""

import math
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Protocol

import numpy as np
import torch

from dtrain.data.loading.reading import RowsRead, SampleReader
from dtrain.data.sampling.sampler import LocalBatch, split_evenly
from dtrain.data.store.fetcher import is_dismissed
from dtrain.data.transforms import kernels
from dtrain.runtime.resources import reuse_freed_memory
from dtrain.runtime.signals import ignore_signals, leave_with

_MIN_POOLED_BYTES = 2**20  # malloc reuses smaller blocks well enough
_MAX_FREE_BLOCKS = 4

Shape = tuple[int, int, int, int]  # of a batch: [N, H, W, C]


class BufferPool:
    """Stands in for `torch.empty` where a large tensor is made at every step.

    glibc hands a large block back to the system as soon as it is freed, so each batch would pay for a page
    fault every 4 KB. Tuning malloc cures that, but changes the whole process, which a library must not do.

    A block returns to the pool only when the last tensor, view or array that shares it is gone. So a batch
    that somebody keeps is never overwritten.
    """

    def __init__(self) -> None:
        self._free: deque[np.ndarray] = deque(maxlen=_MAX_FREE_BLOCKS)

    def empty(self, shape: Sequence[int], dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        """Return an uninitialised, contiguous tensor on the host."""
        size = math.prod(shape) * dtype.itemsize
        if size < _MIN_POOLED_BYTES:
            return torch.empty(shape, dtype=dtype, device="cpu")
        block = self._take_block(size)
        # The tensor's storage holds the only reference to this view, so the two die together.
        lent = block[:size]
        weakref.finalize(lent, _give_back, weakref.ref(self), block)
        return torch.frombuffer(lent, dtype=dtype).view(*shape)

    def _take_block(self, size: int) -> np.ndarray:
        while self._free:
            block = self._free.pop()
            if len(block) >= size:  # a smaller one is dropped: under progressive resizing, batches only grow
                return block
        return torch.empty(size, dtype=torch.uint8, device="cpu").numpy()  # aligned, as torch's kernels like it


def _give_back(pool_reference: "weakref.ref[BufferPool]", block: np.ndarray) -> None:
    # The reference is weak so that a batch that outlives its loader does not keep the free blocks alive.
    pool = pool_reference()
    if pool is not None:
        pool._free.append(block)


class Job(Protocol):
    """A batch that is under way."""

    def prepare(self) -> None:
        """Say that the batch is needed soon, so that what `result` has to do can be done in the background."""

    def wait(self, seconds: float) -> bool:
        """Wait for the batch, but no longer than `seconds`. Return whether `result` would now return at once."""

    def result(self) -> tuple[torch.Tensor, list[RowsRead]]:
        """Wait for the pixels, which nothing writes to again, and for what each part holds.

        It raises what a worker raised. Once it has returned, the job is over.
        """

    def cancel(self) -> None:
        """Tell the workers to leave this batch after the sample that they are at. Returns at once."""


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

    def empty_batch(self, shape: Shape) -> torch.Tensor:
        """Return uninitialised uint8 memory for a batch that is to be handed to the caller."""
        if self._pin_memory:  # torch has a pool for pinned memory, and reuses a block only after its transfer
            return torch.empty(shape, dtype=torch.uint8, pin_memory=True)
        return self._buffers.empty(shape)

    def submit(self, samples: LocalBatch, shape: Shape, parts: int) -> Job:
        """Start rendering `samples` into a batch of `shape`, in that many parts, at most one for each sample."""
        pixels = self.empty_batch(shape)
        whole: Future[RowsRead] = Future()
        whole.set_result(self._reader.read_into(pixels.numpy(), samples))
        return _JobInPlace(pixels, [whole], cancelled=threading.Event())

    def close(self) -> None:
        """Stop the workers, and drop their work."""


class _JobInPlace:
    """A `Job` whose parts are written straight into the tensor that the caller gets."""

    def __init__(self, pixels: torch.Tensor, parts: list[Future[RowsRead]], cancelled: threading.Event) -> None:
        self._pixels = pixels
        self._parts = parts
        self._cancelled = cancelled

    def prepare(self) -> None:
        """There is nothing to copy."""

    def wait(self, seconds: float) -> bool:
        return all(part.done() for part in self._parts) or not wait(self._parts, seconds).not_done

    def result(self) -> tuple[torch.Tensor, list[RowsRead]]:
        return self._pixels, [part.result() for part in self._parts]

    def cancel(self) -> None:
        self._cancelled.set()  # a part that is still running refers to the pixels, so no other batch gets them


class Threads(Workers):
    """`count` threads in this process."""

    def __init__(self, reader: SampleReader, pin_memory: bool, count: int) -> None:
        super().__init__(reader, pin_memory)
        self.count = count
        self._closed = threading.Event()
        # Python joins these threads at exit, so after `close` none may go on waiting for a shard.
        self._executor = ThreadPoolExecutor(count, "dtrain-loader", is_dismissed.set, (self._closed,))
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

    def submit(self, samples: LocalBatch, shape: Shape, parts: int) -> Job:
        pixels = self.empty_batch(shape)
        cancelled = threading.Event()

        def is_cancelled() -> bool:
            return cancelled.is_set() or self._closed.is_set()

        futures = []
        for part in range(parts):
            rows, own_samples = part_of(samples, part, parts)
            futures.append(
                self._executor.submit(self._reader.read_into, pixels.numpy()[rows], own_samples, is_cancelled)
            )
        return _JobInPlace(pixels, futures, cancelled)

    def close(self) -> None:
        self._closed.set()
        self._executor.shutdown(wait=False, cancel_futures=True)


def part_of(samples: LocalBatch, part: int, parts: int) -> tuple[slice, LocalBatch]:
    """Return the rows and the samples of the part with the number `part`, when a batch is cut into `parts`."""
    span = split_evenly(len(samples.indices), parts)[part]
    rows = slice(span.start, span.stop)
    return rows, LocalBatch(samples.epoch, samples.positions[rows], samples.indices[rows])


def become_worker(parent: int) -> None:
    """Set up a forked worker: it leaves signals to the process `parent`, uses one core, and never outlives it."""
    ignore_signals()
    torch.set_num_threads(1)
    kernels.turn_off_threads()
    reuse_freed_memory(up_to=2**27)  # this process is dtrain's own, so its allocator may be tuned
    leave_with(parent)
