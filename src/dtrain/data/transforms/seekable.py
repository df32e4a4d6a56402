"""Making *seekable* JPEGs: ordinary ones, with the restart markers that let `jpeg_regions` cut out a crop.

Pillow writes the markers as it encodes. Adding them to a file without loss takes `jpegtran`, a program that comes
with libjpeg-turbo, and that codes the file's own coefficients anew.
"""

import functools
import io
import math
import shutil
import subprocess

import numpy as np

from dtrain.data.transforms import jpeg
from dtrain.data.transforms.decode import Stored, to_pillow
from dtrain.data.transforms.jpeg_regions import with_index
from dtrain.data.transforms.pixel_limit import MAX_PIXELS
from dtrain.errors import BadImage
from dtrain.runtime.logs import log

HOW_TO_INSTALL = "`apt install libjpeg-turbo-progs` or `conda install -c conda-forge libjpeg-turbo`"
FEWEST_PIXELS = 200 * 200  # a smaller image decodes so quickly that markers would only add to its size

# Narrow tiles fit a crop closely, but each adds about 6 bytes to the file.
_TILE_WIDTH = 32
_MOST_TILES_IN_ROW = 48
_TIMEOUT_SECONDS = 60  # a photo of 12 megapixels takes less than one


def has_jpegtran() -> bool:
    """Whether `jpegtran` is installed, and works."""
    program = shutil.which("jpegtran")
    return program is not None and _works(program)


@functools.cache
def _works(program: str) -> bool:
    """A program that fails on every file, for want of a library perhaps, would otherwise pass for damaged files."""
    black_square = encode(np.zeros((16, 16, 3), np.uint8), quality=90)
    if _run(program, black_square, interval=1):
        return True
    log.warning(f"{program} fails on a sound JPEG, so it is not used. Install it again with {HOW_TO_INSTALL}.")
    return False


def _run(program: str, data: bytes, interval: int) -> bytes | None:
    """Return the file with a restart marker after every `interval` MCUs, or None if jpegtran fails or warns."""
    command = [program, "-copy", "all", "-optimize", "-restart", f"{interval}B"]
    try:
        return subprocess.run(command, input=data, capture_output=True, check=True, timeout=_TIMEOUT_SECONDS).stdout
    except subprocess.TimeoutExpired:
        log.warning(f"jpegtran was stopped after {_TIMEOUT_SECONDS} seconds. That JPEG stays as it is.")
        return None
    except (subprocess.CalledProcessError, OSError):
        return None


def encode(pixels: np.ndarray, quality: int) -> bytes:
    """Return uint8 [H, W, 1 or 3] as a JPEG with 4:2:0 subsampling, which is seekable unless it is small."""
    height, width, channels = pixels.shape
    interval = 0
    if height * width >= FEWEST_PIXELS:
        interval = _interval_for(width, mcu_width=8 if channels == 1 else 16)
    file = io.BytesIO()
    to_pillow(pixels).save(file, "JPEG", quality=quality, subsampling="4:2:0", restart_marker_blocks=interval)
    return _indexed(file.getvalue())


def would_gain(image: Stored) -> bool:
    """Whether this is a JPEG whose crops would decode faster after `rewrite`."""
    picture = jpeg.parse(image) if isinstance(image, bytes) else None
    if picture is None or not FEWEST_PIXELS <= picture.stored_height * picture.stored_width <= MAX_PIXELS:
        return False
    layout = picture.layout
    return not layout.index_span or layout.interval != _interval_for(layout.width, layout.mcu_width)


def rewrite(data: bytes) -> bytes:
    """Return a file as a seekable JPEG with the same pixels and metadata. It needs `jpegtran`.

    Any file that this does not suit is returned as it is: one in another format, a small one, or a damaged one, which
    must stay damaged for the loader and the doctor to name it.
    """
    original = jpeg.parse(data)
    if original is None or not would_gain(data):
        return data
    interval = _interval_for(original.stored_width, original.layout.mcu_width)
    with_markers = _run("jpegtran", data, interval)
    if with_markers is None:
        return data
    rewritten = _indexed(with_markers)
    return rewritten if _has_same_pixels(original, jpeg.parse(rewritten)) else data


def _interval_for(width: int, mcu_width: int) -> int:
    """Return the MCUs from one marker to the next: the divisor of a row whose tiles are nearest the ideal width."""
    mcus_in_row = math.ceil(width / mcu_width)
    ideal = max(_TILE_WIDTH, width / _MOST_TILES_IN_ROW) / mcu_width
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
