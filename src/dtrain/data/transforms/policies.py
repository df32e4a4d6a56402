"""RandAugment, in torchvision's form and in timm's, and TrivialAugment.

A policy picks operations at random and applies each at some *level*, from 0 (weakest) to 1 (strongest). The
level becomes the operation's own argument, its *magnitude*: RandAugment at level 0.5 rotates by 15 degrees,
and TrivialAugment by 67.5. Images are uint8 [images, 1 or 3, H, W], and draws are uniform in [0, 1).
"""

import math
from collections.abc import Sequence

from torch import Tensor

from dtrain.data.transforms.operations import OPERATIONS, Fill

TORCHVISION_OPS = [name for name in OPERATIONS if name not in ("Invert", "SolarizeAdd")]
TIMM_OPS = [name for name in OPERATIONS if name != "Identity"]

# The draws that one operation takes. The first two always choose the operation and its direction.
RANDAUGMENT_DRAWS = 2
TRIVIALAUGMENT_DRAWS = 3  # then the level
TIMM_RANDAUGMENT_DRAWS = 5  # then whether it applies, and two for the noise on its level


def randaugment(images: Tensor, draws: Sequence[float], strength: float) -> Tensor:
    """Apply torchvision's RandAugment: several operations, all at `strength` out of 30."""
    for at in range(0, len(draws), RANDAUGMENT_DRAWS):
        images = _apply_one(images, "randaugment", strength / 30, draws[at:])
    return images


def trivialaugment(images: Tensor, draws: Sequence[float]) -> Tensor:
    """Apply torchvision's TrivialAugmentWide: one operation, at one of 31 levels."""
    return _apply_one(images, "trivialaugment", int(draws[2] * 31) / 30, draws)


def timm_randaugment(images: Tensor, draws: Sequence[float], strength: float, fill: Fill) -> Tensor:
    """Apply timm's `rand-mN-mstd0.5-inc1`: each operation half of the time, at about `strength` out of 10."""
    for at in range(0, len(draws), TIMM_RANDAUGMENT_DRAWS):
        chance, radius, turn = draws[at + 2 : at + TIMM_RANDAUGMENT_DRAWS]
        if chance < 0.5:
            # The Box-Muller transform makes a normal number of two uniform ones.
            noise = 0.5 * math.sqrt(-2 * math.log(1 - radius)) * math.cos(2 * math.pi * turn)
            level = min(10, max(0, strength + noise)) / 10
            images = _apply_one(images, "timm-randaugment", level, draws[at:], fill)
    return images


def _apply_one(images: Tensor, policy: str, level: float, draws: Sequence[float], fill: Fill = None) -> Tensor:
    names = TIMM_OPS if policy == "timm-randaugment" else TORCHVISION_OPS
    name = names[int(draws[0] * len(names))]
    sign = 1 if draws[1] < 0.5 else -1
    return OPERATIONS[name](images, magnitude(policy, name, level, sign, images.shape), fill)


def magnitude(policy: str, name: str, level: float, sign: int, shape: Sequence[int]) -> float:
    """Return the argument of an operation under a policy.

    Args:
        policy: A value of `--policy`.
        name: A key of `OPERATIONS`.
        level: From 0 to 1.
        sign: 1 or -1, for the operations that have a direction.
        shape: The images' [..., H, W].
    """
    if name == "Posterize":  # the bits to keep
        if policy == "timm-randaugment":
            return 4 - int(4 * level)
        if policy == "trivialaugment":
            return 8 - round(6 * level)
        return 8 - round(4 * level)
    if name == "Solarize":  # the value from which pixels are inverted
        if policy == "timm-randaugment":
            return 256 - int(256 * level)
        return 255 * (1 - level)
    if name == "SolarizeAdd":
        return int(110 * level)
    return sign * level * _largest_magnitude(policy, name, shape)


def _largest_magnitude(policy: str, name: str, shape: Sequence[int]) -> float:
    """Return the magnitude at level 1: in pixels, in degrees, as a slope, or as a change to a colour's factor."""
    if name.startswith("Translate"):
        side = shape[-1] if name == "TranslateX" else shape[-2]
        if policy == "trivialaugment":
            return 32
        if policy == "timm-randaugment":
            return side * 0.45
        return side * (150 / 331)
    if name == "Rotate":
        return 135 if policy == "trivialaugment" else 30
    if policy == "trivialaugment":
        return 0.99
    if name.startswith("Shear"):
        return 0.3
    return 0.9
