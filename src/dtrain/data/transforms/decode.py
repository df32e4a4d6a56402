"""Any image as upright uint8 pixels, [H, W, C]. The bytes decide the format, never the name."""

import io
import warnings
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from dtrain.data.transforms import jpeg
from dtrain.errors import BadImage, UserError

MAX_PIXELS = 178_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
_NPY = b"\x93NUMPY"

Stored = bytes | np.ndarray  # an image as a source holds it: a file's bytes, or pixels
Picture = jpeg.Jpeg | np.ndarray  # one whose shape is known, and that may not be decoded yet

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit


def open_picture(image: Stored, channels: int | None) -> Picture:
    """With `channels` None, files give RGB and arrays stay as they are."""
    if isinstance(image, bytes):
        if channels in (3, None) and (header := jpeg.parse(image)):
            _check_size(header.stored_height, header.stored_width)
            return header
        image = _decode_file(image, channels)
    if channels in (None, image.shape[2]):
        return image
    if image.shape[2] == 1:
        return image.repeat(channels, axis=2)
    if image.shape[2] in (3, 4) and channels in (1, 3, 4):
        return from_pillow(Image.fromarray(image), channels)
    raise BadImage(f"it has {image.shape[2]} channels, not {channels} (--channels)")


def pixels_of(picture: Picture) -> np.ndarray:
    return picture.upright(picture.decode()) if isinstance(picture, jpeg.Jpeg) else picture


def decode(image: Stored, channels: int | None = None) -> np.ndarray:
    return pixels_of(open_picture(image, channels))


def _check_size(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise BadImage(f"it is {height}x{width}, and the limit is {MAX_PIXELS:,} pixels")


def _decode_file(data: bytes, channels: int | None) -> np.ndarray:
    try:
        if data.startswith(_NPY):
            return as_pixels(np.load(io.BytesIO(data), allow_pickle=False))
        Image.init()
        with Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            _check_size(image.height, image.width)
            ImageOps.exif_transpose(image, in_place=True)
            return from_pillow(image, channels if channels in (1, 4) else 3)
    except Image.UnidentifiedImageError:
        raise BadImage("it is in no known image format" if data else "it is empty") from None
    except Exception as error:  # Pillow's plug-ins raise nearly anything on a damaged file
        raise BadImage(str(error) or type(error).__name__) from None


def from_pillow(image: Image.Image, channels: int = 3) -> np.ndarray:
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        image = Image.fromarray(as_pixels(np.asarray(image))[..., 0])
    if image.has_transparency_data and channels != 4:  # what lies under a transparent pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.atleast_3d(np.array(image.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels])))


def to_pillow(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def as_pixels(image: Any) -> np.ndarray:
    """What a user's code returns: a Pillow image, a [C, H, W] tensor or an [H, W, C] array."""
    if isinstance(image, Image.Image):
        return from_pillow(image)
    if isinstance(image, torch.Tensor):
        image = (image.permute(1, 2, 0) if image.ndim == 3 else image).detach().numpy()
    if not isinstance(image, np.ndarray) or image.ndim not in (2, 3) or not image.size:
        raise UserError(f"Expected a Pillow image, a CxHxW tensor or an HxWxC array, not {image!r:.80}.")
    if image.dtype == np.uint16:
        image = (image >> 8).astype(np.uint8)
    elif image.dtype != np.uint8:
        if image.dtype.kind != "f" or not (image.min() >= -1e-4 and image.max() <= 1 + 1e-4):
            raise UserError(
                f"Images must be uint8, or floats from 0 to 1, not {image.dtype} from {image.min():.3g} to "
                f"{image.max():.3g}. Leave out Normalize: dtrain applies --mean and --std on the device."
            )
        image = np.rint(image * 255).astype(np.uint8)
    return np.require(np.atleast_3d(image), requirements=["C", "W"])
