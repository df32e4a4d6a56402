"""Naming the flag that would help a loader most, when training waits for it."""

import math
import time
from contextlib import suppress

import numpy as np

from dtrain.config import ResolvedConfig
from dtrain.config.values import height_width
from dtrain.data.image_defaults import SMALL_SIDE
from dtrain.data.loading.streams import MOST_WORKERS
from dtrain.data.sources.base import Source
from dtrain.data.sources.shard_set import fetcher_of
from dtrain.data.transforms import jpeg, seekable
from dtrain.data.transforms.decode import decode
from dtrain.errors import BadImage
from dtrain.runtime import resources

_SAMPLES_TRIED = 6


def best_flag(source: Source, config: ResolvedConfig, cores: int, crops_at_random: bool) -> str | None:
    """Try a few samples, and return a sentence about what would load them faster, or None if no flag is likely to.

    Args:
        source: The training set, without its cache.
        config: The run's settings.
        cores: How many this rank has.
        crops_at_random: Whether training takes random resized crops, which gain from seekable JPEGs.
    """
    if config.workers is not None and config.workers < min(cores - 1, MOST_WORKERS):
        return f"A rank has {cores} cores, so leaving out `--workers {config.workers}` should help most."
    if source.runs_user_code or fetcher_of(source.shards):  # to try samples would disturb the workers, or fetch shards
        return None
    if source.pixels is not None or config.cache == "decoded" or config.cache_max_side:
        return None
    shapes, gains, is_reading_slower = _try_samples(source, config)
    if not shapes or (config.cache == "auto" and max(max(shape[:2]) for shape in shapes) <= SMALL_SIDE):
        return None  # such small images are cached already, if they fit

    is_cached = config.cache == "encoded"
    if is_reading_slower and not is_cached:
        return "Reading the files takes longer than decoding them, so `--cache encoded` should help most."
    seeking = None
    if gains and crops_at_random and not seekable.has_jpegtran():
        seeking = f"`--cache encoded` decodes only each crop once jpegtran is installed: {seekable.HOW_TO_INSTALL}."
    elif gains and crops_at_random and not is_cached:
        seeking = "`--cache encoded` decodes only each crop, and keeps the batches as they are."

    if np.median([height * width for height, width, _ in shapes]) >= jpeg.LARGE_PIXELS:
        side = 3 * max(height_width(config.image_size))  # which leaves most crops about as large as the model's input
        flags = f"--cache decoded --cache-max-side {side}" if is_cached else f"--cache-max-side {side}"
        shrinking = f"The images are large, so `{flags}` should help most, though it starts a new run on shrunk ones."
        return f"{shrinking} {seeking}" if seeking else shrinking
    if len(source) * np.mean([math.prod(shape) for shape in shapes]) < resources.free_memory() / 2:
        return "The decoded images would fit in memory, so `--cache decoded` should help most."
    return seeking


def _try_samples(source: Source, config: ResolvedConfig) -> tuple[list[tuple[int, ...]], bool, bool]:
    """Return some images' shapes, whether any would gain by being seekable, and whether reading is the slower part."""
    shapes = []
    gains = False
    reading, decoding = 0.0, 0.0
    for index in np.linspace(0, len(source) - 1, _SAMPLES_TRIED).astype(np.int64).tolist():
        with suppress(BadImage):
            began = time.perf_counter()
            images, _ = source.read(index)
            read_at = time.perf_counter()
            shapes += [decode(image, None, config.pixel_range).shape for image in images]
            reading += read_at - began
            decoding += time.perf_counter() - read_at
            gains = gains or any(seekable.would_gain(image) for image in images)
    return shapes, gains, reading > decoding
