"""`feed.get(step)`: this rank's uint8 share of any step, with the next ones already under way."""

import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from dtrain.data.loading.workers import Processes, Threads, Workers
from dtrain.data.sampling.sampler import EvalSampler, LocalBatch, TrainSampler, split_evenly
from dtrain.data.sources.base import Source
from dtrain.data.sources.shard_set import fetcher_of
from dtrain.data.transforms.pipeline import Pipeline, Size
from dtrain.errors import BadImage, UserError
from dtrain.runtime.seeding import key, preserve_global_rng, seed_global_rng

_AHEAD = 2  # batches under way besides the one asked for
_TRIES = 100  # stand-ins tried for one unreadable image


class Raw(NamedTuple):
    pixels: torch.Tensor  # uint8 [N, H, W, C]
    labels: np.ndarray
    share: LocalBatch  # with the indices that were really read
    bad: dict[str, str]  # unreadable samples: key -> why


class _Job(NamedTuple):
    share: LocalBatch
    buffer: Any
    parts: list[Future[Any]]


class BatchLoader:
    def __init__(
        self,
        source: Source,
        sampler: TrainSampler | EvalSampler,
        pipeline: Pipeline,
        size_at: Callable[[int], Size],
        largest_size: Size,
        workers: int,
        worker_type: str,
        forgiving: bool,
        device: torch.device,
        rank: int,
    ) -> None:
        self.source, self.sampler, self.pipeline, self._size_at = source, sampler, pipeline, size_at
        self._jobs: dict[int, _Job] = {}
        self._resident = self._keep_resident(size_at(0), largest_size, device)
        user_code = source.runs_user_code or pipeline.user_transform is not None
        fill, pin = partial(_fill, source, pipeline, forgiving, user_code), device.type == "cuda"
        if worker_type == "auto":
            most_threads = 4 if fetcher_of(source.shards) else 1  # threads share what is known of a transfer
            worker_type = "processes" if pipeline.transforms or workers > most_threads else "threads"
        if not workers or self._resident is not None:
            self._workers = Workers(fill, pin)
        elif worker_type == "threads" and not user_code:  # threads would share the global generators
            self._workers = Threads(fill, pin, workers)
        else:
            slot_bytes = sampler.local_batch_size * largest_size[0] * largest_size[1] * pipeline.channels
            self._workers = Processes(fill, pin, workers, _AHEAD + 1, slot_bytes, key(pipeline.seed, rank))
        self.close = weakref.finalize(self, self._workers.close)

    def _keep_resident(self, first_size: Size, size: Size, device: torch.device) -> torch.Tensor | None:
        """The whole set as one tensor, if batches can be cut from it; on the GPU if it fits with ease."""
        pixels = self.source.pixels
        if pixels is None or first_size != size or not self.pipeline.only_moves_pixels(pixels.shape[1:], size):
            return None
        fits = device.type == "cuda" and pixels.nbytes < torch.cuda.mem_get_info(device)[0] // 10
        return torch.from_numpy(pixels).to(device if fits else "cpu")

    def ready(self, step: int) -> bool:
        return self._resident is not None or (step in self._jobs and all(p.done() for p in self._jobs[step].parts))

    def start(self, step: int) -> None:
        """Have `step` and those after it under way, and no others."""
        if self._resident is not None:
            return
        wanted: list[int] = [step]
        while self._workers.count and len(wanted) <= _AHEAD:
            if (following := self.sampler.after(wanted[-1])) is None or following in wanted:
                break
            wanted.append(following)
        for stale in self._jobs.keys() - set(wanted):
            job = self._jobs.pop(stale)
            wait([part for part in job.parts if not part.cancel()])
            self._workers.take(job.buffer)
        if fetcher := fetcher_of(self.source.shards):
            fetcher.prefetch(self.sampler.shards_ahead(step))
        for missing in wanted:
            if missing not in self._jobs:
                self._jobs[missing] = self._submit(missing)

    def _submit(self, step: int) -> _Job:
        share = self.sampler.local_batch(step)
        count = len(share.indices)
        buffer = self._workers.buffer((count, *self._size_at(step), self.pipeline.channels))
        spans = [slice(rows.start, rows.stop) for rows in split_evenly(count, max(1, self._workers.count)) if rows]
        parts = [LocalBatch(share.epoch, share.positions[rows], share.indices[rows]) for rows in spans]
        return _Job(share, buffer, [self._workers.submit(buffer, *pair) for pair in zip(spans, parts, strict=True)])

    def get(self, step: int) -> Raw:
        if self._resident is not None:
            share = self.sampler.local_batch(step)
            return Raw(self.pipeline.render_batch(self._resident, share), self.source.labels[share.indices], share, {})
        self.start(step)
        results = [self._workers.result(part) for part in self._jobs[step].parts]
        job = self._jobs.pop(step)
        pixels = self._workers.take(job.buffer)
        indices = np.array([index for result in results for index in result[0]], np.int64)
        labels = np.array([label for result in results for label in result[1]])
        if not (read := indices >= 0).all():
            pixels, indices = pixels[torch.from_numpy(read)], indices[read]
        bad = {name: why for result in results for name, why in result[2].items()}
        return Raw(pixels, labels, job.share._replace(indices=indices), bad)


def _fill(
    source: Source, pipeline: Pipeline, forgiving: bool, user_code: bool, out: np.ndarray, share: LocalBatch
) -> tuple[list[int], list[float], dict[str, str]]:
    """Returns the indices read (-1 where one was left out), the labels, and the unreadable samples."""
    indices, labels, bad = share.indices.tolist(), [], {}
    with preserve_global_rng() if user_code else nullcontext():
        for row, draws in enumerate(pipeline.draw(share.epoch, share.positions)):
            first, indices[row] = indices[row], -1
            # In training the next readable sample stands in: it is in the same shard, and no rank falls short.
            for index in range(first, first + (_TRIES if pipeline.train else 1)):
                index %= len(source)
                try:
                    if user_code:
                        seed_global_rng(key("sample", pipeline.seed, share.epoch, int(share.positions[row])))
                    images, label = source.read(index)
                    pipeline.render(images, draws, out[row])
                except BadImage as error:
                    if not forgiving:
                        raise source.unreadable(index, error) from None
                    bad[source.describe(index)] = str(error)
                else:
                    indices[row] = index
                    labels.append(label)
                    break
            if pipeline.train and indices[row] < 0:
                raise UserError(f"{_TRIES} images in a row are unreadable, from {source.describe(first)} on.")
    return indices, labels, bad
