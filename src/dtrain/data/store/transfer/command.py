"""The transport for `pipe:` commands: the file is what the command prints."""

import io
import os
import re
import select
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, cast

from dtrain.config.redaction import MASK, PIPE_PREFIX, redact
from dtrain.data.store.locations import shown
from dtrain.data.store.transfer.file_status import Reply, Status
from dtrain.data.store.transfer.retries import Missing

_CANNOT_RUN = (126, 127)  # the shell's exit statuses for "not executable" and "not found"
# A complaint that another attempt would only repeat: `curl: (22) ... error: 404`, `cat: a.tar: No such file`.
# The number in a shard's name, such as `train-404.tar`, is none.
_LASTING_FAILURE = re.compile(r"\b40[134]\b(?![\w.-]*\.t(ar|gz))|No such file")
_MOST_QUOTED_BYTES = 500
_WORD = re.compile(r"[^\s'\"=:@/]{5,}")


@contextmanager
def reader(location: str, timeout: float, expected: str) -> Iterator[Reply]:
    """Start the command, and give its output as a stream."""
    with CommandOutput(location, timeout) as output:
        yield Reply(output)


def status(location: str, timeout: float) -> Status:
    """Nothing can be known without running the command."""
    return Status()


class CommandOutput(io.RawIOBase):
    """A running command's standard output. Reading raises if the command fails or stalls, and closing kills it."""

    def __init__(self, location: str, timeout: float) -> None:
        self._location = location
        self._timeout = timeout or None
        # A file, because a second pipe that nobody reads would fill up and block the command.
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 - closed in close()
        self._process = subprocess.Popen(
            location.removeprefix(PIPE_PREFIX),
            shell=True,
            bufsize=0,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            start_new_session=True,  # so that the job's stop signal does not cut a transfer that the last step needs
        )
        self._stdout = cast(IO[bytes], self._process.stdout)

    def read(self, size: int = -1) -> bytes:
        self._wait_for_output()
        data = self._stdout.read(size)
        if not data:
            self._check_exit_status()
        return data

    def close(self) -> None:
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # the shell, and all that it started
        self._stdout.close()
        self._process.wait()
        self._stderr.close()

    def _wait_for_output(self) -> None:
        watcher = select.poll()
        watcher.register(self._stdout, select.POLLIN)
        milliseconds = self._timeout * 1000 if self._timeout else None
        if not watcher.poll(milliseconds):
            raise TimeoutError("the command is silent (--fetch-timeout)")

    def _check_exit_status(self) -> None:
        status = self._process.wait(self._timeout)
        if status == 0:
            return
        self._stderr.seek(0)
        complaint = self._stderr.read(_MOST_QUOTED_BYTES).decode(errors="replace").strip()
        is_lasting = status in _CANNOT_RUN or _LASTING_FAILURE.search(complaint)
        for word in set(_WORD.findall(self._location.removeprefix(PIPE_PREFIX))):  # a tool may echo its arguments
            if word not in shown(self._location):
                complaint = complaint.replace(word, MASK)
        if is_lasting:
            raise Missing(f"{shown(self._location)} failed: {redact(complaint)}. Check the command.")
        raise OSError(f"the command exited with {status}: {complaint}")
