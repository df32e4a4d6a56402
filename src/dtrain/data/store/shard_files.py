"""One split's shards as open, checked files: in place on a disk, or through the node's cache.

A shard's table says where its images are and what their labels are, so it holds only for the bytes that it was made
from. A shard that is rewritten under a run must stop it. For a shard that is read in place, each read checks its size
and modification time. For a copy in the cache, each read checks that the copy's checksum is the one in the table.
"""

import functools
import io
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import numpy as np

from dtrain.config.redaction import redact
from dtrain.data.index.shards import tar
from dtrain.data.index.shards.container import Container
from dtrain.data.index.shards.tar_fields import Members
from dtrain.data.index.strings import Strings
from dtrain.data.store import locations, transfer
from dtrain.data.store.byte_cache import Opened, Store, Writer
from dtrain.data.store.measuring import FEW_SHARDS, REQUEST_THREADS, Measured, is_current
from dtrain.data.store.transfer import disk
from dtrain.errors import UserError
from dtrain.runtime.files import CacheError
from dtrain.runtime.seeding import digest

T = TypeVar("T")

_FORMAT = 2  # of the tables kept in the node's cache

# A process keeps the tables that it used last in memory.
_SAMPLES_IN_MEMORY = 4_000_000  # about 200 MB
_LEAST_TABLES_IN_MEMORY = 64
_ASSUMED_COUNT = 30_000  # of a shard that no index has counted


class _Contents(NamedTuple):
    """A shard's table, and the checksum of the cached copy that it describes; empty for a shard read in place."""

    table: tar.Table
    checksum: bytes


class ShardFiles:
    """Opens shards by their number, and knows where in each its samples are.

    Args:
        measured: The shards, with their sizes and versions.
        container: The kind of file that they are, and what is read from it.
        store: The node's cache.
        timeout: The seconds to wait for a silent server.

    Attributes:
        needs_fetch: For each shard, whether it is read from a copy in the cache, because it is remote or compressed.
        on_change: Called when a shard is found to have changed, to drop what else was worked out from it.
    """

    def __init__(self, measured: Measured, container: Container, store: Store, timeout: float) -> None:
        shards = self.shards = measured.shards
        self.store = store
        self.needs_fetch = [container.needs_copy(shard) for shard in shards]
        self.container = container
        self.on_change: Callable[[], None] = lambda: None
        self._fields_id = digest(_FORMAT, *container.settings)
        self._timeout = timeout
        self._refusals: dict[int, UserError] = {}  # a server that has said no is not asked again
        self._first_checksums: dict[int, bytes] = {}  # these outlive the tables in memory
        self._record = measured.record
        self._provisional = measured.record if measured.is_provisional else None
        self._confirmed = set(range(FEW_SHARDS))

        largest_count = max(shard.count or _ASSUMED_COUNT for shard in shards)
        tables_in_memory = max(_LEAST_TABLES_IN_MEMORY, _SAMPLES_IN_MEMORY // largest_count)
        self._contents = functools.lru_cache(tables_in_memory)(self._load_contents)
        self._entry = functools.cache(self._entry_name)

    def name(self, number: int) -> str:
        """The shard's location without its credentials, for messages."""
        return redact(self.shards[number].location)

    def stamp(self) -> str:
        """A hash that changes when a shard does, or the fields that are read from it."""
        return digest(self._fields_id, *(self._entry(number) for number in range(len(self.shards))))

    def confirm(self, numbers: Iterable[int]) -> None:
        """Make sure that these shards have the sizes and versions in `stamp`, where those were kept from before."""
        if self._provisional:
            with ThreadPoolExecutor(REQUEST_THREADS) as pool:
                list(pool.map(self._confirm, numbers))

    def _confirm(self, number: int) -> None:
        if self._provisional and number not in self._confirmed:
            self._provisional.confirm(number, functools.partial(self._check_version, number))
            self._confirmed.add(number)

    def _check_version(self, number: int) -> None:
        if not is_current(self.shards[number], self._timeout):
            raise self.changed(number)

    def table(self, number: int) -> tar.Table:
        """The shard's samples. It is scanned, and fetched if need be, unless the node's cache has its table."""
        return self._contents(number).table

    def open(self, number: int) -> Opened:
        """The shard, or its copy, which is fetched first if need be. The caller closes it."""
        shard = self.shards[number]
        if self.needs_fetch[number]:
            self._confirm(number)
            return self.store.open(self._entry(number), functools.partial(self._fetch, number))
        try:
            return Opened(os.open(shard.location, os.O_RDONLY), shard.size or 0)
        except OSError as error:
            raise UserError(f"Cannot open the shard {self.name(number)}: {error.strerror}. Restore it.") from None

    def read_images(self, number: int, row: int) -> tuple[bytes, ...]:
        """The images of the sample in that `row` of the shard's table."""
        table, checksum = self._contents(number)
        spans = table.spans[row].tolist()
        with self._reading(number) as opened:
            if opened.checksum != checksum:
                raise self.changed(number)
            images = tuple(os.pread(opened.descriptor, size, offset) for offset, size in spans)
        if any(len(image) < size for image, (_, size) in zip(images, spans, strict=True)):
            raise CacheError(
                f"The copy of {self.name(number)} in {self.store.folder} was cut while it was being read. "
                "Run the same command again."
            )
        return images

    def describe_fields(self, number: int, fields: tar.Fields) -> str:
        """Say which fields are read of a tar file's first sample."""
        key = self.table(number).keys[0]
        with self._reading(number) as opened:
            return tar.describe_fields(opened.descriptor, key, fields, opened.size)

    def map_samples(self, number: int, read: Callable[[int, Members], T], most: int | None = None) -> list[T]:
        """`read(descriptor, members)` of each sample in the shard, or of the first `most`."""
        keys = itertools.islice(self.table(number).keys, most)
        with self._reading(number) as opened:
            members = tar.members_by_key(opened.descriptor, opened.size)
            return [read(opened.descriptor, members[key]) for key in keys]

    @contextmanager
    def _reading(self, number: int) -> Iterator[Opened]:
        """Keep the shard open for the block, and then make sure that it was not rewritten before or during it."""
        shard = self.shards[number]
        opened = self.open(number)
        try:
            yield opened
        finally:
            status = os.fstat(opened.descriptor)
            os.close(opened.descriptor)
            # This takes the place of the block's own error, which a half-written shard would explain wrongly.
            if not self.needs_fetch[number] and (status.st_size, disk.version(status)) != (shard.size, shard.version):
                raise self.changed(number)

    def changed(self, number: int) -> UserError:
        """Drop what the cache says of the shard's earlier contents, and return the error that stops the run."""
        self.on_change()
        if self._record:
            self._record.forget()
        if self.needs_fetch[number]:
            self.store.remove(self._table_entry(number))
        return UserError(
            f"The shard {self.name(number)} has changed since dtrain first looked at it, so its images may not be "
            "those of its labels. Once the shards are as they should be, run the same command again."
        )

    def keep(self, number: int) -> bool:
        """Make the shard the last that the cache evicts. Returns False if it has yet to be fetched."""
        return not self.needs_fetch[number] or self.store.touch(self._entry(number))

    def _entry_name(self, number: int) -> str:
        """The shard's name in the cache, which changes when the shard is replaced."""
        shard = self.shards[number]
        copy_settings = self.container.copy_settings
        if shard.sha256 and self.needs_fetch[number]:
            return (digest(shard.sha256, *copy_settings) if copy_settings else shard.sha256)[:32]
        location = shard.location if locations.is_remote(shard.location) else os.path.abspath(shard.location)
        return digest(location, shard.size, shard.version, *copy_settings)[:32]

    def _table_entry(self, number: int) -> str:
        return f"{self._entry(number)}-{self._fields_id[:8]}.table"

    def _fetch(self, number: int, writer: Writer) -> None:
        if number in self._refusals:
            raise self._refusals[number]
        shard = self.shards[number]
        try:
            self.container.copy(shard, writer, self._timeout)
        except (transfer.Missing, transfer.Denied) as error:
            self._refusals[number] = error
            raise
        # The entry is named for the version that was measured, so another one must not be stored in it.
        if shard.version and not shard.sha256:
            self._check_version(number)

    def _load_contents(self, number: int) -> _Contents:
        """Each node scans the shard itself, once, so that a stale index cannot mislead it."""
        self._confirm(number)
        try:
            contents = self._contents_through_cache(number)
        except CacheError:
            if self.needs_fetch[number]:
                raise
            contents = self._scan(number)  # a shard that is read in place can do without the cache
        if self._first_checksums.setdefault(number, contents.checksum) != contents.checksum:
            raise self.changed(number)
        count, listed_count = len(contents.table.spans), self.shards[number].count
        if listed_count is not None and listed_count != count:
            raise UserError(
                f"The shard {self.name(number)} holds {count} samples, but its index says "
                f"{listed_count}. Restore the shard, or delete the index so that dtrain counts for itself."
            )
        return contents

    def _contents_through_cache(self, number: int) -> _Contents:
        opened = self.store.open(self._table_entry(number), functools.partial(self._write_table, number))
        with open(opened.descriptor, "rb") as file:
            table = tar.Table(keys=Strings(np.load(file)), spans=np.load(file), labels=np.load(file))
            return _Contents(table, checksum=np.load(file).tobytes())

    def _write_table(self, number: int, writer: Writer) -> None:
        """Scan the shard, and write its table and its checksum as `.npy` arrays in a row."""
        table, checksum = self._scan(number)
        for array in (table.keys.text, table.spans, table.labels, np.frombuffer(checksum, np.uint8)):
            buffer = io.BytesIO()
            np.save(buffer, array)
            writer.write(buffer.getvalue())

    def _scan(self, number: int) -> _Contents:
        with self._reading(number) as opened:
            try:
                table = self.container.scan(self.shards[number], opened.descriptor, opened.size)
            except UserError:
                if self.needs_fetch[number]:  # so that a repaired one is fetched anew
                    self.store.remove(self._entry(number))
                raise
        return _Contents(table, opened.checksum)
