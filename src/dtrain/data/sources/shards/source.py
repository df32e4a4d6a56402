"""Shards as one random-access source."""

import io
import os
import zipfile
from bisect import bisect_right
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.sources.base import Sample, Source
from dtrain.data.sources.class_list import read_classes
from dtrain.data.sources.shard_set import ShardSet
from dtrain.data.sources.shards import locations, tar, transfer
from dtrain.data.sources.shards.files import ShardFiles
from dtrain.data.sources.shards.index import Index, Shard
from dtrain.data.sources.shards.store import Store
from dtrain.distributed.world import World
from dtrain.errors import UserError, format_bytes
from dtrain.runtime.files import atomic, cache_folder
from dtrain.runtime.logs import log, track
from dtrain.runtime.seeding import digest

_MOST_LABELS_AT_HAND = 20_000_000


class Shards(Source):
    """Building one, and asking for `labels`, are collectives: the ranks share the work."""

    def __init__(self, name: str, index: Index, split: str, config: DataConfig, world: World, labelled: bool) -> None:
        self.name, self.classes, self.defaults = name, index.classes, index.settings
        self._world, self._cache_dir, self._timeout = world, config.cache_dir, config.fetch_timeout
        self._table_file = None if config.label_field else index.tables.get(split)
        shards = self._measured(index.splits[split])
        numbers = {name: n for n, name in enumerate(index.classes or read_classes(config.classes) or ())}
        fields = tar.Fields(config.image_field or index.image_field, config.label_field, labelled, numbers)
        self._files = ShardFiles(shards, fields, Store(config.cache_dir, config.cache_size), self._timeout)
        self.fetches = any(self._files.cached)
        counted = all(shard.count is not None for shard in shards)
        self.shard_sizes: np.ndarray = (
            np.array([shard.count for shard in shards], np.int64) if counted else self._scan[0]
        )
        self.shards = ShardSet(self.shard_sizes, self if self.fetches else None)
        self._starts = [0, *np.cumsum(self.shard_sizes).tolist()]
        on_disk = self._table_file and os.path.exists(self._table_file) and len(self) <= _MOST_LABELS_AT_HAND
        self.labels_at_hand = bool(on_disk) or not counted

    def _measured(self, shards: list[Shard]) -> list[Shard]:
        """With sizes, so that a missing or cut shard stops the run before it starts."""
        if len({shard.location for shard in shards}) < len(shards) or not shards:
            raise UserError(f"{self.name} names a shard twice, or none at all. List each once.")

        def measure(shard: Shard) -> Shard:
            if shard.sha256 and locations.is_remote(shard.location):
                return shard
            size, version = transfer.size_and_version(shard.location, self._timeout)
            if None not in (size, shard.size) and size != shard.size:
                raise UserError(
                    f"The shard {shard.location} has {size:,} bytes, but its index says {shard.size:,}. Restore it."
                )
            return replace(shard, size=size or shard.size, version=version)

        if not locations.is_remote(shards[0].location):  # each node's copy has its own times
            return list(map(measure, shards))
        with ThreadPoolExecutor(16) as pool:
            parts = self._world.all_gather(list(pool.map(measure, shards[self._world.rank :: self._world.size])))
        return [parts[n % len(parts)][n // len(parts)] for n in range(len(shards))]

    @cached_property
    def _scan(self) -> tuple[np.ndarray, np.ndarray]:
        """Counts and labels from the shards themselves, kept in the node's cache."""
        files, world, found = self._files, self._world, None
        entry = cache_folder(self._cache_dir, "scans") / self.stamp()[:32]
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(entry) as kept:
            found = kept["counts"], kept["labels"]
        have = world.all_gather(found is not None)
        if any(have):
            found = world.broadcast(found, have.index(True))
        else:
            size = sum(shard.size or 0 for shard in files.shards)
            log.info(
                f"No index holds the counts and labels of {self.name}, so its {len(files.shards)} shards are "
                "scanned once"
                + (f": this will fetch {format_bytes(size) if size else 'all of them'}." if self.fetches else ".")
                + " (Counts in an index, with --num-classes, spare plain training this.)"
            )
            own = range(world.rank, len(files.shards), world.size)
            parts = world.all_gather([files.table(n).labels for n in track(own, len(own), "Scanning shards")])
            each = [parts[n % world.size][n // world.size] for n in range(len(files.shards))]
            found = np.array([len(labels) for labels in each], np.int64), np.concatenate(each)
        assert found is not None
        counts, labels = found[0], found[1] if (found[1] % 1).any() else found[1].astype(np.int64)
        if not have[world.rank] and world.local_rank == 0:
            with suppress(OSError), atomic(entry, durable=False) as file:
                np.savez_compressed(file, counts=counts, labels=labels)
        return counts, labels

    @cached_property
    def labels(self) -> np.ndarray:
        if self._table_file:
            with suppress(transfer.Missing):
                data = transfer.read_whole(self._table_file, 4096 + 1024 * len(self), self._timeout)
                try:
                    labels = np.load(io.BytesIO(data), allow_pickle=False)["label"]
                    if labels.shape == (len(self),) and labels.dtype in (np.int64, np.float64):
                        return labels.copy()
                except Exception:  # numpy raises many kinds on a damaged header
                    pass
                raise UserError(f"{self._table_file} is damaged, or belongs to other shards. Restore it, or delete it.")
        return self._scan[1]

    def __len__(self) -> int:
        return self._starts[-1]

    def _find(self, index: int) -> tuple[int, tar.Table, int]:
        number = bisect_right(self._starts, index) - 1
        table = self._files.table(number)
        if len(table.keys) != self.shard_sizes[number]:
            raise UserError(
                f"The shard {self._files.name(number)} has changed since it was counted. Empty --cache-dir."
            )
        return number, table, index - self._starts[number]

    def read(self, index: int) -> Sample:
        number, table, row = self._find(index)
        spans, descriptor = table.spans[row].tolist(), self._files.open(number)
        try:
            images = tuple(os.pread(descriptor, size, offset) for offset, size in spans)
        finally:
            os.close(descriptor)
        if any(len(image) < size for image, (_, size) in zip(images, spans, strict=True)):
            raise UserError(f"The shard is cut short at {self.describe(index)}. Restore it.")
        return images, table.labels[row]

    def key(self, index: int) -> str:
        _, table, row = self._find(index)
        return table.keys[row]

    def describe(self, index: int) -> str:
        return f"{self.key(index)} in {self._files.name(self._find(index)[0])}"

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.shard_sizes, *((locations.name_of(s.location), s.size) for s in self._files.shards))

    def stamp(self) -> str:
        return digest(self._files.fields_id, *map(self._files.entry, range(len(self._files.shards))))

    def prefetch(self, shards: Sequence[int]) -> None:
        self._files.expect(shards)

    def check_room(self, count: int, purpose: str) -> None:
        sizes = np.array([shard.size or 0 for shard in self._files.shards], np.float64)
        first = int(np.flatnonzero(self.shard_sizes)[0])
        if not sizes.all() or locations.is_compressed(self._files.shards[first].location):
            with open(self._files.open(first), "rb") as file:  # the others are taken to unpack alike
                sizes = self.shard_sizes * (os.fstat(file.fileno()).st_size / self.shard_sizes[first])
        needed = np.sort(sizes + 64 * self.shard_sizes + 512)[::-1][:count].sum()  # each with its table
        if needed > self._files.store.limit:
            raise UserError(
                f"The shard cache may hold {format_bytes(self._files.store.limit)}, but {purpose} needs {format_bytes(needed)} for "
                f"{count} shards of {self.name}. Give --cache-size {format_bytes(needed)}, on a --cache-dir with that much "
                "room; or use --shuffle lanes with fewer --lanes."
            )
