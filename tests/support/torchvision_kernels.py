"""Comparing dtrain's kernels with torchvision's, on which dtrain 0.1.0 was built."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from dtrain.data.transforms import kernels

_warp = kernels.warp


def as_tensor(pixels):
    return torch.from_numpy(pixels.copy()).permute(2, 0, 1)


def as_pixels(tensor):
    return tensor.permute(1, 2, 0).numpy()


def psnr(ours, expected):
    """In dB, of two uint8 arrays."""
    if np.array_equal(ours, expected):
        return math.inf
    return 10 * math.log10(255**2 / np.mean((ours.astype(float) - expected) ** 2))


def warp_with_torchvisions_edge(image, matrix, fill):
    """`kernels.warp`, except in the pixels that are partly image and partly fill. Those get torchvision's dark seam."""
    pixels = image.pixels()
    height, width, channels = pixels.shape
    y, x = np.mgrid[:height, :width]
    sources = np.stack([x, y, np.ones_like(x)], axis=2) @ matrix.T
    grid = torch.from_numpy((2 * sources + 1) / (width, height) - 1)
    with_mask = torch.cat([as_tensor(pixels).double(), torch.ones(1, height, width)])
    sampled = as_pixels(F.grid_sample(with_mask[None], grid[None], align_corners=False)[0])
    over_black, covered = sampled[..., :-1], sampled[..., -1:]
    theirs = np.rint(over_black * covered + (1 - covered) * fill[:channels]).astype(np.uint8)
    is_edge = (covered > 1e-4) & (covered < 1 - 1e-4)
    return kernels.Image(np.where(is_edge, theirs, _warp(image, matrix, fill).pixels()))
