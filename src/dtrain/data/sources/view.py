"""A part of a source, or a source with its classes renumbered."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from dtrain.data.index.categories import Categories
from dtrain.data.sources.base import Sample, Source
from dtrain.distributed.world import World
from dtrain.runtime.seeding import digest
from dtrain.runtime.selected_rows import select_rows


class View(Source):
    """Another source's samples, seen through a selection or a new numbering. It is to `Source` as torch's `Subset`
    is to `Dataset`.

    Args:
        base: The source that holds the samples.
        indices: The samples of `base` to keep, in ascending order. None keeps them all.
        label_map: int64 [classes of `base`], the new number of each class. None leaves the labels as they are.
    """

    def __init__(self, base: Source, indices: np.ndarray | None = None, label_map: np.ndarray | None = None) -> None:
        self._base = base
        self._indices = indices
        self._label_map = label_map
        self.name = base.name
        self.classes = base.classes
        self.label_form = base.label_form
        self.lists_tags = base.lists_tags
        self.defaults = base.defaults
        self.labels_at_hand = base.labels_at_hand
        self.runs_user_code = base.runs_user_code
        self.groups = _part_of(base.groups, indices)
        self.folds = _part_of(base.folds, indices)
        self.is_fetched = base.is_fetched
        self.block_sizes = base.block_sizes
        if indices is not None and base.block_sizes is not None:
            self.block_sizes = np.diff(np.searchsorted(indices, np.cumsum(base.block_sizes)), prepend=0)

    def __len__(self) -> int:
        if self._indices is None:
            return len(self._base)
        return len(self._indices)

    def _index_in_base(self, index: int) -> int:
        if self._indices is None:
            return index
        return int(self._indices[index])

    @cached_property
    def labels(self) -> np.ndarray:
        labels = self._base.labels
        if self._indices is not None:
            labels = select_rows(labels, self._indices)
        if self._label_map is not None:
            labels = self._label_map[labels]
        return labels

    @cached_property
    def pixels(self) -> np.ndarray | None:
        pixels = self._base.pixels
        if pixels is None or self._indices is None:
            return pixels
        return pixels[self._indices]

    def read(self, index: int) -> Sample:
        images, label = self._base.read(self._index_in_base(index))
        # A label outside the map passes unchanged, so that the error about it quotes what the data holds.
        if self._label_map is not None and 0 <= label < len(self._label_map):
            label = self._label_map[int(label)]
        return images, label

    def fetch_ahead(self, blocks: Sequence[int]) -> None:
        if self.is_fetched:
            self._base.fetch_ahead(blocks)

    def check_room(self, blocks: int, purpose: str) -> None:
        if self.is_fetched:
            self._base.check_room(blocks, purpose)

    def key(self, index: int) -> str:
        return self._base.key(self._index_in_base(index))

    def describe(self, index: int) -> str:
        return self._base.describe(self._index_in_base(index))

    def describe_fields(self) -> str:
        return self._base.describe_fields()

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._base.fingerprint, self._indices, self._label_map)

    def version(self) -> str:
        return self._base.version()

    def facts(self, world: World, rows: np.ndarray | None = None) -> np.ndarray | None:
        return self._base.facts(world, self._indices if rows is None else self._rows_in_base(rows))

    def known_facts(self, rows: np.ndarray) -> np.ndarray | None:
        return self._base.known_facts(self._rows_in_base(rows))

    def stand_in_digests(self, rows: np.ndarray) -> np.ndarray:
        return self._base.stand_in_digests(self._rows_in_base(rows))

    def _rows_in_base(self, rows: np.ndarray) -> np.ndarray:
        return rows if self._indices is None else self._indices[rows]

    def stamp(self) -> str:
        return digest(self._base.stamp(), self.fingerprint)


def _part_of(column: Categories | None, indices: np.ndarray | None) -> Categories | None:
    if column is None or indices is None:
        return column
    return column.take(indices)
