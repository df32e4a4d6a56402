"""The files that describe a pack: `index.json`, and for each split the columns of its sample table.

With those a run divides the data, and finds the samples that it shares with other data, without fetching a shard.
"""

import hashlib
import io
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dtrain.commands.pack.samples import SampleEncoder, carried
from dtrain.commands.pack.shards import Packer, ShardPlan
from dtrain.data.index.shards import index_file
from dtrain.data.loading.reading import BadSamples
from dtrain.data.splits import pick
from dtrain.errors import format_bytes
from dtrain.runs.dataset import Dataset
from dtrain.runtime.files import output
from dtrain.runtime.logs import log

INDEX = "index.json"


def header(dataset: Dataset, encoder: SampleEncoder) -> dict[str, Any]:
    """What the index says of the whole pack. `settings` are the defaults of a run on it."""
    train = pick(dataset.splits, "train")
    settings = dict(train.defaults)
    if encoder.config.pixel_range:
        settings["pixel_range"] = encoder.config.pixel_range
    fields = {
        "kind": index_file.KIND,
        "format": 1,
        "classes": dataset.task.class_names,
        "image_field": encoder.image_fields,
        "settings": settings,
    }
    if train.groups:
        fields["group_field"] = train.groups.field
    if encoder.label_shape:
        vectors = {"form": dataset.task.label_form, "width": dataset.task.num_outputs}
        fields |= {"format": index_file.FORMAT, "vectors": vectors}
    return fields


def write_tables(out: Path, packer: Packer, plans: list[ShardPlan]) -> dict[str, Any]:
    """Write each split's columns from its shards' receipts, and return the index's `splits`.

    Raises:
        UserError: More samples were unreadable than `--max-bad-samples` allows.
    """
    bad_samples = BadSamples(packer.encoder.config.max_bad_samples)
    splits = {}
    for split, source in packer.sources.items():
        receipts = [packer.receipt(plan) for plan in plans if plan.split == split]
        left_out = {index: image for receipt in receipts for index, image in receipt.unreadable.items()}
        bad_samples.add_from(split, [left_out])
        files = {
            "table": (f"{split}.index.npy", _as_npy([receipt.rows for receipt in receipts])),
            "facts": (f"{split}.facts.npy", _as_npy([receipt.facts for receipt in receipts])),
        }
        if carried(source):
            indices = [index for index in packer.indices(split, range(len(source))) if index not in left_out]
            values = {column.field: [column[index] for index in indices] for column in carried(source)}
            files["fields"] = f"{split}.fields.json", json.dumps(values).encode()
        for name, data in files.values():
            with output(out / name) as file:
                file.write(data)

        shards = [receipt.entry for receipt in receipts]
        splits[split] = {
            **{kind: name for kind, (name, _) in files.items()},
            "sha256": {kind: hashlib.sha256(data).hexdigest() for kind, (_, data) in files.items()},
            "shards": shards,
        }
        size = format_bytes(sum(shard["size"] for shard in shards))
        log.info(f"{split}: {len(source) - len(left_out):,} samples in {len(shards)} shards, {size}")
    return splits


def _as_npy(parts: list[np.ndarray]) -> bytes:
    file = io.BytesIO()
    np.save(file, np.concatenate(parts))
    return file.getvalue()


def write_index(out: Path, header: dict[str, Any], stamp: str, splits: dict[str, Any]) -> None:
    """Write `index.json`, by which readers find the shards. `stamp` is a hash of what was packed, and how."""
    with output(out / INDEX) as file:
        file.write(json.dumps(header | {"packed_from": stamp, "splits": splits}, indent=1).encode() + b"\n")


def stamp_of_whole_pack(out: Path) -> str | None:
    """The stamp of the pack in `out`; or None if there is none, or if it has lost a shard."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        document = json.loads((out / INDEX).read_bytes())
        entries = [entry for split in document["splits"].values() for entry in split["shards"]]
        if all((out / entry["name"]).stat().st_size == entry["size"] for entry in entries):
            return document["packed_from"]
    return None
