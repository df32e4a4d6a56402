"""Where a file lies in an archive, and the limits that every kind of archive has."""

from pathlib import Path
from typing import NamedTuple

from dtrain.errors import UserError

MAX_DEPTH = 100  # of folders within folders

# Images hardly shrink, and raw pixels perhaps tenfold. An archive that grows by more than this is a bomb.
_MOST_GROWTH = 200
_BYTES_ALWAYS_ALLOWED = 250_000_000


class Member(NamedTuple):
    """One file in an archive.

    Attributes:
        offset: In a tar, where its bytes start. In a zip, where the header before them starts.
        size: Its bytes once it is unpacked.
        packed_size: Its bytes in the archive.
        method: The zip's number for its compression.
        crc: The CRC-32 that a zip has of its unpacked bytes.
        name_crc: The CRC-32 of its name in a zip's directory. The header before its bytes has the name again.
    """

    offset: int
    size: int
    packed_size: int
    method: int = 0
    crc: int = 0
    name_crc: int = 0


def most_unpacked_bytes(archive_bytes: int) -> int:
    """The limit on what an archive of this size may unpack to."""
    return max(_BYTES_ALWAYS_ALLOWED, _MOST_GROWTH * archive_bytes)


def unusable(archive: Path, problem: object) -> UserError:
    """The error for an archive that is damaged or past a limit."""
    return UserError(
        f"The archive {archive} is unusable: {problem}. Replace it; or if it is sound, unpack it and give the folder."
    )
