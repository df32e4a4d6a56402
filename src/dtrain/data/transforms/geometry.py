"""Choosing crops, and bringing them to the model's size. A size is always (height, width)."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from PIL import Image

from dtrain.data.transforms import resampling
from dtrain.data.transforms.decode import Picture, to_pillow
from dtrain.data.transforms.jpeg import Cut, Jpeg
from dtrain.data.transforms.resampling import Box

_CROP_TRIES = 10
CROP_DRAWS = 2 + 2 * _CROP_TRIES  # the top and the left, then an area and an aspect ratio for each try
_PILLOW_FILTERS = {
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "nearest": Image.Resampling.NEAREST,
}
# What `F.interpolate` calls for an antialiased resize. Unlike it, these write into a tensor that they are given.
_TORCH_RESIZES: dict[str, Callable[..., torch.Tensor]] = {
    "bilinear": partial(torch.ops.aten._upsample_bilinear2d_aa.out, align_corners=False),
    "bicubic": partial(torch.ops.aten._upsample_bicubic2d_aa.out, align_corners=False),
    "nearest": torch.ops.aten._upsample_nearest_exact2d.out,
}
_SLIVER_RATIO = 64  # a *sliver* is so long and thin that, resized whole, it would fill this many of the model's inputs

Size = tuple[int, int]
Range = tuple[float, float]
Corners = tuple[float, float, float, float]  # Pillow's left, top, right and bottom, which may be fractional


def random_box(height: int, width: int, scale: Range, ratio: Range, draws: Sequence[float]) -> Box:
    """Choose the box of a random resized crop, distributed as in torchvision's `RandomResizedCrop`.

    Args:
        height: The image's height.
        width: The image's width.
        scale: The least and the most of the image's area that the box covers.
        ratio: The box's least and greatest width over height.
        draws: `CROP_DRAWS` uniform numbers in [0, 1).
    """
    for at in range(2, CROP_DRAWS, 2):
        area = height * width * (scale[0] + (scale[1] - scale[0]) * draws[at])
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** draws[at + 1]
        box_height = round(math.sqrt(area / aspect))
        box_width = round(math.sqrt(area * aspect))
        if 0 < box_height <= height and 0 < box_width <= width:
            top = int(draws[0] * (height - box_height + 1))
            left = int(draws[1] * (width - box_width + 1))
            return Box(top, left, box_height, box_width)
    # No try fitted, so take the largest central box whose aspect ratio is allowed.
    box_height = max(1, min(height, round(width / ratio[0])))
    box_width = max(1, min(width, round(height * ratio[1])))
    return Box((height - box_height) // 2, (width - box_width) // 2, box_height, box_width)


def rescaled_box(box: Box, old: Sequence[int], new: Sequence[int]) -> Box:
    """Given a box in an image of shape `old`, return the same part of an image of shape `new`."""
    return Box(
        top=box.top * new[0] // old[0],
        left=box.left * new[1] // old[1],
        height=max(1, box.height * new[0] // old[0]),
        width=max(1, box.width * new[1] // old[1]),
    )


def resized_crops(
    pictures: Sequence[Picture], boxes: Sequence[Box], interpolation: str, out: np.ndarray
) -> Iterator[np.ndarray]:
    """Cut a box from each upright picture, and resize it into its row of `out`, a contiguous uint8 [N, H, W, C].

    It yields each row as it is done, and still in the CPU's cache. But before that it makes all the cuts, and then
    decodes them all. A decoder sweeps the caches, so Python that ran between two images would be far slower.
    """
    size = (out.shape[1], out.shape[2])
    cuts = [_cut(picture, box, size, interpolation) for picture, box in zip(pictures, boxes, strict=True)]
    crops = [cut.whole.upright(cut.decode()) if isinstance(cut, Cut) else cut for cut in cuts]
    resize = _TORCH_RESIZES[interpolation]
    tensors = torch.from_numpy(out).permute(0, 3, 1, 2).split(1)
    for crop, row, tensor in zip(crops, out, tensors, strict=True):
        # torch's vectorised uint8 kernel wants one dense, channels-last block.
        resize(as_tensor(np.ascontiguousarray(crop)), size, out=tensor)
        yield row


def _cut(picture: Picture, box: Box, size: Size, interpolation: str) -> Cut | np.ndarray:
    """Return the part of a picture that is to be resized to `size`, decoded or not."""
    if not isinstance(picture, Jpeg):
        return box.of(picture)
    reduction = picture.reduction(box, size)
    if reduction > 1:
        return _reduced_resized_crop(picture, box, size, interpolation, reduction)
    return picture.cut(picture.stored_box(box))


def _reduced_resized_crop(picture: Jpeg, box: Box, size: Size, interpolation: str, reduction: int) -> np.ndarray:
    """Crop and resize a large JPEG, decoded at 1 / `reduction` of its size. Return uint8 [*size, 3]."""
    top, left, height, width = (side / reduction for side in picture.stored_box(box))
    stored_size = size[::-1] if picture.is_transposed else size
    # Resampling reads two output pixels beyond the box, at most.
    reach_y, reach_x = 2 * height / stored_size[0] + 1, 2 * width / stored_size[1] + 1
    y, x = max(0, int(top - reach_y)), max(0, int(left - reach_x))
    window = Box(y, x, math.ceil(top + height + reach_y) - y, math.ceil(left + width + reach_x) - x)
    pixels = picture.cut(window, reduction).decode()
    # The box does not fall on the reduced grid, and only Pillow resamples a fractional one.
    corners = (left - x, top - y, left + width - x, top + height - y)
    return picture.upright(pillow_resize(pixels, stored_size, interpolation, corners))


def as_tensor(pixels: np.ndarray) -> torch.Tensor:
    """View an [H, W, C] array as a channels-last [1, C, H, W] tensor."""
    return torch.from_numpy(pixels.reshape(1, *pixels.shape).transpose(0, 3, 1, 2))


def pillow_resize(pixels: np.ndarray, size: Size, interpolation: str, corners: Corners | None = None) -> np.ndarray:
    """Resize uint8 [H, W, C], or the part of it within `corners`, to uint8 [*size, C]."""
    channels = pixels.shape[2]
    if channels not in (1, 3):  # Pillow would take a second or fourth channel for transparency
        planes = np.split(pixels, channels, axis=2)
        return np.concatenate([pillow_resize(plane, size, interpolation, corners) for plane in planes], axis=2)
    resized = to_pillow(pixels).resize(size[::-1], _PILLOW_FILTERS[interpolation], corners)
    return np.atleast_3d(np.array(resized))


def shrink(pixels: np.ndarray, max_side: int | None) -> np.ndarray:
    """Scale uint8 [H, W, C] down, if need be, so that neither side is longer than `max_side`."""
    height, width = pixels.shape[:2]
    if not max_side or max(height, width) <= max_side:
        return pixels
    factor = max_side / max(height, width)
    return pillow_resize(pixels, (max(1, round(height * factor)), max(1, round(width * factor))), "bicubic")


def fit(pixels: np.ndarray, size: Size, crop_pct: float, mode: str, interpolation: str, fill: np.ndarray) -> np.ndarray:
    """Resize an image and keep its centre: the evaluation transform. Return uint8 [*size, C].

    With a size of 224, a `crop_pct` of 0.875 and the mode "center", the short side is resized to
    224 / 0.875 = 256, and the central 224 x 224 pixels are kept. The pixels are Pillow's, on which published
    accuracies were measured.

    Args:
        pixels: uint8 [H, W, C].
        size: The result's size.
        crop_pct: `size` as a fraction of the size that the image is first resized to.
        mode: Which sides are brought to that size: the short one ("center"), the long one ("border") or both
            ("squash"). "center-floor" is "center" with the crop's offset rounded down, as in transformers.
        interpolation: "bilinear", "bicubic" or "nearest".
        fill: uint8 [C], the colour of what the image does not cover.
    """
    height, width = pixels.shape[:2]
    goal_height, goal_width = (max(1, math.floor(side / crop_pct + 1e-6)) for side in size)
    new_height, new_width = _resized_size(height, width, (goal_height, goal_width), mode)
    kept_height, kept_width = min(new_height, size[0]), min(new_width, size[1])
    top, left = round((new_height - kept_height) / 2), round((new_width - kept_width) / 2)
    if mode == "center-floor":
        top, left = (new_height - kept_height) // 2, (new_width - kept_width) // 2
    kept = Box(top, left, kept_height, kept_width)

    if new_height * new_width > _SLIVER_RATIO * goal_height * goal_width:
        # Resizing all of a sliver could take gigabytes, so only the part to keep is resized.
        y_scale, x_scale = height / new_height, width / new_width
        right = min(width, (left + kept_width) * x_scale)
        bottom = min(height, (top + kept_height) * y_scale)
        corners = (left * x_scale, top * y_scale, right, bottom)
        pixels = pillow_resize(pixels, (kept_height, kept_width), interpolation, corners)
    elif (new_height, new_width) == (height, width):
        pixels = kept.of(pixels)
    elif resampling.suits(pixels, (new_height, new_width), interpolation):
        pixels = resampling.resize_part(pixels, (new_height, new_width), kept, interpolation)
    else:
        pixels = kept.of(pillow_resize(pixels, (new_height, new_width), interpolation))
    return _pad_to(pixels, size, fill)


def _resized_size(height: int, width: int, goal: Size, mode: str) -> Size:
    """Return the size that `fit` gives the whole image, before it crops or pads."""
    goal_height, goal_width = goal
    if mode == "squash":
        return goal
    is_centred = mode in ("center", "center-floor")
    if is_centred and goal_height == goal_width:  # torchvision's Resize rounds down; timm's others do not
        short_side = min(height, width)
        return goal_height * height // short_side, goal_width * width // short_side
    if is_centred:
        ratio = min(height / goal_height, width / goal_width)
    else:
        ratio = max(height / goal_height, width / goal_width)
    return max(1, round(height / ratio)), max(1, round(width / ratio))


def _pad_to(pixels: np.ndarray, size: Size, fill: np.ndarray) -> np.ndarray:
    """Centre an image that is no larger than `size` on a canvas of the colour `fill`."""
    height, width, channels = pixels.shape
    if (height, width) == size:
        return pixels
    canvas = np.full((*size, channels), fill, np.uint8)
    top, left = (size[0] - height) // 2, (size[1] - width) // 2
    canvas[top : top + height, left : left + width] = pixels
    return canvas


def padded_crop(pixels: np.ndarray, padding: int, draws: Sequence[float]) -> np.ndarray:
    """Add a black border to uint8 [H, W, C], then cut out the same size again, at a place chosen by two draws."""
    height, width, channels = pixels.shape
    padded = np.zeros((height + 2 * padding, width + 2 * padding, channels), np.uint8)
    padded[padding:-padding, padding:-padding] = pixels
    offsets = 2 * padding + 1
    return Box(int(draws[0] * offsets), int(draws[1] * offsets), height, width).of(padded)
