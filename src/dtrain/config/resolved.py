"""Configs in which every value has been decided."""

from typing import Literal

from dtrain.config.sections import ImageConfig
from dtrain.config.values import Size


class ResolvedImageConfig(ImageConfig):
    """The image settings, once the data and the pretrained weights have filled in what the user left out."""

    image_size: Size
    eval_image_size: Size
    augment: Literal["resized-crop", "padded-crop", "none"]
    flip: bool
    crop_pct: float
    crop_mode: Literal["center", "squash", "border"]
    interpolation: Literal["bilinear", "bicubic", "nearest"]
    mean: tuple[float, ...]  # a value for each input channel
    std: tuple[float, ...]
