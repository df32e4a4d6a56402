"""The columns that `dtrain pack` writes beside its shards, so that a run has them without opening a shard."""

import hashlib
import io
import json
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dtrain.data.index.categories import Categories
from dtrain.data.index.shards.index_file import Index, PackedShard, SideFile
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
        self._has_labels = not fields.label and bool(index.label_form or fields.form != "tags")
        self._has_images = fields.images == index.image_field

    def has_labels_on_disk(self) -> bool:
        return self._has_labels and all(split.table and os.path.exists(split.table.location) for split in self._splits)

    def labels(self) -> np.ndarray | None:
        parts = self._rows("table", lambda data: np.load(io.BytesIO(data))["label"]) if self._has_labels else None
        if parts is None:
            return None
        return self._fields.as_wanted(np.concatenate(parts), lambda row: f"sample {row} of the pack")

    def facts(self) -> np.ndarray | None:
        parts = self._rows("facts", lambda data: np.load(io.BytesIO(data))) if self._has_images else None
        return None if parts is None else np.concatenate(parts)

    def texts(self, field: str) -> Categories | None:
        """Every sample's group or fold, if the pack has that `field`."""
        parts = self._rows("fields", lambda data: json.loads(data).get(field))
        return None if parts is None else Categories.of(field, [cell for part in parts for cell in part])

    def _rows(self, kind: str, parse: Callable[[bytes], Any]) -> list[Any] | None:
        """Each shard's rows of one `kind` of a `PackedSplit`'s files. `parse` returns a file's column, or None."""
        columns = {}
        for split in self._splits:
            file = getattr(split, kind)
            if file is None:
                return None
            try:
                data = transfer.read_whole(file.location, _MAX_BYTES, self._timeout)
            except transfer.Missing:
                return None
            if file.sha256 and hashlib.sha256(data).hexdigest() != file.sha256:
                raise _damaged(file)
            try:
                columns[split] = parse(data)
            except Exception:  # numpy raises many kinds on a damaged header
                raise _damaged(file) from None
            if columns[split] is None:
                return None
            if len(columns[split]) != split.count:
                raise _damaged(file)
        return [columns[shard.split][shard.first_row : shard.first_row + (shard.count or 0)] for shard in self._shards]


def _damaged(file: SideFile) -> UserError:
    return UserError(
        f"{locations.shown(file.location)} is damaged, or belongs to other shards. Restore it, or pack the data again."
    )
