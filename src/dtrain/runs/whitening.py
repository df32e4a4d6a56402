"""The images from which a new `--model airbench` computes its first layer."""

from collections.abc import Iterator

import numpy as np

from dtrain.config import ResolvedConfig
from dtrain.data.loading.reading import LEFT_OUT, SampleReader
from dtrain.data.sampling.order import choose
from dtrain.data.sampling.sampler import LocalBatch
from dtrain.data.sources.base import Source
from dtrain.data.transforms.pipeline import Pipeline

_SAMPLES = 1000  # at 32x32 they have a million patches, for the 78 moments of an RGB patch


def images_to_whiten(train_set: Source, config: ResolvedConfig) -> Iterator[np.ndarray]:
    """Some training images, normalised and without augmentation, each float64 [height, width, channels].

    The seed chooses them, so every rank gets the same. Unreadable ones are left out, and training reports them.
    """
    indices = np.sort(choose(train_set, min(_SAMPLES, len(train_set)), config.seed, "random"))
    channels, height, width = config.input_shape
    pixels = np.empty((len(indices), height, width, channels), np.uint8)
    reader = SampleReader(train_set, Pipeline(config, config.seed, train=False, transform=None), forgiving=True)
    rows = reader.read_into(pixels, LocalBatch(0, indices, indices))
    for image, index in zip(pixels, rows.indices, strict=True):
        if index != LEFT_OUT:
            yield (image / 255 - config.mean) / config.std
