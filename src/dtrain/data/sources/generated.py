"""Images that need no download: `shapes` to learn from, and `fake` for throughput trials."""

import colorsys
import functools
import io

import numpy as np
from PIL import Image

from dtrain.data.sources.arrays import ArraySource
from dtrain.data.sources.base import Sample, Source
from dtrain.runtime.seeding import digest, key, uniforms

_SIDE = 32  # of a `shapes` image, in pixels
_BACKGROUNDS = 61  # a prime, so that no background goes with one class
_FAKE_CLASSES = 1000
_FAKE_JPEGS = 31

# Whether the point (x, y) lies inside each shape, which has its centre at (0, 0) and a radius of about 1.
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
    """Ten classes of 32x32 images: a bright shape of any hue, size and place, on dark noise."""
    return {"train": _draw_shapes("train", 4096), "val": _draw_shapes("val", 512), "test": _draw_shapes("test", 512)}


@functools.cache
def _draw_shapes(split: str, count: int) -> Source:
    numbers = np.arange(count)
    labels = numbers % len(_SHAPES)
    size, across, down, hues = uniforms(key("shapes", split), numbers, 4).T
    masks = _shape_masks(labels, size, across, down)
    colours = (np.array([colorsys.hsv_to_rgb(hue, 0.7, 1) for hue in hues]) * 190).astype(np.uint8)
    noise = (uniforms(key("noise", split), np.arange(_BACKGROUNDS), _SIDE * _SIDE * 3) * 64).astype(np.uint8)
    backgrounds = noise[numbers % _BACKGROUNDS].reshape(count, _SIDE, _SIDE, 3)
    pixels = backgrounds + masks[..., None] * colours[:, None, None]
    return ArraySource(f"shapes ({split})", pixels, labels, list(_SHAPES))


def _shape_masks(labels: np.ndarray, size: np.ndarray, across: np.ndarray, down: np.ndarray) -> np.ndarray:
    """bool [N, H, W], true inside each image's shape. `size`, `across` and `down` are [N] draws from 0 to 1."""
    radius = 7 + 4 * size[:, None, None]
    from_centre = np.arange(_SIDE) - (_SIDE - 1) / 2
    # The shape's centre is up to 4 pixels off the image's, either way.
    x = (from_centre - 8 * across[:, None, None] + 4) / radius
    y = (from_centre[:, None] - 8 * down[:, None, None] + 4) / radius
    masks = np.zeros((len(labels), _SIDE, _SIDE), bool)
    for label, is_inside in enumerate(_SHAPES.values()):
        of_class = labels == label
        masks[of_class] = is_inside(x[of_class], y[of_class])
    return masks


def fake() -> dict[str, Source]:
    """A stand-in for ImageNet, from which nothing can be learned."""
    return {"train": Fake("train", 1_281_167), "val": Fake("val", 50_000)}


class Fake(Source):
    """ImageNet's counts and classes, and JPEGs of about its size, so that decoding costs what it would."""

    def __init__(self, split: str, count: int) -> None:
        self.name = f"fake ({split})"
        self.classes = [f"class{label:03}" for label in range(_FAKE_CLASSES)]
        self.labels = np.arange(count) % _FAKE_CLASSES

    def read(self, index: int) -> Sample:
        return (_noise_jpeg(index % _FAKE_JPEGS),), self.labels[index]

    @property
    def fingerprint(self) -> str:
        return digest(self.name, len(self))


@functools.cache
def _noise_jpeg(number: int) -> bytes:
    """A 500x375 JPEG of noise, enlarged four times so that it compresses about as a photo does."""
    height, width = 94, 125
    noise = (uniforms(key("fake", number), np.arange(height), width * 3) * 256).astype(np.uint8)
    image = Image.fromarray(noise.reshape(height, width, 3)).resize((500, 375))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=85)
    return file.getvalue()


GENERATED = {"shapes": shapes, "fake": fake}
