"""What a transport can tell of a file without reading it."""

from typing import NamedTuple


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


class HubFile(NamedTuple):
    """A file as the Hugging Face hub lists it. Only the large ones have a checksum."""

    location: str
    size: int
    sha256: str | None
