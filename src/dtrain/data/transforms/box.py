"""The rectangle that cropping, decoding and resampling pass to each other."""

from typing import NamedTuple

import numpy as np


class Box(NamedTuple):
    """A rectangle in an image, in pixels."""

    top: int
    left: int
    height: int
    width: int

    def of(self, pixels: np.ndarray) -> np.ndarray:
        """Return a view of this part of `pixels`, [H, W, C]."""
        return pixels[self.top : self.top + self.height, self.left : self.left + self.width]
