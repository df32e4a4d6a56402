"""Telling slow work from a hang.

A job that makes no progress for `--hang-timeout` seconds is ended (see `distributed/watchdog.py`). A download or a
scan may rightly take longer than that, so such work calls `note_progress` each time that it gets a little further.

The news has to reach whoever waits for that work. A loader worker's rank reads it from shared memory, the other ranks
get it from their watchdogs, and a process that waits for a lock sees it in the time of the lock's file.
"""

import ctypes
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from dtrain.runtime.logs import console_file, log, on_terminal

T = TypeVar("T")
_PLAIN_LINE_SECONDS = 10

_SECONDS_BETWEEN_TOUCHES = 0.25
_SECONDS_BETWEEN_LISTINGS = 0.5

# A process that is forked later shares this memory, so a loader worker's progress counts as its rank's.
_latest = ctypes.c_double.from_buffer(mmap.mmap(-1, ctypes.sizeof(ctypes.c_double)))
_files_to_touch: set[Path] = set()
_touched_at = 0.0
_waits: list[str] = []
os.register_at_fork(after_in_child=_files_to_touch.clear)


@contextmanager
def progress_bar(what: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show slow work: with a bar on a terminal, and a line now and then in a log.

    Example:
        with progress_bar(f"Fetching {name}", size) as advance:
            for chunk in chunks:
                advance(len(chunk))
    """
    bar = Progress(console=Console(file=console_file()), transient=True, disable=not on_terminal())
    task = bar.add_task(escape(what), total=total)
    done = 0
    last_line_at = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_line_at
        note_progress()
        done += amount
        if not bar.disable:
            bar.advance(task, amount)
        elif time.monotonic() - last_line_at > _PLAIN_LINE_SECONDS:
            log.info(f"{what}: {done:,} of {total:,}" if total else f"{what}: {done:,}")
            last_line_at = time.monotonic()

    with nullcontext() if bar.disable else bar:
        yield advance


def track(items: Iterable[T], total: int | None, what: str) -> Iterator[T]:
    """`items`, with a `progress_bar` that counts them."""
    with progress_bar(what, total) as advance:
        for item in items:
            advance(1)
            yield item


def note_progress() -> None:
    """Say that slow work has got further: a chunk has arrived, say, or a folder has been listed.

    It usually takes under a microsecond, and any thread or forked worker may call it. Don't call it for a retry or
    while merely waiting, or a wait that never ends would never be reported.
    """
    global _touched_at
    now = time.monotonic()
    _latest.value = now
    if _files_to_touch and now - _touched_at > _SECONDS_BETWEEN_TOUCHES:
        _touched_at = now
        for path in _files_to_touch.copy():
            with suppress(OSError):
                os.utime(path)


def note_progress_elsewhere() -> None:
    """Say that a process for which this one waits has got further.

    This touches no file. Otherwise a waiter and a stuck holder of a lock could keep each other alive for ever.
    """
    _latest.value = time.monotonic()


def last_progress() -> float:
    """The `time.monotonic()` of the latest progress in this process or one forked from it, or else 0."""
    return _latest.value


@contextmanager
def showing_progress_in(path: Path) -> Iterator[None]:
    """Within this block, progress also updates the time of the file `path`, which any process can see."""
    _files_to_touch.add(path)
    try:
        yield
    finally:
        _files_to_touch.discard(path)


@contextmanager
def watching_files(folder: Path, pattern: str) -> Iterator[None]:
    """Within this block, a write to a file that matches `pattern` in `folder` counts as progress.

    It is for a library that downloads without a callback. The writer may also be another process, for which the
    library waits.

    Example:
        with watching_files(root, "**/*"):
            torchvision.datasets.CIFAR10(root, download=True)
    """
    finished = threading.Event()

    def watch() -> None:
        before = None
        while not finished.wait(_SECONDS_BETWEEN_LISTINGS):
            with suppress(OSError):  # a finished download was renamed meanwhile
                sizes = {path: path.stat().st_size for path in folder.glob(pattern)}
                if sizes != before:
                    note_progress()
                before = sizes

    threading.Thread(target=watch, name="dtrain-downloads", daemon=True).start()
    try:
        yield
    finally:
        finished.set()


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
