"""RandAugment, in torchvision's form and in timm's, and TrivialAugment.

A policy picks operations at random and applies each at some *level*, from 0 (weakest) to 1 (strongest). The
level becomes the operation's own argument, its *magnitude*: RandAugment at level 0.5 rotates by 15 degrees,
and TrivialAugment by 67.5. Draws are uniform in [0, 1).

What a move uncovers is filled with the mean colour, `fill`, in timm's policy, and with black in torchvision's two.
"""

import math
from collections.abc import Callable, Sequence

from dtrain.data.transforms import kernels
from dtrain.data.transforms.kernels import Colour, Image

_BLACK = (0, 0, 0)

# Each is called as operation(image, magnitude, fill), where `fill` is the colour of what a move uncovers. The policies
# choose by position in this table, so its order is part of the stored format.
OPERATIONS: dict[str, Callable[[Image, float, Colour], Image]] = {
    "Identity": lambda image, _, fill: image,
    "ShearX": lambda image, slope, fill: kernels.shear(image, slope, 0, fill),
    "ShearY": lambda image, slope, fill: kernels.shear(image, 0, slope, fill),
    "TranslateX": lambda image, pixels, fill: kernels.translate(image, int(pixels), 0, fill),
    "TranslateY": lambda image, pixels, fill: kernels.translate(image, 0, int(pixels), fill),
    "Rotate": lambda image, degrees, fill: kernels.rotate(image, -degrees, fill),
    "Brightness": lambda image, change, fill: kernels.adjust_brightness(image, 1 + change),
    "Color": lambda image, change, fill: kernels.adjust_saturation(image, 1 + change),
    "Contrast": lambda image, change, fill: kernels.adjust_contrast(image, 1 + change),
    "Sharpness": lambda image, change, fill: kernels.adjust_sharpness(image, 1 + change),
    "Posterize": lambda image, bits, fill: kernels.posterize(image, int(bits)),
    "Solarize": lambda image, threshold, fill: kernels.solarize(image, threshold),
    "AutoContrast": lambda image, _, fill: kernels.autocontrast(image),
    "Equalize": lambda image, _, fill: kernels.equalize(image),
    "Invert": lambda image, _, fill: kernels.invert(image),
    "SolarizeAdd": lambda image, amount, fill: kernels.solarize_add(image, int(amount)),
}
TORCHVISION_OPS = [name for name in OPERATIONS if name not in ("Invert", "SolarizeAdd")]
TIMM_OPS = [name for name in OPERATIONS if name != "Identity"]

# The draws that one operation takes. The first two always choose the operation and its direction.
RANDAUGMENT_DRAWS = 2
TRIVIALAUGMENT_DRAWS = 3  # then the level
TIMM_RANDAUGMENT_DRAWS = 5  # then whether it applies, and two for the noise on its level


def randaugment(image: Image, draws: Sequence[float], fill: Colour, strength: float) -> Image:
    """Apply torchvision's RandAugment: several operations, all at `strength` out of 30."""
    for at in range(0, len(draws), RANDAUGMENT_DRAWS):
        image = _apply_one(image, "randaugment", strength / 30, draws[at:], _BLACK)
    return image


def trivialaugment(image: Image, draws: Sequence[float], fill: Colour) -> Image:
    """Apply torchvision's TrivialAugmentWide: one operation, at one of 31 levels."""
    return _apply_one(image, "trivialaugment", int(draws[2] * 31) / 30, draws, _BLACK)


def timm_randaugment(image: Image, draws: Sequence[float], fill: Colour, strength: float) -> Image:
    """Apply timm's `rand-mN-mstd0.5-inc1`: each operation half of the time, at about `strength` out of 10."""
    for at in range(0, len(draws), TIMM_RANDAUGMENT_DRAWS):
        chance, radius, turn = draws[at + 2 : at + TIMM_RANDAUGMENT_DRAWS]
        if chance < 0.5:
            # The Box-Muller transform makes a normal number of two uniform ones.
            noise = 0.5 * math.sqrt(-2 * math.log(1 - radius)) * math.cos(2 * math.pi * turn)
            level = min(10, max(0, strength + noise)) / 10
            image = _apply_one(image, "timm-randaugment", level, draws[at:], fill)
    return image


def _apply_one(image: Image, policy: str, level: float, draws: Sequence[float], fill: Colour) -> Image:
    names = TIMM_OPS if policy == "timm-randaugment" else TORCHVISION_OPS
    name = names[int(draws[0] * len(names))]
    sign = 1 if draws[1] < 0.5 else -1
    return OPERATIONS[name](image, magnitude(policy, name, level, sign, image.base.shape[:2]), fill)


def magnitude(policy: str, name: str, level: float, sign: int, shape: Sequence[int]) -> float:
    """Return the argument of an operation under a policy.

    Args:
        policy: A value of `--policy`.
        name: A key of `OPERATIONS`.
        level: From 0 to 1.
        sign: 1 or -1, for the operations that have a direction.
        shape: The image's (height, width).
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
        return side * (150 / 331)  # torchvision's share, from AutoAugment's 150 pixels in images of 331
    if name == "Rotate":
        return 135 if policy == "trivialaugment" else 30
    if policy == "trivialaugment":
        return 0.99
    if name.startswith("Shear"):
        return 0.3
    return 0.9
