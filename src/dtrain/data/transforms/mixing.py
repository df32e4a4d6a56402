"""What is done to a whole batch on the device: erasing, Mixup and CutMix.

The parameters are drawn on the host, from the positions. Boxes are [top, left, bottom, right].
"""

from typing import NamedTuple

import numpy as np
import torch

from dtrain.config import ImageConfig
from dtrain.data.sampling.sampler import LocalBatch
from dtrain.runtime.seeding import key, uniforms

_GAMMA_TRIES = 8  # each succeeds at least 95% of the time
_GAMMA_DRAWS = 3 * _GAMMA_TRIES + 1


class Mix(NamedTuple):
    """Sample i is mixed with sample i ^ 1, its neighbour."""

    weight: torch.Tensor  # float32 [N]: the share of a sample's own label
    boxes: torch.Tensor  # int64 [N, 4]: what CutMix takes from the neighbour; empty under Mixup


def group_size(config: ImageConfig) -> int:
    """The run of positions that no share or micro-batch may split."""
    return 2 if config.mixup or config.cutmix else 1


def inside(boxes: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """bool [N, 1, H, W]."""
    rows, columns = (torch.arange(side, device=boxes.device) for side in (height, width))
    top, left, bottom, right = boxes.T[..., None]
    return ((top <= rows) & (rows < bottom))[:, None, :, None] & ((left <= columns) & (columns < right))[:, None, None]


def _around(centres: np.ndarray, sides: np.ndarray | int, size: np.ndarray) -> np.ndarray:
    corner = (centres * size).astype(np.int64) - sides // 2
    return np.hstack([corner.clip(0, size), (corner + sides).clip(0, size)])


def erase_boxes(config: ImageConfig, seed: int, share: LocalBatch, shape: tuple[int, int]) -> list[np.ndarray]:
    """One int64 [N, 4] for cutout and one for random erasing, where they are on."""
    size, found = np.array(shape), []
    if config.cutout:
        centres = uniforms(key("cutout", seed, share.epoch), share.positions, 2)
        found.append(_around(centres, config.cutout, size))
    if config.random_erase:  # torchvision's ranges: 2% to 33% of the area, aspect 0.3 to 3.3, ten tries
        draws = uniforms(key("erase", seed, share.epoch), share.positions, 23)
        area, aspect = size.prod() * (0.02 + 0.31 * draws[:, 3:13]), 0.3 * 11 ** draws[:, 13:]
        tries = np.rint(np.sqrt(np.stack([area * aspect, area / aspect], 2))).astype(np.int64)
        fits = (tries < size).all(2) & (draws[:, :1] < config.random_erase)
        sides = tries[np.arange(len(tries)), fits.argmax(1)] * fits.any(1)[:, None]
        corner = (draws[:, 1:3] * (size - sides + 1)).astype(np.int64)
        found.append(np.hstack([corner, corner + sides]))
    return found


def _log_gamma(alpha: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """The log of a Gamma(alpha) variate, by Marsaglia and Tsang's method; in logs for small alphas."""
    radius, turn, test = np.split(1 - draws[:, 1:], 3, axis=1)
    normal = np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * turn)
    d = alpha[:, None] + 2 / 3
    v = np.maximum(1 + normal / np.sqrt(9 * d), 1e-30) ** 3
    accepted = np.log(test) < normal**2 / 2 + d - d * v + d * np.log(v)
    return np.log((d * v)[np.arange(len(v)), accepted.argmax(1)]) + np.log(1 - draws[:, 0]) / alpha


def draw_mix(config: ImageConfig, seed: int, share: LocalBatch, shape: tuple[int, int]) -> Mix:
    size, count = np.array(shape), len(share.positions)
    pair_starts = share.positions[np.arange(count) // 2 * 2]
    draws = uniforms(key("mix", seed, share.epoch), pair_starts, 4 + 2 * _GAMMA_DRAWS)
    cutting = draws[:, 1] < (0.5 if config.mixup and config.cutmix else bool(config.cutmix))
    alpha = np.where(cutting, config.cutmix, config.mixup)
    first, second = (_log_gamma(alpha, part) for part in np.split(draws[:, 4:], 2, axis=1))
    weight = np.exp(first - np.logaddexp(first, second))  # Beta(alpha, alpha)
    weight[(draws[:, 0] >= config.mix_prob) | (np.arange(count) ^ 1 == count)] = 1
    boxes = _around(draws[:, 2:4], (np.sqrt(1 - weight)[:, None] * size).astype(np.int64), size)
    boxes *= cutting[:, None]
    weight = np.where(cutting, 1 - (boxes[:, 2:] - boxes[:, :2]).prod(1) / size.prod(), weight)
    return Mix(torch.from_numpy(weight).float(), torch.from_numpy(boxes))


def neighbours(x: torch.Tensor) -> torch.Tensor:
    return x[(torch.arange(len(x), device=x.device) ^ 1).clamp_(max=len(x) - 1)]


def mix_images(images: torch.Tensor, mix: Mix) -> torch.Tensor:
    """images: float [N, C, H, W]."""
    taken = inside(mix.boxes, *images.shape[2:])
    own = torch.where(taken.any(3, keepdim=True).any(2, keepdim=True), ~taken, mix.weight[:, None, None, None])
    return neighbours(images).lerp_(images, own.to(images.dtype)).contiguous(memory_format=torch.channels_last)
