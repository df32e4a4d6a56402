"""`--cache`: a source's samples in one mapped file, built once on each node and shared by its ranks.

The first rank to take the lock builds the file, and the others then find it. In RAM the file is anonymous: it
needs no /dev/shm, and goes with the last process that maps it. `cache_file` has its layout.
"""

import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.image_defaults import SMALL_SIDE, first_shapes
from dtrain.data.loading.cache_file import FORMAT, Cached, CacheWriter, is_whole
from dtrain.data.sources.base import Sample, Source
from dtrain.data.sources.shard_set import fetcher_of
from dtrain.data.transforms import seekable
from dtrain.data.transforms.bit_depth import PixelRange
from dtrain.data.transforms.decode import Stored, open_picture, pixels_of
from dtrain.data.transforms.geometry import shrink
from dtrain.data.transforms.jpeg import Jpeg
from dtrain.distributed.per_node import once_on_each_node
from dtrain.distributed.world import World
from dtrain.errors import BadImage, UserError, format_bytes
from dtrain.runtime import resources
from dtrain.runtime.files import atomic, cache_folder, locked, using_cache
from dtrain.runtime.logs import log
from dtrain.runtime.progress import note_progress, track
from dtrain.runtime.seeding import digest

_MAX_AUTO_BYTES = 2e9  # `--cache auto` caches nothing larger
_CHUNK = 256  # the samples loaded at a time
_SAMPLES_TO_ESTIMATE = 64
_SAMPLES_TO_LOOK_AT = 8
_TABLE_ROW_BYTES = 40
_SEEKABLE = "-seekable"  # ends the name of a cache of seekable JPEGs, which also serves those who need none
_ENTRY_SALT = 1  # part of the names on disk: with another value, outdated files would not be found and deleted


def with_cache(source: Source, config: DataConfig, world: World | None = None, *, for_crops: bool = False) -> Source:
    """Every rank of `world` must call this. Returns `source` read through the cache that `config` asks for, if any.

    The cache is built if this node lacks it. `config.channels` must have been decided. `for_crops` says that
    random crops will be taken, so that an encoded cache does well to make its JPEGs seekable.
    """
    wants_cache = _wants_cache(source, config)
    if config.cache == "none":
        return source
    # A stamp looks at every image file. Under `--cache auto` the ranks may decide differently, so all take part.
    stamp = once_on_each_node(lambda: source.stamp() if wants_cache else None, world or World(), config.cache_dir)
    if not wants_cache:
        return source
    decoded = config.cache != "encoded"
    makes_seekable = for_crops and not decoded and _can_make_seekable(source)
    builder = _Builder(
        source,
        decoded=decoded,
        makes_seekable=makes_seekable,
        channels=config.channels,
        max_side=config.cache_max_side,
        pixel_range=config.pixel_range,
    )
    folder = cache_folder(config.cache_dir, "images")
    # The first half of the name is the data set and the settings. The second changes when an image does, or
    # the format, and the new file then replaces the old.
    entry = digest(_ENTRY_SALT, source.name, source.fingerprint, decoded, config.channels, config.cache_max_side)[:16]
    if decoded and config.pixel_range:
        entry = digest(entry, config.pixel_range)[:16]
    name = f"{entry}-{digest(FORMAT, stamp or source.stamp())[:16]}"
    if makes_seekable:
        name += _SEEKABLE
    with using_cache(folder), locked(folder / f"{entry}.lock"):
        if config.cache_in == "ram" and hasattr(os, "memfd_create"):
            descriptor = _open_in_ram(folder / f"{entry}.ram", name, builder)
        else:
            descriptor = _open_on_disk(folder / name, entry, builder)
        return Cached(source, descriptor)


def _wants_cache(source: Source, config: DataConfig) -> bool:
    if config.cache_max_side and config.cache in ("none", "encoded"):
        raise UserError(f"--cache-max-side needs a decoded cache, not --cache {config.cache}.")
    if config.cache == "none":
        return False
    if config.cache == "auto" and config.cache_max_side is None:
        return _is_worth_caching(source, config)
    if source.runs_user_code:
        raise UserError("--cache would freeze the randomness in your dataset. Leave it out, or `dtrain pack` it.")
    return True


def _can_make_seekable(source: Source) -> bool:
    """Whether jpegtran is installed. If it is not, say what the source would gain by it."""
    if seekable.has_jpegtran():
        return True
    if fetcher_of(source.shards):  # a look at its files could fetch a shard that a finished cache makes needless
        return False
    for index in range(min(len(source), _SAMPLES_TO_LOOK_AT)):
        with suppress(BadImage):
            images, _ = source.read(index)
            if any(seekable.would_gain(image) for image in images):
                log.info(
                    "With jpegtran, --cache encoded would decode only the crop of each JPEG, to the same pixels in "
                    f"about a third less time. Install it with {seekable.HOW_TO_INSTALL}."
                )
                break
    return False


def _is_worth_caching(source: Source, config: DataConfig) -> bool:
    """Decide for `--cache auto`: it takes local files of small images that fit in memory with ease."""
    if source.pixels is not None or fetcher_of(source.shards) or source.runs_user_code:
        return False
    largest_sample = 0
    for shapes in first_shapes(source):
        if any(max(height, width) > SMALL_SIDE for height, width, _ in shapes):
            return False
        largest_sample = max(largest_sample, sum(math.prod(shape) for shape in shapes))
    room = min(_MAX_AUTO_BYTES, resources.free_memory() / 4)
    if len(source) * largest_sample >= room:
        return False
    # Those were only the first few samples. The estimate looks all over the source.
    builder = _Builder(source, decoded=True, channels=config.channels, max_side=None, pixel_range=config.pixel_range)
    return builder.estimate_bytes() < room


def _open_in_ram(pointer: Path, name: str, builder: "_Builder") -> int:
    """Return a descriptor of the anonymous cache file `name`, building it unless a living process has it.

    Such a file has no path but its builder's /proc/PID/fd/N, which is written to `pointer`.
    """
    with suppress(OSError, ValueError):  # nobody has built it, its builder has gone, or the pointer is damaged
        path = pointer.read_text()
        if f"dtrain-{name}" in os.readlink(path):
            return os.open(path, os.O_RDONLY)
    with open(os.memfd_create(f"dtrain-{name}"), "wb") as file:
        builder.write(file, room=resources.free_memory() * 0.8, place="RAM")
        descriptor = os.dup(file.fileno())
    try:
        pointer.write_text(f"/proc/{os.getpid()}/fd/{descriptor}")
    except OSError as error:
        log.warning(
            f"Cannot write {pointer}: {error.strerror}. Each rank keeps a cache of its own in RAM; with another "
            "--cache-dir they share one."
        )
    return descriptor


def _open_on_disk(path: Path, entry: str, builder: "_Builder") -> int:
    """Return a descriptor of the cache file `path`. If it is missing or cut, build it in place of `entry`'s others."""
    folder = path.parent
    seekable_path = folder / (path.name + _SEEKABLE)
    if is_whole(seekable_path):
        path = seekable_path
    elif not is_whole(path):
        outdated = list(folder.glob(f"{entry}-*"))
        unfinished = list(folder.glob(f".{entry}-*"))
        for stale in outdated + unfinished:
            stale.unlink()
        with atomic(path) as file:
            builder.write(file, room=shutil.disk_usage(folder).free, place=str(folder))
    return os.open(path, os.O_RDONLY)


class _Builder:
    """Loads a source's samples into a cache file.

    Args:
        source: The samples.
        decoded: Whether to store pixels, rather than the images as the source holds them.
        channels: The channels of a decoded sample, all its images together. None keeps their own.
        max_side: Decoded images are shrunk so that no side is longer. None keeps their size.
        pixel_range: The values of a 16-bit, 32-bit or float image that are decoded to 0 and 255.
        makes_seekable: Whether JPEGs that stay encoded are rewritten, without loss, so that a crop decodes alone.
    """

    def __init__(
        self,
        source: Source,
        decoded: bool,
        channels: int | None,
        max_side: int | None,
        pixel_range: PixelRange | None,
        makes_seekable: bool = False,
    ) -> None:
        self._source = source
        self._decoded = decoded
        self._channels = channels
        self._max_side = max_side
        self._pixel_range = pixel_range
        self._makes_seekable = makes_seekable

    def _load(self, index: int) -> Sample | None:
        """Return a sample as the cache stores it, or None if it is unreadable."""
        note_progress()
        try:
            images, label = self._source.read(index)
            if self._decoded:
                channels = self._channels // len(images) if self._channels else None
                images = tuple(self._decode(image, channels) for image in images)
            if self._makes_seekable:
                images = tuple(seekable.rewrite(image) if isinstance(image, bytes) else image for image in images)
        except BadImage:
            return None
        return images, label

    def _decode(self, image: Stored, channels: int | None) -> Stored:
        picture = open_picture(image, channels, self._pixel_range)
        if isinstance(picture, Jpeg) and picture.is_large and not self._max_side:
            return image  # its crops are decoded at a reduced scale, which full-size pixels would not match
        pixels = pixels_of(picture)
        if isinstance(picture, Jpeg) and picture.losses and not self._max_side:
            return image  # so that the loader meets the damage, and names the file
        return shrink(pixels, self._max_side)

    def estimate_bytes(self) -> float:
        """Estimate the file's size from a few samples."""
        count = len(self._source)
        tried = min(count, _SAMPLES_TO_ESTIMATE)
        if fetcher_of(self._source.shards):  # samples from all over would each fetch a shard
            indices = np.arange(tried)
        else:
            indices = np.linspace(0, count - 1, tried).astype(np.int64)
        total = sum(_size_of(self._load(index)) for index in indices.tolist())
        return count * (total / tried + _TABLE_ROW_BYTES)

    def write(self, file: BinaryIO, room: float, place: str) -> None:
        """Write the cache, or raise `UserError` if it needs more than `room` bytes. `place` is for messages."""
        count = len(self._source)
        expected = self.estimate_bytes()
        if expected > room:
            raise self._too_large(expected, room, place)
        how = ", with restart markers added to its JPEGs" if self._makes_seekable else ""
        log.info(f"Caching {self._source.name} in {place}{how}: about {format_bytes(expected)}")

        writer = CacheWriter(file, samples=count, images_per_sample=len(first_shapes(self._source)[0]))
        # With tiny images the time goes to Python, and threads would only contend for the GIL.
        is_tiny = expected / count < 3 * SMALL_SIDE**2 and not self._makes_seekable
        chunk_starts = range(0, count, _CHUNK)
        with ThreadPoolExecutor(resources.cores()) as executor:
            for first in track(chunk_starts, len(chunk_starts), "Caching"):
                indices = range(first, min(count, first + _CHUNK))
                samples = map(self._load, indices) if is_tiny else executor.map(self._load, indices)
                for index, sample in zip(indices, samples, strict=True):
                    if sample is not None:
                        writer.add(index, *sample)
                if writer.image_bytes > room:  # the estimate was too low
                    raise self._too_large(writer.image_bytes * count / indices.stop, room, place)
        writer.finish()

    def _too_large(self, size: float, room: float, place: str) -> UserError:
        smaller = "--cache encoded or a small --cache-max-side" if self._decoded else "--cache none"
        return UserError(
            f"--cache: {self._source.name} needs about {format_bytes(size)}, but {place} has room for "
            f"{format_bytes(room)}. Use --cache-in disk with a --cache-dir that has the room, or {smaller}."
        )


def _size_of(sample: Sample | None) -> int:
    """Return the bytes that a sample's images and label take in the cache."""
    if sample is None:
        return 0
    images, label = sample
    size = np.asarray(label).nbytes
    for image in images:
        size += len(image) if isinstance(image, bytes) else image.nbytes
    return size
