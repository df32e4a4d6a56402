"""Naming the flag that would help a loader most, when training waits for it."""

import numpy as np

from dtrain.config import ResolvedConfig
from dtrain.config.values import height_width
from dtrain.data.loading import cache
from dtrain.data.loading.streams import MOST_WORKERS
from dtrain.data.sources.base import Source
from dtrain.data.transforms import jpeg, seekable
from dtrain.runtime import resources


def best_flag(source: Source, config: ResolvedConfig, cores: int, for_crops: bool) -> str | None:
    """A sentence about what would load the images faster, or None if no flag is likely to.

    Args:
        source: The training set, without its cache.
        config: The run's settings.
        cores: How many this rank has.
        for_crops: Whether training decodes only each crop, and so gains from seekable JPEGs.
    """
    if config.workers is not None and config.workers < min(cores - 1, MOST_WORKERS):
        return f"A rank has {cores} cores, so leaving out `--workers {config.workers}` should help most."
    if source.runs_user_code or source.is_fetched or source.pixels is not None or config.cache_max_side:
        return None
    facts = cache.facts_at_hand(source)
    if config.cache == "auto" and cache.are_small(facts):
        return None  # they are cached already, if they fit

    if np.median(facts["height"].astype(np.int64) * facts["width"]) >= jpeg.LARGE_PIXELS:
        side = 3 * max(height_width(config.image_size))  # which leaves most crops about as large as the model's input
        flags = f"--cache-max-side {side}"
        if config.cache in ("none", "encoded"):  # these refuse that flag
            flags = f"--cache decoded {flags}"
        return f"The images are large, so `{flags}` should help most, though it starts a new run on shrunk ones."
    if config.cache == "decoded":
        return None
    if len(source) * cache.decoded_bytes(facts, config) < resources.free_memory() / 2:
        return "The decoded images would fit in memory, so `--cache decoded` should help most."
    if config.cache == "encoded":
        return None
    advice = "If the file system is slow, `--cache encoded` should help most, with `--cache-in disk` for a large set."
    if for_crops and seekable.has_jpegtran():
        advice += " It also decodes only each crop of a JPEG."
    return advice
