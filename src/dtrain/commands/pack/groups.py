"""Carrying samples' groups and folds into a pack.

Each sample holds its own in the member `meta.json`. A file beside the index repeats them for the whole split, so that
a run can divide the data without fetching a shard.
"""

import json
from collections.abc import Sequence
from pathlib import Path

from dtrain.data.index.categories import Categories
from dtrain.data.index.shards.text_fields import PACKED_FIELD
from dtrain.data.sources.base import Source
from dtrain.runtime.files import output


def carried(source: Source) -> list[Categories]:
    """The columns that go into the pack."""
    return [column for column in (source.groups, source.folds) if column]


def sample_members(source: Source, index: int) -> dict[str, bytes]:
    """What the sample's entry in a shard gains, by field."""
    values = {column.field: column[index] for column in carried(source)}
    return {PACKED_FIELD: json.dumps(values).encode()} if values else {}


def write_fields_file(out: Path, split: str, source: Source, indices: Sequence[int]) -> str:
    """Write the values of the samples `indices`, which are in the shards' order, and return the file's name."""
    name = f"{split}.fields.json"
    values = {column.field: [column[index] for index in indices] for column in carried(source)}
    with output(out / name) as file:
        file.write(json.dumps(values).encode())
    return name
