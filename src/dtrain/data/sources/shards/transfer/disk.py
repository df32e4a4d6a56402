"""The transport for paths."""

import os
from typing import BinaryIO

from dtrain.data.sources.shards.transfer.file_status import Status


def reader(location: str, timeout: float) -> BinaryIO:
    """The open file."""
    return open(location, "rb")


def status(location: str, timeout: float) -> Status:
    """The file's size, and its modification time."""
    found = os.stat(location)
    return Status(found.st_size, version(found))


def version(status: os.stat_result) -> str:
    """A text that changes when the file is written to."""
    return str(status.st_mtime_ns)
