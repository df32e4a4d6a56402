"""Image files in an archive as a source."""

from collections.abc import Sequence

import numpy as np

from dtrain.data.sources.archive.members import Member
from dtrain.data.sources.archive.path import AnyPath, ArchivePath
from dtrain.data.sources.base import Sample
from dtrain.data.sources.image_files import ImageFiles
from dtrain.data.sources.strings import Strings
from dtrain.errors import BadImage
from dtrain.runtime.seeding import digest

_MISSING = -1  # in place of the number of a member that a manifest names and the archive lacks


def image_files(
    root: str | AnyPath, paths: Sequence[Strings], labels: np.ndarray, classes: Sequence[str] | None
) -> ImageFiles:
    """The source of image files under `root`, on a disk or in an archive. The arguments are those of `ImageFiles`."""
    if isinstance(root, ArchivePath):
        return ArchivedImages(root, paths, labels, classes)
    return ImageFiles(str(root), paths, labels, classes)


def unlabelled_files(root: AnyPath, paths: Strings) -> ImageFiles:
    """Images to predict on. Each has the label 0, which nothing reads."""
    return image_files(root, [paths], labels=np.zeros(len(paths), np.int64), classes=None)


class ArchivedImages(ImageFiles):
    """`ImageFiles` whose root is in an archive. They have the keys and the fingerprint that they would have unpacked.

    It keeps only flat arrays, and not the archive's tree, so that forked workers share its memory.
    """

    def __init__(
        self, root: ArchivePath, paths: Sequence[Strings], labels: np.ndarray, classes: Sequence[str] | None
    ) -> None:
        super().__init__(str(root), paths, labels, classes)
        self._file = root.contents.file
        self._members = root.contents.members
        self._numbers = np.array([[_number(root, path) for path in column] for column in paths], np.int64).T

    def read(self, index: int) -> Sample:
        numbers = self._numbers[index].tolist()
        if _MISSING in numbers:
            raise BadImage("the archive has no such file")
        images = tuple(self._file.read(Member(*self._members[number].tolist())) for number in numbers)
        return images, self.labels[index]

    def stamp(self) -> str:
        return digest(self._file.stamp, self._root, self.fingerprint)


def _number(root: ArchivePath, path: str) -> int:
    number = root.member_number(path)
    return _MISSING if number is None else number
