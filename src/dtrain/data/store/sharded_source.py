"""One split's shards, of any format, as a `Source`. Each shard has a table of its own, which is loaded when needed."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.facts import DATES
from dtrain.data.index.categories import Categories
from dtrain.data.sources.base import Sample, Source
from dtrain.data.store import locations
from dtrain.data.store.block_facts import BlockFacts
from dtrain.data.store.per_rank import all_gather_shares, own_share
from dtrain.data.store.reader import read_images
from dtrain.data.store.shard import Shard, ShardFormat, ShardTable
from dtrain.data.store.shard_files import ShardFiles
from dtrain.distributed.world import World
from dtrain.errors import UserError, format_bytes
from dtrain.runtime.logs import log, track
from dtrain.runtime.seeding import digest, key

# Local shards within both limits are read ahead of training, for their facts. The manual states the limits.
MOST_BYTES_READ_AHEAD = 200_000_000_000
MOST_SAMPLES_IN_MEMORY = 20_000_000  # whose facts every rank holds
_COPY_OVERHEAD_BYTES = 1024


class Listed(Protocol):
    """Columns for all the samples that come with an index. Each method returns None if its column is not there."""

    def labels(self) -> np.ndarray | None: ...

    def facts(self) -> np.ndarray | None: ...


class Scan(NamedTuple):
    """The small columns of one shard's table, or of all the shards' tables together."""

    counts: np.ndarray
    labels: np.ndarray
    groups: Categories | None
    folds: Categories | None
    checksums: list[bytes]


class ShardedSource(Source):
    """Every rank must build this together, and ask for its `labels` together: the ranks share the work.

    Samples are numbered through the shards in order. With counts from an index, no shard is opened until one of its
    samples is read. Without them, all shards are indexed once.

    Args:
        name: What messages call the source.
        shards: What `measure_shards` returned.
        shard_format: How they are read.
        config: The run's data settings.
        world: The ranks.
        listed: What their index has besides counts, if anything.
    """

    def __init__(
        self,
        name: str,
        shards: Sequence[Shard],
        shard_format: ShardFormat,
        config: DataConfig,
        world: World,
        listed: Listed | None = None,
    ) -> None:
        self.name = name
        self._shards = shards
        self._world = world
        self._listed = listed
        self._files = ShardFiles(shards, shard_format, config)
        self._scan: Scan | None = None
        self._block_facts: BlockFacts | None = None
        self._listed_facts: np.ndarray | None = None

        self._index_has_counts = all(shard.count is not None for shard in shards)
        counts = [shard.count for shard in shards] if self._index_has_counts else self.scan().counts
        self._counts = np.array(counts, np.int64)
        self._starts = [0, *np.cumsum(self._counts).tolist()]  # each shard's first index, then the total
        self.block_sizes = self._counts
        self.is_fetched = any(self._files.is_copied)
        self.labels_at_hand = not self._index_has_counts

        self._is_local = not any(shard.is_remote for shard in shards)
        is_small = sum(shard.size or 0 for shard in shards) <= MOST_BYTES_READ_AHEAD
        self._is_read_ahead = self._is_local and is_small and len(self) <= MOST_SAMPLES_IN_MEMORY
        self._has_checksums = all(shard.sha256 for shard in shards)
        # Each node's copy of local shards has its own dates, and the ranks must agree.
        self._versions = world.broadcast(digest(*(shard.sha256 or shard.version for shard in shards)))

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, index: int) -> Sample:
        number, table, row = self._locate(index)
        images = read_images(table, row, lambda _, offset, size: self._files.read(number, table, offset, size))
        return images, table.labels[row]

    def key(self, index: int) -> str:
        _, table, row = self._locate(index)
        return table.key(row)

    def describe(self, index: int) -> str:
        _, table, row = self._locate(index)
        return table.describe(row) if table.keys else f"row {row} of {table.name}"

    def describe_fields(self) -> str:
        return self.first_table().fields

    def label_shape(self) -> tuple[int, ...]:
        if self.labels_at_hand or not len(self):
            return super().label_shape()
        return self.first_table().labels.shape[1:]

    def first_table(self) -> ShardTable:
        """The table of the first shard that has any samples."""
        return self._locate(0)[1]

    def _locate(self, index: int) -> tuple[int, ShardTable, int]:
        """The number of the shard that holds the sample, that shard's table, and the sample's row in it."""
        number = bisect_right(self._starts, index) - 1
        return number, self._files.table(number), index - self._starts[number]

    @cached_property
    def labels(self) -> np.ndarray:
        labels = self._listed.labels() if self._listed else None
        return self.scan().labels if labels is None else labels

    def scan(self) -> Scan:
        """Every rank must call this. It indexes the shards that the table cache does not know."""
        if self._scan is None:
            if self._world.rank == 0:
                _announce_scan(self._files, self.name, self._world)
            self._scan = _scan_together(self._files, self._world)
        return self._scan

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._counts, *((locations.name_of(shard.location), shard.size) for shard in self._shards))

    def version(self) -> str:
        return self._version

    @cached_property
    def _version(self) -> str:
        if self._has_checksums:
            return self._versions
        if self._is_read_ahead:  # then the facts stand for the images
            if not self._files.format.has_labels:
                return ""
            return digest((self._scan or _scan_together(self._files, World())).labels)
        if self._is_local:
            return DATES + self._versions
        if not self._index_has_counts and not all(shard.version or shard.sha256 for shard in self._shards):
            return digest(*self.scan().checksums)  # they have all been fetched, to be counted
        return self._versions

    def stand_in_digests(self, rows: np.ndarray) -> np.ndarray:
        if self.version().startswith(DATES):  # a copy on scratch has the same samples
            return np.uint64(key(self.fingerprint)) + rows.astype(np.uint64)
        return super().stand_in_digests(rows)

    def stamp(self) -> str:
        return digest(*self._files.format.settings, *(shard.cache_key for shard in self._shards))

    def facts(self, world: World, rows: np.ndarray | None = None) -> np.ndarray | None:
        if len(self) > MOST_SAMPLES_IN_MEMORY:
            return None
        rows = np.arange(len(self)) if rows is None else rows
        if self._listed and self._listed_facts is None and self._block_facts is None:
            self._listed_facts = world.broadcast(self._listed.facts() if world.rank == 0 else None)
        if not self._is_read_ahead:
            return self.known_facts(rows)

        numbers = np.unique(np.searchsorted(self._starts, rows, side="right") - 1).tolist()
        own = own_share(numbers, world)
        for number in track(own, len(own), f"Checking {self.name}"):
            self._files.check(number)
        if self._listed_facts is not None:
            world.barrier()  # no rank trusts them before all the shards have passed
            return self._listed_facts[rows]

        if self._scan is None and self._files.format.has_labels and not self._has_checksums:
            self._scan = _scan_together(self._files, world)  # for `version`, which cannot share the work
        if self._block_facts is None:
            images = self._files.format.images
            self._block_facts = BlockFacts(
                self, self._starts, len(images) or 1, self._files.tables, lambda n: (self._shards[n].cache_key, images)
            )
        return self._block_facts.find(world, rows)

    def known_facts(self, rows: np.ndarray) -> np.ndarray | None:
        if self._listed_facts is not None:
            return self._listed_facts[rows]
        return self._block_facts.known(rows) if self._block_facts else None

    def fetch_ahead(self, blocks: Sequence[int]) -> None:
        if self._files.fetcher:
            self._files.fetcher.fetch_ahead(blocks)

    def check_room(self, blocks: int, purpose: str) -> None:
        if not self.is_fetched:
            return
        needed = np.sort(self._sizes_of_copies() + _COPY_OVERHEAD_BYTES)[::-1][:blocks].sum()
        limit = self._files.copies.limit
        if needed > limit:
            raise UserError(
                f"The cache may hold {format_bytes(limit)}, but {purpose} needs {format_bytes(needed)} for {blocks} "
                f"shards of {self.name}. Give --cache-size {format_bytes(needed)}, on a --cache-dir with that room."
            )

    def _sizes_of_copies(self) -> np.ndarray:
        """Where they are not the shards' own sizes, the first copy is made and the others are estimated."""
        sizes = np.array([shard.size or 0 for shard in self._shards], np.float64)
        first = int(np.flatnonzero(self._counts)[0])
        if not sizes.all():
            sizes = self._counts.astype(np.float64)
        elif not self._files.format.unpack and not locations.is_compressed(self._shards[first].location):
            return sizes
        with self._files.reading(first) as opened:
            return sizes * (opened.size / sizes[first])


def _announce_scan(files: ShardFiles, name: str, world: World) -> None:
    if all(map(files.has_table, own_share(range(len(files.shards)), world))):
        return
    cost = ""
    if any(shard.is_remote for shard in files.shards):
        size = sum(shard.size or 0 for shard in files.shards)
        cost = f": this will fetch {format_bytes(size) if size else 'all of them'}"
    log.info(
        f"No index holds all that is needed of {name}, so its {len(files.shards)} shards are scanned once{cost}. "
        "(Counts in an index, with --num-classes, spare plain training this.)"
    )


def _scan_together(files: ShardFiles, world: World) -> Scan:
    """Every rank must call this. Labels come as int64 if each is one whole number."""
    own = own_share(range(len(files.shards)), world)
    tables = map(files.table, track(own, len(own), "Scanning shards"))
    own_scans = [Scan(np.array([len(t)]), t.labels, t.groups, t.folds, [t.checksum]) for t in tables]
    scans = all_gather_shares(own_scans, len(files.shards), world)

    counts = np.concatenate([scan.counts for scan in scans])
    first, *others = np.flatnonzero(counts).tolist() or [0]
    for number in others:
        if scans[number].labels.shape[1:] != scans[first].labels.shape[1:]:
            raise UserError(
                f"A label has {scans[first].labels[0].size} value(s) in {files.shards[first].name}, and "
                f"{scans[number].labels[0].size} in {files.shards[number].name}. Write all shards' labels alike."
            )
    labels = np.concatenate([scans[number].labels for number in (first, *others)])
    if labels.ndim == 1 and not (labels % 1).any():
        labels = labels.astype(np.int64)
    groups = _joined([scan.groups for scan in scans if scan.groups])
    folds = _joined([scan.folds for scan in scans if scan.folds])
    return Scan(counts, labels, groups, folds, [checksum for scan in scans for checksum in scan.checksums])


def _joined(parts: list[Categories]) -> Categories | None:
    if not parts:
        return None
    return Categories.of(parts[0].field, [part.names[code] for part in parts for code in part.codes.tolist()])
