"""`ArchivePath`: a file or a folder in an archive, which answers what the folder's rules ask of a `pathlib.Path`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from dtrain.data.index.any_path import AnyPath
from dtrain.data.index.archive import zip_format
from dtrain.data.index.archive.file import ArchiveFile
from dtrain.data.index.table import Strings, Table, places_in_one_file
from dtrain.errors import BadImage, UserError, format_bytes

Tree = dict[str, Any]  # a folder: for each name, another `Tree`, or the number of a member
_MAX_DEPTH = 100  # of folders within folders
_MISSING = -1  # in place of the number of a member that a manifest names and the archive lacks


class Entry(NamedTuple):
    """What `os.DirEntry` is to a folder on a disk."""

    name: str
    is_folder: bool

    def is_dir(self) -> bool:
        return self.is_folder


@dataclass(frozen=True)
class ArchivePath:
    """A place in an archive, which prints as `pets.zip/train/cat`.

    It has no `__fspath__` on purpose: `open` and the functions of `os` refuse it, so it cannot reach the disk.

    Attributes:
        file: The archive.
        members: A row for each of its files, as `ArchiveFile.list_members` gives them.
        tree: The numbers of those rows, by their paths.
        parts: The way from the archive's top to this place.
    """

    file: ArchiveFile
    members: np.ndarray = field(compare=False)
    tree: Tree = field(compare=False)
    parts: tuple[str, ...] = ()

    @classmethod
    def top_of(cls, file: ArchiveFile) -> "ArchivePath | None":
        """None if `file` is a WebDataset shard. Of two members with one name the later counts, as in `tar`."""
        listed = file.list_members()
        if listed is None:
            return None
        names, members = listed
        tree: Tree = {}
        for number, path in enumerate(names):
            folder_path, _, name = path.rpartition("/")
            folder, parts = tree, _parts_of(folder_path)
            if len(parts) > _MAX_DEPTH:
                raise file.unusable(f"its folders nest more than {_MAX_DEPTH} deep, the limit")
            for part in parts:
                folder = folder.setdefault(part, {}) if isinstance(folder, dict) else folder
            if not isinstance(folder, dict) or isinstance(folder.get(name), dict):
                raise file.unusable(f"a part of {path[:200]} is both a file and a folder")
            folder[name] = number
        return cls(file, members, tree)

    def __str__(self) -> str:
        return "/".join((str(self.file.path), *self.parts))

    def __truediv__(self, path: str) -> "ArchivePath":
        return replace(self, parts=(*self.parts, *_parts_of(path)))

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else self.file.path.name

    @property
    def parent(self) -> AnyPath:
        """Above the archive's top lies the folder that the archive is in."""
        if self.parts:
            return replace(self, parts=self.parts[:-1])
        return self.file.path.absolute().parent

    @property
    def parents(self) -> list[AnyPath]:
        return [self.parent, *self.parent.parents]

    def absolute(self) -> "ArchivePath":
        return self

    def resolve(self) -> PurePath:
        """The path to compare with one that the user typed."""
        return PurePath(self.file.path.resolve(), *self.parts)

    def is_dir(self) -> bool:
        return isinstance(self._node(), dict)

    def is_file(self) -> bool:
        return isinstance(self._node(), int)

    def entries(self) -> list[Entry]:
        """What is in this folder, in no particular order. There is nothing if it is no folder."""
        folder = self._node()
        if not isinstance(folder, dict):
            return []
        return [Entry(name, isinstance(node, dict)) for name, node in folder.items()]

    def read_bytes(self, limit: int, what: str) -> bytes:
        """A small file, such as a manifest. Messages call it `what`."""
        member = self.members[self._number()]
        size = int(zip_format.Member(*member).size if self.file.is_zip else member[1])
        if size > limit:
            raise UserError(f"{self} is {format_bytes(size)}, over the limit of {format_bytes(limit)} for a {what}.")
        data = os.pread(self.file.open().descriptor, member[1], member[0])
        try:
            return zip_format.unpack(data, member) if self.file.is_zip else data
        except BadImage as error:
            raise UserError(f"Cannot read {self}: {error}. Replace the archive.") from None

    def table(self, paths: Sequence[Strings], labels: np.ndarray, classes: Sequence[str] | None) -> Table:
        """The files `paths` below this folder, with the keys that they would have unpacked."""
        numbers = np.array([[self._number(path) for path in column] for column in paths], np.int64).T
        members = self.members[numbers]
        return Table(
            name=str(self),
            keys=paths,
            root=str(self.resolve()),
            containers=Strings.of([str(self.file.path.absolute())]),
            places=places_in_one_file(members[..., 0], np.where(numbers == _MISSING, 0, members[..., 1])),
            labels=labels,
            classes=classes,
            unpack=partial(_unzip, members) if self.file.is_zip else None,
            open_copy=self.file.open_copy if self.file.decompress else None,
        )

    def _number(self, path: str = "") -> int:
        """The row in `members` of the file at `path` below this one."""
        node = self._node(path)
        return node if isinstance(node, int) else _MISSING

    def _node(self, path: str = "") -> Tree | int | None:
        node: Any = self.tree
        for part in (*self.parts, *_parts_of(path)):
            if not isinstance(node, dict):
                return None
            node = node.get(part)
        return node


def _unzip(members: np.ndarray, record: bytes, row: int, column: int) -> bytes:
    return zip_format.unpack(record, members[row, column])


def _parts_of(path: str) -> list[str]:
    """A `..` stays a name. It leads nowhere, and the folder's rules pass over it as they do over any hidden folder."""
    return [part for part in path.split("/") if part not in ("", ".")]
