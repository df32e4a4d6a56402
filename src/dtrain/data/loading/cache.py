"""A source that keeps its samples on the node, for all its ranks and their workers.

Whoever first reads a sample adds it. So a default cache fills while the first epoch trains, and one that a flag asks
for is simply read through once before that. `cache_choice` decides what is kept, `cache_file` has the layout, and the
files lie in the byte cache or in `shared_memory`.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.image_defaults import SMALL_SIDE
from dtrain.data.loading.cache_choice import CacheChoice
from dtrain.data.loading.cache_file import FORMAT, SAMPLE_OVERHEAD_BYTES, CacheFile
from dtrain.data.loading.shared_memory import HAS_FILES_IN_RAM, give_way_when_needed, private_files, shared_files
from dtrain.data.sampling.sampler import split_evenly
from dtrain.data.sources.base import Sample, Source
from dtrain.data.sources.view import View
from dtrain.data.store.byte_cache import ByteCache
from dtrain.data.transforms import seekable
from dtrain.data.transforms.decode import Stored, open_picture, pixels_of
from dtrain.data.transforms.geometry import shrink
from dtrain.data.transforms.jpeg import Jpeg
from dtrain.distributed.world import World, once_on_each_node
from dtrain.errors import BadImage, UserError, format_bytes
from dtrain.runtime import resources
from dtrain.runtime.files import CacheError, using_cache
from dtrain.runtime.logs import log, progress_bar, track
from dtrain.runtime.seeding import digest

# A file takes one writer at a time, and a node's many workers decode faster than one can write.
_SAMPLES_IN_A_FILE = 8192
_MOST_FILES = 16
_CHUNK = 256  # the samples loaded at a time
_SAMPLES_TO_ESTIMATE = 64
_SHARE_IF_ASKED_FOR = 0.8  # of the free memory


def as_kept(sample: Sample, choice: CacheChoice, config: DataConfig) -> Sample:
    """`sample` as that cache keeps it. Raises `BadImage`."""
    images, label = sample
    if choice.kind == "decoded":
        channels = config.channels // len(images) if config.channels else None
        images = tuple(_decoded(image, channels, config) for image in images)
    if choice.makes_seekable:
        images = tuple(seekable.rewrite(image) if isinstance(image, bytes) else image for image in images)
    return images, label


def _decoded(image: Stored, channels: int | None, config: DataConfig) -> Stored:
    picture = open_picture(image, channels, config.pixel_range)
    if isinstance(picture, Jpeg) and picture.is_large and not config.cache_max_side:
        return image  # its crops are decoded at a reduced scale, which full-size pixels would not match
    return shrink(pixels_of(picture), config.cache_max_side)


class Cached(View):
    """The source `base`, read through `files`. Sample i belongs in file i % len(files)."""

    def __init__(self, base: Source, files: list[CacheFile], choice: CacheChoice, config: DataConfig) -> None:
        super().__init__(base)
        self._files = files
        self._choice = choice
        self._config = config
        if config.cache_max_side:
            self.pixels = None  # those of `base` are not shrunk

    def read(self, index: int) -> Sample:
        row, number = divmod(index, len(self._files))
        file = self._files[number]
        if sample := file.get(row):
            return sample
        sample = super().read(index)
        if file.is_full and not self._config.cache_max_side:  # decoding only the crop is quicker
            return sample
        # Of a damaged file a crop may be whole, and otherwise it gives the error that it would without a cache.
        with suppress(BadImage):
            sample = as_kept(sample, self._choice, self._config)
            if not file.is_full and self._is_worth_keeping(sample):
                try:
                    file.is_full = not file.add(row, sample)
                except (OSError, CacheError):
                    file.is_full = True
        return sample

    def _is_worth_keeping(self, sample: Sample) -> bool:
        """Unasked, a large JPEG is not: the system's own cache has its bytes."""
        is_default_decoded = self._choice.kind == "decoded" and self._choice.is_default
        return not (is_default_decoded and all(isinstance(image, bytes) for image in sample[0]))

    def fill(self, indices: range, threads: int, place: Path, cure: str) -> None:
        """Add those of these samples that are missing, or raise `UserError` if the cache at `place` lacks the room."""
        present = np.zeros(len(self), bool)
        for number, file in enumerate(self._files):
            present[number :: len(self._files)] = file.present()
        missing = [index for index in indices if not present[index]]
        if not missing:
            return
        room = sum(file.capacity for file in self._files)

        def refusal(need: str) -> UserError:
            smaller = (
                "--cache encoded or a small --cache-max-side" if self._choice.kind == "decoded" else "--cache none"
            )
            return UserError(
                f"--cache: {self.name} needs {need}, but {place} has room for {format_bytes(room)}. "
                f"{cure}, or use {smaller}."
            )

        def add(index: int) -> None:
            row, number = divmod(index, len(self._files))
            with suppress(BadImage):
                sample = as_kept(self._base.read(index), self._choice, self._config)
                with using_cache(place):
                    if not self._files[number].add(row, sample):
                        raise refusal("more than its first samples suggested")

        expected = len(self) * self._mean_bytes(missing)
        if expected > room:
            raise refusal(f"about {format_bytes(expected)}")
        log.info(f"Caching {self.name} in {place}: about {format_bytes(expected)}")
        # With tiny images the time goes to Python, and threads would only contend for the GIL.
        is_tiny = expected / len(self) < 3 * SMALL_SIDE**2 and not self._choice.makes_seekable
        with ThreadPoolExecutor(threads) as executor, progress_bar("Caching", len(missing)) as advance:
            for first in range(0, len(missing), _CHUNK):
                chunk = missing[first : first + _CHUNK]
                for _ in map(add, chunk) if is_tiny else executor.map(add, chunk):
                    advance(1)

    def _mean_bytes(self, indices: list[int]) -> float:
        """What a few of these samples take. Their facts would not tell what stays encoded, or its size."""
        tried = min(len(indices), _SAMPLES_TO_ESTIMATE)
        last = tried - 1 if self.is_fetched else len(indices) - 1  # samples from all over would each fetch a block
        total = 0
        for place in track(np.linspace(0, last, tried).astype(np.int64).tolist(), tried, "Sizing the cache"):
            with suppress(BadImage):
                images, _ = as_kept(self._base.read(indices[place]), self._choice, self._config)
                total += sum(len(image) if isinstance(image, bytes) else image.nbytes for image in images)
        return total / tried + SAMPLE_OVERHEAD_BYTES


def with_cache(source: Source, choice: CacheChoice, config: DataConfig, world: World, train: bool = False) -> Source:
    """Every rank must call this. Returns `source`, read through the chosen cache. `train` says which split it is."""
    if config.cache == "none":
        return source
    in_ram = config.cache_in == "ram" and HAS_FILES_IN_RAM
    may_be_private = in_ram and choice.is_default and world.size == 1

    def stamp_if_needed() -> str | None:
        if choice.kind == "none":
            return None
        facts = source.known_facts(np.arange(len(source)))
        if facts is not None and source.labels_at_hand:
            return digest(facts["digest"], source.labels, source.version())  # a pack has its originals' digests
        return None if may_be_private else source.stamp()  # which may look at every image file

    stamp = once_on_each_node(stamp_if_needed, world)  # by default the ranks may choose differently, so all take part
    if choice.kind == "none" or not (stamp or may_be_private):
        return source
    series = _series(source, choice, config, train)
    name = f"{series}-{digest(FORMAT, stamp, choice.makes_seekable)[:32]}"
    count = min(_MOST_FILES, math.ceil(len(source) / _SAMPLES_IN_A_FILE))
    rows = [len(range(number, len(source), count)) for number in range(count)]

    if in_ram:
        name += "-default" if choice.is_default else "-asked"  # only a default cache may be emptied
        files = shared_files(rows, name, series, config.cache_dir) if stamp else private_files(rows)
        room = _SHARE_IF_ASKED_FOR * (resources.free_memory() + sum(file.size for file in files))
        place, cure = Path("RAM"), "Use --cache-in disk with a --cache-dir that has the room"
    else:
        cache = ByteCache(config.cache_dir, config.cache_size)
        paths = cache.growing_entries(name, count, replaces=series)
        files = [CacheFile(path, number, cache.resize) for path, number in zip(paths, rows, strict=True)]
        room = cache.limit
        place, cure = cache.folder, "Give a larger --cache-size, on a --cache-dir that has the room"
    for file in files:
        file.capacity = min(room, choice.capacity or room) / count
        file.is_mapped = in_ram and not choice.is_default

    cached = Cached(source, files, choice, config)
    if not choice.is_default:
        cached.fill(split_evenly(len(source), world.local_size)[world.local_rank], world.cores, place, cure)
        cached.is_fetched = False  # the blocks keep their order, but none is fetched again
    elif in_ram:
        give_way_when_needed(files)
    return cached


def _series(source: Source, choice: CacheChoice, config: DataConfig, train: bool) -> str:
    """What the caches of one split have in common as its images come and go. The newest replaces the others."""
    pixels = None
    if choice.kind == "decoded":
        pixels = (config.channels, config.cache_max_side, config.pixel_range)
    part = None
    if config.draws_validation_set or config.max_samples:  # then several parts have the source's name
        seed = config.seed if config.val_fraction or config.max_samples else None
        part = (train, config.val_fraction, config.folds, config.fold, config.max_samples, config.split_seed, seed)
    return digest(source.name, pixels, part)[:16]
