"""Reaching a file wherever it is.

Each transport is a module with the functions of `Transport`: disk.py, web.py (HTTP and the Hugging Face hub),
buckets.py (S3, GCS and whatever else fsspec reads) and command.py (`pipe:`). retries.py tries again after a failure
that may pass, and explains one that will not.
"""

import glob
import gzip
import io
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

from dtrain.config.pipes import is_command
from dtrain.config.redaction import redact
from dtrain.data.store.locations import is_remote
from dtrain.data.store.transfer import buckets, command, disk, web
from dtrain.data.store.transfer.file_status import HubFile, Status
from dtrain.data.store.transfer.ranges import Ranges
from dtrain.data.store.transfer.retries import Denied, Mismatch, Missing, retrying
from dtrain.data.store.transfer.web import is_hub_folder
from dtrain.errors import UserError, format_bytes
from dtrain.runtime.progress import note_progress

__all__ = ["Denied", "Mismatch", "Missing", "Ranges", "Status", "is_hub_folder", "retrying"]

GZIP_MAGIC = b"\x1f\x8b\x08"  # what a gzip file starts with
_CHUNK_BYTES = 1 << 20


class Transport(Protocol):
    """One way to reach files. `timeout` is the seconds to wait for a silent server, or 0 to wait for ever."""

    def reader(self, location: str, timeout: float) -> AbstractContextManager[Any]:
        """Open the file as something with `read(n)`, which raises rather than ends early."""

    def status(self, location: str, timeout: float) -> Status:
        """The file's size and version, as far as they can be known without reading it."""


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


def status(location: str, timeout: float) -> Status:
    """The file's size and version, as far as they can be known without reading it."""
    found = retrying(location, lambda: _transport(location).status(location, timeout))
    note_progress()
    return found


def is_in_bucket(location: str) -> bool:
    """Whether `location` is on S3 or GCS."""
    return location.startswith(buckets.SCHEMES)


def statuses_in(folder: str, timeout: float) -> dict[str, Status]:
    """The status of each file in a bucket's `folder`, by its name."""
    return retrying(folder, lambda: buckets.statuses_in(folder, timeout))


def hub_files(folder: str, timeout: float) -> list[HubFile]:
    """Every file below a `folder` on the Hugging Face hub, sorted."""
    return retrying(folder, lambda: web.hub_files(folder, timeout))


def commits(locations: Sequence[str], timeout: float) -> list[str]:
    """The commit of each of the hub's repositories that `locations` are in; or [] unless all are known.

    While these stay the same, so do all the files.
    """
    file_by_repository = {web.repository_of(location): location for location in locations}
    if None in file_by_repository:
        return []
    found = [retrying(file, partial(web.commit, file, timeout)) for file in file_by_repository.values()]
    return found if all(found) else []


def read_whole(location: str, limit: int, timeout: float) -> bytes:
    """The bytes of an index file, which may have up to `limit` of them. A server may have sent it gzip-encoded."""

    def read_all(stream: Any) -> bytes:
        data = bytearray()
        while chunk := stream.read(_CHUNK_BYTES):
            note_progress()
            data += chunk
            if len(data) > limit:
                raise UserError(redact(f"{location} is over the limit of {format_bytes(limit)} for an index."))
        return bytes(data)

    def attempt() -> bytes:
        with reader(location, timeout) as stream:
            data = read_all(stream)
        if is_remote(location) and data.startswith(GZIP_MAGIC):
            return read_all(gzip.GzipFile(fileobj=io.BytesIO(data)))
        return data

    return retrying(location, attempt)


def matching(pattern: str, timeout: float) -> list[str]:
    """The locations that match a path or a URL with wildcards, sorted."""
    if is_remote(pattern):
        return retrying(pattern, lambda: buckets.matching(pattern, timeout))
    return sorted(glob.glob(pattern, recursive=True))
