"""The table of image files under a root, which may be in an archive."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from dtrain.data.index.archive import zip_format
from dtrain.data.index.archive.members import IN_TAR, Member
from dtrain.data.index.archive.path import AnyPath, ArchivePath
from dtrain.data.index.strings import Strings
from dtrain.data.index.table import Table, places_in_one_file, table_of_files
from dtrain.errors import BadImage

_MISSING = -1  # in place of the number of a member that a manifest names and the archive lacks


def image_files(
    root: str | AnyPath, paths: Sequence[Strings], labels: np.ndarray, classes: Sequence[str] | None
) -> Table:
    """`table_of_files`, for a `root` on a disk or in an archive. The keys are the same either way."""
    if not isinstance(root, ArchivePath):
        return table_of_files(str(root), paths, labels, classes)
    file, members = root.contents.file, root.contents.members
    numbers = np.array([[_number(root, path) for path in column] for column in paths], np.int64).T
    offsets, sizes = members[:, 0], members[:, 1]
    if file.is_zip:
        sizes = zip_format.record_sizes(offsets, members[:, 2], file.size)
    return Table(
        name=str(root),
        keys=paths,
        containers=Strings.of([str(file.path.absolute())]),
        places=places_in_one_file(offsets[numbers], np.where(numbers == _MISSING, 0, sizes[numbers])),
        labels=labels,
        classes=classes,
        unpack=partial(_unpack, members, numbers),
        open_copy=file.open_copy if file.is_compressed else None,
    )


def unlabelled_files(root: AnyPath, paths: Strings) -> Table:
    """Images to predict on. Each has the label 0, which nothing reads."""
    return image_files(root, [paths], labels=np.zeros(len(paths), np.int64), classes=None)


def _unpack(members: np.ndarray, numbers: np.ndarray, data: bytes, row: int, column: int) -> bytes:
    if numbers[row, column] == _MISSING:
        raise BadImage("the archive has no such file")
    member = Member(*members[numbers[row, column]].tolist())
    return data if member.method == IN_TAR else zip_format.unpack(data, member)


def _number(root: ArchivePath, path: str) -> int:
    number = root.member_number(path)
    return _MISSING if number is None else number
