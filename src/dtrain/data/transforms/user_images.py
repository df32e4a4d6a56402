"""The images that a user's code hands over (Pillow images, arrays and tensors), in the form that sources hold."""

import io
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps

from dtrain.data.transforms.bit_depth import is_deep_mode
from dtrain.data.transforms.decode import Stored, from_pillow, is_on_the_other_side
from dtrain.errors import UserError


def as_stored(image: Any, channels: int | None) -> Stored:
    """Convert an image so that `open_picture` takes it. Deep values are kept, for `--pixel-range` to apply to.

    Args:
        image: A Pillow image, which is turned upright by its EXIF orientation; or an array or a tensor, [H, W] or
            with its channels on either side.
        channels: How many channels it should have, if that is known. This settles a shape with two readings.
    """
    if isinstance(image, Image.Image):
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image)
        return _as_tiff(image) if is_deep_mode(image.mode) else from_pillow(image)
    has_channels_first = isinstance(image, torch.Tensor) != has_channels_on_the_other_side(image, channels)
    if isinstance(image, torch.Tensor):
        if image.dtype == torch.bfloat16:  # numpy has no such type
            image = image.float()
        image = image.numpy(force=True)
    is_image = isinstance(image, np.ndarray) and image.ndim in (2, 3) and image.size > 0
    if not is_image or image.dtype.kind not in "buif":  # bool, unsigned, signed or float
        raise UserError(f"Expected a Pillow image, a CxHxW tensor or an HxWxC array of numbers, not {image!r:.80}.")
    if has_channels_first and image.ndim == 3:
        image = image.transpose(1, 2, 0)
    return np.require(np.atleast_3d(image), requirements=["C", "W"])


def has_channels_on_the_other_side(image: Any, channels: int | None) -> bool:
    """Whether `image` is a [C, H, W] array or an [H, W, C] tensor. Raise `UserError` if it has two readings."""
    if not isinstance(image, torch.Tensor | np.ndarray) or image.ndim != 3:
        return False
    usual_axis = 0 if isinstance(image, torch.Tensor) else 2
    return is_on_the_other_side(tuple(image.shape), usual_axis, channels)


def _as_tiff(image: Image.Image) -> bytes:
    """An uncompressed file of the values alone, so that they are read exactly as those of a deep file are."""
    file = io.BytesIO()
    Image.fromarray(np.asarray(image)).save(file, "TIFF")
    return file.getvalue()
