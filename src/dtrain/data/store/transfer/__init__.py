"""Reaching a file wherever it is.

Each transport is a module, which is imported when it is first used: disk.py, web.py (HTTP), hub.py (`hf://`),
buckets.py (S3, GCS and whatever else fsspec reads) and command.py (`pipe:`). It has `reader` and `status`, and where it
can, `read_range` and `statuses_in`. retries.py tries again after a failure that may pass, and explains one that
won't. continuing.py takes up a download that was cut.

Everywhere, `timeout` is the seconds to wait for a silent server, or 0 to wait for ever. A `version` is one that
`status` gave: a reply that names another is a `Mismatch`. With "", any version will do.
"""

import functools
import glob
import gzip
import importlib
import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from dtrain.config.redaction import is_command, redact
from dtrain.data.store.compression import GZIP_MAGIC
from dtrain.data.store.locations import is_hub_folder, is_remote
from dtrain.data.store.transfer.continuing import Continuing
from dtrain.data.store.transfer.file_status import HubFile, Status, check_version
from dtrain.data.store.transfer.retries import Changed, Denied, Mismatch, Missing, retrying
from dtrain.errors import UserError, format_bytes

__all__ = ["Changed", "Denied", "HubFile", "Mismatch", "Missing", "Status", "is_hub_folder", "retrying"]

_CHUNK_BYTES = 1 << 20


def _transport(location: str) -> Any:
    if is_command(location):
        name = "command"
    elif location.startswith("hf://"):
        name = "hub"
    elif location.startswith(("http://", "https://")):
        name = "web"
    elif is_remote(location):
        name = "buckets"
    else:
        name = "disk"
    return importlib.import_module(f"{__name__}.{name}")


@contextmanager
def reader(location: str, timeout: float, version: str = "", has_checksum: bool = False) -> Iterator[Any]:
    """Open the file as something with `read(n)`, which raises rather than ends early.

    This is a single attempt: use it within `retrying`. Where the reply names no version, the file must still have
    `version` when the block ends. A connection that is cut is continued, but only where the halves of two versions
    could not pass for one file: there is a version to compare, or the caller `has_checksum` to check.
    """
    transport = _transport(location)
    with ExitStack() as connection:
        reply = connection.enter_context(transport.reader(location, timeout, version))
        check_version(reply.version, version)
        if is_remote(location) and not is_command(location) and (reply.version or version or has_checksum):
            open_rest = functools.partial(transport.reader, location, timeout, reply.version)
            yield Continuing(location, reply, open_rest, connection)
        else:
            yield reply.stream
    if version and not reply.version:
        check_version(transport.status(location, timeout).version, version)


def status(location: str, timeout: float) -> Status:
    """The file's size and version, as far as they can be known without reading it."""
    return retrying(location, lambda: _transport(location).status(location, timeout))


def can_list(location: str) -> bool:
    """Whether `statuses_in` works for the folder of `location`."""
    return location.startswith(("s3://", "gs://", "gcs://", "hf://"))


def statuses_in(folder: str, timeout: float) -> dict[str, Status]:
    """The status of the files in `folder`, by their names. It takes one request for each 1,000."""
    return retrying(folder, lambda: _transport(folder).statuses_in(folder, timeout))


def hub_files(folder: str, timeout: float) -> list[HubFile]:
    """Every file below a `folder` on the Hugging Face hub, sorted."""
    return retrying(folder, lambda: _transport(folder).files_below(folder))


def matching(pattern: str, timeout: float) -> list[str]:
    """The locations that match a path or a URL with wildcards, sorted."""
    if not is_remote(pattern):
        return sorted(glob.glob(pattern, recursive=True))
    from dtrain.data.store.transfer import buckets

    return retrying(pattern, lambda: buckets.matching(pattern, timeout))


def read_whole(location: str, limit: int, timeout: float) -> bytes:
    """The bytes of an index file, which may have up to `limit` of them. A server may have sent it gzip-encoded."""

    def read_all(stream: Any) -> bytes:
        data = bytearray()
        while chunk := stream.read(_CHUNK_BYTES):
            data += chunk
            if len(data) > limit:
                raise UserError(f"{redact(location)} is over the limit of {format_bytes(limit)} for an index.")
        return bytes(data)

    def attempt() -> bytes:
        with reader(location, timeout) as stream:
            data = read_all(stream)
        if is_remote(location) and data.startswith(GZIP_MAGIC):
            return read_all(gzip.GzipFile(fileobj=io.BytesIO(data)))
        return data

    return retrying(location, attempt)


class Ranges:
    """Reads parts of the file at `location`, which is a path or a URL. Several threads may use it at once."""

    def __init__(self, location: str, timeout: float, version: str = "") -> None:
        self._location = location
        self._timeout = timeout
        self._version = version
        self._direct_url = ""  # where the last reply said that more of the same version can be had

    def read(self, start: int, count: int) -> bytes:
        """The `count` bytes from `start`. A transfer that fails is tried again."""
        return retrying(self._location, lambda: self._read_once(start, count))

    def _read_once(self, start: int, count: int) -> bytes:
        part = None
        if url := self._direct_url:
            with suppress(Denied, Missing):  # it has expired
                part = _transport(url).read_range(url, start, count, self._timeout, "")
        if part is None:
            part = _transport(self._location).read_range(self._location, start, count, self._timeout, self._version)
            check_version(part.version, self._version)
            self._direct_url = part.direct_url
        if len(part.data) != count:
            raise Mismatch("it is cut short")
        return part.data
