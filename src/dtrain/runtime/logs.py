"""The package's logger and its progress bars. Only rank 0 prints, since every rank would say the same.

A job that makes no progress for `--hang-timeout` seconds is ended (see `distributed/watchdog.py`). A download or a
scan may rightly take longer than that, so such work shows a bar, and each advance of any bar counts as progress.

Any thread and any forked worker may open a bar, and bars may be nested. Only those that rank 0's main thread has
opened are shown, and only once they have lasted a second.
"""

import ctypes
import logging
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Literal, TextIO, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from dtrain.config.redaction import redact

log = logging.getLogger("dtrain")

T = TypeVar("T")
_HIDDEN_SECONDS = 1.0
_REDRAW_SECONDS = 0.2
_PLAIN_LINE_SECONDS = 10.0
_SLOW_CALL_SECONDS = 3600.0

# A process that is forked later shares this memory, so a loader worker's progress counts as its rank's.
_latest = ctypes.c_double.from_buffer(mmap.mmap(-1, ctypes.sizeof(ctypes.c_double)))
_main_process = os.getpid()
_display: Progress | None = None  # it holds all bars that are on the terminal, which has room for one live display
_display_lock = threading.RLock()  # the garbage collector may close an abandoned `track` at any moment
_waits: list[str] = []


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = redact(record.getMessage())
        if record.levelno >= logging.WARNING:
            text = f"warning: {text}"
        return text.encode(errors="replace").decode()  # a file's name may hold bytes that are not text


class _ConsoleHandler(logging.Handler):
    stream = "stderr"

    def emit(self, record: logging.LogRecord) -> None:
        # The stream is looked up each time, because a live progress bar replaces it.
        print(self.format(record), file=getattr(sys, self.stream), flush=True)


_console = _ConsoleHandler(logging.INFO)
_console.setFormatter(_Formatter())
log.addHandler(_console)
log.setLevel(logging.DEBUG)  # a run's log file takes everything, and the console takes less
log.propagate = False


def configure_logging(rank: int, stream: Literal["stdout", "stderr"] = "stderr") -> None:
    """Print to `stream` on rank 0, and nowhere on the other ranks."""
    _console.stream = stream
    _console.setLevel(logging.INFO if rank == 0 else logging.CRITICAL)


class _FileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        # A full disk stops the run with one message, at its next report. logging would print a traceback a line.
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)


class LogFile(MemoryHandler):
    """Copies everything that is logged into a file.

    A run says what it read before it knows its folder, so lines wait in memory until `write_to` names the file.
    """

    def __init__(self) -> None:
        super().__init__(capacity=1)
        log.addHandler(self)

    def write_to(self, path: Path | None) -> None:
        """With None the lines are dropped: this rank keeps no log."""
        self.target = _FileHandler(path, encoding="utf-8") if path else logging.NullHandler()
        self.target.setFormatter(_Formatter())
        self.flush()

    def close(self) -> None:
        log.removeHandler(self)
        if self.target:
            with suppress(OSError):  # the disk may be full
                self.target.close()
        super().close()


@contextmanager
def quiet() -> Iterator[None]:
    """Log nothing, while something is tried that may not turn out to be what the user meant."""
    log.disabled = True
    try:
        yield
    finally:
        log.disabled = False


def on_terminal() -> bool:
    """Whether this rank prints, and a person is watching."""
    return _console.level <= logging.INFO and getattr(sys, _console.stream).isatty()


def console_file() -> TextIO:
    """Where the log's lines are printed."""
    return getattr(sys, _console.stream)


def duration(seconds: float) -> str:
    """H:MM:SS."""
    hours, rest = divmod(round(seconds), 3600)
    return f"{hours}:{rest // 60:02}:{rest % 60:02}"


class Bar:
    """A bar on a terminal, and a line now and then in a log. `progress_bar` is the usual way to get one.

    Attributes:
        what: The words before the bar.
        remark: The words after it.
    """

    def __init__(self, what: str, total: int | None, done: int = 0) -> None:
        self.what = what
        self.remark = ""
        self._total = total
        self._done = done
        self._is_shown = threading.current_thread() is threading.main_thread()
        self._task: TaskID | None = None
        self._began_at = time.monotonic()
        self._show_at = self._began_at + (_HIDDEN_SECONDS if on_terminal() else _PLAIN_LINE_SECONDS)

    def advance(self, amount: int) -> None:
        """Count `amount` more as done. It usually takes under a microsecond."""
        now = _latest.value = time.monotonic()
        self._done += amount
        # A fork must not touch the display, whose locks another thread may have held at the time.
        if self._is_shown and now > self._show_at and os.getpid() == _main_process:
            self._show(now)

    def close(self) -> None:
        """Take the bar off the terminal."""
        global _display
        if os.getpid() != _main_process:
            return
        with _display_lock:
            self._is_shown = False
            if _display is not None and self._task is not None:
                _display.remove_task(self._task)
                self._task = None
                if not _display.tasks:
                    _display.stop()
                    _display = None

    def _show(self, now: float) -> None:
        global _display
        count = f"{self._done:,}" if self._done else duration(now - self._began_at)
        if self._total:
            count = f"{self._done:,} of {self._total:,}"
        if not on_terminal():
            self._show_at = now + _PLAIN_LINE_SECONDS
            log.info(f"{self.what}: {count}")
            return
        self._show_at = now + _REDRAW_SECONDS
        with _display_lock:
            if not self._is_shown:  # another thread has closed it meanwhile
                return
            _display = _display or _start_display()
            if self._task is None:
                self._task = _display.add_task(self.what, total=self._total, completed=self._done, after=count)
            _display.update(self._task, description=self.what, completed=self._done, after=f"{count}  {self.remark}")


def _start_display() -> Progress:
    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(None),
        TextColumn("{task.fields[after]}", markup=False),
        TimeRemainingColumn(),
        console=Console(file=console_file()),
        transient=True,
        refresh_per_second=2,
        expand=True,
    )
    display.start()
    return display


@contextmanager
def progress_bar(what: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show slow work. It yields the function to call with each amount that gets done.

    Don't call that for a retry or while merely waiting, or a wait that never ends would never be reported. During a
    wait whose end is known, call it with 0.

    Example:
        with progress_bar(f"Fetching {name}", size) as advance:
            for chunk in chunks:
                advance(len(chunk))
    """
    with closing(Bar(what, total)) as bar:
        yield bar.advance


def track(items: Iterable[T], total: int | None, what: str) -> Iterator[T]:
    """`items`, with a `progress_bar` that counts them."""
    with progress_bar(what, total) as advance:
        for item in items:
            advance(1)
            yield item


@contextmanager
def slow_call(what: str) -> Iterator[None]:
    """A bar for work that cannot say how far it has got, such as compiling. It advances by itself, for an hour.

    So this block gets an hour more than `--hang-timeout`, and the ranks that wait for it do too.
    """
    finished = threading.Event()
    deadline = time.monotonic() + _SLOW_CALL_SECONDS

    def tick() -> None:
        while not finished.wait(_REDRAW_SECONDS) and time.monotonic() < deadline:
            advance(0)

    with progress_bar(what) as advance:
        threading.Thread(target=tick, name="dtrain-slow-call", daemon=True).start()
        try:
            yield
        finally:
            finished.set()


def last_progress() -> float:
    """The `time.monotonic()` at which a bar last advanced, in this process or one forked from it, or else 0."""
    return _latest.value


@contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """If the job hangs within this block, its report says "It is waiting for WHAT."."""
    _waits.append(what)
    try:
        yield
    finally:
        _waits.remove(what)


def current_waits() -> list[str]:
    """What this process's threads are `waiting_for`, without repeats."""
    return list(dict.fromkeys(_waits))
