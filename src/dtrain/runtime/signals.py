"""Stop signals. They only set a flag; the loop acts on it between steps."""

import functools
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
_PATIENCE_SECONDS = 5
_ECHO_SECONDS = 0.1  # one Ctrl-C can arrive twice: from the terminal and from a launcher


class StopFlag:
    signal_number = 0


_active: list[StopFlag] = []


@contextmanager
def catch_signals() -> Iterator[StopFlag]:
    """Turn the stop signals into a flag. Nested uses share the outer flag."""
    if _active or threading.current_thread() is not threading.main_thread():
        yield _active[0] if _active else StopFlag()
        return
    flag = StopFlag()

    def note(number: int, _frame: object) -> None:
        flag.signal_number = flag.signal_number or number

    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    threading.Thread(target=_leave_on_second_ctrl_c, args=(reader,), daemon=True).start()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        _leave_with_launcher()
    old_handlers = {number: signal.signal(number, note) for number in SIGNALS}
    old_writer = signal.set_wakeup_fd(writer)
    _active.append(flag)
    try:
        yield flag
    finally:
        _active.clear()
        signal.set_wakeup_fd(old_writer)
        for number, handler in old_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        os.close(writer)


def _leave_on_second_ctrl_c(reader: int) -> None:
    """In a thread, because Python's handlers wait while the main thread is stuck in a collective."""
    first = None
    while byte := os.read(reader, 1):
        if first is None and byte[0] == signal.SIGINT:
            first = time.monotonic()
            if os.environ.get("LOCAL_RANK", "0") == "0":
                os.write(2, b"\nStopping after this step. Press Ctrl-C again to leave without saving.\n")
        # torchrun passes a second Ctrl-C on as SIGTERM.
        elif first and byte[0] in (signal.SIGINT, signal.SIGTERM) and time.monotonic() - first > _ECHO_SECONDS:
            os._exit(130)
    os.close(reader)


@functools.cache  # one watcher, however many runs the process makes
def _leave_with_launcher() -> None:
    """A killed torchrun leaves its ranks behind, waiting for its store or holding the run's lock."""
    parent = os.getppid()
    if parent == 1 and "torch" not in " ".join(psutil.Process(1).cmdline()):
        os._exit(1)
    leave_with(parent)


def leave_with(parent: int) -> None:
    """End this process as soon as `parent` is no longer its parent."""

    def follow() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()


@contextmanager
def waiting_for_peers() -> Iterator[None]:
    """Ranks cannot agree on a stop before they have met, and the one that is missing may be dead."""
    met = threading.Event()

    def give_up() -> None:
        while not met.wait(0.2):
            if _active and _active[0].signal_number and not met.wait(_PATIENCE_SECONDS):
                os._exit(1)

    threading.Thread(target=give_up, daemon=True).start()
    try:
        yield
    finally:
        met.set()


def ignore_signals() -> None:
    """For a forked worker: launchers signal the whole process group, and the step must still finish."""
    signal.set_wakeup_fd(-1)
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
