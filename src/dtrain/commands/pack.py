"""`dtrain pack`: any source as shuffled WebDataset shards, with an index.

Shards are made in a hidden folder, which readers refuse to see past, and which goes last.
"""

import hashlib
import io
import json
import multiprocessing
import os
import re
import shutil
import tarfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
import torch
import webdataset

from dtrain.config import Config
from dtrain.config.packing import PackConfig
from dtrain.data.image_defaults import probe
from dtrain.data.loading.bad_samples import BadSamples
from dtrain.data.loading.workers import become_worker
from dtrain.data.sampling.sampler import split_evenly
from dtrain.data.sources.base import WHOLE, Source
from dtrain.data.sources.shard_set import fetcher_of
from dtrain.data.sources.shards import index, tar
from dtrain.data.splits import pick
from dtrain.data.transforms.decode import Stored, decode, file_ending, to_pillow
from dtrain.data.transforms.geometry import shrink
from dtrain.distributed.world import World
from dtrain.errors import BadImage, UserError, format_bytes
from dtrain.runs.dataset import open_dataset
from dtrain.runtime import resources
from dtrain.runtime.files import atomic, locked, output
from dtrain.runtime.logs import log, track
from dtrain.runtime.seeding import digest, key, permute, seed_global_rng

_ENOUGH_SHARDS, _FEWEST_SAMPLES = 64, 1000  # small sets get smaller shards, so that they too can stream


class _Task(NamedTuple):
    name: str
    split: str
    places: range  # in the split's shuffled order


class _Packer(NamedTuple):
    sources: dict[str, Source]
    config: Config
    packing: PackConfig
    has_whole_labels: bool
    work: Path

    def indices(self, split: str, places: range) -> list[int]:
        return permute(np.array(places), len(self.sources[split]), key("pack", self.config.seed, split)).tolist()

    def sample(self, source: Source, number: int) -> dict[str, Any]:
        if source.runs_user_code:
            seed_global_rng(key("pack sample", self.config.seed, number))
        images, label = source.read(number)
        # A dot would end the key. The number keeps keys unique; the rest tells where a sample came from.
        fields: dict[str, Any] = {"__key__": f"{number:08}-" + re.sub(r"[^A-Za-z0-9-]+", "_", source.key(number))[-70:]}
        for n, image in enumerate(images):
            ending, data = self._encoded(image, channels=(self.config.channels or 0) // len(images))
            fields[f"{n}.{ending}" if len(images) > 1 else ending] = data
        if not self.has_whole_labels:
            return fields | {"json": json.dumps({"label": float(label)}).encode()}
        return fields | {"cls": str(int(label)).encode()}

    def _encoded(self, image: Stored, channels: int) -> tuple[str, bytes]:
        # Even a file that is kept as it is gets decoded, so that damage shows now.
        pixels = decode(image, channels if channels >= 4 else None, self.config.pixel_range)
        smaller, file = shrink(pixels, self.packing.max_side), io.BytesIO()
        if (self.packing.quality or smaller is not pixels) and pixels.shape[2] in (1, 3):
            colours = ("GRAY", "Gray") if pixels.shape[2] == 1 else ("RGB", "420")
            return "jpg", simplejpeg.encode_jpeg(np.ascontiguousarray(smaller), self.packing.quality or 90, *colours)
        if isinstance(image, bytes) and smaller is pixels:
            return file_ending(image), image
        if pixels.shape[2] in (1, 3):
            to_pillow(smaller).save(file, "PNG")
            return "png", file.getvalue()
        np.save(file, smaller)
        return "npy", file.getvalue()

    def tasks(self, split: str) -> list[_Task]:
        source, sizes = self.sources[split], [1]
        for number in self.indices(split, range(min(len(source), 32))):
            try:
                sizes.append(sum(len(data) + 768 for data in self.sample(source, number).values()) - 768)
            except BadImage:
                continue
        by_size = max(1, int(self.packing.shard_size / np.mean(sizes[1:] or sizes)))
        most = self.packing.shard_samples or min(by_size, max(_FEWEST_SAMPLES, len(source) // _ENOUGH_SHARDS))
        parts = split_evenly(len(source), -(-len(source) // most))
        return [
            _Task(f"{'shard' if split == WHOLE else split}-{n:06}.tar", split, part) for n, part in enumerate(parts)
        ]

    def write(self, task: _Task) -> None:
        """The shard, then its receipt, whose presence means that the shard is done."""
        source, path, bad = self.sources[task.split], self.work / task.name, {}
        with (
            atomic(path) as file,
            webdataset.TarWriter(file, encoder=False, mtime=0, format=tarfile.USTAR_FORMAT) as writer,
        ):
            for number in self.indices(task.split, task.places):
                try:
                    writer.write(self.sample(source, number))
                except BadImage as error:
                    if not self.config.max_bad_samples:
                        raise source.unreadable(number, error) from None
                    bad[source.describe(number)] = str(error)
        with path.open("rb") as file:
            table = tar.scan(file.fileno(), task.name, tar.Fields(_image_fields(source)))
            entry = {"name": task.name, "count": len(table.keys), "size": path.stat().st_size}
            entry["sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
        stacked = (table.spans.shape[1],)
        rows = np.zeros(
            len(table.keys),
            [
                ("label", "<i8" if self.has_whole_labels else "<f8"),
                ("offset", "<i8", stacked),
                ("size", "<i8", stacked),
            ],
        )
        rows["label"], rows["offset"], rows["size"] = table.labels, table.spans[..., 0], table.spans[..., 1]
        with atomic(path.with_suffix(".npz")) as file:
            np.savez(file, rows=rows, notes=json.dumps([entry, bad]))


def _image_fields(source: Source) -> list[str]:
    stacked = len(probe(source)[0])
    return [str(n) for n in range(stacked)] if stacked > 1 else []


_inherited: list[_Packer] = []


def _write_in_worker(task: _Task) -> None:
    _inherited[0].write(task)


def pack(config: Config, packing: PackConfig, out_dir: str) -> None:
    out, dataset = Path(out_dir).expanduser(), open_dataset(config, World())
    work, sources = out / index.UNFINISHED, dataset.splits
    first = pick(sources, None, "train")
    config = replace(config, pixel_range=config.pixel_range or first.defaults.get("pixel_range"))
    for source in sources.values():
        if fetcher := fetcher_of(source.shards):
            fetcher.check_room(len(source), "shuffling, which reads every shard all the time,")
    recipe = digest(
        *(source.fingerprint for source in sources.values()),
        config.seed,
        *vars(replace(packing, workers=None)).values(),
    )
    settings = dict(first.defaults)  # what a run on the shards takes unless it says otherwise
    if config.pixel_range:
        recipe = digest(recipe, config.pixel_range)
        settings["pixel_range"] = config.pixel_range
    if not work.exists() and os.path.isdir(out) and os.listdir(out):
        if (out / "index.json").is_file() and recipe.encode() in (out / "index.json").read_bytes():
            return log.info(
                f"{out} already holds these files and labels, packed with these settings. Delete it to pack again."
            )
        raise UserError(f"{out} is not empty. Pack into a new folder, or delete this one.")
    packer = _Packer(sources, config, packing, dataset.task.label_dtype == torch.int64, work)
    try:
        work.mkdir(parents=True, exist_ok=True)
        with locked(work / "lock"):
            tasks = [task for split in sources for task in packer.tasks(split)]
            _write_shards(packer, tasks, digest(recipe, *(source.stamp() for source in sources.values())))
            channels = {"channels": 1} if [shape[2] for shape in probe(first)[0]] == [1] else {}
            header = {
                "kind": index.KIND,
                "format": index.FORMAT,
                "packed_from": recipe,
                "classes": dataset.task.class_names,
            }
            _finish(packer, tasks, header | {"image_field": _image_fields(first), "settings": settings | channels})
    except OSError as error:
        raise UserError(
            f"Cannot write to {out}: {error.strerror}. Put that right; the same command then continues."
        ) from None


def _write_shards(packer: _Packer, tasks: list[_Task], stamp: str) -> None:
    work = packer.work
    if not (work / stamp).exists():  # what an interrupted pack left was made from other data, or other settings
        for receipt in work.glob("*.npz"):
            for path in (receipt, receipt.with_suffix(".tar"), work.parent / f"{receipt.stem}.tar"):
                path.unlink(missing_ok=True)
        for other in work.glob("[0-9a-f]" * 64):
            other.unlink()
        (work / stamp).touch()
    left = [task for task in tasks if not (work / task.name).with_suffix(".npz").exists()]
    if len(left) < len(tasks):
        log.info(f"Continuing: {len(tasks) - len(left)} of {len(tasks)} shards are done.")
    _inherited[:] = [packer]
    count = max(1, min(len(left), packer.packing.workers or resources.cores()))
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), become_worker, (os.getpid(),))
    try:
        for _ in track(pool.map(_write_in_worker, left), len(left), "Packing"):
            pass
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _finish(packer: _Packer, tasks: list[_Task], header: dict[str, Any]) -> None:
    work, out, bad = packer.work, packer.work.parent, BadSamples(packer.config.max_bad_samples)
    listed: dict[str, Any] = {}
    for split in packer.sources:
        rows, shards = [], []
        for task in (task for task in tasks if task.split == split):
            with np.load((work / task.name).with_suffix(".npz")) as receipt:
                entry, unreadable = json.loads(str(receipt["notes"]))
                rows.append(receipt["rows"])
            shards.append(entry)
            bad.add([unreadable])
        listed[split] = {"table": f"{split}.index.npy", "shards": shards}
        with output(out / listed[split]["table"]) as file:
            np.save(file, np.concatenate(rows))
        size = format_bytes(sum(shard["size"] for shard in shards))
        log.info(f"{split}: {sum(map(len, rows)):,} samples in {len(shards)} shards, {size}")
    for task in tasks:
        if (work / task.name).exists():
            (work / task.name).replace(out / task.name)
    with output(out / "index.json") as file:
        file.write(json.dumps(header | {"splits": listed}, indent=1).encode() + b"\n")
    shutil.rmtree(work)
    log.info(f"Train on it with --data {out}")
