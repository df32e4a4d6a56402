"""A place on a disk or in an archive. Folders and manifests are read alike from both."""

from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, Union

from dtrain.config import text_files

if TYPE_CHECKING:
    from dtrain.data.index.archive.path import ArchivePath

AnyPath: TypeAlias = Union[Path, "ArchivePath"]


def read_bytes(path: AnyPath, limit: int, what: str) -> bytes:
    """The arguments are those of `text_files.read_text`."""
    if isinstance(path, Path):
        return text_files.read_bytes(path, limit, what)
    return path.read_bytes(limit, what)


def read_text(path: AnyPath, limit: int, what: str) -> str:
    return text_files.decode_text(read_bytes(path, limit, what), str(path))
