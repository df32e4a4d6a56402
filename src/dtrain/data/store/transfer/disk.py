"""The transport for paths."""

import os
from typing import BinaryIO

from dtrain.data.store.transfer.file_status import Status


def reader(location: str, timeout: float) -> BinaryIO:
    """The open file."""
    return open(location, "rb")


def read_range(location: str, start: int, count: int) -> bytes:
    """The `count` bytes from `start`."""
    with open(location, "rb") as file:
        return os.pread(file.fileno(), count, start)


def status(location: str, timeout: float) -> Status:
    """The file's size, and its modification time."""
    found = os.stat(location)
    return Status(found.st_size, version(found))


def version(status: os.stat_result) -> str:
    """A text that changes when the file is written to."""
    return str(status.st_mtime_ns)
