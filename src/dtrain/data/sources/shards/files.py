"""One split's shards as open, checked files: in place on a disk, or through the node's cache."""

import functools
import io
import os
from collections.abc import Sequence

import numpy as np

from dtrain.config.redaction import redact
from dtrain.data.sources.shards import locations, tar, transfer
from dtrain.data.sources.shards.download import download
from dtrain.data.sources.shards.index import Shard
from dtrain.data.sources.shards.store import Store, Writer
from dtrain.data.sources.strings import Strings
from dtrain.errors import UserError
from dtrain.runtime.seeding import digest

_FORMAT = 1  # of the tables kept in the node's cache

# A process keeps the tables that it used last in memory.
_SAMPLES_IN_MEMORY = 4_000_000  # about 200 MB
_LEAST_TABLES_IN_MEMORY = 64
_ASSUMED_COUNT = 30_000  # of a shard that no index has counted


class ShardFiles:
    """Opens shards by their number, and knows where in each its samples are.

    Args:
        shards: The shards, with their sizes and versions.
        fields: Which members of a sample are its images and its label.
        store: The node's cache.
        timeout: The seconds to wait for a silent server.

    Attributes:
        needs_fetch: For each shard, whether it is read from a copy in the cache, because it is remote or compressed.
        table: `table(number)` gives a shard's `tar.Table`.
    """

    def __init__(self, shards: Sequence[Shard], fields: tar.Fields, store: Store, timeout: float) -> None:
        self.shards = shards
        self.store = store
        self.needs_fetch = [
            locations.is_remote(shard.location) or locations.is_compressed(shard.location) for shard in shards
        ]
        self._fields = fields
        self._fields_id = digest(_FORMAT, *fields)
        self._timeout = timeout
        self._refusals: dict[int, UserError] = {}  # a server that has said no is not asked again

        largest_count = max(shard.count or _ASSUMED_COUNT for shard in shards)
        tables_in_memory = max(_LEAST_TABLES_IN_MEMORY, _SAMPLES_IN_MEMORY // largest_count)
        self.table = functools.lru_cache(tables_in_memory)(self._load_table)
        self._entry = functools.cache(self._entry_name)

    def name(self, number: int) -> str:
        """The shard's location without its credentials, for messages."""
        return redact(self.shards[number].location)

    def stamp(self) -> str:
        """A hash that changes when a shard does, or the fields that are read from it."""
        return digest(self._fields_id, *(self._entry(number) for number in range(len(self.shards))))

    def open(self, number: int) -> int:
        """A file descriptor of the plain tar file, which is fetched first if need be. The caller closes it."""
        if self.needs_fetch[number]:
            return self.store.open(self._entry(number), functools.partial(self._fetch, number))
        try:
            return os.open(self.shards[number].location, os.O_RDONLY)
        except OSError as error:
            raise UserError(f"Cannot open the shard {self.name(number)}: {error.strerror}. Restore it.") from None

    def keep(self, number: int) -> bool:
        """Make the shard the last that the cache evicts. Returns False if it has yet to be fetched."""
        return not self.needs_fetch[number] or self.store.touch(self._entry(number))

    def _entry_name(self, number: int) -> str:
        """The shard's name in the cache, which changes when the shard is replaced."""
        shard = self.shards[number]
        if shard.sha256 and self.needs_fetch[number]:
            return shard.sha256[:32]
        location = shard.location if locations.is_remote(shard.location) else os.path.abspath(shard.location)
        return digest(location, shard.size, shard.version)[:32]

    def _fetch(self, number: int, writer: Writer) -> None:
        if number in self._refusals:
            raise self._refusals[number]
        try:
            download(self.shards[number], writer, self._timeout)
        except (transfer.Missing, transfer.Denied) as error:
            self._refusals[number] = error
            raise

    def _load_table(self, number: int) -> tar.Table:
        """Each node scans the shard itself, once, so that a stale index cannot mislead it."""
        entry = f"{self._entry(number)}-{self._fields_id[:8]}.table"
        with open(self.store.open(entry, functools.partial(self._write_table, number)), "rb") as file:
            table = tar.Table(keys=Strings(np.load(file)), spans=np.load(file), labels=np.load(file))
        listed_count = self.shards[number].count
        if listed_count is not None and listed_count != len(table.keys):
            raise UserError(
                f"The shard {self.name(number)} holds {len(table.keys)} samples, but its index says "
                f"{listed_count}. Restore the shard, or delete the index so that dtrain counts for itself."
            )
        return table

    def _write_table(self, number: int, writer: Writer) -> None:
        """Scan the shard, and write its table as three `.npy` arrays in a row."""
        descriptor = self.open(number)
        try:
            table = tar.scan(descriptor, self.name(number), self._fields)
        except UserError:
            if self.needs_fetch[number]:  # so that a repaired one is fetched anew
                self.store.remove(self._entry(number))
            raise
        finally:
            os.close(descriptor)
        for array in (table.keys.text, table.spans, table.labels):
            buffer = io.BytesIO()
            np.save(buffer, array)
            writer.write(buffer.getvalue())
