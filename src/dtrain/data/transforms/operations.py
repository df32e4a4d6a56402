"""The single operations that augmentations are made of, on torchvision's kernels.

Each takes and returns uint8 [images, 1 or 3, H, W]. The first dimension holds the stacked images of one
sample, such as a stereo pair, which therefore change alike.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as F

Fill = Tensor | None  # the colour of what a move uncovers: uint8 [images, 1 or 3, 1, 1], or None for black


def affine(
    images: Tensor, fill: Fill, angle: float = 0, shift: Sequence[float] = (0, 0), shear: Sequence[float] = (0, 0)
) -> Tensor:
    """Rotate by `angle` degrees, move by `shift` pixels (right, down), and shear by the slopes `shear` (x, y)."""
    # As the channels of a single image, all the stacked images move in one call.
    planes = images.reshape(-1, *images.shape[2:])
    colours = [0] * len(planes) if fill is None else fill.flatten().tolist()
    moved = F.affine(
        planes,
        angle=angle,
        translate=list(shift),
        scale=1.0,
        shear=[math.degrees(math.atan(slope)) for slope in shear],
        interpolation=InterpolationMode.BILINEAR,
        fill=colours,
        center=[0.0, 0.0] if any(shear) else None,  # the policies shear about the corner
    )
    return moved.reshape(images.shape)


def _solarize(images: Tensor, threshold: float) -> Tensor:
    if threshold > 255:  # timm's weakest setting, which torchvision's kernel refuses
        return images
    return F.solarize(images, threshold)


# Each is called as operation(images, magnitude, fill). The policies choose by position in this table, so its
# order is part of the stored format.
OPERATIONS: dict[str, Callable[[Tensor, float, Fill], Tensor]] = {
    "Identity": lambda images, _, fill: images,
    "ShearX": lambda images, slope, fill: affine(images, fill, shear=(slope, 0)),
    "ShearY": lambda images, slope, fill: affine(images, fill, shear=(0, slope)),
    "TranslateX": lambda images, pixels, fill: affine(images, fill, shift=(int(pixels), 0)),
    "TranslateY": lambda images, pixels, fill: affine(images, fill, shift=(0, int(pixels))),
    "Rotate": lambda images, degrees, fill: affine(images, fill, angle=-degrees),
    "Brightness": lambda images, change, fill: F.adjust_brightness(images, 1 + change),
    "Color": lambda images, change, fill: F.adjust_saturation(images, 1 + change),
    "Contrast": lambda images, change, fill: F.adjust_contrast(images, 1 + change),
    "Sharpness": lambda images, change, fill: F.adjust_sharpness(images, 1 + change),
    "Posterize": lambda images, bits, fill: F.posterize(images, int(bits)),
    "Solarize": lambda images, threshold, fill: _solarize(images, threshold),
    "AutoContrast": lambda images, _, fill: F.autocontrast(images),
    "Equalize": lambda images, _, fill: F.equalize(images),
    "Invert": lambda images, _, fill: F.invert(images),
    "SolarizeAdd": lambda images, amount, fill: torch.where(images < 128, images + int(amount), images),
}
