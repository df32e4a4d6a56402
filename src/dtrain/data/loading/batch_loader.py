"""This rank's part of any step's batch, as uint8 pixels, with the next batches already under way."""

import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import numpy as np
import torch

from dtrain.data.loading.reading import LEFT_OUT, RowsRead, SampleReader, Unreadable
from dtrain.data.loading.workers import Processes, Threads, Workers
from dtrain.data.sampling.sampler import EvalSampler, LocalBatch, TrainSampler, split_evenly
from dtrain.data.sources.base import Source
from dtrain.data.sources.shard_set import fetcher_of
from dtrain.data.transforms.pipeline import Pipeline, Size
from dtrain.runtime.logs import log
from dtrain.runtime.seeding import key

_BATCHES_UNDER_WAY = 3  # the one asked for, and two ahead of it
_MOST_DAMAGED_NAMED = 20


class Raw(NamedTuple):
    """A local batch before it is normalised and mixed. In evaluation, unreadable samples are left out of it."""

    pixels: torch.Tensor  # uint8 [N, H, W, C]
    labels: np.ndarray  # [N], or [N, K] if a label is a vector; what they mean is the task's business
    local_batch: LocalBatch  # with the indices that were really read
    bad: dict[int, Unreadable]  # by their indices


class _Job(NamedTuple):
    """A batch that is under way."""

    local_batch: LocalBatch
    buffer: Any  # from `Workers.buffer`
    parts: list[Future[RowsRead]]  # one for each worker's rows, in their order


class BatchLoader:
    """Does the job of torch's `DataLoader`, but is asked for a step rather than iterated.

    `loader.get(1200)` returns step 1200's batch and starts on 1201 and 1202, so resuming needs nothing but the
    step. All the workers share each batch, which makes the first one arrive sooner. A data set that is one
    array, and needs no resizing, is kept *resident*: its batches are cut from the array without any workers.

    Args:
        source: The samples.
        sampler: Says which of them this rank gets at each step.
        pipeline: Turns a sample into pixels.
        size_at: Returns the images' (height, width) at a step.
        largest_size: The largest size that `size_at` returns.
        workers: The number of threads or processes. With 0, `get` does the work and nothing is read ahead.
        worker_type: "threads", "processes" or "auto".
        forgiving: Whether an unreadable image is reported in `Raw.bad` rather than raised.
        device: Where the batches are going. They stay on the host, unless the data set is resident there.
        rank: This process's rank, which seeds the worker processes.
    """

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
        self.source = source
        self.sampler = sampler
        self.pipeline = pipeline
        self._size_at = size_at
        self._jobs: dict[int, _Job] = {}  # by step
        self._named_as_damaged: set[str] = set()
        self._reader = SampleReader(source, pipeline, forgiving)
        self._resident = self._resident_pixels(largest_size, device)

        pin_memory = device.type == "cuda"
        if workers == 0 or self._resident is not None:
            self._workers = Workers(self._reader, pin_memory)
        elif self._uses_threads(workers, worker_type):
            self._workers = Threads(self._reader, pin_memory, workers)
        else:
            height, width = largest_size
            self._workers = Processes(
                self._reader,
                pin_memory,
                count=workers,
                buffers=_BATCHES_UNDER_WAY,
                buffer_bytes=sampler.local_batch_size * height * width * pipeline.channels,
                seed=key(pipeline.seed, rank),
            )
        self._close_workers = weakref.finalize(self, self._workers.close)

    def _resident_pixels(self, size: Size, device: torch.device) -> torch.Tensor | None:
        """Return the whole data set, uint8 [samples, H, W, C], if batches can be cut from it, and otherwise None."""
        pixels = self.source.pixels
        if pixels is None or self._size_at(0) != size or not self.pipeline.only_moves_pixels(pixels.shape[1:], size):
            return None
        if device.type == "cuda":
            free_bytes, _ = torch.cuda.mem_get_info(device)
            if pixels.nbytes < free_bytes // 10:  # the model needs the rest
                return torch.from_numpy(pixels).to(device)
        return torch.from_numpy(pixels)

    def _uses_threads(self, workers: int, worker_type: str) -> bool:
        if self._reader.runs_user_code:  # threads would share the global generators
            return False
        if worker_type != "auto":
            return worker_type == "threads"
        if self.pipeline.transforms:  # their many small kernels hold the GIL for much of the time
            return False
        if fetcher_of(self.source.shards):  # threads share what is known of a transfer
            return workers <= 4
        return workers == 1

    def get(self, step: int) -> Raw:
        """Return the batch of `step`, waiting for it if need be. The caller may keep it or change it."""
        if self._resident is not None:
            local_batch = self.sampler.local_batch(step)
            pixels = self.pipeline.render_batch(self._resident, local_batch)
            return Raw(pixels, self.source.labels[local_batch.indices], local_batch, bad={})
        self.start(step)
        parts = [self._workers.result(part) for part in self._jobs[step].parts]
        job = self._jobs.pop(step)
        return self._assemble(job.local_batch, self._workers.take(job.buffer), parts)

    def ready(self, step: int) -> bool:
        """Return whether `get(step)` would return without waiting for a worker."""
        if self._resident is not None:
            return True
        return step in self._jobs and all(part.done() for part in self._jobs[step].parts)

    def start(self, step: int) -> None:
        """Have `step` and the next few steps under way, and drop the work on any others."""
        if self._resident is not None:
            return
        wanted = self._steps_from(step)
        for stale in self._jobs.keys() - set(wanted):
            self._cancel(self._jobs.pop(stale))
        fetcher = fetcher_of(self.source.shards)
        if fetcher is not None:
            fetcher.prefetch(self.sampler.shards_ahead(step))
        for wanted_step in wanted:
            if wanted_step not in self._jobs:
                self._jobs[wanted_step] = self._submit(wanted_step)

    def close(self) -> None:
        """Stop the workers now, rather than when the loader is collected."""
        self._close_workers()

    def _steps_from(self, step: int) -> list[int]:
        """Return `step` and the steps to read ahead."""
        steps = [step]
        while self._workers.count > 0 and len(steps) < _BATCHES_UNDER_WAY:
            following = self.sampler.after(steps[-1])
            if following is None or following in steps:  # training ends, or a short evaluation has come round
                break
            steps.append(following)
        return steps

    def _submit(self, step: int) -> _Job:
        local_batch = self.sampler.local_batch(step)
        count = len(local_batch.indices)
        buffer = self._workers.buffer((count, *self._size_at(step), self.pipeline.channels))
        parts = []
        for span in split_evenly(count, max(1, self._workers.count)):
            if len(span) > 0:
                rows = slice(span.start, span.stop)
                samples = LocalBatch(local_batch.epoch, local_batch.positions[rows], local_batch.indices[rows])
                parts.append(self._workers.submit(buffer, rows, samples))
        return _Job(local_batch, buffer, parts)

    def _cancel(self, job: _Job) -> None:
        # A part that has begun cannot be cancelled, and must end before its buffer goes to another batch.
        begun = [part for part in job.parts if not part.cancel()]
        wait(begun)
        self._workers.take(job.buffer)

    def _name_damaged(self, damaged: dict[str, str]) -> None:
        for where, loss in damaged.items():
            if where not in self._named_as_damaged and len(self._named_as_damaged) < _MOST_DAMAGED_NAMED:
                self._named_as_damaged.add(where)
                log.warning(
                    f"The image {where} has lost some of its picture ({loss}), and is used as it decodes. Replace "
                    "it. `dtrain doctor` lists them all."
                )

    def _assemble(self, local_batch: LocalBatch, pixels: torch.Tensor, parts: list[RowsRead]) -> Raw:
        """Join the workers' results, and drop the rows that hold no sample."""
        whole = RowsRead(indices=[], labels=[], bad={}, damaged={})
        for part in parts:
            whole.indices.extend(part.indices)
            whole.labels.extend(part.labels)
            whole.bad.update(part.bad)
            self._name_damaged(part.damaged)
        indices = np.array(whole.indices, np.int64)
        filled = indices != LEFT_OUT
        if not filled.all():
            pixels = pixels[torch.from_numpy(filled)]
            indices = indices[filled]
        labels = np.array(whole.labels) if whole.labels else self._reader.no_labels()
        return Raw(pixels, labels, local_batch._replace(indices=indices), whole.bad)
