"""The watchdog, which notices on every rank when another rank fails or the job hangs.

A collective returns only when every rank has called it. If one rank has crashed or is stuck, the others wait inside
NCCL or gloo, where no Python exception can reach them, and the job holds its GPUs until someone looks. Another
thread still runs, though, and it can still reach the store. So the ranks' watchdogs talk through these keys:

    progress      a counter that any rank raises after a step, or when one of its progress bars has advanced
    alarm         set once the job has failed or hangs (`hang_report.py` then finds the rank at fault)
    failure       "RANK MESSAGE" of the first rank that failed

The job hangs when no rank has made progress for `--hang-timeout` seconds. So the ranks that wait while one downloads
or compiles are left alone.

A call to the store may never return, so the watchdog keeps the time in a second thread. That one ends a rank which
hangs before it has reached the store, after it has left it, or because the store itself has stopped answering.

A single process that is not dtrain's own, such as a notebook's, is never ended (see `runtime/signals.py`). There
a long step is more likely a breakpoint than a hang, and it gets a warning.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch.distributed as dist

from dtrain.config.redaction import redact
from dtrain.distributed import failures, hang_report
from dtrain.errors import PeerFailed, abbreviate
from dtrain.runtime import signals
from dtrain.runtime.logs import last_progress, log
from dtrain.runtime.slurm_job import record_fault

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 3.0  # for the main thread to raise by itself, which is a cleaner end
_SECONDS_TO_SPEAK = 1.0  # for the rank that failed first, since a launcher kills the rest when one exits
_REPORT_SECONDS = 15.0  # for the ranks to report a hang together, before each ends by itself
_SUSPENDED_SECONDS = 5.0  # so long a gap between two looks means that the whole process was stopped
_PATIENCE_SECONDS = 5.0  # how long a rank that was told to stop goes on preparing, in the hope of an orderly stop


class Failure(NamedTuple):
    """The first failure of a job."""

    is_own: bool  # whether it happened on this rank
    message: str


class Watchdog:
    """Watches the thread that creates it, until `close` is called.

    Args:
        rank: This rank's number.
        size: The number of ranks.
        timeout: The seconds without progress that count as a hang. With 0, nothing does.

    Attributes:
        on_failure: Called with the message of the job's first failure before this rank leaves, so that the run can
            record it. It may be called from one of the watchdog's threads.
        run_folder: Where a hang's flight records go, once that is known.
        is_preparing: Whether the rank is outside the loop: opening data, say, or building a cache. It then
            has nothing to save, and a request to stop need not wait for the other ranks to agree.
    """

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        self.timeout = timeout
        self.on_failure: Callable[[str], None] = lambda message: None
        self.run_folder: Path | None = None
        self.is_preparing = True
        self._rank = rank
        self._size = size
        self._may_exit = signals.may_exit()
        self._store: dist.Store | None = None
        self._own_progress_at = time.monotonic()
        self._jobs_progress_at = time.monotonic()
        self._looked_at = time.monotonic()
        self._watched_thread = threading.get_ident()

        self._stopped_listening = threading.Event()
        self._listener: threading.Thread | None = None
        self._closed = threading.Event()
        self._own_watcher = threading.Thread(target=self._watch_process, name="dtrain-watchdog", daemon=True)
        self._own_watcher.start()

    def listen(self, store: dist.Store) -> None:
        """Start to talk to the other ranks' watchdogs, through a store that only this job's ranks share."""
        self.restart_clock()
        # A connection of its own, because a store serves one call at a time and the main thread's may never return.
        self._store = store.clone()
        self._store.set(f"node/{self._rank}", os.environ.get("SLURMD_NODENAME", ""))  # SLURM's name, not the host's
        if self._may_exit:
            self._listener = threading.Thread(
                target=self._watch_job, args=(self._store,), name="dtrain-listener", daemon=True
            )
            self._listener.start()

    def note_step(self) -> None:
        """Say that the ranks have agreed on whether to stop, as they do in each step of training or validation."""
        self.is_preparing = False
        self.restart_clock()

    def restart_clock(self) -> None:
        """Say that this rank has reached the next stage of its launch, or the next step."""
        self._own_progress_at = time.monotonic()

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Tell the other ranks if this block raises. However the block ends, the watchdog stops listening.

        In plain DDP, each rank that is left waiting prints a traceback about a closed connection, which buries the
        real cause. Here the first rank to fail raises its own error, and the others leave quietly.

        Raises:
            PeerFailed: In place of the block's error, if another rank failed earlier.
        """
        try:
            yield
        except PeerFailed as error:  # the ranks have told each other already
            self._stop_listening()
            self.on_failure(str(error))
            time.sleep(_SECONDS_TO_SPEAK)
            raise
        except Exception as error:
            self._stop_listening()  # this rank is leaving by itself, so the listener must not cut that short
            explained = failures.explain(error)
            failure = self._report_failure(failures.describe(explained))
            if failure.is_own:
                record_fault(failures.cause_of(error))
            self.on_failure(failure.message)
            if not failure.is_own:
                time.sleep(_SECONDS_TO_SPEAK)
                raise PeerFailed(failure.message) from error
            if explained is error:
                raise
            raise explained from error
        except SystemExit:
            record_fault("error")  # to the other ranks, `sys.exit` in the user's code looks like a lost rank
            raise
        finally:
            self._stop_listening()

    def _report_failure(self, message: str) -> Failure:
        """Tell the other ranks that this one has failed. Returns the job's first failure, which may be another's."""
        if self._store is None:
            return Failure(is_own=True, message=message)
        try:
            # This sets the key only if it is unset, and returns its value, so exactly one rank comes first.
            first = self._store.compare_set("failure", "", f"{self._rank} {message}")
            self._store.set("alarm", "")
        except dist.DistError:  # the store's host is gone, so nobody else will report anything
            return Failure(is_own=True, message=message)
        return self._parse_failure(first)

    def _stop_listening(self) -> None:
        """Take no more notice of the other ranks or the store. A hang of this rank still ends it."""
        self._stopped_listening.set()
        if self._listener:
            self._listener.join()
            self._listener = None

    def close(self) -> None:
        """Stop both threads."""
        self._stop_listening()
        self._closed.set()
        self._own_watcher.join()

    def _own_progress(self) -> float:
        return max(self._own_progress_at, last_progress())

    def _latest_progress(self) -> float:
        return max(self._own_progress(), self._jobs_progress_at)

    def _is_overdue(self, by_seconds: float = 0.0) -> bool:
        now = time.monotonic()
        if now - self._looked_at > _SUSPENDED_SECONDS:  # by Ctrl-Z or `scontrol suspend`, which is no hang
            self._jobs_progress_at = now
        self._looked_at = now
        return self.timeout > 0 and now - self._latest_progress() > self.timeout + by_seconds

    def _no_progress(self, who: str) -> str:
        return f"{who} made no progress for {self.timeout:g} s (--hang-timeout)."

    def _parse_failure(self, stored: bytes) -> Failure:
        rank, _, message = stored.decode().partition(" ")
        return Failure(is_own=int(rank) == self._rank, message=message)

    def _watch_job(self, store: dist.Store) -> None:
        shared_progress = 0.0
        counter = 0
        while not self._stopped_listening.wait(_POLL_SECONDS):
            try:
                own_progress = self._own_progress()
                counter_before = counter
                counter = store.add("progress", 0 if own_progress == shared_progress else 1)
                shared_progress = own_progress
                if counter != counter_before:
                    self._jobs_progress_at = time.monotonic()

                if not (store.check(["alarm"]) or self._is_overdue()):
                    continue
                if not store.check(["failure"]):
                    self._end_hung_job(store)
                failure = self._parse_failure(store.get("failure"))
                if not self._stopped_listening.wait(_GRACE_SECONDS):
                    self._exit(failure.message)
            except dist.DistError:
                if not self._stopped_listening.wait(_GRACE_SECONDS + signals.seconds_to_outlive_launcher()):
                    print(f"dtrain: rank {self._rank} lost the launcher's store.", file=sys.stderr, flush=True)
                    record_fault("lost rank")
                    os._exit(1)

    def _end_hung_job(self, store: dist.Store) -> NoReturn:
        """Find out which rank the others are waiting for, say so once, and leave. Every rank's watchdog comes here."""
        hang = hang_report.declare(store, self._rank, self.run_folder if self._size > 1 else None)
        store.set("alarm", "")
        hang_report.answer(store, self._rank, hang, hang_report.whereabouts_of(self._watched_thread))
        if hang.reporter != self._rank:
            self._exit(self._parse_failure(store.get("failure")).message)  # `get` waits until the key exists

        suspects = hang_report.find_suspects(store, self._size)
        message = self._no_progress(f"rank {abbreviate(suspects.ranks)}")
        message += f" Rank {suspects.ranks[0]} is at:\n{suspects.whereabouts}"
        if hang.records and hang.records.is_dir():
            message += f"Each rank's latest collectives are in {hang.records}, which torchfrtrace reads.\n"
        failure = self._report_failure(redact(message))
        if failure.is_own:
            record_fault("hang", suspects.node)
            print(f"dtrain: error: {failure.message}", file=sys.stderr, flush=True)
        self._exit(failure.message)

    def _watch_process(self) -> None:
        warned_after = None
        patience = _PATIENCE_SECONDS
        while not self._closed.wait(_POLL_SECONDS):
            request = signals.request_to_leave()
            if request and self.is_preparing:
                patience -= _POLL_SECONDS
                if patience <= 0:
                    self._abandon_preparing(request)
                    patience = _PATIENCE_SECONDS

            if self._may_exit:
                if self._is_overdue(by_seconds=_REPORT_SECONDS if self._listener else 0.0):
                    self._end_hung_rank()
            elif self._is_overdue() and warned_after != self._latest_progress():
                warned_after = self._latest_progress()
                whereabouts = hang_report.whereabouts_of(self._watched_thread).text.rstrip()
                log.warning(f"{self._no_progress('The run has')} It is left running, and is at:\n{whereabouts}")

    def _end_hung_rank(self) -> NoReturn:
        whereabouts = hang_report.whereabouts_of(self._watched_thread).text
        message = self._no_progress(f"rank {self._rank}")
        message += redact(f" It has no contact with the other ranks, and is at:\n{whereabouts}")
        record_fault("hang")
        print(f"dtrain: error: {message}", file=sys.stderr, flush=True)
        self._exit(message)

    def _abandon_preparing(self, request: signal.Signals) -> None:
        if not self._may_exit:
            signals.raise_in_main_thread(request)
            return
        message = f"Stopped by {request.name} while preparing. Run the same command to continue."
        if os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0":
            print(f"dtrain: {message}", file=sys.stderr, flush=True)
        signals.run_last_actions()
        self._exit(message, status=128 + request)  # as a shell reports death by a signal

    def _exit(self, message: str, status: int = 1) -> NoReturn:
        try:
            self.on_failure(message)
            if self._size > 1:  # a launcher kills the rest when one rank exits, so let them record the failure too
                time.sleep(2 * _POLL_SECONDS)
        finally:
            os._exit(status)  # `sys.exit` would end only this thread
