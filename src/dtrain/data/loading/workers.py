"""Persistent workers that write samples straight into a batch.

Threads need no copy and no fork, and decoding and resizing release the GIL; but several still wait for it,
so processes are as fast or faster. Those write to an anonymous shared mapping, so /dev/shm is never used.
"""

import mmap
import multiprocessing
import os
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import numpy as np
import torch

from dtrain.errors import UserError
from dtrain.runtime.resources import reuse_freed_memory
from dtrain.runtime.seeding import key, seed_global_rng
from dtrain.runtime.signals import ignore_signals, leave_with

Fill = Callable[..., Any]  # fill(out, *arguments) writes len(out) samples


class Workers:
    """No workers: the caller does the work, and nothing is read ahead."""

    count = 0

    def __init__(self, fill: Fill, pin: bool) -> None:
        self._fill, self._pin = fill, pin
        reuse_freed_memory(up_to=2**27)

    def buffer(self, shape: tuple[int, ...]) -> Any:
        return torch.empty(shape, dtype=torch.uint8, pin_memory=self._pin)

    def submit(self, buffer: Any, rows: slice, *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(self._fill(buffer.numpy()[rows], *arguments))
        return future

    def result(self, future: Future[Any]) -> Any:
        return future.result()

    def take(self, buffer: Any) -> torch.Tensor:
        """The finished batch, which no worker will touch again."""
        return buffer

    def close(self) -> None:
        pass


class Threads(Workers):
    def __init__(self, fill: Fill, pin: bool, count: int) -> None:
        super().__init__(fill, pin)
        self.count = count
        self._pool = ThreadPoolExecutor(count, "dtrain-loader")
        threads, all_running = torch.get_num_threads(), threading.Barrier(count)

        def go_serial() -> None:
            torch.get_num_threads()  # a thread's first use would otherwise undo the next line
            torch.set_num_threads(1)
            all_running.wait()

        for future in [self._pool.submit(go_serial) for _ in range(count)]:
            future.result()
        torch.set_num_threads(threads)

    def submit(self, buffer: Any, rows: slice, *arguments: Any) -> Future[Any]:
        return self._pool.submit(self._fill, buffer.numpy()[rows], *arguments)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


class Processes(Workers):
    def __init__(self, fill: Fill, pin: bool, count: int, slots: int, slot_bytes: int, seed: int) -> None:
        super().__init__(fill, pin)
        self.count, self._owner = count, os.getpid()
        self._ring = np.frombuffer(mmap.mmap(-1, slots * slot_bytes), np.uint8).reshape(slots, slot_bytes)
        self._free = list(range(slots))
        context = multiprocessing.get_context("fork")
        others = set(multiprocessing.active_children())
        arguments = (fill, self._ring, self._owner, seed, context.SimpleQueue())
        self._pool = ProcessPoolExecutor(count, context, _start_process, arguments)
        for number in range(count):
            arguments[-1].put(number)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # fork, with threads
            self._pool.submit(int)
        self._processes = set(multiprocessing.active_children()) - others

    def buffer(self, shape: tuple[int, ...]) -> Any:
        return self._free.pop(), shape

    def submit(self, buffer: Any, rows: slice, *arguments: Any) -> Future[Any]:
        try:
            return self._pool.submit(_fill_in_process, buffer, rows, *arguments)
        except BrokenProcessPool:
            raise self._died() from None

    def result(self, future: Future[Any]) -> Any:
        try:
            return future.result()
        except BrokenProcessPool:
            raise self._died() from None

    def _died(self) -> UserError:
        return UserError(
            "A loader worker died. If the system killed it for memory, lower --workers. "
            "Run the same command to continue from the last checkpoint."
        )

    def take(self, buffer: Any) -> torch.Tensor:
        batch = super().buffer(buffer[1])
        batch.numpy()[...] = _view(self._ring, buffer)
        self._free.append(buffer[0])
        return batch

    def close(self) -> None:
        if os.getpid() == self._owner:
            self._pool.shutdown(wait=False, cancel_futures=True)
            for process in self._processes:
                process.kill()  # they ignore SIGTERM
                process.join()


_inherited: list[Any] = []


def _view(ring: np.ndarray, buffer: tuple[int, tuple[int, ...]]) -> np.ndarray:
    slot, shape = buffer
    return ring[slot, : np.prod(shape)].reshape(shape)


def become_worker(parent: int) -> None:
    """A forked worker leaves signals to its parent, uses one core, and never outlives the parent."""
    ignore_signals()
    torch.set_num_threads(1)
    leave_with(parent)


def _start_process(fill: Fill, ring: np.ndarray, parent: int, seed: int, numbers: Any) -> None:
    become_worker(parent)
    seed_global_rng(key("worker", seed, numbers.get()))
    _inherited[:] = fill, ring


def _fill_in_process(buffer: tuple[int, tuple[int, ...]], rows: slice, *arguments: Any) -> Any:
    fill, ring = _inherited
    return fill(_view(ring, buffer)[rows], *arguments)
