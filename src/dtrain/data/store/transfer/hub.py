"""The transport for `hf://`, the Hugging Face hub.

huggingface_hub knows the endpoint and the token, lists repositories, and asks about files. Its own download would keep
each file in a cache that has no bound, so the bytes come through web.py. A file's version is the hash that the hub
knows it by.
"""

import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote, unquote

import requests
from huggingface_hub import HfApi, get_hf_file_metadata
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers

from dtrain.data.store.locations import HUB_LOCATION
from dtrain.data.store.transfer import web
from dtrain.data.store.transfer.file_status import HubFile, Part, Reply, Status
from dtrain.data.store.transfer.retries import Busy
from dtrain.errors import StorageOutage, UserError

_SHA256 = re.compile("[0-9a-f]{64}")


@contextmanager
def reader(location: str, timeout: float, expected: str, start: int = 0) -> Iterator[Reply]:
    """The file from `start` on, as a stream."""
    with web.request_from(start, location, timeout, build_hf_headers(), _url(location)) as response:
        yield Reply(response.raw, _version_in(response))


def read_range(location: str, start: int, count: int, timeout: float, expected: str) -> Part:
    """The hub redirects to a signed URL in its file store, where requests do not count against its rate limit."""
    headers = build_hf_headers(headers=web.range_header(start, count))
    with web.request("GET", location, timeout, headers, _url(location)) as response:
        is_signed = bool(response.history) and "Authorization" not in response.request.headers
        data = web.body_of_range(response, location, start, count)
        return Part(data, _version_in(response), direct_url=response.url if is_signed else "")


def status(location: str, timeout: float) -> Status:
    """The file's size and hash."""
    with _explaining_refusals(location):
        metadata = get_hf_file_metadata(_url(location), timeout=timeout or None)
    return Status(metadata.size, metadata.etag or "")


def statuses_in(folder: str, timeout: float) -> dict[str, Status]:
    """The status of each file in `folder`, by its name; except where a gated repository masks the hash."""
    statuses = {}
    for file in _list(folder, recursive=False):
        version = _sha256_of(file) if file.lfs else file.blob_id
        if version:
            statuses[posixpath.basename(file.path)] = Status(file.size, version)
    return statuses


def files_below(folder: str) -> list[HubFile]:
    """Every file below `folder`, sorted."""
    root = _parse(folder)["root"]
    files = sorted(_list(folder, recursive=True), key=lambda file: file.path)
    return [HubFile(f"{root}/{file.path}", file.size, _sha256_of(file)) for file in files]


def _list(folder: str, recursive: bool) -> list[RepoFile]:
    parts = _parse(folder)
    entries = HfApi().list_repo_tree(
        parts["repository"],
        parts["path"].strip("/") or None,
        recursive=recursive,
        revision=unquote(parts["revision"] or "main"),
        repo_type="dataset" if parts["datasets"] else "model",
    )
    try:
        with _explaining_refusals(folder):
            return [entry for entry in entries if isinstance(entry, RepoFile)]
    except (UserError, Busy):
        raise
    except Exception as error:  # the library has tried again, and lets the errors of its HTTP client through
        raise StorageOutage(f"Cannot list {folder}: {error}. Check the connection to the hub.") from None


def _sha256_of(file: RepoFile) -> str | None:
    return file.lfs.sha256 if file.lfs and _SHA256.fullmatch(file.lfs.sha256) else None


def _version_in(response: requests.Response) -> str:
    """The hub names it in its own answer, which may redirect to a store that has other ETags."""
    for answer in (*response.history, response):
        if "X-Linked-ETag" in answer.headers:
            return web.etag(answer.headers["X-Linked-ETag"])
    return "" if response.history else web.etag(response.headers.get("ETag", ""))


def _parse(location: str) -> re.Match[str]:
    parts = HUB_LOCATION.fullmatch(location)
    if not parts:
        raise UserError(f"{location} must look like hf://datasets/OWNER/NAME/FILE.")
    return parts


def _url(location: str) -> str:
    parts = _parse(location)
    repository = parts["datasets"] + parts["repository"]
    return f"{HfApi().endpoint}/{repository}/resolve/{parts['revision'] or 'main'}{quote(parts['path'])}"


@contextmanager
def _explaining_refusals(location: str) -> Iterator[None]:
    try:
        yield
    except HfHubHTTPError as error:
        response = error.response
        raise web.failure(location, response.status_code, response.reason_phrase, response.headers) from None
