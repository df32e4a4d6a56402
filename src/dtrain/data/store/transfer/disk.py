"""The transport for paths."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from dtrain.data.store.transfer.file_status import Part, Reply, Status


@contextmanager
def reader(location: str, timeout: float, expected: str) -> Iterator[Reply]:
    """The open file. It can be written to while it is read, so its version is known only afterwards."""
    with open(location, "rb") as file:
        yield Reply(file)


def read_range(location: str, start: int, count: int, timeout: float, expected: str) -> Part:
    """The `count` bytes from `start`."""
    with open(location, "rb") as file:
        return Part(os.pread(file.fileno(), count, start), version(os.fstat(file.fileno())))


def status(location: str, timeout: float) -> Status:
    """The file's size, and its modification time."""
    found = os.stat(location)
    return Status(found.st_size, version(found))


def version(status: os.stat_result) -> str:
    """A text that changes when the file is written to."""
    return str(status.st_mtime_ns)
