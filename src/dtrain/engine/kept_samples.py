"""Keeping each sample's result while a split is scored, so that intervals and pictures need no second pass."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dtrain.config.values import height_width
from dtrain.data.loading.prefetch import Batch, Prefetcher
from dtrain.data.sources.base import Source
from dtrain.distributed.world import World
from dtrain.runtime import pictures
from dtrain.tasks.base import Analysis, Task
from dtrain.tasks.metrics.collection import Metrics
from dtrain.tasks.metrics.whole_split import SplitRows
from dtrain.tasks.scored_samples import ScoredSamples

_MOST_BYTES_ON_DEVICE = 2**23


class KeptSamples:
    """One rank's part of one pass over `source`.

    Args:
        source: The split.
        task: What its labels and outputs mean.
        metrics: What scores it.
        keys: The scores of which each sample's own value is wanted.
        with_outputs: Whether to keep all of a sample's outputs, and not only its likeliest class.
    """

    def __init__(self, source: Source, task: Task, metrics: Metrics, keys: Collection[str], with_outputs: bool) -> None:
        self._source = source
        self._task = task
        self._metrics = metrics
        self._keys = keys
        self._with_outputs = with_outputs
        self._on_device: list[tuple[np.ndarray, Tensor, Tensor]] = []  # each batch's indices, labels and outputs
        self._pieces: list[ScoredSamples] = []
        self._outputs = SplitRows(len(source))

    def watch(self, batches: Iterable[tuple[Batch, Tensor]]) -> Iterator[tuple[Batch, Tensor]]:
        """`batches` with their outputs, as they are. Copying waits for the device, so it is done seldom."""
        size = 0
        for batch, outputs in batches:
            self._on_device.append((batch.indices, batch.labels, outputs.clone()))  # a model may reuse its own
            size += outputs.nbytes
            if size > _MOST_BYTES_ON_DEVICE:
                self._move_to_host()
                size = 0
            yield batch, outputs

    def _move_to_host(self) -> None:
        if not self._on_device:
            return
        all_indices, all_labels, all_outputs = zip(*self._on_device, strict=True)
        indices, labels, outputs = np.concatenate(all_indices), torch.cat(all_labels), torch.cat(all_outputs)
        scores = self._metrics.of_samples(outputs, labels, self._keys)
        piece = ScoredSamples(
            task=self._task,
            keys=indices,
            groups=None,
            labels=self._task.kept_labels(labels),
            outputs=None,
            likeliest=self._task.likeliest(outputs),
            scores={key: values.float().cpu().numpy() for key, values in scores.items()},
        )
        self._pieces.append(piece)
        if self._with_outputs:
            self._outputs.add(outputs.cpu().numpy())
        self._on_device.clear()

    def gather(self, world: World) -> ScoredSamples | None:
        """Every rank must call this, once. Rank 0 gets all samples in order, with their indices as their keys."""
        self._move_to_host()
        pieces = [piece for of_rank in world.gather(self._pieces) for piece in of_rank]
        outputs = self._outputs.gather(world)
        if world.rank != 0:
            return None
        samples, groups = ScoredSamples.joined(pieces), self._source.groups
        names = np.array([groups[index] for index in samples.keys.tolist()]) if groups else None
        return replace(samples, outputs=outputs, groups=names)


def draw_mistakes(analysis: Analysis, indices: np.ndarray, stream: Prefetcher) -> Image.Image:
    """A sheet of the worst mistakes, as the model got them. `indices` has the place of each row in `stream`'s split."""
    chosen = indices[list(analysis.mistakes)]
    pipeline = stream.loader.pipeline
    pixels = np.empty((len(chosen), *height_width(pipeline.config.eval_image_size), pipeline.channels), np.uint8)
    for index, draws, out in zip(chosen.tolist(), pipeline.draw(0, chosen), pixels, strict=True):
        images, _ = stream.source.read(index)
        pipeline.render(images, draws, out)
    return pictures.grid(torch.from_numpy(pixels).permute(0, 3, 1, 2), list(analysis.mistakes.values()))
