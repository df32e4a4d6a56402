"""A thread on every rank that notices when another rank fails or the job hangs.

A collective returns only when every rank has called it. If one rank has crashed or is stuck, the others wait inside
NCCL or gloo, where no Python exception can reach them, and the job holds its GPUs until someone looks. A second
thread still runs, though, and it can still reach the store. So the ranks' watchdogs talk through these keys:

    failure       "RANK MESSAGE" of the first rank that failed
    hang          set by the first rank whose step is overdue, which asks every rank for its stack
    stack/RANK    where that rank's main thread is
    node/RANK     SLURM's name for that rank's node, set at the start because a stuck rank may not answer

A single process that is not dtrain's own, such as a notebook's, is never ended (see `runtime/exit_policy.py`). There
a long step is more likely a breakpoint than a hang, and it gets a warning.
"""

import json
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import torch.distributed as dist

from dtrain.errors import abbreviate
from dtrain.runtime.exit_policy import may_exit
from dtrain.runtime.logs import log
from dtrain.runtime.slurm_job import node_name, note_failure

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 3.0  # for the main thread to raise by itself, which is a cleaner end
_FRAMES_SHOWN = 12
# A rank whose innermost frame is in one of these files is waiting for the others, so it is not the cause of a hang.
_WAITING_IN = ("torch/distributed/", "torch/nn/parallel/", "torch/autograd/graph", "dtrain/distributed/world")


class Failure(NamedTuple):
    """The first failure of a job."""

    is_own: bool  # whether it happened on this rank
    message: str


class _Stack(NamedTuple):
    in_collective: bool
    text: str


_NO_ANSWER = _Stack(in_collective=False, text="  It does not answer: its process is stopped, or its node is gone.\n")


class Watchdog:
    """Watches the thread that creates it, until `close` is called.

    Args:
        store: A store that only this job's ranks share.
        rank: This rank's number.
        size: The number of ranks.

    Attributes:
        on_failure: Called with the message of the job's first failure before this rank leaves, so that the run can
            record it. It may be called from the watchdog's thread.
    """

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.on_failure: Callable[[str], None] = lambda message: None
        self._store = store
        self._rank = rank
        self._size = size
        self._timeout = 0.0
        self._deadline = math.inf
        self._watched_thread = threading.get_ident()
        self._closed = threading.Event()
        store.set(f"node/{rank}", node_name())
        watch = self._watch_job if may_exit() else self._warn_of_long_steps
        self._thread = threading.Thread(target=watch, name="dtrain-watchdog", daemon=True)
        self._thread.start()

    def expect_progress(self, seconds: float) -> None:
        """Promise to call this again within `seconds`; failing to is a hang. 0 promises nothing."""
        self._timeout = seconds
        self._deadline = time.monotonic() + seconds if seconds else math.inf

    def report_failure(self, message: str) -> Failure:
        """Tell the other ranks that this one has failed. Returns the job's first failure, which may be another's."""
        try:
            # This sets the key only if it is unset, and returns its value, so exactly one rank comes first.
            first = self._store.compare_set("failure", "", f"{self._rank} {message}")
        except dist.DistError:  # the store's host is gone, so nobody else will report anything
            return Failure(is_own=True, message=message)
        return self._parse_failure(first)

    def close(self) -> None:
        """Stop the thread. Calling this twice is harmless."""
        self._closed.set()
        self._thread.join()

    def _parse_failure(self, stored: bytes) -> Failure:
        rank, _, message = stored.decode().partition(" ")
        return Failure(is_own=int(rank) == self._rank, message=message)

    def _warn_of_long_steps(self) -> None:
        warned_of = None
        while not self._closed.wait(_POLL_SECONDS):
            deadline = self._deadline
            if time.monotonic() > deadline and deadline != warned_of:
                warned_of = deadline
                log.warning(
                    f"The run has made no progress for {self._timeout:g} s (--hang-timeout). It is left running, "
                    f"and is at:\n{self._own_stack().text.rstrip()}"
                )

    def _watch_job(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            try:
                if self._store.check(["failure"]):
                    failure = self._parse_failure(self._store.get("failure"))
                    if not self._closed.wait(_GRACE_SECONDS):
                        self._exit(failure.message)
                elif self._store.check(["hang"]) or time.monotonic() > self._deadline:
                    self._end_hung_job()
            except dist.DistError:
                if not self._closed.wait(_GRACE_SECONDS):
                    print(f"dtrain: rank {self._rank} lost the launcher's store.", file=sys.stderr, flush=True)
                    note_failure("lost rank")
                    os._exit(1)

    def _end_hung_job(self) -> NoReturn:
        """Find out which rank the others are waiting for, say so once, and leave. Every rank's watchdog comes here."""
        self._store.set("hang", "")
        self._store.set(f"stack/{self._rank}", json.dumps(self._own_stack()))
        time.sleep(4 * _POLL_SECONDS)  # for the other watchdogs to see the key and answer

        stacks = [self._stack_of(rank) for rank in range(self._size)]
        stuck = [rank for rank, stack in enumerate(stacks) if not stack.in_collective]
        node_at_fault = self._node_of(stuck[0]) if stuck else ""
        if not stuck:  # all are in a collective, so the network hangs or they called different ones
            stuck = list(range(self._size))
        failure = self.report_failure(
            f"rank {abbreviate(stuck)} made no progress for {self._timeout:g} s (--hang-timeout). "
            f"Rank {stuck[0]} is at:\n{stacks[stuck[0]].text}"
        )
        if failure.is_own:
            note_failure("hang", node_at_fault)
            print(f"dtrain: error: {failure.message}", file=sys.stderr, flush=True)
        time.sleep(_POLL_SECONDS)  # lets every rank read the store before its host leaves
        self._exit(failure.message)

    def _own_stack(self) -> _Stack:
        frames = traceback.extract_stack(sys._current_frames()[self._watched_thread])
        in_collective = any(part in frames[-1].filename for part in _WAITING_IN)
        return _Stack(in_collective, text="".join(frames.format()[-_FRAMES_SHOWN:]))

    def _stack_of(self, rank: int) -> _Stack:
        if not self._store.check([f"stack/{rank}"]):
            return _NO_ANSWER
        return _Stack(*json.loads(self._store.get(f"stack/{rank}")))

    def _node_of(self, rank: int) -> str:
        if not self._store.check([f"node/{rank}"]):
            return ""
        return self._store.get(f"node/{rank}").decode()

    def _exit(self, message: str) -> NoReturn:
        try:
            self.on_failure(message)
        finally:
            os._exit(1)  # `sys.exit` would end only this thread
