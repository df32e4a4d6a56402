"""`ArchivePath`: a file or a folder in an archive, which answers what the folder's rules ask of a `pathlib.Path`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dtrain.data.index.any_path import AnyPath
from dtrain.data.index.archive.members import MAX_DEPTH, Member, unusable
from dtrain.data.index.table import Strings, Table, places_in_one_file
from dtrain.errors import BadImage, UserError, format_bytes

if TYPE_CHECKING:
    from dtrain.data.index.archive.file import ArchiveFile

Tree = dict[str, Any]  # a folder: for each name, another `Tree`, or the number of a member
_MISSING = -1  # in place of the number of a member that a manifest names and the archive lacks


class Entry(NamedTuple):
    """What `os.DirEntry` is to a folder on a disk."""

    name: str
    is_folder: bool

    def is_dir(self) -> bool:
        return self.is_folder


@dataclass(frozen=True, eq=False)
class Contents:
    """All that is in an archive.

    Attributes:
        file: Reads the members.
        members: int64 [members, fields], each row a `Member`.
        tree: Their numbers, by their paths.
    """

    file: "ArchiveFile"
    members: np.ndarray
    tree: Tree


@dataclass(frozen=True)
class ArchivePath:
    """A place in an archive, which prints as `pets.zip/train/cat`.

    It has no `__fspath__` on purpose: `open` and the functions of `os` refuse it, so it cannot reach the disk.
    """

    contents: Contents
    parts: tuple[str, ...] = ()

    @classmethod
    def root(cls, file: "ArchiveFile", names: Iterable[str], members: np.ndarray) -> "ArchivePath":
        """The top of the archive whose members have these names. Of two with one name the later counts, as in `tar`."""
        tree: Tree = {}
        folders = {"": tree}  # spares most members the way down from the top
        for number, path in enumerate(names):
            folder_path, _, name = path.rpartition("/")
            if folder_path not in folders:
                folders[folder_path] = _make_folder(tree, folder_path, file.path)
            folder = folders[folder_path]
            if isinstance(folder.get(name), dict):
                raise unusable(file.path, f"{path[:200]} is both a file and a folder")
            folder[name] = number
        return cls(Contents(file, members, tree))

    def __str__(self) -> str:
        return "/".join((str(self.contents.file.path), *self.parts))

    def __truediv__(self, path: str) -> "ArchivePath":
        return replace(self, parts=(*self.parts, *_parts_of(path)))

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else self.contents.file.path.name

    @property
    def parent(self) -> AnyPath:
        """Above the archive's top lies the folder that the archive is in."""
        if self.parts:
            return replace(self, parts=self.parts[:-1])
        return self.contents.file.path.absolute().parent

    @property
    def parents(self) -> list[AnyPath]:
        return [self.parent, *self.parent.parents]

    def absolute(self) -> "ArchivePath":
        return self

    def resolve(self) -> PurePath:
        """The path to compare with one that the user typed."""
        return PurePath(self.contents.file.path.resolve(), *self.parts)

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
        member = Member(*self.contents.members[self._number()].tolist())
        if member.size > limit:
            size = format_bytes(member.size)
            raise UserError(f"{self} is {size}, over the limit of {format_bytes(limit)} for a {what}.")
        try:
            return self.contents.file.read(member)
        except BadImage as error:
            raise UserError(f"Cannot read the {what} {self}: {error}. Replace the archive.") from None

    def table(self, paths: Sequence[Strings], labels: np.ndarray, classes: Sequence[str] | None) -> Table:
        """The files `paths` below this folder, with the keys that they would have unpacked."""
        numbers = np.array([[self._number(path) for path in column] for column in paths], np.int64).T
        file, members = self.contents.file, self.contents.members
        offsets, sizes = file.ranges(members)
        return Table(
            name=str(self),
            keys=paths,
            root=str(self.resolve()),
            containers=Strings.of([str(file.path.absolute())]),
            places=places_in_one_file(offsets[numbers], np.where(numbers == _MISSING, 0, sizes[numbers])),
            labels=labels,
            classes=classes,
            unpack=partial(_unpack, file, members, numbers),
            open_copy=file.open_copy if file.is_compressed else None,
        )

    def _number(self, path: str = "") -> int:
        """The row in `contents.members` of the file at `path` below this one."""
        node = self._node(path)
        return node if isinstance(node, int) else _MISSING

    def _node(self, path: str = "") -> Tree | int | None:
        node: Any = self.contents.tree
        for part in (*self.parts, *_parts_of(path)):
            if not isinstance(node, dict):
                return None
            node = node.get(part)
        return node


def _unpack(file: "ArchiveFile", members: np.ndarray, numbers: np.ndarray, data: bytes, row: int, column: int) -> bytes:
    if numbers[row, column] == _MISSING:
        raise BadImage("the archive has no such file")
    return file.unpack(data, Member(*members[numbers[row, column]].tolist()))


def _parts_of(path: str) -> list[str]:
    """A `..` stays a name. It leads nowhere, and the folder's rules pass over it as they do over any hidden folder."""
    return [part for part in path.split("/") if part not in ("", ".")]


def _make_folder(tree: Tree, path: str, archive: Path) -> Tree:
    parts = _parts_of(path)
    if len(parts) > MAX_DEPTH:
        raise unusable(archive, f"its folders nest more than {MAX_DEPTH} deep, the limit")
    for part in parts:
        tree = tree.setdefault(part, {})
        if not isinstance(tree, dict):
            raise unusable(archive, f"{path[:200]} is both a file and a folder")
    return tree
