"""The one reader, which gets the images of any table. Threads and forked workers use it at the same time."""

import os
import weakref
from collections.abc import Callable
from functools import cached_property

import numpy as np

from dtrain.data.facts import FACTS
from dtrain.data.index.spelling import nfc
from dtrain.data.index.table import WHOLE_FILE, Table
from dtrain.data.sources.base import Sample, Source
from dtrain.data.store import first_pass
from dtrain.data.store.blame import raise_unless_of_the_file
from dtrain.data.store.table_cache import TableCache
from dtrain.data.transforms.decode import Stored
from dtrain.distributed.world import World
from dtrain.errors import BadImage, UserError, format_bytes
from dtrain.runtime.seeding import digest

MAX_FILE_BYTES = 1_000_000_000

# Given a container's path, an offset and a size, it returns those bytes.
ReadRange = Callable[[str, int, int], bytes]


def read_images(table: Table, row: int, read_range: ReadRange) -> tuple[Stored, ...]:
    """The images of one sample. Raises `BadImage` if one is missing or damaged."""
    images = []
    for column, (container, offset, size) in enumerate(table.places[row].tolist()):
        path = os.path.join(table.root, table.containers[container])
        if size == WHOLE_FILE:
            data = read_file(path)
        else:
            _check_size(size)
            data = read_range(path, offset, size)
        images.append(table.unpack(data, row, column) if table.unpack else data)
    return tuple(images)


def read_file(path: str) -> bytes:
    """An image file's bytes. Raises `BadImage` if the file cannot be read, or is too large to be an image."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe must not hang the run
        try:
            size = os.fstat(descriptor).st_size
            _check_size(size)
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise_unless_of_the_file(error, path)
        raise BadImage(error.strerror) from None


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise BadImage(f"it is {format_bytes(size)}, and the limit is {format_bytes(MAX_FILE_BYTES)}")


class OpenContainer:
    """A file that holds many images. It stays open as long as this object lives, even if the cache evicts it.

    Args:
        path: The file.
        open_copy: See `Table`.
    """

    def __init__(self, path: str, open_copy: Callable[[str], int] | None) -> None:
        self._path = path
        try:
            self._descriptor = open_copy(path) if open_copy else os.open(path, os.O_RDONLY)
        except OSError as error:
            raise_unless_of_the_file(error, path)
            raise UserError(f"Cannot open {path}: {error.strerror}. Check the path and its permissions.") from None
        weakref.finalize(self, os.close, self._descriptor)
        self._version = None if open_copy else self._current_version()  # a copy in the cache never changes

    def read(self, offset: int, size: int) -> bytes:
        try:
            data = os.pread(self._descriptor, size, offset)  # it moves no position, so all readers share the file
        except OSError as error:
            raise_unless_of_the_file(error, self._path)
            raise UserError(f"Cannot read {self._path}: {error.strerror}. Check its disk.") from None
        if self._version and self._current_version() != self._version:
            raise UserError(
                f"{self._path} has changed since dtrain first looked at it, so its images may not be those of its "
                "labels. Once it is as it should be, run the same command again."
            )
        return data

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


class TableSource(Source):
    """The samples of `table`. `cache_dir` is the value of `--cache-dir`."""

    def __init__(self, table: Table, cache_dir: str | None = None) -> None:
        self.name = table.name
        self.labels = table.labels
        self.classes = table.classes
        self.label_form = table.label_form
        self.lists_tags = table.lists_tags
        self.groups = table.groups
        self.folds = table.folds
        self._table = table
        self._cache = TableCache(cache_dir)
        self._facts = np.zeros(table.places.shape, FACTS)
        self._has_facts = np.zeros(len(table), bool)

        holding_ranges = np.unique(table.places["container"][table.places["size"] != WHOLE_FILE])
        paths = [os.path.join(table.root, table.containers[number]) for number in holding_ranges.tolist()]
        self._containers = {path: OpenContainer(path, table.open_copy) for path in paths}

    def read(self, index: int) -> Sample:
        return read_images(self._table, index, self._read_range), self.labels[index]

    def _read_range(self, path: str, offset: int, size: int) -> bytes:
        return self._containers[path].read(offset, size)

    def key(self, index: int) -> str:
        return self._table.key(index)

    def describe(self, index: int) -> str:
        return self._table.describe(index)

    @cached_property
    def fingerprint(self) -> str:
        if not self._table.keys:  # then only their sizes tell the samples apart
            return digest(self.labels, self._table.places["size"])
        names = (nfc(column.text.tobytes().decode(errors="surrogateescape")) for column in self._table.keys)
        return digest(*names, self.labels)

    def facts(self, world: World, rows: np.ndarray | None = None) -> np.ndarray:
        rows = np.arange(len(self)) if rows is None else rows
        new = rows[~self._has_facts[rows]]
        if len(new):
            facts = first_pass.find_facts(self, self._table, new, self._cache, world)
            _as_bytes(self._facts)[new] = _as_bytes(facts)
            self._has_facts[new] = True
        return self._facts.take(rows, axis=0)

    def known_facts(self, rows: np.ndarray) -> np.ndarray | None:
        return self._facts[rows] if self._has_facts[rows].all() else None

    def stamp(self) -> str:
        return digest(self.fingerprint, first_pass.stamps_of(self._table, np.arange(len(self))))


def _as_bytes(records: np.ndarray) -> np.ndarray:
    """A view that NumPy copies whole, and not field by field."""
    return records.view(f"V{records.itemsize}")
