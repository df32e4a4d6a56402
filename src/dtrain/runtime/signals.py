"""Being told to stop: by a signal, or by the death of the process that started this one.

A signal can arrive in the middle of a step, and it may reach only some of the ranks. So its handler does nothing
but set a flag. Between steps the ranks compare their flags, save one checkpoint, and stop at the same step.

A rank that is stuck in a collective never gets that far, and no exception can reach it, because its main thread is
waiting inside NCCL or gloo. The only way out is for another thread to call `os._exit`. That is allowed if the process
is the `dtrain` command's own, or one of several ranks, which would all be blocked by it. Anywhere else, such as in a
notebook that calls `dtrain.train`, dtrain is a guest. It may warn or raise, and the process lives on.
"""

import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType

import psutil

# SIGTERM comes from launchers and from preemption, SIGINT from Ctrl-C, and SIGHUP from a terminal that closes.
_REQUESTS_TO_LEAVE = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
SIGNALS = (*_REQUESTS_TO_LEAVE, signal.SIGUSR1, signal.SIGUSR2)  # these two come before SLURM's time limit
_POLL_SECONDS = 0.2
_SECONDS_TO_SAVE = 120.0
_ECHO_SECONDS = 0.1  # one Ctrl-C can arrive twice: from the terminal and from a launcher

_may_exit = False


def may_exit() -> bool:
    """Whether `os._exit` is allowed at the moment. Any thread may ask."""
    return _may_exit


@contextmanager
def allow_exit() -> Iterator[None]:
    """Within this block, a hang, a second Ctrl-C or another rank's failure ends the process."""
    global _may_exit
    before, _may_exit = _may_exit, True
    try:
        yield
    finally:
        _may_exit = before


def stop_was_requested() -> bool:
    """Whether this rank has received a stop signal. Any of its threads may ask."""
    flag = _active_flag
    return flag is not None and flag.signal_number != 0


class StopFlag:
    """`signal_number` is the first stop signal that this process received, or 0 while there has been none."""

    def __init__(self) -> None:
        self.signal_number = 0
        self.may_be_stopping = False  # known sooner, but a signal to a forked child may set it too
        self.request_to_leave: signal.Signals | None = None
        self.raises_next = False
        self._first_ctrl_c: float | None = None

    def handle(self, number: int, _frame: FrameType | None) -> None:
        """The signal handler. Where the process may not be ended, a second Ctrl-C raises KeyboardInterrupt."""
        if self.raises_next:
            self.raises_next = False
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
        if not self.signal_number:
            self.signal_number = number
        if number in _REQUESTS_TO_LEAVE:
            self.request_to_leave = signal.Signals(number)
        if number != signal.SIGINT:
            return
        if self._first_ctrl_c is None:
            self._first_ctrl_c = time.monotonic()
        elif not _is_echo(self._first_ctrl_c) and not may_exit():
            raise KeyboardInterrupt


_active_flag: StopFlag | None = None
_last_actions: list[Callable[[], object]] = []


@contextmanager
def catch_signals() -> Iterator[StopFlag]:
    """Within this block, the stop signals set the flag that it yields. The old handlers come back afterwards.

    Nested blocks share the outer one's flag. Python lets only the main thread set handlers, so in another thread
    the flag is the main thread's, or one that is never set.
    """
    global _active_flag
    if _active_flag is not None:
        yield _active_flag
        return
    flag = StopFlag()
    if threading.current_thread() is not threading.main_thread():
        yield flag
        return

    if may_exit():
        follow_launcher()
    caught = set(SIGNALS)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # as under nohup
        caught.remove(signal.SIGHUP)
    old_handlers = {number: signal.signal(number, flag.handle) for number in caught}
    _active_flag = flag
    try:
        with _watching_from_a_thread(flag):
            yield flag
    finally:
        _active_flag = None
        for number, handler in old_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)  # None stands for a handler that Python did not set


def _is_echo(first_ctrl_c: float) -> bool:
    return time.monotonic() - first_ctrl_c <= _ECHO_SECONDS


@contextmanager
def _watching_from_a_thread(flag: StopFlag) -> Iterator[None]:
    """Note signals and answer Ctrl-C from a thread, which works even while the main thread waits in a collective.

    Python's handlers wait until the main thread runs Python code again. But the interpreter also writes each
    signal's number to the "wakeup" file at once, and another thread can read it there.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    threading.Thread(target=_watch, args=(reader, flag), daemon=True).start()
    old_writer = signal.set_wakeup_fd(writer)
    try:
        yield
    finally:
        signal.set_wakeup_fd(old_writer)
        os.close(writer)  # which ends the thread


def _watch(reader: int, flag: StopFlag) -> None:
    first_ctrl_c = None
    with open(reader, "rb", buffering=0) as pipe:
        while received := pipe.read(1):
            number = received[0]
            if number in SIGNALS:
                flag.may_be_stopping = True
            if first_ctrl_c is None:
                if number == signal.SIGINT:
                    first_ctrl_c = time.monotonic()
                    _say_stopping()
            # torchrun passes a second Ctrl-C on as SIGTERM.
            elif number in (signal.SIGINT, signal.SIGTERM) and not _is_echo(first_ctrl_c) and may_exit():
                os._exit(130)


def _say_stopping() -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        # Not through `sys.stderr`, whose lock the stuck main thread may hold.
        with suppress(OSError):  # the same Ctrl-C may have ended the reader of a pipe
            os.write(2, b"\nStopping after this step. Press Ctrl-C again to leave without saving.\n")


def request_to_leave() -> signal.Signals | None:
    """SIGTERM, SIGINT or SIGHUP, if this process has received one. The others only warn of a time limit."""
    flag = _active_flag
    return flag.request_to_leave if flag else None


def raise_in_main_thread(request: signal.Signals) -> None:
    """Act on a `request_to_leave`, but don't end the process: raise KeyboardInterrupt for SIGINT, or SystemExit."""
    flag = _active_flag
    if flag is not None:
        flag.raises_next = True
        signal.pthread_kill(threading.main_thread().ident or 0, request)  # which also interrupts a sleep


@contextmanager
def last_action(action: Callable[[], object]) -> Iterator[None]:
    """If a `request_to_leave` ends the process within this block, before training, another thread calls `action`."""
    _last_actions.append(action)
    try:
        yield
    finally:
        _last_actions.remove(action)


def run_last_actions() -> None:
    """Call what `last_action` was given. The process is about to end, so an error is of no consequence."""
    for action in _last_actions.copy():
        with suppress(Exception):
            action()


def ignore_signals() -> None:
    """For a loader's worker process. Launchers signal the whole process group, and the step must still finish."""
    signal.set_wakeup_fd(-1)
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def ignoring_signals(command: Sequence[str]) -> list[str]:
    """`command`, wrapped so that it ignores the stop signals. Its words reach it as they are.

    torchrun signals a rank's whole process group and SLURM every process of the job, so a rank's children get the
    signal too. The shell's `trap ''` ignores it, and that setting outlives `exec`.
    """
    names = " ".join(number.name.removeprefix("SIG") for number in SIGNALS)
    return ["/bin/sh", "-c", f"trap '' {names}; exec \"$@\"", "sh", *command]


def follow_launcher() -> None:
    """Under torchrun, end this process if torchrun dies.

    A killed torchrun leaves its ranks behind, waiting for its store or holding the run's lock.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ:
        _follow_torchrun()


@functools.cache  # one thread, however many runs the process makes
def _follow_torchrun() -> None:
    parent = os.getppid()
    # Process 1 adopts orphans, so torchrun is dead already, unless it is process 1 itself, as in a container.
    if parent == 1 and "torch" not in " ".join(psutil.Process(1).cmdline()):
        os._exit(1)
    leave_with(parent, after=seconds_to_outlive_launcher)


def seconds_to_outlive_launcher() -> float:
    """How long this rank goes on without torchrun: not at all, unless it has been told to stop.

    torchrun passes on two stop signals and waits for its ranks, but exits at a third. A warning of the time limit and
    a preemption are three. The ranks are saving by then, and have yet to requeue the job.
    """
    flag = _active_flag
    return _SECONDS_TO_SAVE if flag and flag.may_be_stopping else 0.0


def leave_with(parent: int, after: Callable[[], float] = lambda: 0.0) -> None:
    """End this process `after()` seconds after the process with the id `parent` has stopped being its parent."""

    def follow() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        time.sleep(after())
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()
