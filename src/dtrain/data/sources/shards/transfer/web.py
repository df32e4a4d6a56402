"""The transport for HTTP, and for `hf://` files on the Hugging Face hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import requests

from dtrain.config.redaction import redact
from dtrain.data.sources.shards.transfer.file_status import Status
from dtrain.data.sources.shards.transfer.rate_limits import requested_wait
from dtrain.data.sources.shards.transfer.retries import Busy, Denied, Missing
from dtrain.errors import UserError, require

SCHEMES = ("http://", "https://", "hf://")

# `hf://datasets/timm/imagenet-1k-wds@main/train-0000.tar`, in which `datasets/` and `@main` are optional.
_HUB_FILE = re.compile(r"hf://(?P<repository>(?:datasets/)?[^/]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<path>.+)")
# The message about a server that does not take a method: `HTTP 405 Method Not Allowed`.
_METHOD_REFUSED = re.compile(r"HTTP (405|501)")


@contextmanager
def reader(location: str, timeout: float) -> Iterator[Any]:
    """The response's body as a stream, still compressed if the server has compressed it."""
    with _request("GET", location, timeout) as response:
        response.raw.enforce_content_length = True  # or a dropped connection would look like the end of the file
        yield response.raw


def status(location: str, timeout: float) -> Status:
    """The file's size, and its ETag or its date, as far as the server gives them."""
    try:
        response = _request("HEAD", location, timeout)
    except (Denied, Missing) as error:
        # A signed URL allows only GET, and some servers lack HEAD. Then ask for the first byte.
        may_be_signed = "?" in location
        if not may_be_signed and not _METHOD_REFUSED.search(str(error)):
            raise
        response = _request("GET", location, timeout, Range="bytes=0-0")
    response.close()

    headers = response.headers
    # A partial answer has the whole size at the end of its range: `bytes 0-0/10240`.
    length = headers.get("Content-Range", headers.get("Content-Length", "")).rpartition("/")[2]
    size = int(length) if length.isdecimal() else None
    version = headers.get("ETag") or headers.get("Last-Modified", "")
    return Status(size, version, is_encoded="gzip" in headers.get("Content-Encoding", "").lower())


def repository_of(location: str) -> str | None:
    """The repository and revision of a file on the hub, or None for any other location."""
    file = _HUB_FILE.fullmatch(location)
    return location[: file.start("path")] if file else None


def commit(location: str, timeout: float) -> str:
    """The commit that the hub serves the file from, or "" if it does not say."""
    response = _request("HEAD", location, timeout)
    response.close()
    # The hub names it in the answer that redirects to the file's store.
    for answer in (*response.history, response):
        if "X-Repo-Commit" in answer.headers:
            return answer.headers["X-Repo-Commit"]
    return ""


def _request(method: str, location: str, timeout: float, **headers: str) -> requests.Response:
    """A successful response, whose body has not been read yet."""
    url = location
    if _is_on_hub(location):
        url, token = _hub_url_and_token(location)
        if token:
            headers["Authorization"] = f"Bearer {token}"
    headers["Accept-Encoding"] = "identity"  # sizes and checksums are of the file as it is stored
    response = requests.request(
        method, url, headers=headers, stream=True, timeout=timeout or None, allow_redirects=True
    )
    if not response.ok:
        response.close()
        raise _failure(location, response)
    return response


def _is_on_hub(location: str) -> bool:
    return location.startswith("hf://")


def _hub_url_and_token(location: str) -> tuple[str, str | None]:
    hub = require("huggingface_hub", "hf://")
    constants = require("huggingface_hub.constants", "hf://")
    file = _HUB_FILE.fullmatch(location)
    if not file:
        raise UserError(f"{location} must look like hf://datasets/OWNER/NAME/FILE.")
    revision = file["revision"] or "main"
    return f"{constants.ENDPOINT}/{file['repository']}/resolve/{revision}/{quote(file['path'])}", hub.get_token()


def _failure(location: str, response: requests.Response) -> Exception:
    """The error for a failed response: an `OSError`, which is tried again, if the failure may pass."""
    code = response.status_code
    answer = f"HTTP {code} {response.reason}"
    if code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        cure = "Check the credentials in the URL or in ~/.netrc."
        if _is_on_hub(location):
            cure = "Accept the dataset's terms on its page, then set HF_TOKEN or run `hf auth login`."
        return Denied(redact(f"Access to {location} is denied ({answer}). {cure}"))
    if code in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
        seconds = requested_wait(response.headers)
        if seconds is not None:
            return Busy(answer, seconds)
    server_is_busy = code in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    server_failed = code >= HTTPStatus.INTERNAL_SERVER_ERROR and code != HTTPStatus.NOT_IMPLEMENTED
    if server_is_busy or server_failed:
        return OSError(answer)
    return Missing(redact(f"{location} is not on the server ({answer}). Check the name, and the pattern's range."))
