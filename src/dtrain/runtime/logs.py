"""The package's logger and its progress bars. Only the first rank speaks."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Literal, TypeVar

from rich.console import Console
from rich.progress import track as rich_track

from dtrain.config.redaction import redact

T = TypeVar("T")
log = logging.getLogger("dtrain")
_PLAIN_LINE_SECONDS = 10


class Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = ("warning: " if record.levelno >= logging.WARNING else "") + redact(record.getMessage())
        return text.encode(errors="replace").decode()


class _Handler(logging.Handler):
    stream = "stderr"

    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a live progress bar replaces the stream.
        print(self.format(record), file=getattr(sys, self.stream), flush=True)


_handler = _Handler()
_handler.setFormatter(Formatter())
log.addHandler(_handler)
log.setLevel(logging.DEBUG)  # the run's log file takes all; the screen takes less
_handler.setLevel(logging.INFO)
log.propagate = False


def configure_logging(rank: int, stream: Literal["stdout", "stderr"] = "stderr") -> None:
    _handler.stream = stream
    _handler.setLevel(logging.INFO if rank == 0 else logging.CRITICAL)


def on_terminal() -> bool:
    return _handler.level <= logging.INFO and getattr(sys, _handler.stream).isatty()


def track(items: Iterable[T], total: int, what: str) -> Iterator[T]:
    """`items`, with a bar on a terminal and a line now and then in a log."""
    if on_terminal():
        console = Console(file=getattr(sys, _handler.stream))
        yield from rich_track(items, what, total, console=console, transient=True)
        return
    last = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last > _PLAIN_LINE_SECONDS:
            log.info(f"{what}: {done:,} of {total:,}")
            last = time.monotonic()
        yield item


def duration(seconds: float) -> str:
    hours, rest = divmod(round(seconds), 3600)
    return f"{hours}:{rest // 60:02}:{rest % 60:02}"
