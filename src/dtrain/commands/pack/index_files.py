"""The files that describe a pack: `index.json`, and a table of labels and offsets for each split."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from dtrain.commands.pack import groups
from dtrain.commands.pack.samples import image_fields
from dtrain.commands.pack.shards import Packer, Receipt, ShardPlan
from dtrain.config import Config
from dtrain.config.packing import PackConfig
from dtrain.data.image_defaults import first_shapes
from dtrain.data.index.shards import index
from dtrain.data.loading.bad_samples import BadSamples
from dtrain.data.splits import pick
from dtrain.errors import format_bytes
from dtrain.runs.dataset import Dataset
from dtrain.runtime.files import output
from dtrain.runtime.logs import log
from dtrain.runtime.seeding import digest

INDEX = "index.json"


def header(dataset: Dataset, config: Config, packing: PackConfig) -> dict[str, Any]:
    """All of the index but its list of shards.

    `packed_from` is a hash of which samples are packed, and how. `settings` are the defaults of a run on the shards.
    """
    fingerprints = [source.fingerprint for source in dataset.splits.values()]
    sizes = (packing.shard_samples, packing.shard_size)
    # The None is in the hash of every stored pack.
    recipe = digest(*fingerprints, config.seed, *sizes, packing.max_side, packing.quality, None)
    if packing.seekable:
        recipe = digest(recipe, "seekable")
    train = pick(dataset.splits, "train")
    settings = dict(train.defaults)
    if config.pixel_range:
        recipe = digest(recipe, config.pixel_range)
        settings["pixel_range"] = config.pixel_range
    for source in dataset.splits.values():
        for column in groups.carried(source):
            recipe = digest(recipe, column.digest())
    channels_of_images = [channels for _, _, channels in first_shapes(train)[0]]
    if channels_of_images == [1]:
        settings["channels"] = 1
    fields = {
        "kind": index.KIND,
        "format": 1,  # which every release reads
        "packed_from": recipe,
        "classes": dataset.task.class_names,
        "image_field": image_fields(train),
        "settings": settings,
        **({"group_field": train.groups.field} if train.groups else {}),
    }
    if train.label_shape():
        vectors = {"form": dataset.task.label_form, "width": dataset.task.num_outputs}
        fields |= {"format": index.FORMAT, "vectors": vectors}
    return fields


def write_tables(out: Path, packer: Packer, plans: list[ShardPlan]) -> dict[str, Any]:
    """Write each split's table from its shards' receipts, and return the index's `splits`.

    Raises:
        UserError: More samples were unreadable than `--max-bad-samples` allows.
    """
    bad_samples = BadSamples(packer.encoder.config.max_bad_samples)
    splits = {}
    for split in packer.sources:
        receipts = [packer.receipt(plan) for plan in plans if plan.split == split]
        for receipt in receipts:
            bad_samples.add([receipt.unreadable])
        rows = np.concatenate([receipt.rows for receipt in receipts])
        table_name = f"{split}.index.npy"
        with output(out / table_name) as file:
            np.save(file, rows)
        entries = [receipt.entry for receipt in receipts]
        splits[split] = {"table": table_name, "shards": entries}
        if groups.carried(packer.sources[split]):
            indices = _packed_indices(packer, split, receipts)
            splits[split]["fields"] = groups.write_fields_file(out, split, packer.sources[split], indices)
        size = sum(entry["size"] for entry in entries)
        log.info(f"{split}: {len(rows):,} samples in {len(entries)} shards, {format_bytes(size)}")
    return splits


def _packed_indices(packer: Packer, split: str, receipts: list[Receipt]) -> list[int]:
    """The samples of the split that are in the shards, in the shards' order."""
    source = packer.sources[split]
    indices = packer.indices(split, range(len(source)))
    left_out = {name for receipt in receipts for name in receipt.unreadable}
    return [index for index in indices if not left_out or source.describe(index) not in left_out]


def write_index(out: Path, header: dict[str, Any], splits: dict[str, Any]) -> None:
    """Write `index.json`, by which readers find the shards."""
    with output(out / INDEX) as file:
        file.write(json.dumps(header | {"splits": splits}, indent=1).encode() + b"\n")


def listed_checksums(out: Path, header: dict[str, Any]) -> list[str] | None:
    """The checksums of the shards in `out`; or None unless its index has this `header`, and each shard is there."""
    try:
        document = json.loads((out / INDEX).read_bytes())
        entries = [entry for split in document.pop("splits").values() for entry in split["shards"]]
        has_header = document == json.loads(json.dumps(header))  # JSON turns tuples into lists
        if has_header and all((out / entry["name"]).stat().st_size == entry["size"] for entry in entries):
            return [entry["sha256"] for entry in entries]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):  # it is not dtrain's index, or a shard has gone
        pass
    return None
