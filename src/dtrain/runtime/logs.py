"""The package's logger. Only rank 0 prints, since every rank would say the same."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, TextIO

from dtrain.config.redaction import redact

log = logging.getLogger("dtrain")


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


class LogFile(logging.Handler):
    """Copies everything that is logged into a file.

    A run says what it read before it knows its folder, so lines wait in memory until `write_to` names the file.
    """

    def __init__(self) -> None:
        super().__init__()
        self._waiting: list[logging.LogRecord] = []
        self._file: logging.Handler | None = None
        log.addHandler(self)

    def write_to(self, path: Path | None) -> None:
        """With None the lines are dropped: this rank keeps no log."""
        self._file = _FileHandler(path, encoding="utf-8") if path else logging.NullHandler()
        self._file.setFormatter(_Formatter())
        for record in self._waiting:
            self._file.handle(record)
        self._waiting.clear()

    def emit(self, record: logging.LogRecord) -> None:
        if self._file:
            self._file.handle(record)
        else:
            self._waiting.append(record)

    def close(self) -> None:
        log.removeHandler(self)
        if self._file:
            with suppress(OSError):  # the disk may be full
                self._file.close()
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
