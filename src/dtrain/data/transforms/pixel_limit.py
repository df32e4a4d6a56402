"""The limit on an image's pixels, and opening files with Pillow under that limit alone.

Pillow warns of a "decompression bomb" from half of `MAX_PIXELS` on. An image within the limit is ordinary
data here, so the warning must not reach the user. But Pillow's threshold and Python's warning filters belong
to the whole process, which may be someone else's program, so neither is left changed.
"""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from PIL import Image

from dtrain.errors import BadImage

MAX_PIXELS = 178_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
_NOT_THIS_FORMAT = (SyntaxError, IndexError, TypeError, struct.error)  # how Pillow's readers decline a file


def check_size(height: int, width: int) -> None:
    """Raise `BadImage` for an image that is empty or over the limit."""
    if not 0 < height * width <= MAX_PIXELS:
        raise BadImage(f"it is {height}x{width}, and the limit is {MAX_PIXELS:,} pixels")


def open_with_pillow(data: bytes) -> Image.Image:
    """Read a file's header, as `Image.open` does, and check its size. Raise `BadImage` for an unknown format.

    `Image.open` would warn before the size could be known, so this asks Pillow's readers directly.
    """
    Image.init()
    for name in _FORMATS:
        if name not in Image.OPEN:
            continue
        reader, accepts = Image.OPEN[name]
        with suppress(*_NOT_THIS_FORMAT):
            verdict = accepts(data[:16]) if accepts else True
            if not verdict or isinstance(verdict, str):  # text says that this build of Pillow lacks the codec
                continue
            # Of these readers, only GIF's checks a size while it reads the header.
            with _ignoring_size_warning() if name == "GIF" else nullcontext():
                image = reader(io.BytesIO(data), "")
            check_size(image.height, image.width)
            return image
    if data[4:8] == b"ftyp" and data[8:12] in _HEIF_BRANDS:
        return _open_heif(data)
    raise BadImage("it is in no known image format" if data else "it is empty")


def _open_heif(data: bytes) -> Image.Image:
    """pillow-heif's reader is used directly, because registering it would change `Image.open` for the whole process."""
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise BadImage("it is a HEIC photo, which needs the pillow-heif package: pip install pillow-heif") from None
    image = HeifImageFile(io.BytesIO(data))
    check_size(image.height, image.width)
    return image


def without_size_warning(height: int, width: int) -> AbstractContextManager[None]:
    """Return a context in which Pillow loads or crops an image of this size without a warning.

    It does nothing unless the image is over Pillow's threshold.
    """
    if Image.MAX_IMAGE_PIXELS is not None and height * width > Image.MAX_IMAGE_PIXELS:
        return _ignoring_size_warning()
    return nullcontext()


@contextmanager
def _ignoring_size_warning() -> Iterator[None]:
    # `warnings.catch_warnings` swaps the whole list, so two threads can leave each other's copy in place.
    # Adding one entry and removing it again is safe in any order.
    entry = ("ignore", None, Image.DecompressionBombWarning, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):  # the program has reset its filters meanwhile
            filters.remove(entry)
