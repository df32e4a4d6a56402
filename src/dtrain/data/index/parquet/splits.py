"""Each split's Parquet files as sources. The rules for labels read their small columns, as they do a manifest's."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from dtrain.data.index import manifest
from dtrain.data.index.formats import Request
from dtrain.data.index.labels.cells import Cell, as_text
from dtrain.data.index.labels.columns import NoLabels
from dtrain.data.index.labels.rows import label_rows
from dtrain.data.index.labels.sheet import Sheet
from dtrain.data.index.parquet.cells import cells_of
from dtrain.data.index.parquet.images import parquet_format
from dtrain.data.index.parquet.listing import Listing, list_files
from dtrain.data.index.table import Strings, Table
from dtrain.data.sources.base import WHOLE, Source
from dtrain.data.sources.labelled_rows import LabelledRows
from dtrain.data.store import locations
from dtrain.data.store.measuring import measure_shards
from dtrain.data.store.shard import Shard
from dtrain.data.store.sharded_source import ShardedSource
from dtrain.errors import UserError
from dtrain.runtime.logs import log


def open_splits(files: dict[str, list[Shard]], shown: str, request: Request) -> dict[str, Table | Source]:
    """Every rank must call this, with the `files` of each split. `shown` is what messages call them all."""
    if request.split in files:
        files = {request.split: files[request.split]}
    splits: dict[str, Table | Source] = {}
    for files_split, shards in files.items():  # train comes first
        name = shown if files_split == WHOLE else f"{shown} ({files_split})"
        train = splits.get("train")
        try:
            opened = _open_files(shards, name, request, train.unused if isinstance(train, LabelledRows) else ())
        except NoLabels:
            if files_split == "train" or len(files) == 1:
                raise
            log.info(f"Left out {name}, which has no labels. `dtrain predict --split {files_split}` takes it.")
            continue
        for rows_split, samples in opened.items():
            split = files_split if rows_split == WHOLE else rows_split
            if splits.setdefault(split, samples) is not samples:
                raise UserError(
                    f"{shown}: the files' names and a column both give a {split} set. Give --split-field ignore, or "
                    "name one split's files with a pattern."
                )
    if not splits:
        raise UserError(f"{shown} has no labels. If a column holds them, name it with --label-field.")
    return splits


def _open_files(shards: list[Shard], name: str, request: Request, unused: Collection[str]) -> dict[str, Table | Source]:
    """The files' rows, by the split that a column gives them or as `WHOLE`. `unused` is as for `label_rows`."""
    config, world = request.config, request.world
    shards = measure_shards(shards, name, config.fetch_timeout, world)
    listing = world.broadcast(list_files(shards, name, config) if world.rank == 0 else None)
    assert listing is not None
    layout = listing.layout
    file_names = [locations.name_of(shard.location) for shard in shards]
    sheet = _sheet(name, file_names, listing)
    if not layout.images:
        folder = Path(shards[0].location).parent
        return dict(manifest.tables_of(sheet, folder, config, labelled=request.labelled, by_split=request.by_split))

    positions = [layout.titles.index(title) for title in layout.images]
    rows = label_rows(sheet, positions, config, labelled=request.labelled, by_split=request.by_split, not_labels=unused)
    counted = [replace(shard, count=count) for shard, count in zip(shards, listing.counts, strict=True)]
    shard_format = parquet_format(layout.images)
    images = ShardedSource(name, counted, shard_format, config, world)
    keys = _keys(file_names, listing)
    identity = (*shard_format.settings, *zip(file_names, (shard.size for shard in shards), strict=True))
    return {
        split: LabelledRows(name if split == WHOLE else f"{name} ({split})", images, part, keys, identity, rows.unused)
        for split, part in rows.splits.items()
    }


def _sheet(name: str, file_names: Sequence[str], listing: Listing) -> Sheet:
    layout = listing.layout
    starts = [0, *accumulate(listing.counts)]

    def place(row: int) -> str:
        number = bisect_right(starts, row) - 1
        return f"row {row - starts[number]} of {file_names[number]}"

    columns = [[] if title in layout.images else _cells(listing, title) for title in layout.titles]
    classes = {title: names for title, names in layout.classes.items() if title in layout.titles}
    return Sheet(name, layout.titles, columns, starts[-1], place, classes)


def _cells(listing: Listing, title: str) -> list[Cell]:
    return [cell for columns in listing.columns for cell in cells_of(columns[title])]


def _keys(file_names: Sequence[str], listing: Listing) -> Strings:
    """The images' file names, if each row has one of its own; otherwise the Parquet file's name and the row."""
    first_image = next(iter(listing.layout.images))
    if first_image in listing.layout.small:
        names = list(map(as_text, _cells(listing, first_image)))
        if len(set(names)) == len(names) and all(name and "\0" not in name for name in names):
            return Strings.of(names)
    counts = zip(file_names, listing.counts, strict=True)
    return Strings.of(f"{file_name}:{row}" for file_name, count in counts for row in range(count))
