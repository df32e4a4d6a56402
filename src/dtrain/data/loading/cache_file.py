"""The file that `--cache` keeps a source's samples in: writing it, and reading it as a source.

    images    end to end, each as its file's bytes or as uint8 [H, W, C]; then zeros up to a multiple of 8
    table     int64 [samples, images of a sample, 5]: the offset, the bytes, H, W and C
    labels    [samples] or [samples, K]
    footer    JSON: the shapes of the table and the labels, and the labels' dtype; then its length, in 8 bytes

H, W and C are 0 for an image that is still encoded, and the bytes are 0 for one that could not be read. `FORMAT`
goes into the file's name, so a file of another format is never opened: the cache is built again.
"""

import json
import math
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dtrain.data.sources.base import Sample, Source
from dtrain.data.sources.view import View
from dtrain.data.store.byte_cache import Opened
from dtrain.data.transforms.decode import Stored

FORMAT = 2
_LENGTH_BYTES = 8


class CacheWriter:
    """Hands a cache file to `write`. Call `add` for each readable sample, in ascending order, and then `finish`."""

    def __init__(self, write: Callable[[bytes], object], samples: int) -> None:
        self._write = write
        self._table = np.zeros((samples, 1, 5), np.int64)
        self._labels = np.zeros(samples)
        self._is_empty = True
        self.image_bytes = 0  # written so far

    def add(self, index: int, images: Sequence[Stored], label: Any) -> None:
        """Write one sample. Its label is a number or an array, of the same shape for every sample."""
        if self._is_empty:  # the first sample decides the shapes
            self._is_empty = False
            # A plain number may be whole in one sample and fractional in the next, and float64 holds both.
            dtype = label.dtype if isinstance(label, np.ndarray) else np.float64
            self._labels = np.zeros((len(self._table), *np.shape(label)), dtype)
            self._table = np.zeros((len(self._table), len(images), 5), np.int64)
        self._labels[index] = label
        for row, image in zip(self._table[index], images, strict=False):
            data, shape = (image, (0, 0, 0)) if isinstance(image, bytes) else (image.tobytes(), image.shape)
            self._write(data)
            row[:] = self.image_bytes, len(data), *shape
            self.image_bytes += len(data)

    def finish(self) -> None:
        """Write all that follows the images."""
        labels = self._labels
        layout = {"table_shape": self._table.shape, "labels_shape": labels.shape, "labels_dtype": labels.dtype.str}
        footer = json.dumps(layout).encode()
        self._write(bytes(-self.image_bytes % 8))
        self._write(self._table.tobytes())
        self._write(labels.tobytes())
        self._write(footer + len(footer).to_bytes(_LENGTH_BYTES, "little"))


class Cached(View):
    """The source `base`, read from the cache `file`, which it closes."""

    def __init__(self, base: Source, file: Opened) -> None:
        super().__init__(base)
        weakref.finalize(self, os.close, file.descriptor)
        # A private mapping shares its pages all the same, and torch wants arrays that it may write.
        self._bytes = np.frombuffer(mmap.mmap(file.descriptor, file.size, access=mmap.ACCESS_COPY), np.uint8)
        self._table, self._labels = _table_and_labels(self._bytes)
        self.pixels = self._as_one_array()
        self.is_fetched = False  # the blocks keep their order, but none is fetched again
        if not base.labels_at_hand:
            self.labels = self._labels

    def _as_one_array(self) -> np.ndarray | None:
        """Return uint8 [samples, H, W, C] if every sample is one decoded image of the same shape."""
        samples, images_per_sample, _ = self._table.shape
        shapes = self._table[:, 0, 2:]
        shape = shapes[0]
        if images_per_sample > 1 or not shape.all() or (shapes != shape).any():
            return None
        return self._bytes[: samples * shape.prod()].reshape(samples, *shape)

    def read(self, index: int) -> Sample:
        images: list[Stored] = []
        for offset, size, height, width, channels in self._table[index].tolist():
            if size == 0:  # it was unreadable, so let the source give the error that it would without a cache
                return super().read(index)
            data = self._bytes[offset : offset + size]
            if height == 0:
                images.append(data.tobytes())
            else:
                images.append(data.reshape(height, width, channels))
        return tuple(images), self._labels[index]


def _table_and_labels(contents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return views of both in a cache file's bytes, found by working back from its end."""
    footer_end = len(contents) - _LENGTH_BYTES
    footer_start = footer_end - int.from_bytes(contents[footer_end:].tobytes(), "little")
    layout = json.loads(contents[footer_start:footer_end].tobytes())
    labels_dtype = np.dtype(layout["labels_dtype"])
    labels_start = footer_start - math.prod(layout["labels_shape"]) * labels_dtype.itemsize
    table_start = labels_start - math.prod(layout["table_shape"]) * np.dtype(np.int64).itemsize
    table = contents[table_start:labels_start].view(np.int64).reshape(layout["table_shape"])
    labels = contents[labels_start:footer_start].view(labels_dtype).reshape(layout["labels_shape"])
    return table, labels
