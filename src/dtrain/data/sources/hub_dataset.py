"""A `datasets.Dataset` from Python, whose images are taken as the files that they are.

The library would decode each image whole, through Pillow. dtrain's own decoder needs only the crop, and the labels come
from their column without touching an image. They are chosen as those of a Parquet file are.
"""

import os
from contextlib import suppress
from functools import cached_property
from typing import Any

import datasets
import numpy as np

from dtrain.config import DataConfig
from dtrain.data.index.labels.cells import title_key
from dtrain.data.index.labels.columns import NoLabels
from dtrain.data.index.labels.rows import label_rows
from dtrain.data.index.labels.sheet import Sheet
from dtrain.data.index.parquet import cells
from dtrain.data.index.parquet.footer import class_names
from dtrain.data.index.spelling import nfc
from dtrain.data.index.table import Strings
from dtrain.data.sources.base import WHOLE, Sample, Source
from dtrain.data.sources.labelled_rows import LabelledRows
from dtrain.data.store.block_facts import BlockFacts
from dtrain.data.store.reader import read_file
from dtrain.data.store.table_cache import TableCache
from dtrain.distributed.world import World
from dtrain.errors import BadImage, UserError, abbreviate
from dtrain.runtime.logs import track
from dtrain.runtime.seeding import digest

_ROWS_AT_ONCE = 1000
_ROWS_OF_A_BLOCK = 5000  # which one rank reads for their facts


def holds_image_files(dataset: Any) -> bool:
    """Whether the dataset has an `Image` column, and no transform of the user's that must see its images decoded."""
    return dataset.format["type"] != "custom" and bool(_image_columns(dataset))


def open_hub_dataset(
    dataset: Any, name: str, config: DataConfig, labelled: bool, by_split: bool, train: Source | None
) -> dict[str, Source]:
    """The rows by the split that a column gives them, or as `WHOLE`; or {} if labels are wanted and no row has one.

    `labelled` and `by_split` are as for `label_rows`. `train` is the training split, if `dataset` is another split
    of the same data.
    """
    if not len(dataset):
        raise UserError(f"{name} holds no samples.")
    images = cells.choose_images(_image_columns(dataset), name, config)
    if not images:
        present = abbreviate(_image_columns(dataset))
        raise UserError(f"--image-field: the columns of {name} that hold images are {present}.")
    as_arrow = dataset.with_format("arrow")
    others = _small_columns(as_arrow, config)
    titles = [title for title in dataset.column_names if title in images or title in others]
    columns = [cells.cells_of(as_arrow.select_columns([t])[:].column(0)) if t in others else [] for t in titles]
    classes = {title: names for title, names in class_names(dataset.features.arrow_schema).items() if title in titles}
    sheet = Sheet(name, titles, columns, len(dataset), "row {}".format, classes)
    unused = train.unused if isinstance(train, LabelledRows) else ()
    positions = [titles.index(title) for title in images]
    try:
        rows = label_rows(sheet, positions, config, labelled=labelled, by_split=by_split, not_labels=unused)
    except NoLabels:
        return {}
    source = _Images(name, as_arrow.select_columns(images), TableCache(config.cache_dir))
    keys = _keys(source.columns)
    return {
        split: LabelledRows(name if split == WHOLE else f"{name} ({split})", source, part, keys, images, rows.unused)
        for split, part in rows.splits.items()
    }


class _Images(Source):
    """A dataset's `columns` of images, which are formatted as Arrow."""

    def __init__(self, name: str, columns: Any, cache: TableCache) -> None:
        self.name = name
        self.labels = np.zeros(len(columns), np.int8)
        self.columns = columns
        self._shared_stamp: str | None = None
        starts = [*range(0, len(columns), _ROWS_OF_A_BLOCK), len(columns)]
        self._facts = BlockFacts(self, starts, columns.num_columns, cache, lambda block: (self._shared_stamp, block))

    def read(self, index: int) -> Sample:
        return tuple(_file_bytes(column[0].as_py()) for column in self.columns[index].columns), 0

    def describe(self, index: int) -> str:
        return f"row {index} of {self.name}"

    @cached_property
    def fingerprint(self) -> str:
        return digest(len(self), *self.columns.column_names)

    def facts(self, world: World, rows: np.ndarray | None = None) -> np.ndarray:
        if self._shared_stamp is None:
            self._shared_stamp = world.broadcast(self.stamp() if world.rank == 0 else "")
        return self._facts.find(world, np.arange(len(self)) if rows is None else rows)

    def known_facts(self, rows: np.ndarray) -> np.ndarray | None:
        return self._facts.known(rows)

    def stamp(self) -> str:
        """The library's own fingerprint covers what is in its tables, but not the files that they only name."""
        paths = [file["filename"] for file in self.columns.cache_files]
        for column in range(self.columns.num_columns):
            paths += [path for path in _paths(self.columns, column) if path]
        versions = np.zeros((len(paths), 3), np.int64)
        for number, path in enumerate(track(paths, len(paths), f"Checking {self.name}")):
            with suppress(OSError, ValueError):  # a missing file is reported when it is read
                status = os.stat(path)
                versions[number] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return digest(self.columns._fingerprint, versions)


def _image_columns(dataset: Any) -> list[str]:
    return [title for title, feature in dataset.features.items() if isinstance(feature, datasets.Image)]


def _small_columns(dataset: Any, config: DataConfig) -> list[str]:
    """The columns that may hold a label, a split or a group."""
    named = cells.named_columns(config)
    first_rows = dataset[:_ROWS_AT_ONCE]
    most_bytes = cells.MOST_BYTES_A_ROW * len(first_rows)
    return [
        field.name
        for field in cells.data_fields(first_rows.schema)
        if cells.has_cells(field.type)
        and (first_rows[field.name].nbytes <= most_bytes or title_key(field.name) in named)
    ]


def _paths(images: Any, column: int) -> list[str | None]:
    """The path that is stored with each image of a column, if there is one."""
    paths = []
    for batch in track(images.iter(_ROWS_AT_ONCE), None, "Listing the images"):
        values = batch.column(column)
        paths += values.flatten()[values.type.get_field_index("path")].to_pylist()
    return paths


def _keys(images: Any) -> Strings:
    """The images' paths from the folder that they share, if each has one of its own; otherwise the rows' numbers."""
    paths = [path for path in _paths(images, 0) if path and "\0" not in path]
    if len(set(paths)) < len(images):
        return Strings.of(map(str, range(len(images))))
    shared = os.path.commonprefix(paths).rpartition("/")[0]  # noqa: RUF071 - commonpath refuses some mixtures
    return Strings.of(nfc(path[len(shared) :].lstrip("/")) for path in paths)


def _file_bytes(image: dict[str, Any] | None) -> bytes:
    """The library keeps a file's bytes, or only its path."""
    if image and image["bytes"] is not None:
        return image["bytes"]
    if image and image["path"]:
        return read_file(image["path"])
    raise BadImage("its row has no image")
