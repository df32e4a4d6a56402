"""All that one split's Parquet files say, apart from their images.

Only the footers and the small columns are read. From a server that is a few kilobytes for each row group, and the
table cache keeps them.
"""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dtrain.config import DataConfig
from dtrain.data.index.parquet import cells
from dtrain.data.index.parquet.footer import FileView, class_names, read_footer, reading
from dtrain.data.store import transfer
from dtrain.data.store.shard import Shard
from dtrain.data.store.table_cache import TableCache
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import track

_THREADS = 32  # each waits for one small range at a time
_LEAST_BYTES_FETCHED = 4096  # so that a row group's small columns, which are neighbours, take one request


class Layout(NamedTuple):
    """The columns of some Parquet files, by their titles.

    Attributes:
        titles: Those that are used, in the files' order.
        images: Those that hold the images, each with the path of its bytes. There are none in a table of paths.
        small: Those that are read at the start, each with its path. Of an image column, that is the files' names.
        classes: The names of the classes, for each column that holds class numbers.
    """

    titles: list[str]
    images: dict[str, str]
    small: dict[str, str]
    classes: dict[str, list[str]]


class Listing(NamedTuple):
    """Some Parquet files' `layout`, and for each file its number of rows and its small columns."""

    layout: Layout
    counts: list[int]
    columns: list[pa.Table]


def list_files(shards: Sequence[Shard], name: str, config: DataConfig) -> Listing:
    """Read the measured `shards`, which messages call `name`, unless the table cache has them."""
    cache = TableCache(config.cache_dir)
    flags = (config.image_field, sorted(cells.named_columns(config)))
    entry_name = ("parquet", *flags, *(shard.cache_key for shard in shards))
    kept = cache.load(entry_name)
    if kept:
        layout, counts = json.loads(kept["notes"].item())
        columns = [pa.ipc.open_stream(kept[str(number)].tobytes()).read_all() for number in range(len(shards))]
        return Listing(Layout(*layout), counts, columns)

    with reading(shards[0].location):
        first = _open(shards[0], config)
        layout = _choose_columns(first, shards, name, config)

    def read(shard: Shard) -> tuple[int, pa.Table]:
        with reading(shard.location):
            file = first if shard is shards[0] else _open(shard, config)
            return file.metadata.num_rows, _read_columns(file, shard, layout)

    with ThreadPoolExecutor(_THREADS) as pool:
        files = list(track(pool.map(read, shards), len(shards), "Reading the Parquet files' labels"))
    listing = Listing(layout, [count for count, _ in files], [columns for _, columns in files])
    arrays = {str(number): _as_bytes(columns) for number, columns in enumerate(listing.columns)}
    cache.save(entry_name, {"notes": json.dumps([layout, listing.counts]), **arrays})
    return listing


def _open(shard: Shard, config: DataConfig) -> pq.ParquetFile:
    """The file, of which only the parts that are read are fetched."""
    if shard.size is None:
        raise UserError(f"The server of {shard.name} does not give its size. Download the files first.")
    size = shard.size
    ranges = transfer.Ranges(shard.location, config.fetch_timeout, shard.version if shard.is_remote else "")
    part_start, part = 0, b""

    def read_at(start: int, count: int) -> bytes:
        nonlocal part_start, part
        if start < part_start or start + count > part_start + len(part):
            part_start, part = start, ranges.read(start, min(max(count, _LEAST_BYTES_FETCHED), size - start))
        return part[start - part_start :][:count]

    return read_footer(FileView(size, read_at), shard.location)


def _choose_columns(first: pq.ParquetFile, shards: Sequence[Shard], name: str, config: DataConfig) -> Layout:
    schema = first.schema_arrow
    images = cells.image_columns(first, name, config)
    if not images and (len(shards) > 1 or shards[0].is_remote):
        raise UserError(
            f"{name} has no column that holds images, or none that --image-field names, among "
            f"{abbreviate(schema.names, 20)}. A table of paths must be one file, on a disk."
        )
    small = {title: title for title in cells.other_columns(first, config)}
    for title, path in cells.path_columns(schema).items():
        if not images or title == next(iter(images)):
            small[title] = path
    titles = [title for title in schema.names if title in small or title in images]
    return Layout(titles, images, small, class_names(schema))


def _read_columns(file: pq.ParquetFile, shard: Shard, layout: Layout) -> pa.Table:
    present = tuple(f"{file.schema.column(number).path}." for number in range(len(file.schema)))
    for path in (*layout.images.values(), *layout.small.values()):
        if not any(leaf.startswith(f"{path}.") for leaf in present):
            raise UserError(f"{shard.name} lacks the column {path!r}, which the first file has.")
    if class_names(file.schema_arrow) != layout.classes:
        raise UserError(f"{shard.name} has other classes than the first file. Write the files together.")

    paths = list(layout.small.values())
    # Row group by row group, since that is the order in which the columns' parts lie.
    groups = [file.read_row_group(group, paths, use_threads=False) for group in range(file.num_row_groups)]
    columns = pa.concat_tables(groups) if groups else file.read(paths, use_threads=False)
    columns.validate(full=True)
    if paths and columns.num_rows != file.metadata.num_rows:
        raise ValueError("its columns are not as long as its footer says")
    return columns


def _as_bytes(columns: pa.Table) -> np.ndarray:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, columns.schema) as writer:
        writer.write_table(columns)
    return np.frombuffer(sink.getvalue(), np.uint8)
