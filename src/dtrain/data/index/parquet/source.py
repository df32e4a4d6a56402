"""One split's Parquet files as a random-access source."""

from bisect import bisect_right
from dataclasses import replace
from functools import cached_property

import numpy as np

from dtrain.config import DataConfig
from dtrain.config.redaction import redact
from dtrain.data.index.parquet.images import ParquetImages
from dtrain.data.index.parquet.listing import Listing, list_samples
from dtrain.data.index.shards.index import Shard
from dtrain.data.sources.base import WHOLE, Sample, Source
from dtrain.data.sources.shard_set import ShardSet
from dtrain.data.sources.view import View
from dtrain.data.store import locations
from dtrain.data.store.byte_cache import Store
from dtrain.data.store.fetcher import ShardFetcher
from dtrain.data.store.measuring import measure_shards
from dtrain.data.store.shard_files import ShardFiles
from dtrain.distributed.world import World
from dtrain.runtime.seeding import digest


def open_files(
    shards: list[Shard],
    name: str,
    config: DataConfig,
    world: World,
    *,
    labelled: bool,
    by_split: bool,
    training_label: str | None,
) -> tuple[dict[str, Source], str | None]:
    """Open one split's files. Every rank must call this. The keywords are as for `Rows.as_sources`.

    Returns:
        The files' rows, by the split that a column gives them or as `WHOLE`; or {} if labels are wanted and no row has
        one. And the label's column, if a flag, the stored classes or its title tell.
    """
    measured = measure_shards(shards, name, config, world)
    listing = world.broadcast(
        list_samples(measured.shards, name, config, labelled, by_split, training_label) if world.rank == 0 else None
    )
    assert listing is not None
    if not listing.image_columns:
        return listing.sources, listing.label_column

    counted = [replace(shard, count=count) for shard, count in zip(measured.shards, listing.counts, strict=True)]
    unpacked = {counted[number].location for number in listing.unpacked}
    container = ParquetImages(listing.image_columns, unpacked, config)
    store = Store(config.cache_dir, config.cache_size)
    files = ShardFiles(measured._replace(shards=counted), container, store, config.fetch_timeout)
    sources: dict[str, Source] = {
        split: ParquetRows(name if split == WHOLE else f"{name} ({split})", rows, listing, files)
        for split, rows in listing.sources.items()
    }
    return sources, listing.label_column


class ParquetRows(View):
    """Rows of Parquet files, each with its label from `rows` and its images from `files`.

    Args:
        name: What messages call the source.
        rows: One of `listing.sources`.
        listing: What the files say.
        files: The files, as shards.
    """

    def __init__(self, name: str, rows: Source, listing: Listing, files: ShardFiles) -> None:
        super().__init__(rows)
        self.name = name
        self._files = files
        self._keys = listing.keys
        self._rows = np.array([int(rows.key(index)) for index in range(len(rows))], np.int64)
        counts = np.array(listing.counts, np.int64)
        self._starts = [0, *np.cumsum(counts).tolist()]  # each file's first row, then the total
        fetcher = ShardFetcher(name, files, counts) if any(files.needs_fetch) else None
        self.shards = ShardSet(counts, fetcher).restricted_to(self._rows)

    def read(self, index: int) -> Sample:
        return self._files.read_images(*self._locate(index)), self.labels[index]

    def key(self, index: int) -> str:
        return self._keys[int(self._rows[index])]

    def describe(self, index: int) -> str:
        number, row = self._locate(index)
        return f"{self.key(index)} (row {row} of {redact(self._files.shards[number].location)})"

    def _locate(self, index: int) -> tuple[int, int]:
        """The number of the file that holds the sample, and its row there."""
        row = int(self._rows[index])
        number = bisect_right(self._starts, row) - 1
        return number, row - self._starts[number]

    @cached_property
    def fingerprint(self) -> str:
        names_and_sizes = [(locations.name_of(shard.location), shard.size) for shard in self._files.shards]
        return digest(self._base.fingerprint, self._keys.text, *self._files.container.settings, *names_and_sizes)

    def stamp(self) -> str:
        return digest(self._files.stamp(), self.fingerprint)
