"""One split's shards as open, checked files: in place on a disk, or through the node's cache."""

import bz2
import functools
import gzip
import hashlib
import io
import lzma
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dtrain.config.redaction import redact
from dtrain.data.sources.shards import locations, tar, transfer
from dtrain.data.sources.shards.index import Shard
from dtrain.data.sources.shards.store import Store, Writer
from dtrain.data.sources.strings import Strings
from dtrain.errors import UserError
from dtrain.runtime.seeding import digest

_FORMAT = 1  # of the tables kept in the cache
_FETCH_THREADS = 4
_TABLED_SAMPLES = 4_000_000  # about 200 MB
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b\x08": gzip.open, b"\xfd7zXZ": lzma.open, b"BZh": bz2.open}


class _Counted(io.RawIOBase):
    def __init__(self, stream: Any) -> None:
        self._stream, self.size, self.sha256 = stream, 0, hashlib.sha256()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        self.size += len(data)
        self.sha256.update(data)
        return len(data)


class ShardFiles:
    def __init__(self, shards: Sequence[Shard], fields: tar.Fields, store: Store, timeout: float) -> None:
        self.shards, self.store, self._fields, self._timeout = shards, store, fields, timeout
        self.cached = [locations.is_remote(s.location) or locations.is_compressed(s.location) for s in shards]
        self.fields_id = digest(_FORMAT, *fields)
        largest = max(shard.count or tar.MAX_MEMBERS // 100 for shard in shards)
        self.table = functools.lru_cache(max(64, _TABLED_SAMPLES // largest))(self._table)
        self.entry = functools.cache(self._entry)
        self._wanted: Sequence[int] = ()
        self._queued: set[int] = set()
        self._queue: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._fetchers = threading.Semaphore(_FETCH_THREADS)
        self._refusals: dict[int, UserError] = {}

    def name(self, number: int) -> str:
        return redact(self.shards[number].location)

    def _entry(self, number: int) -> str:
        shard = self.shards[number]
        if shard.sha256 and self.cached[number]:
            return shard.sha256[:32]
        return digest(
            shard.location if locations.is_remote(shard.location) else os.path.abspath(shard.location),
            shard.size,
            shard.version,
        )[:32]

    def open(self, number: int) -> int:
        if self.cached[number]:
            return self.store.open(self.entry(number), functools.partial(self._fetch, number))
        try:
            return os.open(self.shards[number].location, os.O_RDONLY)
        except OSError as error:
            raise UserError(f"Cannot open the shard {self.name(number)}: {error.strerror}. Restore it.") from None

    def _fetch(self, number: int, writer: Writer) -> None:
        shard = self.shards[number]

        def attempt() -> None:
            writer.rewind()
            with transfer.reader(shard.location, self._timeout) as raw:
                stream = io.BufferedReader(counted := _Counted(raw), 1 << 16)
                unpack = next((f for magic, f in _UNPACKERS.items() if stream.peek(8).startswith(magic)), None)
                plain = unpack(stream) if unpack else stream
                while chunk := plain.read(1 << 20):
                    writer.write(chunk)
            if shard.size not in (None, counted.size):
                raise transfer.Mismatch(f"it has {counted.size:,} bytes, not {shard.size:,}")
            if shard.sha256 not in (None, counted.sha256.hexdigest()):
                raise transfer.Mismatch("its checksum is not the index's")
            if shard.size is None and not unpack and counted.size % 512:
                raise transfer.Mismatch("it is cut short")

        if number in self._refusals:
            raise self._refusals[number]
        writer.claim(shard.size or 0)
        try:
            transfer.retrying(shard.location, attempt)
        except (transfer.Missing, transfer.Denied) as error:
            self._refusals[number] = error
            raise

    def _table(self, number: int) -> tar.Table:
        """Scanned once per node, from the shard itself, so that a stale index cannot mislead."""

        def produce(writer: Writer) -> None:
            descriptor = self.open(number)
            try:
                found = tar.scan(descriptor, self.name(number), self._fields)
            except UserError:
                if self.cached[number]:  # so that a repaired one is fetched anew
                    (self.store.folder / self.entry(number)).unlink(missing_ok=True)
                raise
            finally:
                os.close(descriptor)
            for array in (found.keys.text, found.spans, found.labels):
                np.save(file := io.BytesIO(), array)
                writer.write(file.getvalue())

        with open(self.store.open(f"{self.entry(number)}-{self.fields_id[:8]}.table", produce), "rb") as file:
            table = tar.Table(Strings(np.load(file)), np.load(file), np.load(file))
        if self.shards[number].count not in (None, len(table.keys)):
            raise UserError(
                f"The shard {self.name(number)} holds {len(table.keys)} samples, but its index says "
                f"{self.shards[number].count}. Restore the shard, or delete the index so that dtrain counts for itself."
            )
        return table

    def expect(self, numbers: Sequence[int]) -> None:
        self._wanted = numbers
        # All are marked as wanted before any fetch can look for something to evict.
        absent = [number for number in numbers if self.cached[number] and not self.store.touch(self.entry(number))]
        for number in absent:
            if number not in self._queued:
                self._queued.add(number)
                self._queue.put(number)
        while not self._queue.empty() and self._fetchers.acquire(blocking=False):
            threading.Thread(target=self._fetch_ahead, name="dtrain-fetch", daemon=True).start()

    def _fetch_ahead(self) -> None:
        try:
            while True:
                number = self._queue.get_nowait()
                try:
                    if number in self._wanted:
                        os.close(self.open(number))
                except UserError:
                    pass  # the step that needs this shard will meet the error itself
                finally:
                    self._queued.discard(number)
        except queue.Empty:
            pass
        finally:
            self._fetchers.release()
