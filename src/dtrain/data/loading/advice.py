"""Naming the flag that would help a loader most, when training waits for it."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from dtrain.config import ResolvedConfig
from dtrain.config.values import height_width
from dtrain.data.image_defaults import SMALL_SIDE
from dtrain.data.loading.streams import MOST_WORKERS
from dtrain.data.sources.base import Source
from dtrain.data.transforms import jpeg, seekable
from dtrain.data.transforms.decode import decode
from dtrain.errors import BadImage
from dtrain.runtime import resources

_SAMPLES_TRIED = 6


@dataclass
class _Trial:
    """What reading and decoding a few samples showed."""

    samples: int = 0  # that were readable
    shapes: list[tuple[int, ...]] = field(default_factory=list)  # of their images, [H, W, C]
    file_bytes: int = 0
    reading_seconds: float = 0.0
    decoding_seconds: float = 0.0
    gains_by_seeking: bool = False


def best_flag(source: Source, config: ResolvedConfig, cores: int, for_crops: bool) -> str | None:
    """Try a few samples, and return a sentence about what would load them faster, or None if no flag is likely to.

    Args:
        source: The training set, without its cache.
        config: The run's settings.
        cores: How many this rank has.
        for_crops: Whether training decodes only each crop, and so gains from seekable JPEGs.
    """
    if config.workers is not None and config.workers < min(cores - 1, MOST_WORKERS):
        return f"A rank has {cores} cores, so leaving out `--workers {config.workers}` should help most."
    if source.runs_user_code or source.is_fetched:  # to try samples would disturb the workers, or download them
        return None
    if source.pixels is not None or config.cache_max_side:
        return None
    trial = _try_samples(source, config)
    if not trial.samples:
        return None
    if config.cache == "auto" and max(max(height, width) for height, width, _ in trial.shapes) <= SMALL_SIDE:
        return None  # such small images are cached already, if they fit

    times_as_many = len(source) / trial.samples
    encoded = _with_place("--cache encoded", trial.file_bytes * times_as_many, config)
    if trial.reading_seconds > trial.decoding_seconds and config.cache in ("auto", "none"):
        return f"Reading the files takes longer than decoding them, so `{encoded}` should help most."

    seeking = None
    if for_crops and trial.gains_by_seeking:
        if not seekable.has_jpegtran():
            seeking = f"`{encoded}` decodes only each crop once jpegtran is installed: {seekable.HOW_TO_INSTALL}."
        elif config.cache != "encoded":
            seeking = f"`{encoded}` decodes only each crop, and keeps the batches as they are."

    # This goes for `--cache decoded` too, which leaves a large JPEG encoded.
    if np.median([height * width for height, width, _ in trial.shapes]) >= jpeg.LARGE_PIXELS:
        side = 3 * max(height_width(config.image_size))  # which leaves most crops about as large as the model's input
        flags = f"--cache-max-side {side}"
        if config.cache in ("none", "encoded"):  # these refuse that flag
            flags = f"--cache decoded {flags}"
        flags = _with_place(flags, _decoded_bytes(trial.shapes, side) * times_as_many, config)
        shrinking = f"The images are large, so `{flags}` should help most, though it starts a new run on shrunk ones."
        return f"{shrinking} {seeking}" if seeking else shrinking
    if config.cache == "decoded":
        return None
    if _fits_in_memory(_decoded_bytes(trial.shapes) * times_as_many):
        return "The decoded images would fit in memory, so `--cache decoded` should help most."
    return seeking


def _fits_in_memory(cache_bytes: float) -> bool:
    return cache_bytes < resources.free_memory() / 2


def _with_place(flags: str, cache_bytes: float, config: ResolvedConfig) -> str:
    """Return the flags of a cache, with `--cache-in disk` if it is too large for memory."""
    if config.cache_in == "ram" and not _fits_in_memory(cache_bytes):
        return f"{flags} --cache-in disk"
    return flags


def _decoded_bytes(shapes: list[tuple[int, ...]], max_side: float = math.inf) -> float:
    """Return the size of images of these shapes, once they are shrunk so that no side is longer than `max_side`."""
    total = 0.0
    for height, width, channels in shapes:
        scale = min(1, max_side / max(height, width))
        total += height * width * channels * scale**2
    return total


def _try_samples(source: Source, config: ResolvedConfig) -> _Trial:
    trial = _Trial()
    for index in np.linspace(0, len(source) - 1, _SAMPLES_TRIED).astype(np.int64).tolist():
        with suppress(BadImage):
            began = time.perf_counter()
            images, _ = source.read(index)
            read_at = time.perf_counter()
            channels = config.channels // len(images)
            trial.shapes += [decode(image, channels, config.pixel_range).shape for image in images]
            trial.reading_seconds += read_at - began
            trial.decoding_seconds += time.perf_counter() - read_at
            trial.samples += 1
            for image in images:
                trial.file_bytes += len(image) if isinstance(image, bytes) else image.nbytes
                if seekable.would_gain(image):
                    trial.gains_by_seeking = True
    return trial
