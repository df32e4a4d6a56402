"""All that one split's Parquet files say, apart from their images: counts, keys and labels.

Only the footers and the small columns are read. From a server that is a few kilobytes for each row group, and the
node's cache keeps them.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from dtrain.config import DataConfig
from dtrain.config.redaction import redact
from dtrain.data.index.parquet import cells
from dtrain.data.index.parquet.footer import (
    DAMAGE,
    byte_span,
    chunks_of,
    class_names,
    is_verbatim,
    read_footer,
    unusable,
)
from dtrain.data.index.parquet.partial_file import PartialFile
from dtrain.data.index.parquet.rows import Part, Rows
from dtrain.data.index.shards.index import Shard
from dtrain.data.index.strings import Strings
from dtrain.data.sources.base import Source
from dtrain.data.store import locations
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import log
from dtrain.runtime.progress import track

_THREADS = 8


@dataclass(frozen=True)
class Listing:
    """Some Parquet files' samples.

    Attributes:
        counts: The number of rows in each file.
        image_columns: The paths of the images' bytes. There are none in a table of paths.
        unpacked: The numbers of the files that cannot be read in place.
        keys: Each row's key.
        label_column: The label's column, if a flag, the stored classes or its title tell.
        sources: The labelled rows, as a manifest's sources. Where the files hold the images, a sample's "path" in
            these is the number of its row, counted through all the files. It is empty if no row has a label.
    """

    counts: list[int]
    image_columns: list[str]
    unpacked: list[int]
    keys: Strings
    label_column: str | None
    sources: dict[str, Source]


@dataclass(frozen=True)
class _File(Part):
    is_verbatim: bool


def list_samples(
    shards: Sequence[Shard], name: str, config: DataConfig, labelled: bool, by_split: bool, training_label: str | None
) -> Listing:
    """Read the files' footers and small columns. The last three arguments are as for `Rows.as_sources`."""
    first_file = PartialFile(shards[0], config)
    first = read_footer(first_file, shards[0].location)
    first_file.keep()
    images = cells.image_columns(first, name, config)
    if not images and (len(shards) > 1 or locations.is_remote(shards[0].location)):
        if config.image_field:
            raise UserError(
                f"--image-field {' '.join(config.image_field)}: {name} has no such column that holds images. Its "
                f"columns are {abbreviate(first.schema_arrow.names, 20)}."
            )
        raise UserError(f"{name} has no column that holds images. A table of paths must be one file, on a disk.")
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
    unread = [field.name for field in cells.data_fields(first.schema_arrow) if field.name not in titles]
    if unread:
        log.info(f"{name}: left out the columns {abbreviate(map(repr, unread))}, which are large or nested.")

    rows = Rows(files, titles, list(images), classes)
    return Listing(
        counts=[file.columns.num_rows for file in files],
        image_columns=list(images.values()),
        unpacked=[number for number, file in enumerate(files) if not file.is_verbatim],
        keys=_keys(files, next((title for title in images if title in wanted), None)),
        label_column=rows.label_column(name, config) if labelled else None,
        sources=rows.as_sources(name, Path(shards[0].location).parent, config, labelled, by_split, training_label),
    )


def _read_file(
    shard: Shard, wanted: list[str], images: list[str], classes: dict[str, list[str]], config: DataConfig
) -> _File:
    partial = PartialFile(shard, config)
    file = read_footer(partial, shard.location)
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
