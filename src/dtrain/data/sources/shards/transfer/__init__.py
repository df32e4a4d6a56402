"""Reaching a file wherever it is.

Each transport is a module with the functions of `Transport`: disk.py, web.py (HTTP and the Hugging Face hub),
buckets.py (S3, GCS and whatever else fsspec reads) and command.py (`pipe:`). retries.py tries again after a failure
that may pass, and explains one that will not.
"""

import glob
from contextlib import AbstractContextManager
from typing import Any, Protocol

from dtrain.config.pipes import is_command
from dtrain.config.redaction import redact
from dtrain.data.sources.shards.locations import is_remote
from dtrain.data.sources.shards.transfer import buckets, command, disk, web
from dtrain.data.sources.shards.transfer.retries import Denied, Mismatch, Missing, retrying
from dtrain.errors import UserError, format_bytes

__all__ = ["Denied", "Mismatch", "Missing", "matching", "read_whole", "reader", "retrying", "size_and_version"]

_CHUNK_BYTES = 1 << 20


class Transport(Protocol):
    """One way to reach files. `timeout` is the seconds to wait for a silent server, or 0 to wait for ever."""

    def reader(self, location: str, timeout: float) -> AbstractContextManager[Any]:
        """Open the file as something with `read(n)`, which raises rather than ends early."""

    def size_and_version(self, location: str, timeout: float) -> tuple[int | None, str]:
        """The file's bytes, and a text that changes when it is replaced. They are None and "" if not known."""


def _transport(location: str) -> Transport:
    if is_command(location):
        return command
    if location.startswith(web.SCHEMES):
        return web
    if is_remote(location):
        return buckets
    return disk


def reader(location: str, timeout: float) -> AbstractContextManager[Any]:
    """Open the file as something with `read(n)`. This is a single attempt: use it within `retrying`."""
    return _transport(location).reader(location, timeout)


def size_and_version(location: str, timeout: float) -> tuple[int | None, str]:
    """The file's bytes, and a text that changes when it is replaced. They are None and "" if not known."""
    return retrying(location, lambda: _transport(location).size_and_version(location, timeout))


def read_whole(location: str, limit: int, timeout: float) -> bytes:
    """The bytes of an index file, which may have up to `limit` of them."""

    def attempt() -> bytes:
        data = bytearray()
        with reader(location, timeout) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                data += chunk
                if len(data) > limit:
                    raise UserError(redact(f"{location} is over the limit of {format_bytes(limit)} for an index."))
        return bytes(data)

    return retrying(location, attempt)


def matching(pattern: str) -> list[str]:
    """The locations that match a path or a URL with wildcards, sorted."""
    if is_remote(pattern):
        return retrying(pattern, lambda: buckets.matching(pattern))
    return sorted(glob.glob(pattern, recursive=True))
