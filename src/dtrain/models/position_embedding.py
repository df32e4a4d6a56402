"""Fitting a vision transformer's position embedding to another size of image.

A ViT cuts an image into a grid of patches, and learns a vector for each place in the grid. Those vectors are resized
like a picture, as timm does. The vectors of tokens that have no place, such as the class token, stay as they are.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dtrain.config.values import height_width
from dtrain.models.head_and_stem import stem_of
from dtrain.models.weights import Weights
from dtrain.runtime.logs import log

_NAMES = ("pos_embed", "encoder.pos_embedding")  # timm's and torchvision's


Grid = tuple[int, int]  # rows and columns of patches


def resampled(
    given: Mapping[str, Tensor], model: nn.Module, image_size: tuple[int, int], weights: Weights
) -> dict[str, Tensor]:
    """The position embeddings in `given` that are for another grid than the model's, resampled for the model's.

    One whose layout cannot be told for certain is left out.

    Args:
        given: The tensors of `weights`, under the model's names.
        model: The model, which was built for images of `image_size`, (height, width).
    """
    found = stem_of(model)
    if found is None:
        return {}
    _, patchifier = found
    if patchifier.kernel_size != patchifier.stride:
        return {}

    def grid_of(size: tuple[int, int]) -> Grid:
        return size[0] // patchifier.stride[0], size[1] // patchifier.stride[1]

    new_grid = grid_of(image_size)
    stated_size = weights.preprocessing.get("image_size")
    stated_grid = grid_of(height_width(stated_size)) if stated_size else None

    changed = {}
    for name, own in model.state_dict().items():
        if not name.endswith(_NAMES) or name not in given:
            continue
        theirs = given[name]
        if own.ndim != 3 or theirs.ndim != 3 or theirs.shape[2] != own.shape[2]:
            continue
        if theirs.shape == own.shape and not weights.settings:  # only a run's size is known well enough to doubt it
            continue
        extra_tokens = own.shape[1] - math.prod(new_grid)
        old_grid = _grid_with(theirs.shape[1] - extra_tokens, stated_grid)
        if extra_tokens >= 0 and old_grid and old_grid != new_grid:
            changed[name] = _resize(theirs, old_grid, new_grid)
            log.info(f"Resampled {name} from {old_grid[0]}x{old_grid[1]} patches to {new_grid[0]}x{new_grid[1]}.")
    return changed


def _grid_with(patches: int, stated: Grid | None) -> Grid | None:
    """The grid that has so many patches: the one that the weights state, or else a square."""
    if patches < 1:
        return None
    if stated and math.prod(stated) == patches:
        return stated
    side = math.isqrt(patches)
    return (side, side) if side * side == patches else None


def _resize(embedding: Tensor, old_grid: Grid, new_grid: Grid) -> Tensor:
    """[1, extra tokens + old patches, width] to [1, extra tokens + new patches, width]."""
    extra_tokens = embedding.shape[1] - math.prod(old_grid)
    picture = embedding[:, extra_tokens:].float().unflatten(1, old_grid).permute(0, 3, 1, 2)
    picture = nn.functional.interpolate(picture, size=new_grid, mode="bicubic", antialias=True)
    patches = picture.permute(0, 2, 3, 1).flatten(1, 2).to(embedding.dtype)
    return torch.cat([embedding[:, :extra_tokens], patches], dim=1)
