"""The arithmetic of augmentation, on uint8 pixels.

Each kernel gives what its namesake in torchvision gives, to within rounding. torchvision converts an image to floats
and back for every one. These use OpenCV on the bytes, which is several times faster. Only `adjust_hue` needs floats.

Pixels are uint8 [H, W, 1 or 3]. No kernel changes its argument, which may be a part of a cache or a user's data set.

torchvision rounds its results down, and OpenCV to the nearest value. Where a kernel subtracts 0.49, that makes OpenCV
round down too.

Four packages on PyPI install a module named `cv2`: `opencv-python` and `opencv-contrib-python`, each with and without
`-headless`. Any of them serves. But they overwrite each other's files, so uninstalling one breaks the other, and
those with windows need a graphics library that cluster nodes often lack.
"""

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dtrain.errors import UserError

Colour = Sequence[int]  # a value for each channel; a grey image takes the first

_LEVELS = np.arange(256, dtype=np.float32).reshape(256, 1)  # the table that changes nothing
_GREY_WEIGHTS = np.array([0.2989, 0.587, 0.114])  # of red, green and blue
_BLUR = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13


_library_path = os.environ.get("LD_LIBRARY_PATH")
try:
    import cv2 as cv2

    VERSION: str = cv2.__version__  # an uninstalled OpenCV can leave an empty folder, which imports without an error
except (ImportError, AttributeError) as error:
    raise UserError(
        f"Cannot import OpenCV ({error}). Its packages overwrite each other, so remove them all and install one: "
        "pip uninstall -y opencv-python opencv-python-headless opencv-contrib-python opencv-contrib-python-headless "
        "&& pip install opencv-python-headless"
    ) from None
finally:  # OpenCV adds to it, for every program that this one starts
    os.environ.pop("LD_LIBRARY_PATH", None)
    if _library_path is not None:
        os.environ["LD_LIBRARY_PATH"] = _library_path


def turn_off_threads() -> None:
    """Have OpenCV work in the calling thread alone. That holds for the whole process, so it must be dtrain's own."""
    # Not 1, which waits for the pool's threads to end. A forked worker has its parent's pool without those threads.
    cv2.setNumThreads(0)


class Image(NamedTuple):
    """Pixels, and a look-up table that has yet to be applied to them.

    Many kernels give each of the 256 values a new one, wherever it stands. Such a kernel only changes the table,
    so that several in a row cost one pass over the pixels:

        darker_negative = adjust_brightness(invert(Image(pixels)), 0.5).pixels()
    """

    base: np.ndarray
    table: np.ndarray | None = None  # uint8 [256, 1], or [256, 3] to treat the channels differently

    def pixels(self) -> np.ndarray:
        """Apply the table, and return the result."""
        if self.table is None:
            return self.base
        return cv2.LUT(self.base, self.table[np.newaxis]).reshape(self.base.shape)

    def mapped(self, table: np.ndarray) -> "Image":
        """Follow this image's table with one that serves all channels, [256, 1]."""
        table = _to_bytes(table)
        if self.table is not None:
            table = table[self.table, 0]  # look up what the earlier table gives
        return Image(self.base, table)


def _to_bytes(values: np.ndarray) -> np.ndarray:
    """Clip to 0 to 255 and round down, as torchvision does. `np.clip` takes longer to start than this to finish."""
    return np.minimum(np.maximum(values, 0), 255).astype(np.uint8)


def _from_opencv(pixels: np.ndarray) -> Image:
    """OpenCV drops the last axis of a grey image."""
    return Image(pixels.reshape(*pixels.shape[:2], -1))


# Kernels that are tables.


def adjust_brightness(image: Image, factor: float) -> Image:
    """Multiply each value by `factor`. Here and in the other kernels, a factor of 1 changes nothing."""
    return image.mapped(_LEVELS * factor)


def invert(image: Image) -> Image:
    return image.mapped(255 - _LEVELS)


def posterize(image: Image, bits: int) -> Image:
    """Keep the highest `bits` bits of each value."""
    step = 2 ** (8 - bits)
    return image.mapped(np.floor(_LEVELS / step) * step)


def solarize(image: Image, threshold: float) -> Image:
    """Invert the values from `threshold` on."""
    return image.mapped(np.where(threshold <= _LEVELS, 255 - _LEVELS, _LEVELS))


def solarize_add(image: Image, amount: int) -> Image:
    """Add `amount` to the values below 128, as in timm's RandAugment."""
    return image.mapped(np.where(_LEVELS < 128, _LEVELS + amount, _LEVELS))


# Kernels that look at the pixels to make their table.


def adjust_contrast(image: Image, factor: float) -> Image:
    """Scale each value's distance from the image's mean grey."""
    pixels = image.pixels()
    means = cv2.mean(pixels)
    mean_grey = means[0]
    if pixels.shape[2] == 3:
        mean_grey = float(_GREY_WEIGHTS @ means[:3]) - 0.5  # torchvision rounds each pixel's grey down
    return Image(pixels).mapped(_LEVELS * factor + mean_grey * (1 - factor))


def autocontrast(image: Image) -> Image:
    """Stretch each channel to run from 0 to 255."""
    pixels = image.pixels()
    # NumPy vectorises a reduction only if its inner loop is long. So it goes down the rows, and then along a copy
    # that has each channel's values together.
    lowest = pixels.min(axis=0).T.astype(np.float32, order="C").min(axis=1)
    highest = pixels.max(axis=0).T.astype(np.float32, order="C").max(axis=1)
    is_flat = lowest == highest
    lowest[is_flat] = 0
    highest[is_flat] = 255
    return Image(pixels, _to_bytes((_LEVELS - lowest) / ((highest - lowest) * (1 / 255))))


def equalize(image: Image) -> Image:
    """Spread each channel's values so that its histogram is about flat."""
    pixels = image.pixels()
    table = np.empty((256, pixels.shape[2]), np.uint8)
    for channel in range(pixels.shape[2]):
        counts = cv2.calcHist([pixels], [channel], None, [256], [0, 256]).ravel().astype(np.int64)
        darker = counts.cumsum() - counts  # for each value, the pixels below it
        brightest = counts.nonzero()[0][-1]
        pixels_per_level = darker[brightest] // 255
        if pixels_per_level == 0:
            table[:, channel] = np.arange(256)
        else:
            table[:, channel] = np.minimum((darker + pixels_per_level // 2) // pixels_per_level, 255)
    return Image(pixels, table)


# Kernels that mix a pixel's channels, or its neighbours.


def adjust_saturation(image: Image, factor: float) -> Image:
    """Scale each pixel's distance from its own grey."""
    if image.base.shape[2] == 1:
        return image
    matrix = np.empty((3, 4))  # each row gives one channel, from red, green, blue and 1
    matrix[:, :3] = factor * np.eye(3) + (1 - factor) * _GREY_WEIGHTS
    matrix[:, 3] = -0.49 - 0.5 * (1 - factor)  # torchvision rounds the result down, and the grey before it
    return Image(cv2.transform(image.pixels(), matrix))


def adjust_hue(image: Image, turns: float) -> Image:
    """Move each colour round the colour wheel, by this part of a whole turn."""
    if image.base.shape[2] == 1:
        return image
    # This alone takes floats. A byte holds a hue too coarsely: strong colours would be up to 6 levels off.
    hsv: np.ndarray = cv2.cvtColor(image.pixels().astype(np.float32), cv2.COLOR_RGB2HSV)
    hsv[..., 0] += 360 * (turns % 1)
    return Image(cv2.convertScaleAbs(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)))


def adjust_sharpness(image: Image, factor: float) -> Image:
    """Scale each value's distance from a blurred image. The outermost pixels stay as they are."""
    pixels = image.pixels()
    weights = (1 - factor) * _BLUR
    weights[1, 1] += factor
    result = cv2.filter2D(pixels, -1, weights, delta=-0.49).reshape(pixels.shape)  # torchvision rounds down
    result[0], result[-1] = pixels[0], pixels[-1]
    result[:, 0], result[:, -1] = pixels[:, 0], pixels[:, -1]
    return Image(result)


# Kernels that move pixels.


def mirror_in_place(pixels: np.ndarray) -> None:
    """Flip contiguous pixels horizontally. Unlike the kernels, this changes its argument."""
    cv2.flip(pixels, 1, dst=pixels)


def vertical_flip(image: Image) -> Image:
    return _from_opencv(cv2.flip(image.pixels(), 0))


def rot90(image: Image, turns: int) -> Image:
    """Turn the image anticlockwise by 0 to 3 quarter turns, as `torch.rot90` does."""
    if turns == 0:
        return image
    direction = (cv2.ROTATE_90_COUNTERCLOCKWISE, cv2.ROTATE_180, cv2.ROTATE_90_CLOCKWISE)[turns - 1]
    return _from_opencv(cv2.rotate(image.pixels(), direction))


def translate(image: Image, right: int, down: int, fill: Colour) -> Image:
    """Shift the image by whole pixels, which is only a copy. What that uncovers gets the colour `fill`."""
    pixels = image.pixels()
    height, width = pixels.shape[:2]
    if abs(right) >= width or abs(down) >= height:
        return Image(np.full_like(pixels, fill[: pixels.shape[2]]))
    top, bottom = max(down, 0), max(-down, 0)  # the width of the fill on each side
    left_side, right_side = max(right, 0), max(-right, 0)
    kept = pixels[bottom : height - top, right_side : width - left_side]
    return _from_opencv(cv2.copyMakeBorder(kept, top, bottom, left_side, right_side, cv2.BORDER_CONSTANT, value=fill))


def rotate(image: Image, degrees: float, fill: Colour, right: int = 0, down: int = 0) -> Image:
    """Turn the image clockwise about its centre, and then shift it, as torchvision's `affine` does.

    torchvision's `rotate` turns the other way.
    """
    if degrees == 0:
        return translate(image, right, down, fill)
    height, width = image.base.shape[:2]
    x, y = (width - 1) / 2, (height - 1) / 2
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    matrix = [
        [cos, sin, x - cos * (x + right) - sin * (y + down)],
        [-sin, cos, y + sin * (x + right) - cos * (y + down)],
    ]
    return warp(image, np.array(matrix), fill)


def shear(image: Image, x_slope: float, y_slope: float, fill: Colour) -> Image:
    """Shear the image along one axis, about its top left corner. That lies half a pixel from the first pixel."""
    return warp(image, np.array([[1, x_slope, x_slope / 2], [y_slope, 1, y_slope / 2]]), fill)


def warp(image: Image, matrix: np.ndarray, fill: Colour) -> Image:
    """Resample bilinearly: the result's pixel (x, y) comes from `matrix @ (x, y, 1)` in the image.

    Where the image meets the fill, the two blend. torchvision's edge is darker, since it blends in black as well.
    """
    pixels = image.pixels()
    height, width = pixels.shape[:2]
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return _from_opencv(cv2.warpAffine(pixels, matrix, (width, height), flags=flags, borderValue=fill))
