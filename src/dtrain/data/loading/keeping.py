"""Keeping a validation set's batches, so that only the first validation reads and decodes any image.

Evaluation has no augmentation, so every pass makes the same pixels. They are small next to the work of making them:
ImageNet's 50,000 images take 7.5 GB at 224 pixels. Each rank keeps its own part, which is the same in every pass.
"""

from typing import Any

import numpy as np
import torch

from dtrain.data.loading.batch_loader import BatchLoader, Raw
from dtrain.runtime import resources

_SHARE_OF_MEMORY = 0.25


def fits_easily(bytes_of_rank: int, ranks_on_node: int) -> bool:
    """Return whether every rank of the node could keep that much, in a quarter of the memory that is free."""
    return bytes_of_rank * ranks_on_node <= _SHARE_OF_MEMORY * resources.free_memory()


class KeepingLoader(BatchLoader):
    """A `BatchLoader` for evaluation that renders each batch once. When it has them all, it stops its workers.

    A batch with an unreadable image is not kept, so that the image is tried again in each pass.
    """

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._kept: dict[int, Raw] = {}

    def get(self, step: int) -> Raw:
        if step in self._kept:
            kept = self._kept[step]
            count, height, width, channels = kept.pixels.shape
            return _copy(kept, into=self._workers.empty_batch((count, height, width, channels)))
        raw = super().get(step)
        if not raw.bad and self._resident is None:
            self._kept[step] = _copy(raw, into=torch.empty(raw.pixels.shape, dtype=torch.uint8, device="cpu"))
            if len(self._kept) == self.sampler.steps:
                super().close()
        return raw

    def ready(self, step: int) -> bool:
        return step in self._kept or super().ready(step)

    def close(self) -> None:
        super().close()
        self._kept.clear()


def _copy(raw: Raw, into: torch.Tensor) -> Raw:
    """Whoever gets a batch may change it. And on the way to a GPU it lies in page-locked memory, which is scarce."""
    np.copyto(into.numpy(), raw.pixels.numpy())  # torch's copy would start a team of threads
    return raw._replace(pixels=into, labels=raw.labels.copy())
