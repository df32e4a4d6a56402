"""Reaching a shard wherever it is, with retries for what may pass and a reason for what will not."""

import glob
import io
import os
import re
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import quote

import fsspec
import requests

from dtrain.config.redaction import redact
from dtrain.data.sources.shards.locations import is_remote
from dtrain.errors import UserError, format_bytes, require

T = TypeVar("T")
_WAITS = (0.25, 0.5, 1, 2, 4, 8, 8)
_BACK_ENDS = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "hf": "huggingface_hub"}


class Missing(UserError):
    pass


class Denied(UserError):
    pass


class Mismatch(Exception):
    """What arrived is whole, but not what the index describes."""


def retrying(location: str, attempt: Callable[[], T]) -> T:
    mismatches = 0
    for wait in (*_WAITS, None):
        try:
            return attempt()
        except UserError:
            raise
        except FileNotFoundError:
            raise Missing(redact(f"{location} does not exist. Check the name, and the pattern's range.")) from None
        except Exception as error:  # each back end has its own
            # A library's message may quote the URL's path and query without the scheme that marks it as one.
            why = redact("://" + (str(error) or type(error).__name__))[3:]
            if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
                raise Denied(redact(f"Access to {location} is denied ({why}). Check your credentials.")) from None
            mismatches += isinstance(error, Mismatch)
            if wait is None or mismatches == 3 or not is_remote(location):
                raise UserError(redact(f"Cannot read {location}: {why}. Check the file and the connection.")) from None
            time.sleep(wait)
    raise AssertionError


def _request(method: str, location: str, timeout: float, **headers: str) -> requests.Response:
    url, cure = location, "Check the credentials in the URL or in ~/.netrc."
    if location.startswith("hf://"):
        hub, constants = require("huggingface_hub", "hf://"), require("huggingface_hub.constants", "hf://")
        if not (parts := re.fullmatch(r"hf://((?:datasets/)?[^/]+/[^/@]+)(?:@([^/]+))?/(.+)", location)):
            raise UserError(f"{location} must look like hf://datasets/OWNER/NAME/FILE.")
        url = f"{constants.ENDPOINT}/{parts[1]}/resolve/{parts[2] or 'main'}/{quote(parts[3])}"
        headers |= {"Authorization": f"Bearer {token}"} if (token := hub.get_token()) else {}
        cure = "Accept the dataset's terms on its page, then set HF_TOKEN or run `hf auth login`."
    headers["Accept-Encoding"] = "identity"
    response = requests.request(
        method, url, headers=headers, stream=True, timeout=timeout or None, allow_redirects=True
    )
    if not response.ok:
        response.close()
        status = f"HTTP {response.status_code} {response.reason}"
        if response.status_code in (401, 403):
            raise Denied(redact(f"Access to {location} is denied ({status}). {cure}"))
        if response.status_code < 500 and response.status_code not in (408, 429) or response.status_code == 501:  # noqa: RUF021
            raise Missing(
                redact(f"{location} is not on the server ({status}). Check the name, and the pattern's range.")
            )
        raise OSError(status)
    return response


def _by_http(location: str) -> bool:
    return location.startswith(("http://", "https://", "hf://"))


def _file_system(location: str) -> tuple[Any, str]:
    scheme = location.partition("://")[0]
    if scheme in _BACK_ENDS:
        require(_BACK_ENDS[scheme], f"{scheme}://")
    try:
        return fsspec.core.url_to_fs(location)
    except (ImportError, ValueError) as error:
        raise UserError(f"dtrain cannot read {scheme}:// ({error}). Use http(s), s3, gs, hf or pipe:.") from None


@contextmanager
def reader(location: str, timeout: float) -> Iterator[Any]:
    """Something with `read(n)`, which raises rather than ends early."""
    if location.startswith("pipe:"):
        with _Command(location.removeprefix("pipe:"), timeout) as command:
            yield command
    elif _by_http(location):
        with _request("GET", location, timeout) as response:
            response.raw.enforce_content_length = True
            yield response.raw
    elif is_remote(location):
        file_system, path = _file_system(location)
        with file_system.open(path, "rb") as file:
            yield file
    else:
        with open(location, "rb") as file:
            yield file


class _Command(io.RawIOBase):
    def __init__(self, command: str, timeout: float) -> None:
        self._timeout, self._errors = timeout or None, tempfile.TemporaryFile()  # noqa: SIM115
        # Its own session, so that the job's stop signal does not cut a transfer that the last step needs.
        self._process = subprocess.Popen(
            command,
            shell=True,
            bufsize=0,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,
        )

    def read(self, size: int = -1) -> bytes:
        assert self._process.stdout
        watcher = select.poll()
        watcher.register(self._process.stdout, select.POLLIN)
        if not watcher.poll(self._timeout and self._timeout * 1000):
            raise TimeoutError("the command is silent (--fetch-timeout)")
        if not (data := self._process.stdout.read(size)) and (status := self._process.wait(self._timeout)):
            self._errors.seek(0)
            said = self._errors.read(500).decode(errors="replace").strip()
            if status in (126, 127) or re.search(r"\b40[134]\b|No such file", said):
                raise Missing(redact(f"pipe:{self._process.args!s} failed: {said}. Check the command."))
            raise OSError(f"the command exited with {status}: {said}")
        return data

    def close(self) -> None:
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.__exit__(None, None, None)
        self._errors.close()


def read_whole(location: str, limit: int, timeout: float) -> bytes:
    def attempt() -> bytes:
        data = bytearray()
        with reader(location, timeout) as stream:
            while chunk := stream.read(1 << 20):
                data += chunk
                if len(data) > limit:
                    raise UserError(redact(f"{location} is over the limit of {format_bytes(limit)} for an index."))
        return bytes(data)

    return retrying(location, attempt)


def size_and_version(location: str, timeout: float) -> tuple[int | None, str]:
    """The version is whatever tells that the file was replaced."""

    def attempt() -> tuple[int | None, str]:
        if not is_remote(location):
            status = os.stat(location)
            return status.st_size, str(status.st_mtime_ns)
        if _by_http(location):
            try:
                response = _request("HEAD", location, timeout)
            except (Denied, Missing) as error:  # a signed URL allows only GET, and some servers lack HEAD
                if "?" not in location and not re.search(r"HTTP (405|501)", str(error)):
                    raise
                response = _request("GET", location, timeout, Range="bytes=0-0")
            response.close()
            size = response.headers.get("Content-Range", response.headers.get("Content-Length", "")).rpartition("/")[2]
            return int(size) if size.isdecimal() else None, response.headers.get("ETag") or response.headers.get(
                "Last-Modified", ""
            )
        file_system, path = _file_system(location)
        info = file_system.info(path)
        return info["size"], str(info.get("ETag") or info.get("etag") or "")

    return (None, "") if location.startswith("pipe:") else retrying(location, attempt)


def matching(pattern: str) -> list[str]:
    if not is_remote(pattern):
        return sorted(glob.glob(pattern, recursive=True))

    def attempt() -> list[str]:
        file_system, path = _file_system(pattern)
        return sorted(file_system.unstrip_protocol(found) for found in file_system.glob(path))

    return retrying(pattern, attempt)
