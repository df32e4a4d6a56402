"""The sample table: what every format is turned into.

An *indexer* is a function from what the user typed to a `Table` for each split. It says where each image's bytes are
and what its label is, and reads no image. `store/reader.py` reads the images of any table, and `store/facts.py` adds
the columns that only reading can give: each image's digest, size and range of values.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dtrain.config.labels import LabelForm
from dtrain.data.index.categories import Categories
from dtrain.data.index.strings import Strings
from dtrain.data.transforms.decode import Stored

# Where one image is: `size` bytes from `offset` on, in the file `Table.containers[container]`.
PLACE = np.dtype([("container", "<i8"), ("offset", "<i8"), ("size", "<i8")])
WHOLE_FILE = -1  # the size of an image that is a file of its own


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
