"""The transforms that follow the crop and the flip: a policy, colour jitter, and a rotation or shift.

torchvision's transforms draw from the global generator, so what they do depends on which worker runs them, and
when. These are handed their *draws* instead: uniform numbers in [0, 1) that depend only on the seed, the epoch
and the sample's position in it. The order of the draws and of the transforms is part of the stored format.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor
from torchvision.transforms.v2 import functional as F

from dtrain.config import ImageConfig
from dtrain.data.transforms import policies
from dtrain.data.transforms.operations import Fill, affine

# Brightness, contrast, saturation and hue: the kernel, and the argument at which it changes nothing.
_JITTER_KERNELS = ((F.adjust_brightness, 1), (F.adjust_contrast, 1), (F.adjust_saturation, 1), (F.adjust_hue, 0))


class Transform(NamedTuple):
    """One random transform of a sample."""

    name: str  # keys its stream of draws, so that turning one transform on does not change the others
    draws: int  # how many it takes for each sample
    apply: Callable[[Tensor, Sequence[float]], Tensor]  # (uint8 [images, 1 or 3, H, W], draws) -> the same shape


def transforms_for(config: ImageConfig, fill: Tensor) -> list[Transform]:
    """Return the transforms that `config` turns on, in the order in which they apply.

    Args:
        config: The image settings.
        fill: uint8 [images, 1 or 3, 1, 1], the colour of what a move uncovers.
    """
    transforms = []
    if config.policy != "none":
        transforms.append(_policy(config, fill))
    if config.color_jitter:
        strengths = config.color_jitter
        if len(strengths) == 1:  # one strength stands for all but the hue
            strengths = strengths * 3
        transforms.append(Transform("jitter", 8, partial(_jitter, strengths=strengths)))
    if config.rotate or config.translate:
        move = partial(_rotate_and_shift, max_degrees=config.rotate, max_shift=config.translate, fill=fill)
        transforms.append(Transform("affine", 3, move))
    return transforms


def _policy(config: ImageConfig, fill: Tensor) -> Transform:
    if config.policy == "trivialaugment":
        return Transform("policy", policies.TRIVIALAUGMENT_DRAWS, policies.trivialaugment)
    if config.policy == "randaugment":
        apply = partial(policies.randaugment, strength=config.policy_magnitude)
        return Transform("policy", policies.RANDAUGMENT_DRAWS * config.policy_ops, apply)
    apply = partial(policies.timm_randaugment, strength=config.policy_magnitude, fill=fill)
    return Transform("policy", policies.TIMM_RANDAUGMENT_DRAWS * config.policy_ops, apply)


def _jitter(images: Tensor, draws: Sequence[float], strengths: Sequence[float]) -> Tensor:
    """Do as torchvision's `ColorJitter`. Four draws set the amounts, and four more the order of the kernels."""
    amounts, sort_keys = draws[:4], draws[4:]
    for n in sorted(range(len(strengths)), key=lambda n: sort_keys[n]):
        if strengths[n]:
            kernel, neutral = _JITTER_KERNELS[n]
            images = kernel(images, neutral + (2 * amounts[n] - 1) * strengths[n])
    return images


def _rotate_and_shift(
    images: Tensor, draws: Sequence[float], max_degrees: float, max_shift: float, fill: Fill
) -> Tensor:
    turn, right, down = (2 * draw - 1 for draw in draws)  # each from -1 to 1
    height, width = images.shape[2:]
    shift = (round(right * max_shift * width), round(down * max_shift * height))
    return affine(images, fill, angle=turn * max_degrees, shift=shift)
