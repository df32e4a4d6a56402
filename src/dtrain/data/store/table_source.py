"""A table of local files as a `Source`."""

import os
from functools import cached_property

import numpy as np

from dtrain.data.facts import FACTS
from dtrain.data.index.spelling import nfc
from dtrain.data.index.table import WHOLE_FILE, Table
from dtrain.data.sources.base import Sample, Source
from dtrain.data.store import first_pass
from dtrain.data.store.reader import OpenContainer, read_images
from dtrain.data.store.table_cache import TableCache
from dtrain.distributed.world import World
from dtrain.runtime.seeding import digest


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
            self._facts[new] = first_pass.find_facts(self, self._table, new, self._cache, world)
            self._has_facts[new] = True
        return self._facts[rows]

    def known_facts(self, rows: np.ndarray) -> np.ndarray | None:
        return self._facts[rows] if self._has_facts[rows].all() else None

    def stamp(self) -> str:
        if self._has_facts.all():
            return digest(self.fingerprint, self._facts["digest"])
        return digest(self.fingerprint, first_pass.stamps_of(self._table, np.arange(len(self))))
