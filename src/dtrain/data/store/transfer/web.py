"""The transport for HTTP, and for `hf://` files on the Hugging Face hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import requests

from dtrain.config.redaction import redact
from dtrain.data.store.transfer.file_status import HubFile, Status
from dtrain.data.store.transfer.rate_limits import requested_wait
from dtrain.data.store.transfer.retries import Busy, Denied, Missing
from dtrain.errors import UserError, require

SCHEMES = ("http://", "https://", "hf://")

# `hf://datasets/timm/imagenet-1k-wds@main/train-0000.tar`, in which `datasets/` and `@main` are optional.
_HUB_FILE = re.compile(r"hf://(?P<repository>(?:datasets/)?[^/]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<path>.+)")
# `hf://datasets/uoft-cs/cifar10@main/plain_text`, in which all that follows the name is optional.
_HUB_FOLDER = re.compile(r"hf://(?P<repository>datasets/[^/]+/[^/@]+)(?:@(?P<revision>[^/]+))?(?P<path>(/[^*{]*)?)")
_SHA256 = re.compile("[0-9a-f]{64}")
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


def read_range(location: str, start: int, count: int, timeout: float) -> tuple[bytes, str]:
    """The `count` bytes from `start`, and the location at which to ask for more of them.

    The hub redirects to a signed URL in its file store. Asking there does not count against the hub's rate limit.
    """
    with _request("GET", location, timeout, Range=f"bytes={start}-{start + count - 1}") as response:
        is_whole_file = response.headers.get("Content-Length") == str(count) and start == 0
        if response.status_code != HTTPStatus.PARTIAL_CONTENT and not is_whole_file:
            raise UserError(
                redact(f"The server of {location} sends only whole files, not parts. Download the files first.")
            )
        was_sent_elsewhere = bool(response.history) and "Authorization" not in response.request.headers
        return response.content, response.url if was_sent_elsewhere else location


def is_hub_folder(location: str) -> bool:
    """Whether `location` may be a dataset's repository on the hub, or a folder in one."""
    is_file = re.search(r"\.(tar|tgz|gz|xz|bz2|json|txt|parquet)$|::", location)
    return bool(_HUB_FOLDER.fullmatch(location)) and not is_file


def hub_files(folder: str, timeout: float) -> list[HubFile]:
    """Every file below the hub's `folder`, sorted. It takes one request for each 1,000."""
    parts = _HUB_FOLDER.fullmatch(folder)
    assert parts
    root = folder[: parts.end("revision" if parts["revision"] else "repository")]
    endpoint, token = _hub_endpoint_and_token()
    path = quote(parts["path"].rstrip("/"))
    url = f"{endpoint}/api/{parts['repository']}/tree/{parts['revision'] or 'main'}{path}?recursive=true"
    files = []
    while url.startswith(f"{endpoint}/"):  # the token goes to no other server
        with _send("GET", url, folder, timeout, {"Authorization": f"Bearer {token}"} if token else {}) as response:
            for entry in response.json():
                if entry["type"] == "file":
                    checksum = entry.get("lfs", {}).get("oid", "")
                    is_given = _SHA256.fullmatch(checksum)  # a gated repository may mask it
                    files.append(HubFile(f"{root}/{entry['path']}", int(entry["size"]), checksum if is_given else None))
            url = response.links.get("next", {}).get("url", "")
    return sorted(files, key=lambda file: file.location)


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
    return _send(method, url, location, timeout, headers)


def _send(method: str, url: str, location: str, timeout: float, headers: dict[str, str]) -> requests.Response:
    """Ask `url`, which messages call `location`."""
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


def _hub_endpoint_and_token() -> tuple[str, str | None]:
    hub = require("huggingface_hub", "hf://")
    return require("huggingface_hub.constants", "hf://").ENDPOINT, hub.get_token()


def _hub_url_and_token(location: str) -> tuple[str, str | None]:
    endpoint, token = _hub_endpoint_and_token()
    file = _HUB_FILE.fullmatch(location)
    if not file:
        raise UserError(f"{location} must look like hf://datasets/OWNER/NAME/FILE.")
    revision = file["revision"] or "main"
    return f"{endpoint}/{file['repository']}/resolve/{revision}/{quote(file['path'])}", token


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
