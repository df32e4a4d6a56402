"""A part of a resized image, with exactly the pixels that Pillow would give it, in less time.

Published accuracies were measured on Pillow's pixels, so evaluation keeps to them. But Pillow resizes a whole image,
of which a centre crop throws about 40% away, and it takes one value at a time. Its `box` argument is no way out: it
rounds the box, and some pixels change. So do some with torch's resize, which has coarser weights.

Each new pixel is a weighted sum of a few old ones, first along the rows and then down the columns. For a *band* of a
few new rows, that is one small matrix product. Pillow's weights have 22 bits and its pixels 8, so float64 holds every
sum exactly, in whatever order a processor adds.

    centre = resize_part(pixels, (256, 341), Box(top=16, left=58, height=224, width=224), "bicubic")
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from dtrain.data.transforms.kernels import cv2

_WEIGHT_BITS = 22
_BAND = 4  # rows. More would multiply more zeros, and fewer would convert the same old rows more often.
# The old values that are converted at a time. So few stay in the CPU's cache, and NumPy starts no threads for them.
_BLOCK_SIZE = 2**14
_FEWEST_PIXELS = 100 * 100  # Pillow is done with a smaller image before NumPy has started


class Box(NamedTuple):
    """A rectangle in an image, in pixels."""

    top: int
    left: int
    height: int
    width: int

    def of(self, pixels: np.ndarray) -> np.ndarray:
        """Return a view of this part of `pixels`, [H, W, C]."""
        return pixels[self.top : self.top + self.height, self.left : self.left + self.width]


def _triangle(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - distance, 0)


def _cubic(distance: np.ndarray) -> np.ndarray:
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * -0.5
    return np.where(distance < 1, near, far) * (distance < 2)


# For each interpolation: a pixel's weight by its distance, and the distance from which that is zero.
_FILTERS = {"bilinear": (_triangle, 1), "bicubic": (_cubic, 2)}


class _Weights(NamedTuple):
    """How `length` new rows are made of the old rows in `span`. Band n is `values[n] @ old[span][sources[n]]`."""

    length: int
    span: slice
    sources: np.ndarray  # int64 [bands, K], where K is the most old rows that a band reads
    values: np.ndarray  # float64 [bands, _BAND, K]


def suits(pixels: np.ndarray, size: tuple[int, int], interpolation: str) -> bool:
    """Return whether `resize_part` gives Pillow's pixels, and sooner, when uint8 [H, W, C] is resized to `size`."""
    height, width, channels = pixels.shape
    # Some versions of Pillow go down the columns first, which rounds differently, if an image is very tall or loses
    # far more rows than columns.
    lost_rows, lost_columns = height - size[0], width - size[1]
    if lost_rows > 0 and (height > 100 * width or lost_rows > 2 * lost_columns):
        return False
    return interpolation in _FILTERS and channels in (1, 3) and height * width >= _FEWEST_PIXELS


def resize_part(pixels: np.ndarray, size: tuple[int, int], part: Box, interpolation: str) -> np.ndarray:
    """Return the `part` of what uint8 [H, W, C] would be if it were resized to `size`."""
    down = _weights(pixels.shape[0], size[0], part.top, part.height, interpolation)
    across = _weights(pixels.shape[1], size[1], part.left, part.width, interpolation)
    columns = _transpose(pixels[down.span, across.span])
    narrowed = _transpose(_resample_rows(columns, across))
    return _resample_rows(narrowed, down)


def _transpose(pixels: np.ndarray) -> np.ndarray:
    height, width, channels = pixels.shape
    return cv2.transpose(pixels).reshape(width, height, channels)


def _resample_rows(pixels: np.ndarray, weights: _Weights) -> np.ndarray:
    """Make new rows of those in `weights.span`, which `pixels` holds as uint8 [H, W, C]."""
    old = pixels.reshape(len(pixels), -1)
    bands, _, reads = weights.values.shape
    overshoots = weights.values.min() < 0
    new = np.empty((bands, _BAND, old.shape[1]), np.uint8)
    strip_width = min(old.shape[1], math.ceil(_BLOCK_SIZE / reads))
    bands_in_block = math.ceil(_BLOCK_SIZE / (reads * strip_width))
    for first, left in itertools.product(range(0, bands, bands_in_block), range(0, old.shape[1], strip_width)):
        block, strip = slice(first, first + bands_in_block), slice(left, left + strip_width)
        sums = weights.values[block] @ old[weights.sources[block], strip].astype(np.float64)
        sums += 0.5  # Pillow rounds a half up, and the conversion to bytes rounds down
        if overshoots:
            sums.clip(0.0, 255.0, out=sums)
        new[block, :, strip] = sums
    return new.reshape(-1, *pixels.shape[1:])[: weights.length]


@functools.lru_cache(maxsize=256)  # a few sizes make up much of a data set
def _weights(old_length: int, new_length: int, first: int, count: int, interpolation: str) -> _Weights:
    """Return the weights of `count` new rows from `first` on, when `old_length` rows become `new_length`."""
    weight_at, radius = _FILTERS[interpolation]
    scale = old_length / new_length
    stretch = max(scale, 1)  # a filter widens as the image shrinks, which is what antialiases it
    reach = radius * stretch

    # The axes below are the band, the new row within it, and the old row. The last new row repeats to fill its band.
    rows = np.arange(math.ceil(count / _BAND) * _BAND).reshape(-1, _BAND, 1)
    centres = (first + np.minimum(rows, count - 1) + 0.5) * scale
    starts = np.maximum((centres - reach + 0.5).astype(np.int64), 0)
    stops = np.minimum((centres + reach + 0.5).astype(np.int64), old_length)
    band_starts = starts[:, :1]
    sources = band_starts + np.arange((stops - band_starts).max())

    values = weight_at(np.abs((sources - centres + 0.5) * (1 / stretch)))
    values *= (starts <= sources) & (sources < stops)
    values /= values.cumsum(axis=2)[..., -1:]  # added from left to right, as in Pillow, which `sum` does not promise
    values = np.trunc(values * 2**_WEIGHT_BITS + np.copysign(0.5, values)) / 2**_WEIGHT_BITS

    span = slice(starts.min(), stops.max())
    within_span = np.minimum(sources[:, 0], span.stop - 1) - span.start  # those beyond it have no weight
    return _Weights(count, span, within_span, values)
