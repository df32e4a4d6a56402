"""Outliving the console.

Ctrl-C also ends the `tee` that a run prints to, a terminal goes with its ssh session, and SLURM's log may be on a disk
that fills.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO


@contextmanager
def outliving_console() -> Iterator[None]:
    """Within this block, what is printed to a console that has gone is dropped, whoever prints it."""
    stdout: Any = _Stream(sys.stdout)
    stderr: Any = _Stream(sys.stderr)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield
        stdout.flush()


class _Stream:
    """A standard stream, which writes to /dev/null once a write has failed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._dropping_if_gone():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._dropping_if_gone():
            self._stream.flush()

    @contextmanager
    def _dropping_if_gone(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            # The stream keeps what it could not write, and Python's last flush would fail on that too.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
