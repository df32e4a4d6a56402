"""Which cache a split gets. The default is the fastest that fits and repays itself.

Filling the cache of decoded pixels makes a sample's first read about half as slow again. A later read of a detailed
photo is three times as fast, so the second epoch repays that; for a small or plain image it takes the third. Making a
JPEG seekable costs as much as it saves in 40 epochs, so that is worth it only on a disk, where the next start finds it.
"""

import math
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.facts import survey
from dtrain.data.image_defaults import SMALL_SIDE
from dtrain.data.loading.cache_file import SAMPLE_OVERHEAD_BYTES
from dtrain.data.loading.shared_memory import memory_to_spare
from dtrain.data.sources.base import Source
from dtrain.data.store.byte_cache import ByteCache
from dtrain.data.transforms import jpeg, seekable
from dtrain.data.transforms.decode import Stored
from dtrain.errors import BadImage, UserError, format_bytes

# A little under two and three, since an epoch leaves out the samples that fill no batch.
_PASSES_FOR_DETAILED = 1.8
_PASSES_FOR_ANY = 2.8
_DETAILED_FILE_BYTES = 50_000
_PASSES_FOR_SEEKABLE = 40
_MOST_SAMPLES = 20_000_000
_GLANCED_AT = 8  # samples, to learn their format
_MOST_COLOURS = 4


class CacheChoice(NamedTuple):
    """A cache, or none.

    Attributes:
        kind: What it keeps: nothing, the files' bytes, or their pixels.
        description: For the lines that open a run.
        makes_seekable: Whether JPEGs are rewritten, without loss, so that a crop decodes alone.
        capacity: The most bytes of a default cache, which fills as it is read. None for one that a flag asks for.
    """

    kind: Literal["none", "encoded", "decoded"]
    description: str
    makes_seekable: bool = False
    capacity: float | None = None

    @property
    def is_default(self) -> bool:
        return self.capacity is not None


_TOO_SHORT = CacheChoice("none", "none, since this run is too short to repay one")


def choose_cache(source: Source, config: DataConfig, passes: float, for_crops: bool = False) -> CacheChoice:
    """Decide for `--cache`. It reads a few samples at most, and uses no collective.

    Args:
        source: The split.
        config: The run's settings. `channels` must have been decided.
        passes: How often this node is going to read each sample; infinite if nobody knows.
        for_crops: Whether random crops will be taken, which are cheaper in seekable JPEGs.
    """
    place = "on disk" if config.cache_in == "disk" else "in RAM"
    if config.cache_max_side and config.cache in ("none", "encoded"):
        raise UserError(f"--cache-max-side needs a decoded cache, not --cache {config.cache}.")
    if config.cache == "none":
        return CacheChoice("none", "none")
    if config.cache == "auto" and not config.cache_max_side:
        return _default(source, config, passes, for_crops, place)
    if source.runs_user_code:
        raise UserError("--cache would freeze the randomness in your dataset. Leave it out, or `dtrain pack` it.")
    if config.cache != "encoded":
        return CacheChoice("decoded", f"decoded pixels {place}")
    if for_crops and seekable.has_jpegtran():
        return CacheChoice("encoded", f"the files {place}, with restart markers added to JPEGs", makes_seekable=True)
    return CacheChoice("encoded", f"the files {place}")


def _default(source: Source, config: DataConfig, passes: float, for_crops: bool, place: str) -> CacheChoice:
    if source.pixels is not None:
        return CacheChoice("none", "none, since the images are in memory already")
    if source.runs_user_code:
        return CacheChoice("none", "none, since your dataset may give other pixels each time")
    if passes < _PASSES_FOR_DETAILED:
        return _TOO_SHORT
    facts = source.known_facts(np.arange(len(source))) if len(source) <= _MOST_SAMPLES else None
    if source.is_fetched and (facts is None or config.cache_in == "disk"):
        return CacheChoice("none", "only the shards, as they are fetched")

    glance = [] if source.is_fetched else _glance_at(source)  # or the first step would wait for other shards
    facts = survey(source, None) if facts is None else facts
    files = [image for image in glance if isinstance(image, bytes)]
    if glance and not files and facts["height"].max() > SMALL_SIDE:  # small ones gain by being cut a batch at a time
        return CacheChoice("none", "none, since the images need no decoding")
    file_bytes = sum(map(len, files)) / max(1, len(files))
    if passes < _PASSES_FOR_ANY and file_bytes < _DETAILED_FILE_BYTES:
        return _TOO_SHORT
    jpegs = [picture for picture in map(jpeg.parse, files) if picture]
    size = len(source) * _decoded_bytes_per_sample(facts, config, are_jpegs=len(jpegs) > len(glance) / 2)
    disk_room = ByteCache(config.cache_dir, config.cache_size).limit if config.cache_in == "disk" else math.inf
    room = min(memory_to_spare() / 2, disk_room)  # the model has yet to take its part
    if 0 < size <= room:
        size += len(source) * SAMPLE_OVERHEAD_BYTES
        description = f"decoded pixels {place}, about {format_bytes(size)}, filled during the first epoch"
        return CacheChoice("decoded", description, capacity=room)

    why = f"decoded pixels would take {format_bytes(size)}, and there is room for {format_bytes(room)}"
    if size == 0:
        why = "JPEGs of a megapixel or more stay encoded"
    if not (for_crops and _PASSES_FOR_SEEKABLE <= passes < math.inf and any(map(seekable.would_gain, jpegs))):
        return CacheChoice("none", f"none, since {why}")
    size = len(source) * facts.shape[1] * file_bytes
    if config.cache_in == "disk" and size <= disk_room and seekable.has_jpegtran():
        description = f"seekable JPEGs {place}, about {format_bytes(size)}, made during the first epoch"
        return CacheChoice("encoded", description, makes_seekable=True, capacity=disk_room)
    return CacheChoice("none", f"none, since {why}. A run this long loads faster after `dtrain pack --seekable`")


def _glance_at(source: Source) -> list[Stored]:
    """The images of a few samples from all over."""
    images: list[Stored] = []
    for index in np.unique(np.linspace(0, len(source) - 1, _GLANCED_AT).astype(np.int64)).tolist():
        with suppress(BadImage):
            images += source.read(index)[0]
    return images


def _decoded_bytes_per_sample(facts: np.ndarray, config: DataConfig, are_jpegs: bool) -> float:
    """The mean over `FACTS` [samples, images of a sample]. A default cache leaves out large RGB JPEGs."""
    channels = (config.channels or 0) // facts.shape[1] or 3
    pixels = facts["height"].astype(np.float64) * facts["width"]
    if are_jpegs and channels == 3:
        pixels[pixels >= jpeg.LARGE_PIXELS] = 0
    return float((pixels * np.where(facts["channels"] > _MOST_COLOURS, facts["channels"], channels)).sum() / len(facts))
