"""Any image as upright uint8 pixels, [H, W, C]. The bytes decide the format, never the file's name.

Decoding has two steps, so that a crop can be chosen between them:

    picture = open_picture(path.read_bytes(), channels=3)   # of a JPEG, this reads only the header
    height, width, _ = picture.shape
    pixels = pixels_of(picture)
"""

import io
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from dtrain.data.transforms import jpeg
from dtrain.data.transforms.pixel_limit import MAX_PIXELS as MAX_PIXELS
from dtrain.data.transforms.pixel_limit import check_size, open_with_pillow, without_size_warning
from dtrain.errors import BadImage, UserError

_NPY_MAGIC = b"\x93NUMPY"
_PILLOW_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels

Stored = bytes | np.ndarray  # an image as a source holds it: a file's bytes, or uint8 [H, W, C]
Picture = jpeg.Jpeg | np.ndarray  # an image whose `shape` is known, and that may not be decoded yet


def open_picture(image: Stored, channels: int | None) -> Picture:
    """Open an image far enough to know its shape. Raise `BadImage` if it is unreadable.

    Args:
        image: A file's bytes, or uint8 [H, W, C].
        channels: How many channels to convert it to. With None, image files give RGB and arrays stay as they are.
    """
    if isinstance(image, bytes):
        header = jpeg.parse(image) if channels in (3, None) else None
        if header is not None:
            check_size(header.stored_height, header.stored_width)
            return header
        image = _decode_file(image, channels)
    own_channels = image.shape[2]
    if channels is None or channels == own_channels:
        return image
    if own_channels == 1:
        return image.repeat(channels, axis=2)
    if own_channels in (3, 4) and channels in _PILLOW_MODES:
        return from_pillow(Image.fromarray(image), channels)
    raise BadImage(f"it has {own_channels} channels, not {channels} (--channels)")


def pixels_of(picture: Picture, *, temporary: bool = False) -> np.ndarray:
    """Return all of a picture's pixels, uint8 [H, W, C]. See `Jpeg.decode` for `temporary`."""
    if isinstance(picture, jpeg.Jpeg):
        return picture.upright(picture.decode(temporary=temporary))
    return picture


def decode(image: Stored, channels: int | None = None) -> np.ndarray:
    """Open and decode an image in one call, to uint8 [H, W, C]. The arguments are those of `open_picture`."""
    return pixels_of(open_picture(image, channels))


def _decode_file(data: bytes, channels: int | None) -> np.ndarray:
    """Decode a `.npy` file, or an image file that the `jpeg` module leaves to Pillow."""
    try:
        if data.startswith(_NPY_MAGIC):
            return as_pixels(np.load(io.BytesIO(data), allow_pickle=False))
        with open_with_pillow(data) as image, without_size_warning(image.height, image.width):
            ImageOps.exif_transpose(image, in_place=True)
            return from_pillow(image, channels if channels in (1, 4) else 3)
    except Exception as error:  # Pillow's plug-ins raise nearly anything on a damaged file
        raise BadImage(str(error) or type(error).__name__) from None


def from_pillow(image: Image.Image, channels: int = 3) -> np.ndarray:
    """Convert a Pillow image of any mode to uint8 [H, W, `channels`], where `channels` is 1, 3 or 4."""
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to white
        high_bytes = np.asarray(image).clip(0, 65535) >> 8
        image = Image.fromarray(high_bytes.astype(np.uint8))
    elif image.mode == "F":
        image = to_pillow(as_pixels(np.asarray(image)))
    if image.has_transparency_data and channels != 4:  # what lies under a transparent pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.atleast_3d(np.array(image.convert(_PILLOW_MODES[channels])))


def to_pillow(pixels: np.ndarray) -> Image.Image:
    """Convert uint8 [H, W, C], with at most four channels, to a Pillow image."""
    if pixels.shape[2] == 1:
        return Image.fromarray(pixels[..., 0])
    return Image.fromarray(pixels)


def as_pixels(image: Any) -> np.ndarray:
    """Convert what a user's code returns to contiguous, writable uint8 [H, W, C].

    Args:
        image: A Pillow image, a [C, H, W] tensor, an [H, W, C] array, or either of those as [H, W]. Its values
            are uint8, uint16, or floats from 0 to 1.
    """
    if isinstance(image, Image.Image):
        return from_pillow(image)
    if isinstance(image, torch.Tensor):
        if image.ndim == 3:
            image = image.permute(1, 2, 0)
        image = image.detach().numpy()
    if not isinstance(image, np.ndarray) or image.ndim not in (2, 3) or image.size == 0:
        raise UserError(f"Expected a Pillow image, a CxHxW tensor or an HxWxC array, not {image!r:.80}.")
    return np.require(np.atleast_3d(_as_uint8(image)), requirements=["C", "W"])


def _as_uint8(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    if values.dtype == np.uint16:
        return (values >> 8).astype(np.uint8)
    if values.dtype.kind == "f" and values.min() >= -1e-4 and values.max() <= 1 + 1e-4:
        return np.rint(values * 255).astype(np.uint8)
    raise UserError(
        f"Images must be uint8, or floats from 0 to 1, not {values.dtype} from {values.min():.3g} to "
        f"{values.max():.3g}. Leave out Normalize: dtrain applies --mean and --std on the device."
    )
