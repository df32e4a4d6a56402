"""One split's shards as open, checked files with their tables: in place on a disk, or through the byte cache.

A shard's table says where its images are and what their labels are, so it holds only for the bytes that it was made
from, and a shard that is rewritten under a run must stop it. For a shard that is read in place, each read checks its
size and mtime. For a copy, each read checks that the copy's checksum is the one in the table.
"""

import functools
import hashlib
import json
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.index.categories import Categories
from dtrain.data.index.table import Strings
from dtrain.data.store import locations
from dtrain.data.store.blame import raise_unless_of_the_file
from dtrain.data.store.byte_cache import ByteCache, Opened, Writer
from dtrain.data.store.download import download
from dtrain.data.store.fetcher import Fetcher
from dtrain.data.store.measuring import is_unchanged
from dtrain.data.store.shard import Shard, ShardFormat, ShardTable
from dtrain.data.store.table_cache import TableCache
from dtrain.errors import UserError
from dtrain.runtime.logs import track
from dtrain.runtime.seeding import digest

# A process keeps the tables that it used last in memory.
_SAMPLES_IN_MEMORY = 4_000_000  # about 250 MB
_LEAST_TABLES_IN_MEMORY = 64
_ASSUMED_COUNT = 30_000  # of a shard that no index has counted
_CHUNK_BYTES = 1 << 20


class ShardFiles:
    """Opens measured `shards` by their numbers, and knows where in each its samples are.

    Attributes:
        is_copied: For each shard, whether it is read from a copy, because it is remote, compressed or unpacked.
        fetcher: Makes those copies. None if there are none to make.
    """

    def __init__(self, shards: Sequence[Shard], shard_format: ShardFormat, config: DataConfig) -> None:
        self.shards = shards
        self.format = shard_format
        self.is_copied = [_is_downloaded(shard) or shard_format.unpack is not None for shard in shards]
        self.fetcher = Fetcher(self._copy, self._keep) if any(self.is_copied) else None
        self.tables = TableCache(config.cache_dir)
        self._config = config
        self._settings = digest(*shard_format.settings)
        self._table_locks: dict[tuple[int, int], threading.Lock] = {}

        largest_count = max(shard.count or _ASSUMED_COUNT for shard in shards)
        tables_in_memory = max(_LEAST_TABLES_IN_MEMORY, _SAMPLES_IN_MEMORY // largest_count)
        self._table = functools.lru_cache(tables_in_memory)(self._load_table)

    @functools.cached_property
    def copies(self) -> ByteCache:
        return ByteCache(self._config.cache_dir, self._config.cache_size)

    def table(self, number: int) -> ShardTable:
        """The shard's samples. It is indexed, and fetched if need be, unless the table cache has them."""
        # One thread does the work for all. A forked worker has locks of its own, since it may inherit a held one.
        with self._table_locks.setdefault((os.getpid(), number), threading.Lock()):
            return self._table(number)

    def has_table(self, number: int) -> bool:
        """Whether the shard has been indexed before."""
        return self.tables.load(self._table_name(number)) is not None

    def read(self, number: int, table: ShardTable, offset: int, size: int) -> bytes:
        """A range of the shard that its `table` names."""
        try:
            with self.reading(number) as opened:
                if opened.checksum != table.checksum:
                    self._index(number)  # for the next start, in case the server gives the old version to new contents
                    raise _changed(self.shards[number])
                return os.pread(opened.descriptor, size, offset)
        except OSError as error:
            raise_unless_of_the_file(error, self.shards[number].name)
            raise

    def reading(self, number: int) -> AbstractContextManager[Opened]:
        """The open shard; or its copy, which is made first if need be."""
        if not self.is_copied[number]:
            return _in_place(self.shards[number])
        assert self.fetcher
        while not (opened := self.copies.find(self._copy_name(number))):
            self.fetcher.fetch(number, locations.name_of(self.shards[number].location))
        return _closing(opened)

    def check(self, number: int) -> None:
        """Refuse a local shard that lacks its index's checksum. It is read only if it is new to the table cache."""
        shard = self.shards[number]
        if not shard.sha256 or _is_downloaded(shard) or self.tables.load(_checked(shard)) is not None:
            return
        sha256 = hashlib.sha256()
        with _in_place(shard) as opened:
            starts = range(0, opened.size, _CHUNK_BYTES)
            for start in track(starts, len(starts), f"Checking {shard.name}"):
                sha256.update(os.pread(opened.descriptor, _CHUNK_BYTES, start))
        if sha256.hexdigest() != shard.sha256:
            raise UserError(
                f"The shard {shard.name} has changed since its index was written, so the labels and digests beside it "
                "may not be its own. Restore it, or pack the data again."
            )
        note_as_checked(shard, self.tables)

    def _keep(self, number: int) -> bool:
        return not self.is_copied[number] or self.copies.touch(self._copy_name(number))

    def _copy(self, number: int) -> None:
        os.close(self.copies.open(self._copy_name(number), functools.partial(self._write_copy, number)).descriptor)

    def _copy_name(self, number: int) -> str:
        key = self.shards[number].cache_key
        return (digest(key, self._settings) if self.format.unpack else key)[:32]

    def _table_name(self, number: int) -> tuple[str, ...]:
        return "shard", self.shards[number].cache_key, self._settings

    def _write_copy(self, number: int, writer: Writer) -> None:
        shard = self.shards[number]
        if not self.format.unpack:
            self._download(number, writer)
        elif not shard.is_remote:
            with _in_place(shard) as opened:
                self.format.unpack(shard, opened, writer)
        else:
            name = f"{self._copy_name(number)}-packed"
            with _closing(self.copies.open(name, functools.partial(self._download, number))) as opened:
                self.copies.remove(name)  # it stays readable, and leaves its room to the copy
                self.format.unpack(shard, opened, writer)

    def _download(self, number: int, writer: Writer) -> None:
        shard, timeout = self.shards[number], self._config.fetch_timeout
        if shard.is_remote:
            download(shard.location, writer, timeout, size=shard.size, version=shard.version, sha256=shard.sha256)
        else:
            with _in_place(shard):
                download(shard.location, writer, timeout, size=shard.size, sha256=shard.sha256)

    def _load_table(self, number: int) -> ShardTable:
        shard = self.shards[number]
        self.check(number)
        kept = self.tables.load(self._table_name(number))
        table = _from_arrays(shard, kept) if kept else self._index(number)
        if shard.count not in (None, len(table)):
            raise UserError(
                f"The shard {shard.name} holds {len(table)} samples, but its index says {shard.count}. "
                "Restore the shard, or delete the index so that dtrain counts for itself."
            )
        if self.format.relabel:
            table.labels = self.format.relabel(table.labels, table.describe)
        return table

    def _index(self, number: int) -> ShardTable:
        with self.reading(number) as opened:
            try:
                table = self.format.index(self.shards[number], opened)
            except UserError:
                if self.is_copied[number]:  # its transfer may have been cut
                    self.copies.remove(self._copy_name(number))
                raise
        table.checksum = opened.checksum
        self.tables.save(self._table_name(number), _as_arrays(table))
        return table


def note_as_checked(shard: Shard, tables: TableCache) -> None:
    """Record that the measured, local `shard` has its checksum, which spares `ShardFiles.check` the reading."""
    tables.save(_checked(shard), {})


def _checked(shard: Shard) -> tuple[Any, ...]:
    return "checksum", shard.cache_key, shard.sha256


def _is_downloaded(shard: Shard) -> bool:
    return shard.is_remote or locations.is_compressed(shard.location)


@contextmanager
def _closing(opened: Opened) -> Iterator[Opened]:
    try:
        yield opened
    finally:
        os.close(opened.descriptor)


@contextmanager
def _in_place(shard: Shard) -> Iterator[Opened]:
    """Keep a local shard open for the block, and then make sure that it was not rewritten before or during it."""
    try:
        descriptor = os.open(shard.location, os.O_RDONLY)
    except OSError as error:
        raise_unless_of_the_file(error, shard.location)
        raise UserError(f"Cannot open the shard {shard.name}: {error.strerror}. Restore it.") from None
    try:
        yield Opened(descriptor, shard.size or 0)
    finally:
        status = os.fstat(descriptor)
        os.close(descriptor)
        if not is_unchanged(shard, status):  # in place of the block's own error, which would explain it wrongly
            raise _changed(shard)


def _changed(shard: Shard) -> UserError:
    return UserError(
        f"The shard {shard.name} has changed since dtrain first looked at it, so its images may not be those of its "
        "labels. Once the shards are as they should be, run the same command again."
    )


def _as_arrays(table: ShardTable) -> dict[str, Any]:
    arrays = {"spans": np.stack([table.places["offset"], table.places["size"]], -1), "labels": table.labels}
    notes: dict[str, Any] = {"fields": table.fields, "checksum": table.checksum.hex()}
    if table.keys:
        arrays["keys"] = table.keys[0].text
    for name, column in (("groups", table.groups), ("folds", table.folds)):
        if column:
            arrays[name], notes[name] = column.codes, (column.field, column.names)
    return arrays | {"notes": np.frombuffer(json.dumps(notes).encode(), np.uint8)}


def _from_arrays(shard: Shard, arrays: dict[str, np.ndarray]) -> ShardTable:
    notes = json.loads(arrays["notes"].tobytes())
    columns = {}
    for name in arrays.keys() & {"groups", "folds"}:
        field, names = notes[name]
        columns[name] = Categories(field, names, arrays[name])
    return ShardTable.of(
        shard,
        arrays["spans"],
        keys=[Strings(arrays["keys"])] if "keys" in arrays else [],
        labels=arrays["labels"],
        fields=notes["fields"],
        checksum=bytes.fromhex(notes["checksum"]),
        **columns,
    )
