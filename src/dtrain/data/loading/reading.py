"""A worker's job: read some samples from the source, and render them into their rows of a batch."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np

from dtrain.data.sampling.sampler import LocalBatch
from dtrain.data.sources.base import Source
from dtrain.data.transforms.pipeline import Pipeline
from dtrain.errors import BadImage, UserError
from dtrain.runtime.seeding import key, preserve_global_rng, seed_global_rng

LEFT_OUT = -1  # the index of a row that holds no sample
_MAX_TRIES = 100  # the samples tried for one row in training


class Unreadable(NamedTuple):
    """An image that cannot be read."""

    where: str  # as `Source.describe` puts it
    reason: str


class RowsRead(NamedTuple):
    """What went into some rows of a batch, besides the pixels."""

    indices: list[int]  # for each row, the sample that it holds, or LEFT_OUT
    labels: np.ndarray  # for each row that holds a sample, its label
    bad: dict[int, Unreadable]  # by their indices


class _Row(NamedTuple):
    """The sample that went into one row."""

    number: int  # its index in the source
    label: Any


class SampleReader:
    """Reads and renders samples. It keeps no state, so threads may share one.

    An unreadable image is an error unless `forgiving`. If it is forgiven, evaluation leaves its row out. In
    training the next readable sample stands in: that one is likely in the same block, and no rank falls short.
    """

    def __init__(self, source: Source, pipeline: Pipeline, forgiving: bool) -> None:
        self._source = source
        self._pipeline = pipeline
        self._forgiving = forgiving
        #: A user's data set or transform draws from the global generators, so they are seeded for each sample.
        self.runs_user_code = source.runs_user_code or pipeline.user_transform is not None

    def read_into(
        self, out: np.ndarray, samples: LocalBatch, is_cancelled: Callable[[], bool] = lambda: False
    ) -> RowsRead:
        """Render `samples` into `out`, uint8 [N, H, W, C]. The global generators are left as they were.

        It asks `is_cancelled` before each sample, and raises `CancelledError` if that says so.
        """
        indices, labels = [], []
        bad: dict[int, Unreadable] = {}
        draws = self._pipeline.draw(samples.epoch, samples.positions)
        with preserve_global_rng() if self.runs_user_code else nullcontext():
            for row, index in enumerate(samples.indices.tolist()):
                if is_cancelled():
                    raise CancelledError
                seed = None
                if self.runs_user_code:
                    seed = key("sample", self._pipeline.seed, samples.epoch, int(samples.positions[row]))
                sample = self._read_row(index, draws[row], seed, out=out[row], bad=bad)
                if sample is None:
                    indices.append(LEFT_OUT)
                    continue
                indices.append(sample.number)
                labels.append(sample.label)
        # One array is far quicker to send to another process than many NumPy scalars.
        return RowsRead(indices, np.array(labels), bad)

    def _read_row(
        self, wanted: int, draws: tuple[list[float], ...], seed: int | None, out: np.ndarray, bad: dict[int, Unreadable]
    ) -> _Row | None:
        """Render the sample `wanted`, or a stand-in, into `out`. Add those that cannot be read to `bad`."""
        source = self._source
        tries = _MAX_TRIES if self._pipeline.train else 1
        for offset in range(tries):
            index = (wanted + offset) % len(source)
            if seed is not None:
                seed_global_rng(seed)
            try:
                images, label = source.read(index)
                self._pipeline.render(images, draws, out)
            except BadImage as error:
                if not self._forgiving:
                    raise source.unreadable(index, error) from None
                bad[index] = Unreadable(source.describe(index), str(error))
            else:
                return _Row(index, label)
        if self._pipeline.train:
            raise UserError(f"{_MAX_TRIES} images in a row are unreadable, from {source.describe(wanted)} on.")
        return None

    def no_labels(self) -> np.ndarray:
        """Return the labels of a batch without samples: [0], or [0, K] if a label is a vector."""
        with preserve_global_rng():
            for index in range(min(len(self._source), _MAX_TRIES)):
                with suppress(BadImage):
                    _, label = self._source.read(index)
                    return np.array([label])[:0]
        return np.zeros(0)
