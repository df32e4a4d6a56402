"""Dividing shuffled splits into shards, and writing each shard with its receipt."""

import hashlib
import json
import math
import multiprocessing
import os
import tarfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import webdataset

from dtrain.commands.pack.samples import SampleEncoder
from dtrain.data.facts import FACTS
from dtrain.data.index.labels.vectors import LabelReading
from dtrain.data.index.shards import tar
from dtrain.data.index.table import Table
from dtrain.data.loading.reading import Unreadable
from dtrain.data.loading.workers import become_worker
from dtrain.data.sampling.sampler import split_evenly
from dtrain.data.sources.base import WHOLE, Source
from dtrain.data.store.byte_cache import Opened
from dtrain.data.store.shard import Shard
from dtrain.errors import BadImage, UserError
from dtrain.runtime import resources
from dtrain.runtime.files import atomic
from dtrain.runtime.logs import track
from dtrain.runtime.seeding import key, permute

RECEIPT_SUFFIX = ".npz"
# A small set gets smaller shards than `--shard-size` allows, so that it too has enough of them to stream.
_ENOUGH_SHARDS = 64
_FEWEST_SAMPLES = 1000
_SAMPLES_TO_ESTIMATE = 32
_MEMBER_OVERHEAD_BYTES = 768  # a tar header, and on average half a block of padding


class ShardPlan(NamedTuple):
    """A shard to be written: its file's name, its split, and its samples' places in that split's shuffled order."""

    name: str
    split: str
    places: range


class Receipt(NamedTuple):
    """What is known of a shard once it is written.

    Attributes:
        entry: Its entry in the index: `name`, `count`, `size` and `sha256`.
        rows: For each sample, its `label`, and the `offset` and `size` of each of its images.
        facts: `FACTS` [samples, images of a sample].
        unreadable: The samples that were left out, by their index in the source.
    """

    entry: dict[str, Any]
    rows: np.ndarray
    facts: np.ndarray
    unreadable: dict[int, Unreadable]


@dataclass(frozen=True)
class Packer:
    """Writes the shards of `sources`, which are by split, into the folder `work`."""

    sources: dict[str, Source]
    encoder: SampleEncoder
    work: Path

    def plan(self) -> list[ShardPlan]:
        """The shards of every split. Those of one split differ in size by one sample at most."""
        plans = []
        for split, source in self.sources.items():
            prefix = "shard" if split == WHOLE else split
            shard_count = math.ceil(len(source) / self._most_samples_per_shard(split))
            for number, places in enumerate(split_evenly(len(source), shard_count)):
                plans.append(ShardPlan(f"{prefix}-{number:06}.tar", split, places))
        return plans

    def write(self, plan: ShardPlan) -> None:
        """Write the shard, and then its receipt, whose presence means that the shard is done."""
        path = self.work / plan.name
        with atomic(path) as file:
            facts, unreadable = self._write_tar(plan, file)
        size = path.stat().st_size
        with path.open("rb") as file:
            table = tar.index_shard(Shard(plan.name), Opened(file.fileno(), size), self._fields())
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
        entry = {"name": plan.name, "count": len(table), "size": size, "sha256": checksum}
        with atomic(self.receipt_path(plan)) as file:
            np.savez(file, rows=self._rows(table), facts=facts, notes=json.dumps([entry, unreadable]))

    def receipt_path(self, plan: ShardPlan) -> Path:
        """Where the shard's receipt is, once it has been written."""
        return (self.work / plan.name).with_suffix(RECEIPT_SUFFIX)

    def receipt(self, plan: ShardPlan) -> Receipt:
        """Read the receipt of a shard that is done."""
        with np.load(self.receipt_path(plan)) as arrays:
            entry, unreadable = json.loads(str(arrays["notes"]))
            by_index = {int(index): Unreadable(*image) for index, image in unreadable.items()}
            return Receipt(entry, arrays["rows"], arrays["facts"], by_index)

    def _fields(self) -> tar.Fields:
        """Those by which a run reads the shard."""
        form = self.encoder.label_form
        classes = {str(number): number for number in range(math.prod(self.encoder.label_shape))}
        return tar.Fields(self.encoder.image_fields, classes=classes, reading=LabelReading(form))

    def indices(self, split: str, places: range) -> list[int]:
        """The samples at these places of the split's shuffled order."""
        stream = key("pack", self.encoder.config.seed, split)
        return permute(np.array(places), len(self.sources[split]), stream).tolist()

    def _most_samples_per_shard(self, split: str) -> int:
        packing = self.encoder.packing
        if packing.shard_samples:
            return packing.shard_samples
        by_size = max(1, int(packing.shard_size / self._mean_sample_bytes(split)))
        by_count = max(_FEWEST_SAMPLES, len(self.sources[split]) // _ENOUGH_SHARDS)
        return min(by_size, by_count)

    def _mean_sample_bytes(self, split: str) -> float:
        """Estimate what a sample takes in a shard, from the first few."""
        source = self.sources[split]
        sizes = []
        for index in self.indices(split, range(min(len(source), _SAMPLES_TO_ESTIMATE))):
            with suppress(BadImage):  # it is reported when its shard is written
                fields, _ = self.encoder.encode(source, index)
                member_count = len(fields) - 1  # `__key__` is no member
                sizes.append(sum(len(data) for data in fields.values()) + member_count * _MEMBER_OVERHEAD_BYTES)
        return float(np.mean(sizes)) if sizes else 1.0

    def _write_tar(self, plan: ShardPlan, file: BinaryIO) -> tuple[np.ndarray, dict[int, Unreadable]]:
        """Write the shard's samples to `file`. Returns their facts, and the samples that were unreadable."""
        source = self.sources[plan.split]
        facts = []
        unreadable = {}
        with webdataset.TarWriter(file, encoder=False, mtime=0, format=tarfile.USTAR_FORMAT) as writer:
            for index in self.indices(plan.split, plan.places):
                try:
                    fields, its_facts = self.encoder.encode(source, index)
                except BadImage as error:
                    if not self.encoder.config.max_bad_samples:
                        raise source.unreadable(index, error) from None
                    unreadable[index] = Unreadable(source.describe(index), str(error))
                else:
                    writer.write(fields)
                    facts.append(its_facts)
        return np.array(facts, FACTS).reshape(len(facts), self.encoder.images_per_sample), unreadable

    def _rows(self, table: Table) -> np.ndarray:
        label_shape = self.encoder.label_shape
        images_shape = table.places.shape[1:]
        columns = [
            ("label", self.encoder.label_type, label_shape),
            ("offset", "<i8", images_shape),
            ("size", "<i8", images_shape),
        ]
        rows = np.zeros(len(table), columns)
        rows["label"] = table.labels.reshape(len(rows), *label_shape)
        rows["offset"] = table.places["offset"]
        rows["size"] = table.places["size"]
        return rows


# The workers are forked, and find the packer here. Its sources may hold what cannot be pickled, such as a lambda.
_inherited: list[Packer] = []


def write_in_workers(packer: Packer, plans: list[ShardPlan]) -> None:
    """Write the shards of `plans`, in `--workers` processes."""
    _inherited[:] = [packer]
    most_workers = packer.encoder.packing.workers or resources.cores()
    pool = ProcessPoolExecutor(
        max_workers=max(1, min(len(plans), most_workers)),
        mp_context=multiprocessing.get_context("fork"),
        initializer=become_worker,
        initargs=(os.getpid(),),
    )
    try:
        list(track(pool.map(_write_in_worker, plans), len(plans), "Packing"))
    except BrokenProcessPool:
        raise UserError(
            "A worker of `dtrain pack` died. If the system killed it for memory, lower --workers. "
            "Run the same command to continue with the shards that are not done."
        ) from None
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _write_in_worker(plan: ShardPlan) -> None:
    _inherited[0].write(plan)
