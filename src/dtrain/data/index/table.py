"""The sample table: what every format is turned into.

An *indexer* is a function from what the user typed to a `Table` for each split. It says where each image's bytes are
and what its label is, and reads no image. `store/reader.py` reads the images of any table, and `store/first_pass.py`
adds the columns that only reading can give: each image's digest, size and range of values.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dtrain.config.labels import LabelForm
from dtrain.data.index.any_path import AnyPath
from dtrain.data.index.categories import Categories
from dtrain.data.transforms.decode import Stored

# Where one image is: `size` bytes from `offset` on, in the file `Table.containers[container]`.
PLACE = np.dtype([("container", "<i8"), ("offset", "<i8"), ("size", "<i8")])
WHOLE_FILE = -1  # the size of an image that is a file of its own

EXTENSIONS = (
    *("jpg", "jpeg", "jfif", "png", "webp", "tif", "tiff", "bmp", "gif", "ppm", "pgm", "avif", "npy"),
    *("heic", "heif"),  # decoding these takes pillow-heif
)
_ENDINGS = tuple(f".{extension}" for extension in EXTENSIONS)


class Strings:
    """Many strings, such as a million paths, in two flat arrays.

    Reading from a Python list changes its items' reference counts, so each forked worker would end up with its own
    copy of the list's memory. Reading from an array changes nothing.

    Args:
        text: uint8, each string in UTF-8 followed by a NUL. `Strings.of` builds it.
    """

    def __init__(self, text: np.ndarray) -> None:
        self.text = text
        self._ends = np.flatnonzero(text == 0)

    @classmethod
    def of(cls, strings: Iterable[str]) -> "Strings":
        """Pack `strings`, none of which may hold a NUL. File names that are not valid UTF-8 are kept exactly."""
        text = bytearray()
        for string in strings:
            text += string.encode(errors="surrogateescape") + b"\0"
        return cls(np.frombuffer(text, np.uint8))

    @classmethod
    def joined(cls, columns: Sequence["Strings"]) -> "Strings":
        """The strings of `columns`, one column after another."""
        if len(columns) == 1:
            return columns[0]
        return cls(np.concatenate([column.text for column in columns]))

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> str:
        start = self._ends[index - 1] + 1 if index else 0
        return self.text[start : self._ends[index]].tobytes().decode(errors="surrogateescape")

    def __iter__(self) -> Iterator[str]:
        return iter(self.text.tobytes().decode(errors="surrogateescape").split("\0")[:-1])


@dataclass(kw_only=True)
class Table:
    """The samples of one split, or of one shard. Columns are flat arrays, which forked workers share without copying.

    Attributes:
        name: What messages call these samples.
        keys: The samples' names, as outputs show them: a column for each image of a sample, so usually one. Samples
            that are known only by their numbers have none.
        root: The folder that the keys start from, if they are paths, and so do relative `containers`.
        containers: The files that hold the images.
        places: `PLACE` [samples, images of a sample].
        labels: A row for each sample. See `Source` for this and the next five.
        unpack: For a format that compresses or wraps its images. It gets the bytes of a place, and the place's row
            and column. It returns an image file's bytes or pixels, or raises `BadImage`.
        open_copy: For a container that has no random access. It gets the container's path, and returns a descriptor
            of the unpacked copy that the offsets refer to.
    """

    name: str
    keys: Sequence[Strings]
    root: str = ""
    containers: Strings
    places: np.ndarray

    labels: np.ndarray
    classes: Sequence[str] | None = None
    label_form: LabelForm | None = None
    lists_tags: bool = False
    groups: Categories | None = None
    folds: Categories | None = None

    unpack: Callable[[bytes, int, int], Stored] | None = None
    open_copy: Callable[[str], int] | None = None

    def __len__(self) -> int:
        return len(self.places)

    def key(self, row: int) -> str:
        return self.keys[0][row] if self.keys else str(row)

    def describe(self, row: int) -> str:
        """Where the user can find the sample, for messages."""
        if not self.root:
            return f"{self.key(row)} in {self.name}"
        return " + ".join(os.path.join(self.root, column[row]) for column in self.keys)


def places_in_one_file(offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """`Table.places` for images in the table's only container. Both arguments are [samples, images of a sample]."""
    places = np.zeros(offsets.shape, PLACE)
    places["offset"] = offsets
    places["size"] = sizes
    return places


def is_image_name(name: str) -> bool:
    """Whether `name` ends in one of `EXTENSIONS`, in any case."""
    return name.lower().endswith(_ENDINGS)


def is_heif_name(name: str) -> bool:
    """Whether `name` is that of a HEIC or HEIF photo."""
    return name.lower().endswith((".heic", ".heif"))


def image_files(
    root: str | AnyPath, paths: Sequence[Strings], labels: np.ndarray, classes: Sequence[str] | None
) -> Table:
    """The table of the files `paths` under `root`, which has a column for each image of a sample."""
    if not isinstance(root, str | Path):
        return root.table(paths, labels, classes)
    places = np.zeros((len(labels), len(paths)), PLACE)
    places["container"] = np.arange(places.size).reshape(len(paths), len(labels)).T
    places["size"] = WHOLE_FILE
    return Table(
        name=str(root),
        keys=paths,
        root=os.path.abspath(root),
        containers=Strings.joined(paths),
        places=places,
        labels=labels,
        classes=classes,
    )


def unlabelled_files(root: AnyPath, paths: Strings) -> Table:
    """Images to predict on. Each has the label 0, which nothing reads."""
    return image_files(root, [paths], labels=np.zeros(len(paths), np.int64), classes=None)
