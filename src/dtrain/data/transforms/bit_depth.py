"""From 16-bit, 32-bit and float values to the bytes that the pipeline works on. Such an image is called *deep*.

A file does not say which of its values matter: a 12-bit scan is stored in 16 bits, and a CT slice runs from -1000
to 3000. `--pixel-range LOW HIGH` names the values that become 0 and 255. Without it, 16-bit values keep their high
byte, and floats must lie from 0 to 1. An 8-bit image is never changed.
"""

import io
import sys
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from dtrain.errors import BadImage, UserError

PixelRange = tuple[float, float]
FLOAT_SLACK = 1e-4  # by which rounding may take a float beyond 0 to 1

_TIFF_BITS, _TIFF_PLANAR, _TIFF_SAMPLE_FORMAT = 258, 284, 339  # the numbers of these tags
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}  # N is the machine's own


def to_uint8(values: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    """Convert an array of any real dtype to uint8. Values beyond `pixel_range` are clipped, and NaN becomes 0.

    Raises:
        UserError: If there is no `pixel_range`, and the values need one.
    """
    if values.dtype == np.uint8:
        return values
    if pixel_range is not None:
        low, high = pixel_range
        scaled = (values.astype(np.float64).clip(low, high) - low) * 255 / (high - low)
        return np.rint(np.nan_to_num(scaled, copy=False)).astype(np.uint8)
    if needs_range(values):
        raise UserError(
            f"{not_an_image(values)} If these are the data's own values, give those of black and white as "
            "--pixel-range LOW HIGH."
        )
    if values.dtype.kind == "f":
        return np.rint(values * 255).astype(np.uint8)
    return (values >> 8).astype(np.uint8)


def needs_range(values: np.ndarray) -> bool:
    """Whether an array is anything but uint8, uint16, or floats from 0 to 1."""
    if values.dtype.kind == "f":
        return not (values.min() >= -FLOAT_SLACK and values.max() <= 1 + FLOAT_SLACK)
    return values.dtype.kind != "u" or values.dtype.itemsize > 2


def not_an_image(values: np.ndarray) -> str:
    """The message for values that need a range and have none, with the likeliest cause."""
    return (
        f"Images must be uint8, or floats from 0 to 1, not {values.dtype} from {values.min():.6g} to "
        f"{values.max():.6g}. Leave out Normalize: dtrain applies --mean and --std on the device."
    )


def is_deep_mode(mode: str) -> bool:
    """Whether a Pillow image of this mode holds more than 8 bits for a value. All such modes are grey."""
    return mode == "F" or mode.startswith("I")


def file_values(image: Any, data: bytes) -> np.ndarray | None:
    """Return the values of a deep image file, upright, or None if it has 8 bits.

    Args:
        image: The file as `Image.open` returns it, not yet loaded.
        data: The file's bytes.

    Returns:
        [H, W, C] in the file's own dtype. C is 1 or 3, or one more with an alpha channel.
    """
    if image.format == "PPM" and data[:2] in (b"P5", b"P6") and image.tile[0][0] == "ppm":
        return _netpbm_values(image, data)
    if is_deep_mode(image.mode):
        is_unsigned = image.format == "TIFF" and image.tag_v2.get(_TIFF_SAMPLE_FORMAT, (1,))[0] == 1
        values = _upright_array(image)
        if image.mode == "I" and is_unsigned:  # Pillow's only 32-bit integers are signed
            return values.view(np.uint32)
        return values
    if image.format == "PNG" and _raw_mode(image.tile[0]).endswith(";16B"):
        return _colour_values(image, data)
    if image.format == "TIFF" and image.tag_v2.get(_TIFF_BITS, (1,))[0] == 16:
        if image.tag_v2.get(_TIFF_PLANAR, 1) != 1 or not _raw_mode(image.tile[0]).startswith(("RGB;", "RGBA", "RGBX")):
            raise BadImage(
                "Pillow reads only the high 8 bits of a 16-bit TIFF with separate planes, CMYK or premultiplied "
                "alpha, so --pixel-range cannot apply to it. A 16-bit PNG, or a TIFF of interleaved RGB, would work"
            )
        return _colour_values(image, data)
    return None


def _netpbm_values(image: Any, data: bytes) -> np.ndarray | None:
    """Pillow rescales these files by the largest value that their header allows, so they are read directly."""
    _, _, offset, (_, largest) = image.tile[0]
    if largest < 256:
        return None
    shape = (image.height, image.width, len(image.getbands()))
    return np.frombuffer(data, ">u2", count=np.prod(shape), offset=offset).reshape(shape)


def _colour_values(image: Any, data: bytes) -> np.ndarray:
    """Read a 16-bit colour file, for which Pillow has no mode.

    Pillow's *raw mode* says how a file lays out a pixel. With "RGB;16B" it takes the values as big-endian and keeps
    their high bytes. Told that they are little-endian, it keeps the other bytes. So the file is decoded twice.
    """
    raw_mode = _raw_mode(image.tile[0])
    if raw_mode == "LA;16B":  # grey and alpha have four bytes together, which RGBA keeps whole
        _set_raw_mode(image, "RGBA")
        return _upright_array(image).view(">u2")
    with Image.open(io.BytesIO(data)) as again:
        _set_raw_mode(again, raw_mode[:-1] + _OTHER_BYTE_ORDER[raw_mode[-1]])
        low_bytes = _upright_array(again)
    return _upright_array(image).astype(np.uint16) << 8 | low_bytes


def _raw_mode(tile: Any) -> str:
    arguments = tile[3]
    return arguments if isinstance(arguments, str) else arguments[0]


def _set_raw_mode(image: Any, raw_mode: str) -> None:
    for number, tile in enumerate(image.tile):
        arguments = raw_mode if isinstance(tile.args, str) else (raw_mode, *tile.args[1:])
        image.tile[number] = tile._replace(args=arguments)


def _upright_array(image: Image.Image) -> np.ndarray:
    ImageOps.exif_transpose(image, in_place=True)
    return np.atleast_3d(np.asarray(image))
