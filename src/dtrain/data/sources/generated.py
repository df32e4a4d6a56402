"""Images that need no download: `shapes` to learn from, and `fake` for throughput trials."""

import colorsys
import functools
import io

import numpy as np
from PIL import Image

from dtrain.data.sources.arrays import ArraySource
from dtrain.data.sources.base import Sample, Source
from dtrain.runtime.seeding import digest, key, uniforms

_SIDE = 32
_SHAPES = {
    "disc": lambda x, y: np.hypot(x, y) < 1,
    "ring": lambda x, y: abs(np.hypot(x, y) - 0.8) < 0.2,
    "square": lambda x, y: np.maximum(abs(x), abs(y)) < 0.9,
    "frame": lambda x, y: abs(np.maximum(abs(x), abs(y)) - 0.8) < 0.2,
    "triangle": lambda x, y: (2 * abs(x) < y + 1) & (y < 1),
    "plus": lambda x, y: (np.minimum(abs(x), abs(y)) < 0.25) & (np.maximum(abs(x), abs(y)) < 1),
    "cross": lambda x, y: (abs(abs(x) - abs(y)) < 0.3) & (np.hypot(x, y) < 1.2),
    "bars": lambda x, y: (abs(abs(y) - 0.6) < 0.25) & (abs(x) < 1),
    "pillars": lambda x, y: (abs(abs(x) - 0.6) < 0.25) & (abs(y) < 1),
    "dots": lambda x, y: np.hypot(abs(x) - 0.65, abs(y) - 0.65) < 0.35,
}


def shapes() -> dict[str, Source]:
    return {split: _draw(split, count) for split, count in (("train", 4096), ("val", 512), ("test", 512))}


@functools.cache
def _draw(split: str, count: int) -> Source:
    """A bright shape of any hue, size and place, on dark noise."""
    labels = np.arange(count) % len(_SHAPES)
    draws = uniforms(key("shapes", split), np.arange(count), 4)
    radius, across, down = (column[:, None, None] for column in draws.T[:3])
    grid = np.arange(_SIDE) - (_SIDE - 1) / 2
    x, y = (grid - 8 * across + 4) / (7 + 4 * radius), (grid[:, None] - 8 * down + 4) / (7 + 4 * radius)
    mask = np.zeros((count, _SIDE, _SIDE), bool)
    for label, inside in enumerate(_SHAPES.values()):
        mask[labels == label] = inside(x[labels == label], y[labels == label])
    colours = (np.array([colorsys.hsv_to_rgb(hue, 0.7, 1) for hue in draws[:, 3]]) * 190).astype(np.uint8)
    noise = (uniforms(key("noise", split), np.arange(61), _SIDE * _SIDE * 3) * 64).astype(np.uint8)
    pixels = noise[np.arange(count) % 61].reshape(count, _SIDE, _SIDE, 3) + mask[..., None] * colours[:, None, None]
    return ArraySource(f"shapes ({split})", pixels, labels, list(_SHAPES))


class Fake(Source):
    """ImageNet's counts and classes, and JPEGs of about its size, so that decoding costs what it would."""

    def __init__(self, split: str, count: int) -> None:
        self.name = f"fake ({split})"
        self.classes = [f"class{label:03}" for label in range(1000)]
        self.labels = np.arange(count) % 1000

    def read(self, index: int) -> Sample:
        return (_noise_jpeg(index % 31),), self.labels[index]

    @property
    def fingerprint(self) -> str:
        return digest(self.name, len(self))


@functools.cache
def _noise_jpeg(number: int) -> bytes:
    noise = (uniforms(key("fake", number), np.arange(94), 125 * 3) * 256).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(noise.reshape(94, 125, 3)).resize((500, 375)).save(file, "JPEG", quality=85)
    return file.getvalue()


def fake() -> dict[str, Source]:
    return {"train": Fake("train", 1_281_167), "val": Fake("val", 50_000)}
