"""`--cache`: a source's images in one mapped file, built once per node and shared by its ranks.

In RAM the file is anonymous: it needs no /dev/shm, and goes with the last process that maps it.
It holds the images end to end, then a table of [offset, bytes, H, W, C], the labels, and the counts.
"""

import mmap
import os
import shutil
import struct
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.image_defaults import SMALL_SIDE, probe
from dtrain.data.sources.base import Sample, Source
from dtrain.data.sources.shard_set import ShardSet, fetcher_of
from dtrain.data.sources.view import View
from dtrain.data.transforms.decode import Stored, open_picture, pixels_of
from dtrain.data.transforms.geometry import shrink
from dtrain.data.transforms.jpeg import Jpeg
from dtrain.errors import BadImage, UserError, format_bytes
from dtrain.runtime import resources
from dtrain.runtime.files import atomic, cache_folder, locked
from dtrain.runtime.logs import log, track
from dtrain.runtime.seeding import digest

FORMAT = 1
_AUTO_BYTES = 2e9
_CHUNK = 256
_TRAILER = struct.Struct("<qq")


def with_cache(source: Source, config: DataConfig) -> Source:
    """`config.channels` must be resolved."""
    decoded = config.cache == "decoded" or (config.cache_max_side is not None and config.cache != "encoded")
    if config.cache_max_side and config.cache in ("none", "encoded"):
        raise UserError(f"--cache-max-side needs a decoded cache, not --cache {config.cache}.")
    if source.runs_user_code and (decoded or config.cache == "encoded"):
        raise UserError("--cache would freeze the randomness in your dataset. Leave it out, or `dtrain pack` it.")
    if config.cache == "none" or (config.cache == "auto" and not decoded and not _is_small(source)):
        return source
    decoded = config.cache != "encoded"
    folder = cache_folder(config.cache_dir, "images")
    slot = digest(FORMAT, source.name, source.fingerprint, decoded, config.channels, config.cache_max_side)[:16]
    name = f"{slot}-{digest(source.stamp())[:16]}"
    builder = _Builder(source, config, decoded)
    with locked(folder / f"{slot}.lock"):
        if config.cache_in == "ram" and hasattr(os, "memfd_create"):
            return Cached(source, _in_ram(folder / f"{slot}.ram", name, builder))
        if not (folder / name).exists():
            for stale in (*folder.glob(f"{slot}-*"), *folder.glob(f".{slot}-*")):
                stale.unlink()
            with atomic(folder / name) as file:
                builder.write(file, shutil.disk_usage(folder).free, str(folder))
        return Cached(source, os.open(folder / name, os.O_RDONLY))


def _is_small(source: Source) -> bool:
    if source.pixels is not None or fetcher_of(source.shards) or source.runs_user_code:
        return False
    shapes = probe(source)
    size = len(source) * max(sum(int(np.prod(shape)) for shape in sample) for sample in shapes)
    small = all(max(shape[:2]) <= SMALL_SIDE for sample in shapes for shape in sample)
    room = min(_AUTO_BYTES, resources.free_memory() / 4)
    return small and size < room and _Builder(source, DataConfig(), True).estimate() < room


def _in_ram(pointer: Path, name: str, builder: "_Builder") -> int:
    with suppress(OSError):
        theirs = pointer.read_text()
        if f"dtrain-{name}" in os.readlink(theirs):
            return os.open(theirs, os.O_RDONLY)
    descriptor = os.memfd_create(f"dtrain-{name}")
    with open(descriptor, "wb") as file:
        builder.write(file, resources.free_memory() * 0.8, "RAM")
        descriptor = os.dup(descriptor)
    pointer.write_text(f"/proc/{os.getpid()}/fd/{descriptor}")
    return descriptor


class _Builder:
    def __init__(self, source: Source, config: DataConfig, decoded: bool) -> None:
        self._source, self._config, self._decoded = source, config, decoded

    def _load(self, index: int) -> tuple[Sequence[Stored], float]:
        """What cannot be read is left to the source, whose error then comes where it would without a cache."""
        try:
            images, label = self._source.read(index)
            return [self._prepare(image, len(images)) for image in images] if self._decoded else images, label
        except BadImage:
            return [], self._source.labels[index] if self._source.labels_at_hand else 0

    def _prepare(self, image: Stored, stacked: int) -> Stored:
        picture = open_picture(image, self._config.channels and self._config.channels // stacked)
        if isinstance(picture, Jpeg) and picture.is_large and not self._config.cache_max_side:
            return image  # its crops are decoded at a reduced scale, which full-size pixels would not match
        return shrink(pixels_of(picture), self._config.cache_max_side)

    def estimate(self) -> float:
        count = len(self._source)
        tried = (
            np.arange(min(count, 64)) if fetcher_of(self._source.shards) else np.linspace(0, count - 1, min(count, 64))
        )
        sizes = [sum(len(i) if isinstance(i, bytes) else i.size for i in self._load(int(n))[0]) for n in tried]
        return count * (float(np.mean(sizes)) + 48)

    def write(self, file: BinaryIO, room: float, place: str) -> None:
        source, count, expected = self._source, len(self._source), self.estimate()

        def refuse_over(size: float) -> None:
            if size > room:
                raise UserError(
                    f"--cache: {source.name} needs about {format_bytes(size)}, but {place} has room for {format_bytes(room)}. "
                    "Use --cache encoded, --cache-max-side, or --cache-in disk with a larger --cache-dir."
                )

        refuse_over(expected)
        log.info(f"Caching {source.name} in {place}: about {format_bytes(expected)}")
        table, labels, at = np.zeros((count, len(probe(source)[0]), 5), np.int64), np.zeros(count), 0
        tiny = expected / count < 3 * SMALL_SIDE**2  # then the time goes to Python, and threads only contend
        with ThreadPoolExecutor(resources.cores()) as pool:
            for first in track(range(0, count, _CHUNK), -(-count // _CHUNK), "Caching"):
                indices = range(first, min(count, first + _CHUNK))
                loaded = (map if tiny else pool.map)(self._load, indices)
                for index, (images, labels[index]) in zip(indices, loaded, strict=True):
                    for row, image in zip(table[index], images, strict=False):
                        encoded = isinstance(image, bytes)
                        size = file.write(image if encoded else np.ascontiguousarray(image).data)  # type: ignore[arg-type]
                        row[:] = at, size, *((0, 0, 0) if isinstance(image, bytes) else image.shape)
                        at += size
                refuse_over(at * count / indices.stop if at > room else 0)
        file.write(bytes(-at % 8) + table.tobytes() + labels.tobytes() + _TRAILER.pack(*table.shape[:2]))
        file.flush()


class Cached(View):
    def __init__(self, base: Source, descriptor: int) -> None:
        super().__init__(base)
        weakref.finalize(self, os.close, descriptor)
        # A private mapping shares its pages all the same, and torch wants arrays that it may write.
        self._bytes = np.frombuffer(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY), np.uint8)
        count, stacked = _TRAILER.unpack(self._bytes[-_TRAILER.size :].tobytes())
        tail = self._bytes[-_TRAILER.size - 8 * count * (5 * stacked + 1) : -_TRAILER.size]
        self._table = tail[: -8 * count].view(np.int64).reshape(count, stacked, 5)
        self._labels = tail[-8 * count :].view(np.float64)
        if base.shards:  # they keep their order, but none is fetched again
            self.shards = ShardSet(base.shards.sizes)
        if not base.labels_at_hand:
            self.labels = self._labels
        shape = self._table[0, 0, 2:]
        if stacked == 1 and shape.all() and (self._table[:, 0, 2:] == shape).all():
            self.pixels = self._bytes[: count * shape.prod()].reshape(count, *shape)
        else:
            self.pixels = None

    def read(self, index: int) -> Sample:
        images: list[Stored] = []
        for offset, size, *shape in self._table[index].tolist():
            if not size:
                return super().read(index)
            data = self._bytes[offset : offset + size]
            images.append(data.reshape(shape) if shape[0] else data.tobytes())
        return tuple(images), self._labels[index]
