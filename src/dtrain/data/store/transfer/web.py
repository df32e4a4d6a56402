"""The transport for HTTP."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus

import requests
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from dtrain.config.redaction import redact
from dtrain.data.store.transfer.file_status import Part, Reply, Status
from dtrain.data.store.transfer.retries import Busy, Denied, Missing
from dtrain.errors import UserError

# A `RateLimit` item with no requests left, and the seconds until there are: `"resolvers";r=0;t=55`.
_QUOTA_USED_UP = re.compile(r";\s*r=0\s*;\s*t=([0-9]+)")
_CONTENT_RANGE = re.compile(r"bytes (?P<first>[0-9]+)-(?P<last>[0-9]+)/(?P<size>[0-9]+)")


@contextmanager
def reader(location: str, timeout: float, expected: str, start: int = 0) -> Iterator[Reply]:
    """The response's body from `start` on, as a stream, still compressed if the server has compressed it."""
    headers = {}
    if start and expected:
        headers["If-Range"] = expected if _is_date(expected) else f'"{expected}"'
    with request_from(start, location, timeout, headers) as response:
        yield Reply(response.raw, _version_like(expected, response.headers))


def request_from(
    start: int, location: str, timeout: float, headers: Mapping[str, str], url: str | None = None
) -> requests.Response:
    """A response whose body is the file from `start` to its end. Raises `Missing` if the server answers otherwise."""
    if start == 0:
        return request("GET", location, timeout, headers, url)
    response = request("GET", location, timeout, {**headers, "Range": f"bytes={start}-"}, url)
    sent = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    if not (sent and int(sent["first"]) == start and int(sent["last"]) + 1 == int(sent["size"])):
        response.close()
        raise Missing(redact(f"The server of {location} does not send the rest of the file."))
    return response


def read_range(location: str, start: int, count: int, timeout: float, expected: str) -> Part:
    """The `count` bytes from `start`."""
    with request("GET", location, timeout, range_header(start, count)) as response:
        return Part(body_of_range(response, location, start, count), _version_like(expected, response.headers))


def status(location: str, timeout: float) -> Status:
    """The file's size, and its ETag or its date, as far as the server gives them."""
    try:
        response = request("HEAD", location, timeout)
    except (Denied, Missing):  # a signed URL allows only GET, and some servers lack HEAD
        response = request("GET", location, timeout, range_header(0, 1))
    response.close()

    headers = response.headers
    # A partial answer has the whole size at the end of its range: `bytes 0-0/10240`.
    length = headers.get("Content-Range", headers.get("Content-Length", "")).rpartition("/")[2]
    size = int(length) if length.isdecimal() else None
    return Status(size, _version_like("", headers), is_encoded="gzip" in headers.get("Content-Encoding", "").lower())


def _version_like(expected: str, headers: Mapping[str, str]) -> str:
    """The reply's date or its ETag, whichever `expected` is. If that is "", the ETag comes first."""
    date, tag = headers.get("Last-Modified", ""), etag(headers.get("ETag", ""))
    if not expected:
        return tag or date
    return date if _is_date(expected) else tag


def _is_date(version: str) -> bool:
    return version.endswith(" GMT")


def etag(header: str) -> str:
    """An ETag without its quotes, and without the mark of a weak one, which a proxy may add."""
    return header.removeprefix("W/").strip('"')


def range_header(start: int, count: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{start + count - 1}"}


def body_of_range(response: requests.Response, location: str, start: int, count: int) -> bytes:
    """Refuse a server that ignores `range_header`, before it has sent the whole file."""
    is_whole_file = start == 0 and response.headers.get("Content-Length") == str(count)
    if response.status_code != HTTPStatus.PARTIAL_CONTENT and not is_whole_file:
        raise UserError(
            redact(f"The server of {location} sends only whole files, not parts. Download the files first.")
        )
    return response.content


def request(
    method: str, location: str, timeout: float, headers: Mapping[str, str] | None = None, url: str | None = None
) -> requests.Response:
    """A successful response, whose body has not been read yet. It asks `url`, by default `location` itself."""
    headers = {**(headers or {}), "Accept-Encoding": "identity"}  # sizes and checksums are of the file as it is stored
    response = requests.request(
        method, url or location, headers=headers, stream=True, timeout=timeout or None, allow_redirects=True
    )
    if not response.ok:
        response.close()
        raise failure(location, response.status_code, response.reason, response.headers)
    response.raw.enforce_content_length = True  # or a dropped connection would look like the end of the file
    return response


def failure(location: str, code: int, reason: str, headers: Mapping[str, str]) -> Exception:
    """The error for a failed response: an `OSError`, which is tried again, if the failure may pass."""
    answer = f"HTTP {code} {reason}"
    if code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        cure = "Check the credentials in the URL or in ~/.netrc."
        if location.startswith("hf://"):
            cure = "Check its name. Accept the dataset's terms on its page, then set HF_TOKEN or run `hf auth login`."
        return Denied(redact(f"Access to {location} is denied ({answer}). {cure}"))
    if code in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
        seconds = requested_wait(headers)
        if seconds is not None:
            return Busy(answer, seconds)
    server_is_busy = code in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    server_failed = code >= HTTPStatus.INTERNAL_SERVER_ERROR and code != HTTPStatus.NOT_IMPLEMENTED
    if server_is_busy or server_failed:
        return OSError(answer)
    return Missing(redact(f"{location} is not on the server ({answer}). Check the name, and the pattern's range."))


def requested_wait(headers: Mapping[str, str]) -> float | None:
    """The seconds that `Retry-After` asks for, or else `RateLimit`; None if neither says."""
    with suppress(InvalidHeader, ValueError, OverflowError):
        return Retry().parse_retry_after(headers.get("Retry-After", ""))
    return max(map(float, _QUOTA_USED_UP.findall(headers.get("RateLimit", ""))), default=None)
