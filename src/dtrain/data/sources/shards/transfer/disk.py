"""The transport for paths."""

import os
from typing import BinaryIO


def reader(location: str, timeout: float) -> BinaryIO:
    """The open file."""
    return open(location, "rb")


def size_and_version(location: str, timeout: float) -> tuple[int | None, str]:
    """The file's size, and its modification time."""
    status = os.stat(location)
    return status.st_size, version(status)


def version(status: os.stat_result) -> str:
    """A text that changes when the file is written to."""
    return str(status.st_mtime_ns)
