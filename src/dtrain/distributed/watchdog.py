"""A thread on every rank that ends the process when another rank fails or the job hangs."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

import torch.distributed as dist

from dtrain.errors import abbreviate

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 3.0
_WAITING_IN = ("torch/distributed/", "torch/nn/parallel/", "torch/autograd/graph", "dtrain/distributed/world")


class Watchdog:
    """Ranks meet in the store, which stays reachable while a collective is stuck."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.on_failure: Callable[[str], None] = lambda message: None
        self._store, self._rank, self._size = store, rank, size
        self._deadline: float | None = None
        self._timeout = 0.0
        self._watched = threading.get_ident()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="dtrain-watchdog", daemon=True)
        self._thread.start()

    def expect_progress(self, seconds: float) -> None:
        """Call again within `seconds`, or the job is ended. 0 asks for nothing."""
        self._timeout, self._deadline = seconds, time.monotonic() + seconds if seconds else None

    def first_failure(self, message: str) -> tuple[bool, str]:
        """Report a failure. Returns whether it is the job's first, and the first one's message."""
        try:
            winner = self._store.compare_set("failure", "", f"{self._rank} {message}")
        except dist.DistError:
            return True, message
        rank, _, first = winner.decode().partition(" ")
        return int(rank) == self._rank, first

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            try:
                if self._store.check(["failure"]):
                    message = self._store.get("failure").decode().partition(" ")[2]
                    if not self._closed.wait(_GRACE_SECONDS):  # the main thread may yet raise by itself
                        self._leave(message)
                elif self._store.check(["hang"]) or time.monotonic() > (self._deadline or float("inf")):
                    self._report_hang()
            except dist.DistError:
                if not self._closed.wait(_GRACE_SECONDS):
                    print(f"dtrain: rank {self._rank} lost the launcher's store.", file=sys.stderr)
                    self._leave(None)

    def _report_hang(self) -> None:
        frames = traceback.extract_stack(sys._current_frames()[self._watched])
        waiting = any(part in frames[-1].filename for part in _WAITING_IN)
        self._store.set("hang", "")
        self._store.set(f"stack/{self._rank}", f"{int(waiting)}{''.join(frames.format()[-12:])}")
        time.sleep(4 * _POLL_SECONDS)
        silent = "0  It does not answer: its process is stopped, or its node is gone.\n"
        keys = [f"stack/{rank}" for rank in range(self._size)]
        stacks = [self._store.get(key).decode() if self._store.check([key]) else silent for key in keys]
        stuck = [rank for rank, stack in enumerate(stacks) if stack[0] == "0"] or list(range(self._size))
        message = (
            f"rank {abbreviate(stuck)} made no progress for {self._timeout:g} s (--hang-timeout). "
            f"Rank {stuck[0]} is at:\n{stacks[stuck[0]][1:]}"
        )
        first, message = self.first_failure(message)
        if first:
            print(f"dtrain: error: {message}", file=sys.stderr, flush=True)
        time.sleep(_POLL_SECONDS)  # lets every rank read the store before its host leaves
        self._leave(message)

    def _leave(self, message: str | None) -> NoReturn:
        try:
            if message:
                self.on_failure(message)
        finally:
            os._exit(1)
