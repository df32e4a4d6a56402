"""A source whose images are all in memory, as one array."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from dtrain.data.facts import read_facts
from dtrain.data.sources.base import Sample, Source
from dtrain.distributed.world import World
from dtrain.runtime.seeding import digest


class ArraySource(Source):
    """Small images of one size, such as CIFAR's.

    Args:
        name: What messages call the source.
        pixels: uint8 [N, H, W, C].
        labels: Class numbers, [N].
        classes: The name of each class number.
    """

    def __init__(self, name: str, pixels: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> None:
        self.name = name
        self.labels = labels.astype(np.int64)
        self.classes = classes
        self._pixels = pixels

    @property
    def pixels(self) -> np.ndarray:
        return self._pixels

    def read(self, index: int) -> Sample:
        return (self._pixels[index],), self.labels[index]

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._pixels.shape, self.labels)

    def version(self) -> str:
        return self._version

    @cached_property
    def _version(self) -> str:
        return digest(self._pixels, self.labels)

    def facts(self, world: World, rows: np.ndarray | None = None) -> np.ndarray:
        return self._facts if rows is None else self._facts[rows]

    @cached_property
    def _facts(self) -> np.ndarray:
        return read_facts(self, range(len(self)), images_per_sample=1)
