"""The transforms that follow the crop and the flip: more flips and turns, a policy, colour jitter, a rotation or shift.

torchvision's transforms draw from the global generator, so what they do depends on which worker runs them, and
when. These are handed their *draws* instead: uniform numbers in [0, 1) that depend only on the seed, the epoch
and the sample's position in it. The order of the draws and of the transforms is part of the stored format.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from dtrain.config import ImageConfig
from dtrain.data.transforms import kernels, policies
from dtrain.data.transforms.kernels import Colour, Image

# Brightness, contrast, saturation and hue: the kernel, and the argument at which it changes nothing.
_JITTER_KERNELS = (
    (kernels.adjust_brightness, 1),
    (kernels.adjust_contrast, 1),
    (kernels.adjust_saturation, 1),
    (kernels.adjust_hue, 0),
)


class Transform(NamedTuple):
    """One random transform of an image."""

    name: str  # keys its stream of draws, so that turning one transform on does not change the others
    draws: int  # how many it takes for each sample
    apply: Callable[[Image, Sequence[float], Colour], Image]  # takes the image, its draws and the mean colour


def transforms_for(config: ImageConfig) -> list[Transform]:
    """Return the transforms that `config` turns on, in the order in which they apply."""
    transforms = []
    if config.vflip:
        transforms.append(Transform("vflip", 1, _vertical_flip))
    if config.rot90:
        transforms.append(Transform("rot90", 1, _quarter_turns))
    if config.policy != "none":
        transforms.append(_policy(config))
    if config.color_jitter:
        strengths = config.color_jitter
        if len(strengths) == 1:  # one strength stands for all but the hue
            strengths = strengths * 3
        transforms.append(Transform("jitter", 8, partial(_jitter, strengths=strengths)))
    if config.rotate or config.translate:
        move = partial(_rotate_and_shift, max_degrees=config.rotate, max_shift=config.translate)
        transforms.append(Transform("affine", 3, move))
    return transforms


def _vertical_flip(image: Image, draws: Sequence[float], fill: Colour) -> Image:
    if draws[0] < 0.5:
        return kernels.vertical_flip(image)
    return image


def _quarter_turns(image: Image, draws: Sequence[float], fill: Colour) -> Image:
    return kernels.rot90(image, int(draws[0] * 4))


def _policy(config: ImageConfig) -> Transform:
    if config.policy == "trivialaugment":
        return Transform("policy", policies.TRIVIALAUGMENT_DRAWS, policies.trivialaugment)
    if config.policy == "randaugment":
        apply = partial(policies.randaugment, strength=config.policy_magnitude)
        return Transform("policy", policies.RANDAUGMENT_DRAWS * config.policy_ops, apply)
    apply = partial(policies.timm_randaugment, strength=config.policy_magnitude)
    return Transform("policy", policies.TIMM_RANDAUGMENT_DRAWS * config.policy_ops, apply)


def _jitter(image: Image, draws: Sequence[float], fill: Colour, strengths: Sequence[float]) -> Image:
    """Do as torchvision's `ColorJitter`. Four draws set the amounts, and four more the order of the kernels."""
    amounts, sort_keys = draws[:4], draws[4:]
    for n in sorted(range(len(strengths)), key=lambda n: sort_keys[n]):
        if strengths[n]:
            kernel, neutral = _JITTER_KERNELS[n]
            image = kernel(image, neutral + (2 * amounts[n] - 1) * strengths[n])
    return image


def _rotate_and_shift(
    image: Image, draws: Sequence[float], fill: Colour, max_degrees: float, max_shift: float
) -> Image:
    turn, right, down = (2 * draw - 1 for draw in draws)  # each from -1 to 1
    height, width = image.base.shape[:2]
    return kernels.rotate(
        image, turn * max_degrees, fill, right=round(right * max_shift * width), down=round(down * max_shift * height)
    )
