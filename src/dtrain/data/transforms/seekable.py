"""Making *seekable* JPEGs: ordinary ones, with the restart markers that let `jpeg_regions` cut out a crop.

Pillow writes the markers as it encodes. Adding them to a file without loss takes `jpegtran`, a program that comes
with libjpeg-turbo, and that codes the file's own coefficients anew.
"""

import io
import math
import shutil
import subprocess

import numpy as np

from dtrain.data.transforms import jpeg
from dtrain.data.transforms.decode import MAX_PIXELS, to_pillow
from dtrain.data.transforms.jpeg_regions import with_index
from dtrain.errors import BadImage

_FEWEST_PIXELS = 200 * 200  # a smaller image decodes so quickly that markers would only add to its size

# Narrow tiles fit a crop closely, but each adds about 6 bytes to the file.
_TILE_WIDTH = 32
_FEWEST_TILES_IN_ROW = 16
_MOST_TILES_IN_ROW = 48


def has_jpegtran() -> bool:
    """Whether `rewrite` can be called."""
    return shutil.which("jpegtran") is not None


def would_gain(picture: jpeg.Jpeg) -> bool:
    """Whether a JPEG is large enough to be made seekable, and has yet to be."""
    return picture.stored_height * picture.stored_width >= _FEWEST_PIXELS and not picture.layout.index_span


def encode(pixels: np.ndarray, quality: int) -> bytes:
    """Return uint8 [H, W, 1 or 3] as a JPEG with 4:2:0 subsampling, which is seekable unless it is small."""
    height, width, channels = pixels.shape
    interval = 0
    if height * width >= _FEWEST_PIXELS:
        interval = _interval_for(width, mcu_width=8 if channels == 1 else 16)
    file = io.BytesIO()
    to_pillow(pixels).save(file, "JPEG", quality=quality, subsampling="4:2:0", restart_marker_blocks=interval)
    return _indexed(file.getvalue())


def rewrite(data: bytes) -> bytes:
    """Return a file as a seekable JPEG with the same pixels and metadata. It needs `jpegtran`.

    Any file that this does not suit is returned as it is: one in another format, a small one, or a damaged one, which
    must stay damaged for the loader and the doctor to name it.
    """
    original = jpeg.parse(data)
    if original is None or not _FEWEST_PIXELS <= original.stored_height * original.stored_width <= MAX_PIXELS:
        return data
    interval = _interval_for(original.stored_width, original.layout.mcu_width)
    if original.layout.index_span and original.layout.interval == interval:  # it is seekable already
        return data
    command = ["jpegtran", "-copy", "all", "-optimize", "-restart", f"{interval}B"]
    done = subprocess.run(command, input=data, capture_output=True, check=False)
    if done.returncode:  # it has failed, or warned of damage
        return data
    rewritten = _indexed(done.stdout)
    return rewritten if _has_same_pixels(original, jpeg.parse(rewritten)) else data


def _interval_for(width: int, mcu_width: int) -> int:
    """Return the MCUs from one marker to the next: the divisor of a row whose tiles are nearest the ideal width."""
    mcus_in_row = math.ceil(width / mcu_width)
    ideal_tiles = min(max(width / _TILE_WIDTH, _FEWEST_TILES_IN_ROW), _MOST_TILES_IN_ROW)
    ideal = width / ideal_tiles / mcu_width
    divisors = [number for number in range(1, mcus_in_row + 1) if mcus_in_row % number == 0]
    return min(divisors, key=lambda number: max(number / ideal, ideal / number))


def _indexed(data: bytes) -> bytes:
    """Return the file with an index of its restart markers, if it has any."""
    picture = jpeg.parse(data)
    if picture is None or not picture.layout.interval:
        return data
    return with_index(data, picture.layout)


def _has_same_pixels(original: jpeg.Jpeg, rewritten: jpeg.Jpeg | None) -> bool:
    """A cache must not change a batch, so this is checked for each file, whatever release `jpegtran` is of.

    A progressive file that lacks its last scans fails it, because the decoder smooths those and no others.
    """
    if rewritten is None or rewritten.orientation != original.orientation:
        return False
    try:
        return np.array_equal(original.decode(), rewritten.decode(temporary=True))
    except BadImage:
        return False
