"""Choosing crops, and bringing them to the model's size."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from dtrain.data.transforms.decode import Picture, to_pillow
from dtrain.data.transforms.jpeg import Box, Jpeg

CROP_DRAWS = 22  # top, left, and ten tries at an area and an aspect ratio
_FILTERS = {name: Image.Resampling[name.upper()] for name in ("bilinear", "bicubic", "nearest")}

Range = tuple[float, float]


def random_box(height: int, width: int, scale: Range, ratio: Range, draws: Sequence[float]) -> Box:
    """A random resized crop's box, distributed as torchvision's."""
    for turn in range(2, CROP_DRAWS, 2):
        area = height * width * (scale[0] + (scale[1] - scale[0]) * draws[turn])
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** draws[turn + 1]
        h, w = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < h <= height and 0 < w <= width:
            return Box(int(draws[0] * (height - h + 1)), int(draws[1] * (width - w + 1)), h, w)
    h, w = max(1, min(height, round(width / ratio[0]))), max(1, min(width, round(height * ratio[1])))
    return Box((height - h) // 2, (width - w) // 2, h, w)


def rescaled_box(box: Box, old: Sequence[int], new: Sequence[int]) -> Box:
    """The same part of an image of another size."""
    top, left = box.top * new[0] // old[0], box.left * new[1] // old[1]
    return Box(top, left, max(1, box.height * new[0] // old[0]), max(1, box.width * new[1] // old[1]))


def resized_crop(picture: Picture, box: Box, size: tuple[int, int], interpolation: str) -> torch.Tensor:
    """uint8 [1, C, H, W], channels last."""
    if isinstance(picture, Jpeg):
        reduction = picture.reduction(box, size)
        top, left, height, width = picture.stored_box(box)
        if reduction > 1:
            # The box does not fall on the reduced grid, and only Pillow resamples a fractional one.
            corners = tuple(edge / reduction for edge in (left, top, left + width, top + height))
            stored_size = size[::-1] if picture.orientation > 4 else size
            reduced = picture.decode(top + height + 2 * height // stored_size[0], reduction)
            return as_tensor(picture.upright(pillow_resize(reduced, stored_size, interpolation, corners)))
        pixels = picture.upright(picture.decode(top + height)[top : top + height, left : left + width])
    else:
        pixels = picture[box.top : box.top + box.height, box.left : box.left + box.width]
    # torch's vectorised uint8 kernel wants one dense, channels-last block.
    tensor = as_tensor(np.ascontiguousarray(pixels))
    if interpolation == "nearest":
        return F.interpolate(tensor, size, mode="nearest-exact")
    return F.interpolate(tensor, size, mode=interpolation, antialias=True)


def as_tensor(pixels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(pixels.reshape(1, *pixels.shape).transpose(0, 3, 1, 2))


def pillow_resize(
    pixels: np.ndarray, size: tuple[int, int], interpolation: str, corners: tuple[float, ...] | None = None
) -> np.ndarray:
    if pixels.shape[2] not in (1, 3):
        planes = np.split(pixels, pixels.shape[2], axis=2)
        return np.concatenate([pillow_resize(plane, size, interpolation, corners) for plane in planes], axis=2)
    resized = to_pillow(pixels).resize(size[::-1], _FILTERS[interpolation], corners)  # type: ignore[arg-type]
    return np.atleast_3d(np.array(resized))


def shrink(pixels: np.ndarray, max_side: int | None) -> np.ndarray:
    factor = (max_side or math.inf) / max(pixels.shape[:2])
    if factor >= 1:
        return pixels
    height, width = (max(1, round(side * factor)) for side in pixels.shape[:2])
    return pillow_resize(pixels, (height, width), "bicubic")


def fit(
    pixels: np.ndarray, size: tuple[int, int], crop_pct: float, mode: str, interpolation: str, fill: np.ndarray
) -> np.ndarray:
    """The evaluation transform. It goes through Pillow, whose pixels published figures were measured on."""
    height, width = pixels.shape[:2]
    goal_h, goal_w = (max(1, math.floor(side / crop_pct + 1e-6)) for side in size)
    if mode == "squash":
        new_h, new_w = goal_h, goal_w
    elif mode == "center" and goal_h == goal_w:  # torchvision's Resize rounds down; timm's others do not
        new_h, new_w = (goal_h * side // min(height, width) for side in (height, width))
    else:
        ratio = (min if mode == "center" else max)(height / goal_h, width / goal_w)
        new_h, new_w = max(1, round(height / ratio)), max(1, round(width / ratio))
    kept_h, kept_w = min(new_h, size[0]), min(new_w, size[1])
    top, left = round((new_h - kept_h) / 2), round((new_w - kept_w) / 2)
    if new_h * new_w > 64 * goal_h * goal_w:  # a sliver: resizing all of it could take gigabytes
        y, x = height / new_h, width / new_w
        corners = (left * x, top * y, min(width, (left + kept_w) * x), min(height, (top + kept_h) * y))
        pixels = pillow_resize(pixels, (kept_h, kept_w), interpolation, corners)
    else:
        if (new_h, new_w) != (height, width):
            pixels = pillow_resize(pixels, (new_h, new_w), interpolation)
        pixels = pixels[top : top + kept_h, left : left + kept_w]
    if (kept_h, kept_w) == size:
        return pixels
    canvas = np.full((*size, pixels.shape[2]), fill, np.uint8)
    top, left = (size[0] - kept_h) // 2, (size[1] - kept_w) // 2
    canvas[top : top + kept_h, left : left + kept_w] = pixels
    return canvas
