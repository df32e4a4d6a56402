"""`--cache`: a source's samples in one mapped file, built once on each node and shared by its ranks.

The first rank to take the lock builds the file, and the others then find it. On disk it is an entry of the byte cache.
In RAM it is anonymous: it needs no /dev/shm, and goes with the last process that maps it. `cache_file` has its layout.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.facts import survey
from dtrain.data.image_defaults import SMALL_SIDE
from dtrain.data.loading.cache_file import FORMAT, Cached, CacheWriter
from dtrain.data.sources.base import Sample, Source
from dtrain.data.store.byte_cache import ByteCache, Opened, Writer
from dtrain.data.transforms import seekable
from dtrain.data.transforms.decode import Stored, open_picture, pixels_of
from dtrain.data.transforms.geometry import shrink
from dtrain.data.transforms.jpeg import Jpeg
from dtrain.distributed.world import World, once_on_each_node
from dtrain.errors import BadImage, UserError, format_bytes
from dtrain.runtime import resources
from dtrain.runtime.files import locked, using_cache
from dtrain.runtime.logs import log, progress_bar, track
from dtrain.runtime.seeding import digest

_MAX_AUTO_BYTES = 2e9  # `--cache auto` caches nothing larger
_CHUNK = 256  # the samples loaded at a time
_SAMPLES_TO_ESTIMATE = 64
_TABLE_ROW_BYTES = 40


def with_cache(
    source: Source, config: DataConfig, world: World | None = None, *, train: bool = False, for_crops: bool = False
) -> Source:
    """Every rank of `world` must call this. Returns `source` read through the cache that `config` asks for, if any.

    The cache is built if this node lacks it. `config.channels` must have been decided. `train` says that `source` is
    the training set, and `for_crops` that random crops will be taken, which are cheaper in seekable JPEGs.
    """
    wants_cache = _wants_cache(source, config)
    if config.cache == "none":
        return source
    # A stamp may look at every image file. Under `--cache auto` the ranks may decide differently, so all take part.
    stamp = once_on_each_node(lambda: source.stamp() if wants_cache else None, world or World())
    if not wants_cache:
        return source
    builder = _Builder(source, config, for_crops)
    cache = ByteCache(config.cache_dir, config.cache_size)
    series = _series(source, config, train)
    name = f"{series}-{digest(FORMAT, stamp or source.stamp(), builder.makes_seekable)[:32]}"
    if config.cache_in == "ram" and hasattr(os, "memfd_create"):
        return Cached(source, _open_in_ram(cache, series, name, builder))

    def write(writer: Writer) -> None:
        cure = "Give a larger --cache-size, on a --cache-dir that has the room"
        builder.build(writer.write, room=cache.limit, place=str(cache.folder), cure=cure)

    cache.touch(name)
    return Cached(source, cache.open(name, write, replaces=series))


def _series(source: Source, config: DataConfig, train: bool) -> str:
    """What the caches of one split have in common as its images come and go. The newest replaces the others."""
    pixels = None
    if config.cache != "encoded":
        pixels = (config.channels, config.cache_max_side, config.pixel_range)
    part = None
    if config.draws_validation_set or config.max_samples:  # then several parts have the source's name
        seed = config.seed if config.val_fraction or config.max_samples else None
        part = (train, config.val_fraction, config.folds, config.fold, config.max_samples, config.split_seed, seed)
    return digest(source.name, pixels, part)[:16]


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


def _is_worth_caching(source: Source, config: DataConfig) -> bool:
    """Decide for `--cache auto`: it takes local files of small images that fit in memory with ease."""
    room = min(_MAX_AUTO_BYTES, resources.free_memory() / 4)
    if source.pixels is not None or source.is_fetched or source.runs_user_code:
        return False
    if len(source) * _TABLE_ROW_BYTES > room:
        return False
    facts = source.known_facts(np.arange(len(source)))
    if facts is None:  # a cache is no reason to start the first pass
        facts = survey(source, None)
    channels = np.maximum(facts["channels"], (config.channels or 0) // facts.shape[1])
    size = (facts["height"].astype(np.float64) * facts["width"] * channels).sum() + len(facts) * _TABLE_ROW_BYTES
    are_small = np.maximum(facts["height"], facts["width"]).mean() <= SMALL_SIDE
    return bool(are_small and size * len(source) / len(facts) < room)


def _open_in_ram(cache: ByteCache, series: str, name: str, builder: "_Builder") -> Opened:
    """Open the anonymous cache file `name`, building it unless a living process has it.

    Such a file has no path but its builder's /proc/PID/fd/N, which is written into the lock file.
    """
    with using_cache(cache.folder), locked(cache.folder / f"ram-{series}") as lock:
        with suppress(OSError, ValueError):  # nobody has built it, or its builder has gone
            path = lock.read().decode()
            if f"dtrain-{name}" in os.readlink(path):
                return Opened(os.open(path, os.O_RDONLY), os.stat(path).st_size)
        with open(os.memfd_create(f"dtrain-{name}"), "wb") as file:
            builder.build(
                file.write,
                room=resources.free_memory() * 0.8,
                place="RAM",
                cure="Use --cache-in disk with a --cache-dir that has the room",
                on_progress=lambda: os.utime(lock.fileno()),  # for those who wait
            )
            opened = Opened(os.dup(file.fileno()), file.tell())
        with suppress(OSError):  # on a full disk, each rank builds a cache of its own
            lock.truncate(0)
            os.pwrite(lock.fileno(), f"/proc/{os.getpid()}/fd/{opened.descriptor}".encode(), 0)
        return opened


class _Builder:
    """Loads a source's samples into a cache file. The arguments are those of `with_cache`."""

    def __init__(self, source: Source, config: DataConfig, for_crops: bool) -> None:
        self._source = source
        self._config = config
        self._decodes = config.cache != "encoded"
        #: Whether JPEGs are rewritten, without loss, so that a crop decodes alone.
        self.makes_seekable = for_crops and not self._decodes and seekable.has_jpegtran()

    def build(
        self,
        write: Callable[[bytes], object],
        room: float,
        place: str,
        cure: str,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """Hand the file to `write`, or raise `UserError` if it needs more than `room` bytes in `place`."""
        count = len(self._source)

        def check_room(size: float) -> None:
            if size > room:
                smaller = "--cache encoded or a small --cache-max-side" if self._decodes else "--cache none"
                raise UserError(
                    f"--cache: {self._source.name} needs about {format_bytes(size)}, but {place} has room for "
                    f"{format_bytes(room)}. {cure}, or use {smaller}."
                )

        expected = self._estimate_bytes()
        check_room(expected)
        how = ", with restart markers added to its JPEGs" if self.makes_seekable else ""
        log.info(f"Caching {self._source.name} in {place}{how}: about {format_bytes(expected)}")

        writer = CacheWriter(write, count)
        # With tiny images the time goes to Python, and threads would only contend for the GIL.
        is_tiny = expected / count < 3 * SMALL_SIDE**2 and not self.makes_seekable
        with ThreadPoolExecutor(resources.cores()) as executor, progress_bar("Caching", count) as advance:
            for first in range(0, count, _CHUNK):
                indices = range(first, min(count, first + _CHUNK))
                samples = map(self._load, indices) if is_tiny else executor.map(self._load, indices)
                for index, sample in zip(indices, samples, strict=True):
                    if sample is not None:
                        writer.add(index, *sample)
                    advance(1)
                on_progress()
                if writer.image_bytes > room:  # the estimate was too low
                    check_room(writer.image_bytes * count / indices.stop)
        writer.finish()

    def _estimate_bytes(self) -> float:
        """Estimate the file's size from a few samples. Their facts would not tell what stays encoded, or its size."""
        count = len(self._source)
        tried = min(count, _SAMPLES_TO_ESTIMATE)
        last = tried - 1 if self._source.is_fetched else count - 1  # samples from all over would each fetch a block
        indices = np.linspace(0, last, tried).astype(np.int64).tolist()
        total = sum(_size_of(self._load(index)) for index in track(indices, tried, "Sizing the cache"))
        return count * (total / tried + _TABLE_ROW_BYTES)

    def _load(self, index: int) -> Sample | None:
        """Return a sample as the cache stores it, or None if it is unreadable."""
        try:
            images, label = self._source.read(index)
            if self._decodes:
                channels = self._config.channels // len(images) if self._config.channels else None
                images = tuple(self._decode(image, channels) for image in images)
            if self.makes_seekable:
                images = tuple(seekable.rewrite(image) if isinstance(image, bytes) else image for image in images)
        except BadImage:
            return None
        return images, label

    def _decode(self, image: Stored, channels: int | None) -> Stored:
        max_side = self._config.cache_max_side
        picture = open_picture(image, channels, self._config.pixel_range)
        if isinstance(picture, Jpeg) and picture.is_large and not max_side:
            return image  # its crops are decoded at a reduced scale, which full-size pixels would not match
        return shrink(pixels_of(picture), max_side)


def _size_of(sample: Sample | None) -> int:
    """Return the bytes that a sample's images and label take in the cache."""
    if sample is None:
        return 0
    images, label = sample
    size = np.asarray(label).nbytes
    for image in images:
        size += len(image) if isinstance(image, bytes) else image.nbytes
    return size
