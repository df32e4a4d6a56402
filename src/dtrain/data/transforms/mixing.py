"""What is done to a whole batch on the device: erasing, Mixup and CutMix.

The parameters are drawn on the host, from the samples' positions in the epoch, and the draws are part of the
stored format. A box here is a row of [top, left, bottom, right], without its bottom row and right column.

Samples are mixed in pairs of *neighbours*: 0 with 1, 2 with 3, and so on. Other libraries mix across a rank's
whole batch, which makes the result depend on the number of ranks. A pair only has to stay together.
"""

from typing import NamedTuple

import numpy as np
import torch

from dtrain.config import ImageConfig
from dtrain.data.sampling.sampler import LocalBatch
from dtrain.runtime.seeding import key, uniforms

_ERASE_TRIES = 10
_GAMMA_TRIES = 8  # each succeeds at least 95% of the time
_GAMMA_DRAWS = 1 + 3 * _GAMMA_TRIES


class Mix(NamedTuple):
    """How each sample of a batch is mixed with its neighbour, which for sample `i` is sample `i ^ 1`."""

    weight: torch.Tensor  # float32 [N]: the weight of a sample's own label; the rest goes to its neighbour's
    boxes: torch.Tensor  # int64 [N, 4]: what CutMix takes from the neighbour; empty under Mixup


def inside(boxes: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """Turn int64 [N, 4] boxes into masks, bool [N, 1, H, W], that are true inside them."""
    top, left, bottom, right = boxes.T.unsqueeze(2)  # each [N, 1]
    rows = torch.arange(height, device=boxes.device)
    columns = torch.arange(width, device=boxes.device)
    in_rows = (top <= rows) & (rows < bottom)
    in_columns = (left <= columns) & (columns < right)
    return in_rows[:, None, :, None] & in_columns[:, None, None, :]


def _boxes_around(centres: np.ndarray, sides: np.ndarray | int, size: np.ndarray) -> np.ndarray:
    """Return int64 [N, 4] boxes, clipped to the image. `centres` is [N, 2], in fractions of its `size`."""
    corner = (centres * size).astype(np.int64) - sides // 2
    return np.hstack([corner.clip(0, size), (corner + sides).clip(0, size)])


def erase_boxes(config: ImageConfig, seed: int, local_batch: LocalBatch, shape: tuple[int, int]) -> list[np.ndarray]:
    """Draw what to erase from images of `shape`, (H, W).

    Returns:
        One int64 [N, 4] for `--cutout` and one for `--random-erase`, where each is on.
    """
    size = np.array(shape)
    boxes = []
    if config.cutout:
        centres = uniforms(key("cutout", seed, local_batch.epoch), local_batch.positions, 2)
        boxes.append(_boxes_around(centres, config.cutout, size))
    if config.random_erase:
        draws = uniforms(key("erase", seed, local_batch.epoch), local_batch.positions, 3 + 2 * _ERASE_TRIES)
        boxes.append(_random_erase_boxes(config.random_erase, draws, size))
    return boxes


def _random_erase_boxes(probability: float, draws: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Do as torchvision's `RandomErasing`: take the first try that fits, of 2% to 33% of the area."""
    chance, place, area_draws, aspect_draws = np.split(draws, [1, 3, 3 + _ERASE_TRIES], axis=1)
    area = size.prod() * (0.02 + 0.31 * area_draws)
    aspect = 0.3 * 11**aspect_draws  # from 0.3 to 3.3, uniform in its logarithm
    tries = np.rint(np.sqrt(np.stack([area * aspect, area / aspect], axis=2))).astype(np.int64)  # [N, tries, 2]
    usable = (tries < size).all(axis=2) & (chance < probability)
    sides = tries[np.arange(len(tries)), usable.argmax(axis=1)]
    sides[~usable.any(axis=1)] = 0
    corner = (place * (size - sides + 1)).astype(np.int64)
    return np.hstack([corner, corner + sides])


def draw_mix(config: ImageConfig, seed: int, local_batch: LocalBatch, shape: tuple[int, int]) -> Mix:
    """Draw the Mixup or CutMix of each pair in a batch of images of `shape`, (H, W). The result is on the host."""
    size = np.array(shape)
    count = len(local_batch.positions)
    # Both samples of a pair take the draws of its first position.
    pair_starts = local_batch.positions[np.arange(count) // 2 * 2]
    draws = uniforms(key("mix", seed, local_batch.epoch), pair_starts, 4 + 2 * _GAMMA_DRAWS)
    chance, kind, centres, beta_draws = draws[:, 0], draws[:, 1], draws[:, 2:4], draws[:, 4:]

    uses_cutmix = np.full(count, config.cutmix > 0)
    if config.mixup and config.cutmix:  # each takes half of the pairs
        uses_cutmix = kind < 0.5
    weight = _beta(np.where(uses_cutmix, config.cutmix, config.mixup), beta_draws)
    weight[chance >= config.mix_prob] = 1
    if count % 2 == 1:  # the last sample has no neighbour
        weight[-1] = 1

    sides = (np.sqrt(1 - weight)[:, None] * size).astype(np.int64)
    boxes = _boxes_around(centres, sides, size)
    boxes[~uses_cutmix] = 0
    # The image's edge may have clipped a box, so CutMix's weight follows the area that is really taken.
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    weight = np.where(uses_cutmix, 1 - areas / size.prod(), weight)
    return Mix(torch.from_numpy(weight).float(), torch.from_numpy(boxes))


def _beta(alpha: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Return Beta(alpha, alpha) variates, [N], as x / (x + y) of two Gamma(alpha) variates."""
    log_x = _log_gamma(alpha, draws[:, :_GAMMA_DRAWS])
    log_y = _log_gamma(alpha, draws[:, _GAMMA_DRAWS:])
    return np.exp(log_x - np.logaddexp(log_x, log_y))


def _log_gamma(alpha: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Return the logarithms of Gamma(alpha) variates, [N]. For a small alpha the variates themselves underflow.

    This is Marsaglia and Tsang's rejection method for Gamma(alpha + 1), with their names `d` and `v`. A factor
    of uniform ** (1 / alpha) then gives Gamma(alpha).
    """
    radius, turn, test = np.split(1 - draws[:, 1:], 3, axis=1)  # each [N, tries]
    normal = np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * turn)
    d = alpha[:, None] + 2 / 3
    v = np.maximum(1 + normal / np.sqrt(9 * d), 1e-30) ** 3
    accepted = np.log(test) < normal**2 / 2 + d - d * v + d * np.log(v)
    first_accepted = (d * v)[np.arange(len(v)), accepted.argmax(axis=1)]
    return np.log(first_accepted) + np.log(1 - draws[:, 0]) / alpha


def _neighbour_rows(batch: torch.Tensor) -> torch.Tensor:
    rows = torch.arange(len(batch), device=batch.device) ^ 1
    return rows.clamp_(max=len(batch) - 1)


def neighbours(batch: torch.Tensor) -> torch.Tensor:
    """Return a copy of `batch`, [N, ...], with each pair swapped: rows 0, 1, 2, 3, 4 become 1, 0, 3, 2, 4."""
    return batch[_neighbour_rows(batch)]


def mix_images(images: torch.Tensor, mix: Mix, out: torch.Tensor | None = None) -> torch.Tensor:
    """Mix images with their neighbours. Return float [N, C, H, W], channels last.

    Args:
        images: float [N, C, H, W], which is left as it is.
        mix: On the images' device.
        out: Memory for the result, as contiguous [N, H, W, C] of the images' dtype. None allocates it.
    """
    pasted = inside(mix.boxes, *images.shape[2:])
    has_box = pasted.any(3, keepdim=True).any(2, keepdim=True)
    # The weight of a sample's own pixel: 0 or 1 under CutMix, and the same everywhere under Mixup.
    outside_box = torch.where(has_box, 1.0, mix.weight[:, None, None, None])
    own_weight = torch.where(pasted, 0.0, outside_box)
    swapped = torch.index_select(images.permute(0, 2, 3, 1), 0, _neighbour_rows(images), out=out)
    return swapped.permute(0, 3, 1, 2).lerp_(images, own_weight.to(images.dtype))
