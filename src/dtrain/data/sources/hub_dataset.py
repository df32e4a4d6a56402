"""A `datasets.Dataset` from Python, whose images are taken as the files that they are.

The library would decode each image whole, through Pillow. dtrain's own decoder needs only the crop, and the labels come
from their column without touching an image. They are chosen as those of a Parquet file are.
"""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from dtrain.config import DataConfig
from dtrain.data.index.manifest.table import column_key
from dtrain.data.index.parquet import cells
from dtrain.data.index.parquet.footer import class_names
from dtrain.data.index.parquet.rows import Part, Rows
from dtrain.data.index.spelling import nfc
from dtrain.data.index.strings import Strings
from dtrain.data.sources.base import Sample, Source
from dtrain.data.sources.view import View
from dtrain.data.store.reader import read_file
from dtrain.errors import BadImage, UserError, abbreviate
from dtrain.runtime.logs import log
from dtrain.runtime.progress import note_progress
from dtrain.runtime.seeding import digest

_ROWS_AT_ONCE = 1000
_SAMPLES_DIGESTED = 16


def holds_image_files(dataset: Any) -> bool:
    """Whether the dataset has an `Image` column, and no transform of the user's that must see its images decoded."""
    return dataset.format["type"] != "custom" and bool(_image_columns(dataset))


def open_hub_dataset(
    dataset: Any, name: str, config: DataConfig, labelled: bool, by_split: bool, train: Source | None
) -> dict[str, Source]:
    """The rows by the split that a column gives them, or as `WHOLE`; or {} if labels are wanted and no row has one.

    `labelled` and `by_split` are as for `open_manifest`. `train` is the training split, if `dataset` is another split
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
    unread = [field.name for field in cells.data_fields(dataset.features.arrow_schema) if field.name not in titles]
    if unread:
        log.info(f"{name}: left out the columns {abbreviate(map(repr, unread))}, which are large or nested.")

    table = pa.table({images[0]: pa.nulls(len(dataset))})  # it has the right length, even with no other column
    for title in others:
        table = table.append_column(title, as_arrow.select_columns([title])[:].column(0))
    rows = Rows([Part(name, table)], titles, images, class_names(dataset.features.arrow_schema))
    training_label = train.label_column if isinstance(train, HubDataset) else None
    sources = rows.as_sources(name, Path(), config, labelled, by_split, training_label)
    label_column = rows.label_column(name, config) if labelled else None
    image_columns = as_arrow.select_columns(images)
    keys = _keys(image_columns)
    return {split: HubDataset(source, image_columns, keys, label_column) for split, source in sources.items()}


class HubDataset(View):
    """Rows of a `datasets.Dataset`.

    Args:
        rows: The labels. Each sample's key there is the number of its row.
        images: The dataset's columns of images, formatted as Arrow.
        keys: Each row's key.
        label_column: The label's column, if a flag, the stored classes or its title tell.
    """

    def __init__(self, rows: Source, images: Any, keys: Strings, label_column: str | None) -> None:
        super().__init__(rows)
        self.label_column = label_column
        self._images = images
        self._keys = keys
        self._rows = np.array([int(rows.key(index)) for index in range(len(rows))], np.int64)

    def read(self, index: int) -> Sample:
        row = self._images[int(self._rows[index])]
        return tuple(_file_bytes(column[0].as_py()) for column in row.columns), self.labels[index]

    def key(self, index: int) -> str:
        return self._keys[int(self._rows[index])]

    def describe(self, index: int) -> str:
        return f"{self.key(index)} (row {self._rows[index]} of {self.name})"

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._base.fingerprint, self._keys.text, *self._images.column_names)

    def version(self) -> str:
        """Tells two folds apart whose images have no names, and whose labels are alike."""
        images: list[Any] = []
        for index in np.linspace(0, len(self) - 1, _SAMPLES_DIGESTED).astype(np.int64).tolist():
            with suppress(BadImage):
                images += self.read(index)[0]
        return digest(*images)

    def stamp(self) -> str:
        """The library's own fingerprint covers what is in its tables, but not the files that they only name."""
        paths = [file["filename"] for file in self._images.cache_files]
        for column in range(self._images.num_columns):
            paths += [path for path in _paths(self._images, column) if path]
        versions = np.zeros((len(paths), 2), np.int64)
        for number, path in enumerate(paths):
            note_progress()
            with suppress(OSError):  # a missing file is reported when it is read
                status = os.stat(path)
                versions[number] = status.st_size, status.st_mtime_ns
        return digest(self._images._fingerprint, self.fingerprint, versions)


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
        and (first_rows[field.name].nbytes <= most_bytes or column_key(field.name) in named)
    ]


def _paths(images: Any, column: int) -> list[str | None]:
    """The path that is stored with each image of a column, if there is one."""
    paths = []
    for batch in images.iter(_ROWS_AT_ONCE):
        note_progress()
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
