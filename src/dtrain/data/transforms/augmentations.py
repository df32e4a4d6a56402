"""Colour and affine augmentation: torchvision's kernels, with parameters drawn from the position.

An effect takes uint8 [images, 1 or 3, H, W] and its own draws, so stacked images change alike.
The order of the draws and of the operations is part of the stored format.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as F

from dtrain.config import ImageConfig

Draws = Sequence[float]
Fill = Tensor | None  # uint8 [images, 1 or 3, 1, 1]; None is black


class Transform(NamedTuple):
    name: str
    draws: int
    apply: Callable[[Tensor, Draws], Tensor]


def transforms_for(config: ImageConfig, mean: Tensor) -> list[Transform]:
    ops, level = config.policy_ops, config.policy_magnitude
    policies = {
        "randaugment": Transform("policy", 2 * ops, partial(_randaugment, level=level)),
        "timm-randaugment": Transform("policy", 5 * ops, partial(_timm_randaugment, level=level, fill=mean)),
        "trivialaugment": Transform("policy", 3, _trivialaugment),
    }
    chosen = [policies[config.policy]] if config.policy != "none" else []
    if config.color_jitter:
        strengths = config.color_jitter * (3 if len(config.color_jitter) == 1 else 1)
        chosen.append(Transform("jitter", 8, partial(_jitter, strengths=strengths)))
    if config.rotate or config.translate:
        move = partial(_rotate_and_shift, degrees=config.rotate, shift=config.translate, fill=mean)
        chosen.append(Transform("affine", 3, move))
    return chosen


def _affine(x: Tensor, fill: Fill, angle: float = 0, shift: Draws = (0, 0), shear: Draws = (0, 0)) -> Tensor:
    colours = [0] * len(x) * x.shape[1] if fill is None else fill.flatten().tolist()
    degrees = [math.degrees(math.atan(slope)) for slope in shear]
    centre = [0.0, 0.0] if any(shear) else None  # the policies shear about the corner
    planes = x.reshape(-1, *x.shape[2:])
    moved = F.affine(planes, angle, list(shift), 1.0, degrees, InterpolationMode.BILINEAR, colours, centre)
    return moved.reshape(x.shape)


def _rotate_and_shift(x: Tensor, draws: Draws, degrees: float, shift: float, fill: Fill) -> Tensor:
    angle, right, down = (2 * draw - 1 for draw in draws)
    pixels = (round(right * shift * x.shape[3]), round(down * shift * x.shape[2]))
    return _affine(x, fill, angle * degrees, pixels)


def _jitter(x: Tensor, draws: Draws, strengths: Draws) -> Tensor:
    kernels = (F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue)
    for n in sorted(range(len(strengths)), key=lambda n: draws[4 + n]):
        if strengths[n]:
            x = kernels[n](x, (n < 3) + (2 * draws[n] - 1) * strengths[n])
    return x


OPERATIONS: dict[str, Callable[[Tensor, float, Fill], Tensor]] = {
    "Identity": lambda x, _, fill: x,
    "ShearX": lambda x, slope, fill: _affine(x, fill, shear=(slope, 0)),
    "ShearY": lambda x, slope, fill: _affine(x, fill, shear=(0, slope)),
    "TranslateX": lambda x, pixels, fill: _affine(x, fill, shift=(int(pixels), 0)),
    "TranslateY": lambda x, pixels, fill: _affine(x, fill, shift=(0, int(pixels))),
    "Rotate": lambda x, degrees, fill: _affine(x, fill, -degrees),
    "Brightness": lambda x, change, _: F.adjust_brightness(x, 1 + change),
    "Color": lambda x, change, _: F.adjust_saturation(x, 1 + change),
    "Contrast": lambda x, change, _: F.adjust_contrast(x, 1 + change),
    "Sharpness": lambda x, change, _: F.adjust_sharpness(x, 1 + change),
    "Posterize": lambda x, bits, _: F.posterize(x, int(bits)),
    "Solarize": lambda x, threshold, _: x if threshold > 255 else F.solarize(x, threshold),
    "AutoContrast": lambda x, _, fill: F.autocontrast(x),
    "Equalize": lambda x, _, fill: F.equalize(x),
    "Invert": lambda x, _, fill: F.invert(x),
    "SolarizeAdd": lambda x, add, _: torch.where(x < 128, x + int(add), x),
}
TORCHVISION_OPS, TIMM_OPS = list(OPERATIONS)[:14], list(OPERATIONS)[1:]


def magnitude(policy: str, name: str, level: float, sign: int, shape: Sequence[int]) -> float:
    """The argument of the operation `name` at `level`, from 0 to 1, on an image of [..., H, W]."""
    wide, timm = policy == "trivialaugment", policy == "timm-randaugment"
    if name == "Posterize":
        return 4 - int(4 * level) if timm else 8 - round(level * (6 if wide else 4))
    if name == "Solarize":
        return 256 - int(256 * level) if timm else 255 * (1 - level)
    if name == "SolarizeAdd":
        return int(110 * level)
    if name.startswith("Translate"):
        side = shape[-1] if name.endswith("X") else shape[-2]
        largest = 32 if wide else side * (0.45 if timm else 150 / 331)
    elif name == "Rotate":
        largest = 135 if wide else 30
    else:
        largest = 0.99 if wide else 0.3 if name.startswith("Shear") else 0.9
    return sign * level * largest


def _operate(x: Tensor, policy: str, level: float, draws: Draws, fill: Fill = None) -> Tensor:
    names = TIMM_OPS if policy == "timm-randaugment" else TORCHVISION_OPS
    name = names[int(draws[0] * len(names))]
    return OPERATIONS[name](x, magnitude(policy, name, level, 1 if draws[1] < 0.5 else -1, x.shape), fill)


def _trivialaugment(x: Tensor, draws: Draws) -> Tensor:
    return _operate(x, "trivialaugment", int(draws[2] * 31) / 30, draws)


def _randaugment(x: Tensor, draws: Draws, level: float) -> Tensor:
    for at in range(0, len(draws), 2):
        x = _operate(x, "randaugment", level / 30, draws[at:])
    return x


def _timm_randaugment(x: Tensor, draws: Draws, level: float, fill: Fill) -> Tensor:
    """timm's `rand-mN-mstd0.5-inc1`: each operation applies half the time, at a noisy magnitude."""
    for at in range(0, len(draws), 5):
        chance, radius, turn = draws[at + 2 : at + 5]
        if chance < 0.5:
            noise = 0.5 * math.sqrt(-2 * math.log(1 - radius)) * math.cos(2 * math.pi * turn)
            x = _operate(x, "timm-randaugment", min(10, max(0, level + noise)) / 10, draws[at:], fill)
    return x
