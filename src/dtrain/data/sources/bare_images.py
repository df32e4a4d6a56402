"""Images without labels, as `dtrain.predict` takes them."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset

from dtrain.errors import UserError

_FORMS_OF_AN_IMAGE = (str, os.PathLike, bytes, Image.Image, np.ndarray, torch.Tensor)


class BareImages:
    """A list, an array or a dataset of images, as a dataset of `(image, 0)`."""

    def __init__(self, images: Any) -> None:
        self._images = images

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self._images[index], 0

    def key(self, index: int) -> str:
        """The image's path if it was given as one, and otherwise its place."""
        image = self._images[index] if isinstance(self._images, list | tuple) else None
        return os.fspath(image) if isinstance(image, str | os.PathLike) else str(index)


def as_dataset(given: Any) -> Any:
    """`given` as `BareImages` if it is one image, or if its items are images. Anything else stays as it is."""
    if isinstance(given, np.ndarray | torch.Tensor) and given.ndim in (2, 3):
        raise UserError(
            f"data= is shaped {list(given.shape)}, which could be one image or several. Pass [image] or list(images)."
        )
    if isinstance(given, Image.Image | bytes):
        return BareImages([given])
    if isinstance(given, Iterator):  # such as `folder.glob("*.jpg")`
        given = list(given)
    has_items = hasattr(given, "__len__") and hasattr(given, "__getitem__")
    if not has_items or isinstance(given, str | Mapping | IterableDataset) or not len(given):
        return given
    return BareImages(given) if isinstance(given[0], _FORMS_OF_AN_IMAGE) else given
