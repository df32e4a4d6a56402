"""The columns that `dtrain pack` writes beside its shards, so that a run has them without opening a shard."""

import hashlib
import io
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from dtrain.data.facts import FACTS
from dtrain.data.index.categories import Categories
from dtrain.data.index.shards.index_file import Index, PackedShard, PackedSplit, SideFile
from dtrain.data.index.shards.tar import Fields
from dtrain.data.store import locations, transfer
from dtrain.errors import UserError

_MAX_BYTES = 8_000_000_000  # of one file


class PackedColumns:
    """The rows of a pack's files that belong to `shards`, which may be any of its shards, in any order.

    A method returns None if a file has been deleted, or if `fields` are not the ones that were packed.
    """

    def __init__(self, shards: Sequence[PackedShard], index: Index, fields: Fields, timeout: float) -> None:
        self._shards = shards
        self._splits = list(dict.fromkeys(shard.split for shard in shards))
        self._fields = fields
        self._timeout = timeout
        self._label_shape = (index.label_width,) if index.label_form else ()
        self._has_labels = not fields.label and bool(index.label_form or fields.form != "tags")
        self._has_images = fields.images == index.image_field

    def has_labels_on_disk(self) -> bool:
        return self._has_labels and all(split.table and os.path.exists(split.table.location) for split in self._splits)

    def labels(self) -> np.ndarray | None:
        def parse(data: bytes, count: int) -> np.ndarray | None:
            labels = np.load(io.BytesIO(data), allow_pickle=False)["label"]
            is_sound = labels.shape == (count, *self._label_shape) and labels.dtype in (np.int8, np.int64, np.float64)
            return labels if is_sound else None

        parts = self._rows(lambda split: split.table, parse) if self._has_labels else None
        if parts is None:
            return None
        return self._fields.as_wanted(np.concatenate(parts), lambda row: f"sample {row} of the pack")

    def facts(self) -> np.ndarray | None:
        def parse(data: bytes, count: int) -> np.ndarray | None:
            facts = np.load(io.BytesIO(data), allow_pickle=False)
            return facts if facts.dtype == FACTS and facts.shape == (count, len(self._fields.images) or 1) else None

        parts = self._rows(lambda split: split.facts, parse) if self._has_images else None
        return None if parts is None else np.concatenate(parts)

    def texts(self, field: str) -> Categories | None:
        """Every sample's group or fold, if the pack has that `field`."""

        def parse(data: bytes, count: int) -> list[Any] | None:
            cells = json.loads(data).get(field)
            if cells is None:
                return [None] * count
            is_sound = isinstance(cells, list) and len(cells) == count and all(isinstance(cell, str) for cell in cells)
            return cells if is_sound else None

        cells = [cell for part in self._rows(lambda split: split.fields, parse) or () for cell in part]
        return Categories.of(field, cells) if cells and None not in cells else None

    def _rows(
        self, file_of: Callable[[PackedSplit], SideFile | None], parse: Callable[[bytes, int], Any]
    ) -> list[Any] | None:
        """Each shard's rows of one kind of file. `parse` gets its bytes and its count, and returns None for damage."""
        columns = {}
        for split in self._splits:
            file = file_of(split)
            data = self._read(file) if file else None
            if file is None or data is None:
                return None
            with suppress(Exception):  # numpy raises many kinds on a damaged header
                columns[split] = parse(data, split.count)
            if columns.get(split) is None:
                raise _damaged(file)
        return [columns[shard.split][shard.first_row : shard.first_row + (shard.count or 0)] for shard in self._shards]

    def _read(self, file: SideFile) -> bytes | None:
        try:
            data = transfer.read_whole(file.location, _MAX_BYTES, self._timeout)
        except transfer.Missing:
            return None
        if file.sha256 and hashlib.sha256(data).hexdigest() != file.sha256:
            raise _damaged(file)
        return data


def _damaged(file: SideFile) -> UserError:
    return UserError(
        f"{locations.shown(file.location)} is damaged, or belongs to other shards. Restore it, or pack the data again."
    )
