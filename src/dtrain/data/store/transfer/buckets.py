"""The transport for `s3://`, `gs://` and whatever else fsspec reads."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import fsspec

from dtrain.data.store.transfer.file_status import Part, Reply, Status
from dtrain.errors import UserError, require

_PACKAGE_OF_SCHEME = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
# For the libraries that use aiohttp.
_TIMEOUT_OPTION_OF_SCHEME = {"gs": "requests_timeout", "gcs": "requests_timeout", "http": "timeout", "https": "timeout"}
# The libraries fetch a whole block before they hand over its first byte, and only that counts as progress.
_BLOCK_BYTES = 16 << 20


@contextmanager
def reader(location: str, timeout: float, expected: str, start: int = 0) -> Iterator[Reply]:
    """The open file, at `start`. s3fs asks for each block of the version that it opened; the others name none."""
    file_system, path = _file_system(location, timeout)
    file_system.invalidate_cache(path)  # or an earlier listing would give the size of a file that has been replaced
    with file_system.open(path, "rb", block_size=_BLOCK_BYTES) as file:
        file.seek(start)
        yield Reply(file, _status_from(file.details).version if location.startswith("s3://") else "")


def status(location: str, timeout: float) -> Status:
    """The file's size, and its ETag."""
    file_system, path = _file_system(location, timeout)
    file_system.invalidate_cache(path)  # or an earlier listing would answer for a file that has been replaced
    return _status_from(file_system.info(path))


def read_range(location: str, start: int, count: int, timeout: float, expected: str) -> Part:
    """The `count` bytes from `start`."""
    file_system, path = _file_system(location, timeout)
    return Part(file_system.cat_file(path, start=start, end=start + count))


def statuses_in(folder: str, timeout: float) -> dict[str, Status]:
    """The status of each file in `folder`, by its name."""
    file_system, path = _file_system(folder, timeout)
    file_system.invalidate_cache(path)
    files = [info for info in file_system.ls(path, detail=True) if info["type"] == "file"]
    return {posixpath.basename(info["name"]): _status_from(info) for info in files}


def matching(pattern: str, timeout: float) -> list[str]:
    """The URLs that match `pattern`, sorted. It may have any scheme, `https://` and `hf://` among them."""
    file_system, path = _file_system(pattern, timeout)
    return sorted(file_system.unstrip_protocol(found) for found in file_system.glob(path))


def _status_from(info: dict[str, Any]) -> Status:
    return Status(info["size"], str(info.get("ETag") or info.get("etag") or ""))


def _file_system(location: str, timeout: float) -> tuple[Any, str]:
    """fsspec's file system for `location`, and the path within it."""
    scheme = location.partition("://")[0]
    if scheme in _PACKAGE_OF_SCHEME:
        require(_PACKAGE_OF_SCHEME[scheme], f"{scheme}://")
    try:
        return fsspec.core.url_to_fs(location, **_timeout_options(scheme, timeout or None))
    except (ImportError, ValueError) as error:
        raise UserError(f"dtrain cannot read {scheme}:// ({error}). Use http(s), s3, gs, hf or `pipe:`.") from None


def _timeout_options(scheme: str, seconds: float | None) -> dict[str, Any]:
    """How each library is told to give up on a silent server. A transfer that is only slow may take any time."""
    if scheme == "s3":
        # s3fs and `retrying` both try again, so botocore's own attempts would only multiply the wait.
        ours = {"connect_timeout": seconds, "read_timeout": seconds, "retries": {"total_max_attempts": 1}}
        users = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})  # ours would replace them whole
        return {"config_kwargs": users | ours}
    if scheme not in _TIMEOUT_OPTION_OF_SCHEME:
        return {}
    silence = require("aiohttp", f"{scheme}://").ClientTimeout(sock_connect=seconds, sock_read=seconds)
    return {_TIMEOUT_OPTION_OF_SCHEME[scheme]: silence}
