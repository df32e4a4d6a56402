"""All that one split's Parquet files say, apart from their images: counts, keys and labels.

Only the footers and the small columns are read. From a server that is a few kilobytes for each row group, and the
node's cache keeps them.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pyarrow as pa

from dtrain.config import DataConfig
from dtrain.config.own_code import as_tuple
from dtrain.config.redaction import redact
from dtrain.data.sources import manifest
from dtrain.data.sources.base import Source
from dtrain.data.sources.class_list import class_list_of
from dtrain.data.sources.manifest.table import LABEL_TITLES, Row, Table, column_key
from dtrain.data.sources.parquet import cells
from dtrain.data.sources.parquet.footer import (
    DAMAGE,
    byte_span,
    chunks_of,
    class_names,
    is_verbatim,
    open_parquet,
    unusable,
)
from dtrain.data.sources.parquet.partial_file import PartialFile
from dtrain.data.sources.shards import locations
from dtrain.data.sources.shards.index import Shard
from dtrain.data.sources.strings import Strings
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import log, track

_THREADS = 8
_UNLABELLED = ("", "-1")  # the hub marks a sample without a label by -1


@dataclass(frozen=True)
class Listing:
    """Some Parquet files' samples.

    Attributes:
        counts: The number of rows in each file.
        image_columns: The paths of the images' bytes. There are none in a table of paths.
        unpacked: The numbers of the files that cannot be read in place.
        keys: Each row's key.
        sources: The labelled rows, as a manifest's sources. Where the files hold the images, a sample's "path" in
            these is the number of its row, counted through all the files. It is empty if no row has a label.
    """

    counts: list[int]
    image_columns: list[str]
    unpacked: list[int]
    keys: Strings
    sources: dict[str, Source]


@dataclass(frozen=True)
class _File:
    name: str
    columns: pa.Table
    is_verbatim: bool


def list_samples(shards: Sequence[Shard], name: str, config: DataConfig, labelled: bool, by_split: bool) -> Listing:
    """Read the files' footers and small columns. The last two arguments are as for `open_manifest`."""
    first_file = PartialFile(shards[0], config)
    first = open_parquet(first_file, shards[0].location)
    first_file.keep()
    images = cells.image_columns(first, name, config)
    paths = cells.path_columns(first.schema_arrow)
    # Of an image column, only the files' names are read here.
    wanted = {title: title for title in cells.other_columns(first, config)}
    wanted |= {title: path for title, path in paths.items() if not images or title == next(iter(images))}
    classes = class_names(first.schema_arrow)

    def read(shard: Shard) -> _File:
        return _read_file(shard, list(wanted.values()), list(images.values()), classes, config)

    with ThreadPoolExecutor(_THREADS) as pool:
        files = list(track(pool.map(read, shards), len(shards), "Reading the Parquet files' labels"))
    titles = [title for title in first.schema_arrow.names if title in wanted or title in images]
    unread = [title for title in first.schema_arrow.names if title not in titles]
    if unread:
        log.info(f"{name}: left out the columns {abbreviate(map(repr, unread))}, which are large or nested.")

    rows = _Rows(files, titles, list(images), classes)
    if not images and (len(shards) > 1 or locations.is_remote(shards[0].location)):
        raise UserError(f"{name} has no column that holds images. A table of paths must be one file, on a disk.")
    return Listing(
        counts=[file.columns.num_rows for file in files],
        image_columns=list(images.values()),
        unpacked=[number for number, file in enumerate(files) if not file.is_verbatim],
        keys=_keys(files, next((title for title in images if title in wanted), None)),
        sources=rows.as_sources(name, shards[0].location, config, labelled, by_split),
    )


def _read_file(
    shard: Shard, wanted: list[str], images: list[str], classes: dict[str, list[str]], config: DataConfig
) -> _File:
    partial = PartialFile(shard, config)
    file = open_parquet(partial, shard.location)
    groups = range(file.metadata.num_row_groups)
    present = tuple(f"{file.schema.column(number).path}." for number in range(len(file.schema)))
    for path in (*images, *wanted):
        if not any(leaf.startswith(f"{path}.") for leaf in present):
            raise UserError(redact(f"{shard.location} lacks the column {path!r}, which the first file has."))
    if class_names(file.schema_arrow) != classes:
        raise UserError(redact(f"{shard.location} has other classes than the first file. Write the files together."))

    try:
        partial.prefetch(map(byte_span, chunks_of(file.metadata, wanted, groups)))
        columns = file.read(wanted, use_threads=False)
        columns.validate(full=True)
    except DAMAGE as error:
        raise partial.failure or unusable(shard.location, error) from None
    if columns.num_rows != file.metadata.num_rows:
        raise unusable(shard.location, "its columns are not as long as its footer says")
    partial.keep()
    in_place = not locations.is_remote(shard.location) and all(
        map(is_verbatim, chunks_of(file.metadata, images, groups))
    )
    return _File(locations.name_of(shard.location), columns, in_place)


def _keys(files: list[_File], image_column: str | None) -> Strings:
    """The images' file names, if each row has one of its own; otherwise the Parquet file's name and the row."""
    if image_column:
        names = [name for file in files for name in cells.cells_of(file.columns[image_column])]
        if len(set(names)) == len(names) and all(name and "\0" not in name for name in names):
            return Strings.of(names)
    return Strings.of(f"{file.name}:{row}" for file in files for row in range(file.columns.num_rows))


class _Rows:
    """The files' rows as a manifest's.

    Args:
        files: The columns that were read of each file.
        titles: The columns to show, in order.
        images: Those of them that hold the images.
        classes: The names of the classes, for each column that holds class numbers.
    """

    def __init__(self, files: list[_File], titles: list[str], images: list[str], classes: dict[str, list[str]]) -> None:
        self._files = files
        self._titles = titles
        self._images = images
        self._classes = {title: names for title, names in classes.items() if title in titles}

    def as_sources(
        self, name: str, location: str, config: DataConfig, labelled: bool, by_split: bool
    ) -> dict[str, Source]:
        """A source for each split that a column gives, or one for all rows; or none if no row has a label."""
        label = self._likely_label(name, config) if labelled else None
        is_list = label is not None and pa.types.is_nested(self._files[0].columns[label].type)
        if is_list and label in self._classes and not config.label_form:
            config = replace(config, label_form="tags")
        # Class numbers stay numbers here, since a manifest's rules would question names such as "7" and "null".
        numbered = label if label in self._classes and not is_list and config.label_form in (None, "class") else None
        if labelled and self._has_no_labels(label, config):
            return {}

        table = Table(
            header=self._titles,
            rows=self._rows(name, numbered),
            embedded=[self._titles.index(title) for title in self._images],
            declared_label=self._titles.index(label) if label in self._classes else None,
        )
        sources = manifest.open_table(table, name, location, config, labelled=labelled, by_split=by_split)
        if numbered:
            for source in sources.values():
                source.classes = _names_unless_replaced(self._classes[numbered], config)
        return sources

    def _likely_label(self, name: str, config: DataConfig) -> str | None:
        """The one column of the label, as far as a flag, the stored features or its title tell."""
        others = [title for title in self._titles if title not in self._images]
        named = as_tuple(config.label_field)
        if len(named) > 1:
            return None
        if named:
            if named[0] in others:
                return named[0]
            return next((title for title in others if column_key(title) == column_key(named[0])), None)
        flags = {column_key(flag) for flag in (config.split_field, config.group_field, config.fold_field) if flag}
        declared = [title for title in self._classes if column_key(title) not in flags]
        titled = [title for key in LABEL_TITLES for title in others if column_key(title) == key]
        if titled:
            return next((title for title in titled if title in declared), titled[0])
        if len(declared) > 1:
            raise UserError(
                f"{name} has several columns of classes: {abbreviate(declared)}. Choose with --label-field."
            )
        return declared[0] if declared else None

    def _has_no_labels(self, label: str | None, config: DataConfig) -> bool:
        if label is None:
            return self._titles == self._images
        unlabelled = _UNLABELLED if config.label_form != "numbers" else ("",)
        return all(cell in unlabelled for file in self._files for cell in cells.cells_of(file.columns[label]))

    def _rows(self, name: str, numbered: str | None) -> Iterator[Row]:
        first_row = 0
        unlabelled = 0
        for file in self._files:
            count = file.columns.num_rows
            columns = [self._cells(file, title, first_row, numbered) for title in self._titles]
            labels = columns[self._titles.index(numbered)] if numbered else None
            for row, row_cells in enumerate(zip(*columns, strict=True)):
                if labels and labels[row] in _UNLABELLED:
                    unlabelled += 1
                else:
                    yield f"row {row} of {file.name}", list(row_cells)
            first_row += count
        if unlabelled:
            log.warning(f"{name}: left out {unlabelled:,} of its {first_row:,} rows, which have no label.")

    def _cells(self, file: _File, title: str, first_row: int, numbered: str | None) -> list[str]:
        if title in self._images:
            return [str(row) for row in range(first_row, first_row + file.columns.num_rows)]
        return cells.cells_of(file.columns[title], None if title == numbered else self._classes.get(title))


def _names_unless_replaced(names: list[str], config: DataConfig) -> list[str] | None:
    """`--classes` renames the classes if it has as many others, as WordNet's ids are to ImageNet's words."""
    listed = class_list_of(config)
    if listed and len(listed.names) == len(names) and set(names).isdisjoint(listed.names):
        return None
    return names
