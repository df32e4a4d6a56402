"""What a transport tells of a file."""

from typing import Any, NamedTuple

from dtrain.data.store.transfer.retries import Mismatch


class Status(NamedTuple):
    """A file's size and version.

    Attributes:
        size: The bytes that a download would receive, or None if that is not known.
        version: A text that changes when the file is replaced, or "" if there is none.
        is_encoded: Whether the server sends the file compressed, so that `size` need not be the file's own.
    """

    size: int | None = None
    version: str = ""
    is_encoded: bool = False


class Reply(NamedTuple):
    """A file as a stream, and the version that the reply itself names, if it does."""

    stream: Any
    version: str = ""


class Part(NamedTuple):
    """Some of a file's bytes, the version that the reply names, and a URL at which it is cheaper to ask for more."""

    data: bytes
    version: str = ""
    direct_url: str = ""


class HubFile(NamedTuple):
    """A file as the Hugging Face hub lists it. Only the large ones have a checksum."""

    location: str
    size: int
    sha256: str | None


def check_version(found: str, expected: str) -> None:
    """Raise `Mismatch` if both versions are known, and they differ."""
    if found and expected and found != expected:
        raise Mismatch(f"it has changed since dtrain first looked at it (its version is {found}, not {expected})")
