"""This rank's part of any step's batch, as uint8 pixels, with the next batches already under way.

One slow file stalls its rank, and at the next all-reduce every other rank too. Among hundreds of ranks some file is
slow in nearly every step. A read that takes 200 ms is hidden only if it began 200 ms before its batch is needed, which
with steps of 15 ms is 14 batches ahead.
"""

import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from dtrain.data.loading.processes import Processes
from dtrain.data.loading.reading import LEFT_OUT, RowsRead, SampleReader, Unreadable
from dtrain.data.loading.shared_memory import memory_to_spare
from dtrain.data.loading.workers import Job, Threads, Workers
from dtrain.data.sampling.sampler import EvalSampler, LocalBatch, TrainSampler
from dtrain.data.sources.base import Source
from dtrain.data.transforms.geometry import Size
from dtrain.data.transforms.pipeline import Pipeline
from dtrain.errors import BadImage
from dtrain.runtime import resources
from dtrain.runtime.logs import track
from dtrain.runtime.seeding import key

_BATCHES_PREPARED = 2  # the `Prefetcher` of a GPU may ask for two in one step, to get one ahead

LEAST_DEPTH = 3  # the batch that is asked for, and two ahead of it
_DEFAULT_MOST_DEPTH = 32
_MOST_DEPTH = 256
_DEFAULT_MOST_BYTES = 512_000_000
_DEFAULT_SHARE_OF_MEMORY = 0.05
_PARTS_FOR_EACH_WORKER = 4
_SHARE_OF_MEMORY = 0.25  # that the kept batches of evaluation may take
_MOST_GATHERED_BYTES = 2e9


class Raw(NamedTuple):
    """A local batch before it is normalised and mixed. In evaluation, unreadable samples are left out of it."""

    pixels: torch.Tensor  # uint8 [N, H, W, C]
    labels: np.ndarray  # [N], or [N, K] if a label is a vector; what they mean is the task's business
    local_batch: LocalBatch  # with the indices that were really read
    bad: dict[int, Unreadable]  # by their indices


class _UnderWay(NamedTuple):
    local_batch: LocalBatch
    job: Job


class _Resident(NamedTuple):
    pixels: torch.Tensor  # uint8 [samples, H, W, C]
    labels: np.ndarray


class BatchLoader:
    """Does the job of torch's `DataLoader`, but is asked for a step rather than iterated.

    `loader.get(1200)` returns step 1200's batch and starts on 1201 and 1202, so resuming needs nothing but the
    step. All the workers share those first batches, which makes them arrive sooner. With each step that is asked
    for in turn, the loader reads one batch further ahead, until `depth` are under way.

    A data set that is one array, and needs no resizing, is kept *resident*: its batches are cut from the array
    without any workers. Small image files become such an array once a cache has them decoded.

    Args:
        source: The samples.
        sampler: Says which of them this rank gets at each step.
        pipeline: Turns a sample into pixels.
        size_at: Returns the images' (height, width) at a step.
        largest_size: The largest size that `size_at` returns.
        workers: The number of threads or processes. With 0, no batch is begun before it is asked for.
        worker_type: "threads", "processes" or "auto".
        forgiving: Whether an unreadable image is reported in `Raw.bad` rather than raised.
        device: Where the batches are going. They stay on the host, unless the data set is resident there.
        rank: This process's rank, which seeds the worker processes.
        depth: The most batches that are under way at once, with the one that is asked for.
        gathers_after: The number of batches after which the samples are worth gathering into one array, if ever.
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
        depth: int = LEAST_DEPTH,
        gathers_after: int | None = None,
    ) -> None:
        self.source = source
        self.sampler = sampler
        self.pipeline = pipeline
        self._size_at = size_at
        self._under_way: dict[int, _UnderWay] = {}  # by step, in the order in which they will be asked for
        self._steps_in_turn = 0  # how many were asked for since the last seek
        self._reader = SampleReader(source, pipeline, forgiving)
        self._device = device
        self._shape = (*largest_size, pipeline.channels)
        self._resident: _Resident | None = None
        if source.pixels is not None and self._can_cut_from(source.pixels.shape[1:]):
            self._make_resident(source.pixels, source.labels)
        self._batches_until_gathering = math.inf
        if gathers_after is not None and self._can_cut_from(self._shape):
            self._batches_until_gathering = gathers_after

        pin_memory = device.type == "cuda"
        if workers == 0 and source.is_fetched:  # the caller must stay free to give up waiting for a shard
            self._workers: Workers = Threads(self._reader, pin_memory, count=1)
        elif workers == 0 or self._resident is not None:
            self._workers = Workers(self._reader, pin_memory)
        elif self._uses_threads(workers, worker_type):
            self._workers = Threads(self._reader, pin_memory, workers)
        else:
            self._workers = Processes(
                self._reader,
                pin_memory,
                count=workers,
                slots=depth,
                largest_shape=(sampler.local_batch_size, *largest_size, pipeline.channels),
                seed=key(pipeline.seed, rank),
            )
        self._depth = depth if workers > 0 else 1
        self._close_workers = weakref.finalize(self, self._workers.close)

    def _can_cut_from(self, shape: tuple[int, ...]) -> bool:
        """Return whether every batch can be cut from an array of images of `shape`, [H, W, C]."""
        size = self._shape[:2]
        return self._size_at(0) == size and self.pipeline.only_moves_pixels(shape, size)

    def _make_resident(self, pixels: np.ndarray, labels: np.ndarray) -> None:
        tensor = torch.from_numpy(pixels)
        if self._device.type == "cuda":
            free_bytes, _ = torch.cuda.mem_get_info(self._device)
            if pixels.nbytes < free_bytes // 10:  # the model needs the rest
                tensor = tensor.to(self._device)
        self._resident = _Resident(tensor, labels)

    def _gather(self) -> None:
        """Become resident and stop the workers, if every sample is one decoded image of the batches' size."""
        if len(self.source) * math.prod(self._shape) > memory_to_spare():  # other runs may have taken it meanwhile
            return
        pixels = np.empty((len(self.source), *self._shape), np.uint8)
        labels = []
        for index in track(range(len(pixels)), len(pixels), "Gathering the images"):
            try:
                (image, *others), label = self.source.read(index)
            except BadImage:
                return
            if others or not isinstance(image, np.ndarray) or (image.shape, image.dtype) != (self._shape, np.uint8):
                return
            pixels[index] = image
            labels.append(label)
        self._make_resident(pixels, np.array(labels))
        self.close()

    def _uses_threads(self, workers: int, worker_type: str) -> bool:
        if self._reader.runs_user_code:  # threads would share the global generators
            return False
        if worker_type != "auto":
            return worker_type == "threads"
        if self.pipeline.transforms:  # their many small kernels hold the GIL for much of the time
            return False
        if self.source.is_fetched:  # threads share the shards' tables
            return workers <= 4
        return workers == 1

    def get(self, step: int) -> Raw:
        """Return the batch of `step`, waiting for it if need be. The caller may keep it or change it."""
        if self._batches_until_gathering == 0:
            self._gather()
        self._batches_until_gathering -= 1
        if self._resident is not None:
            local_batch = self.sampler.local_batch(step)
            pixels = self.pipeline.render_batch(self._resident.pixels, local_batch)
            return Raw(pixels, self._resident.labels[local_batch.indices], local_batch, bad={})
        self.start(step)
        local_batch, job = self._under_way[step]
        pixels, parts = job.result()
        del self._under_way[step]
        self._steps_in_turn += 1
        for following in itertools.islice(self._under_way.values(), _BATCHES_PREPARED):
            following.job.prepare()
        return self._assemble(local_batch, pixels, parts)

    def ready(self, step: int) -> bool:
        """Return whether `get(step)` would return without waiting for a worker."""
        if self._resident is not None:
            return True
        return step == next(iter(self._under_way), None) and self._under_way[step].job.wait(0)

    def wait(self, step: int, seconds: float) -> bool:
        """Start `step`, and wait for it, but no longer than `seconds`. Return whether `get` would not wait as well."""
        if self._resident is not None or self._workers.count == 0 or self.ready(step):
            return True
        self.start(step)
        return self._under_way[step].job.wait(seconds)

    def start(self, step: int) -> None:
        """Have `step` and the steps that follow it under way, and drop the work on any others."""
        if self._resident is not None:
            return
        self._cancel_until(step)
        kept_blocks = None
        if self.source.is_fetched:  # working them out takes time
            kept_blocks = self.sampler.blocks_ahead(step)
            self.source.fetch_ahead(kept_blocks)
        if not self._under_way:
            self._submit(step, self.sampler.local_batch(step))

        depth = min(self._depth, LEAST_DEPTH + self._steps_in_turn)
        while len(self._under_way) < depth:
            following = self.sampler.after(next(reversed(self._under_way)))
            if following is None or following in self._under_way:  # training ends, or an evaluation has come round
                break
            local_batch = self.sampler.local_batch(following)
            if len(self._under_way) >= LEAST_DEPTH and not self._reads_only(kept_blocks, local_batch):
                break  # the cache need not have room for more blocks, and would evict some that are needed sooner
            self._submit(following, local_batch)

    def close(self) -> None:
        """Stop the workers now, rather than when the loader is collected."""
        self._close_workers()
        self._under_way.clear()

    def _cancel_until(self, step: int) -> None:
        """Drop the batches that are under way before `step`. If it is not among them, that is all of them."""
        for stale in list(itertools.takewhile(lambda other: other != step, self._under_way)):
            self._under_way.pop(stale).job.cancel()
            self._steps_in_turn = 0

    def _reads_only(self, kept_blocks: list[int] | None, local_batch: LocalBatch) -> bool:
        """Return whether the samples all lie in `kept_blocks`. None stands for a source that fetches nothing."""
        if kept_blocks is None or self.source.block_sizes is None:
            return True
        needed = np.searchsorted(np.cumsum(self.source.block_sizes), local_batch.indices, side="right")
        return set(needed.tolist()).issubset(kept_blocks)

    def _submit(self, step: int, local_batch: LocalBatch) -> None:
        count = len(local_batch.indices)
        shape = (count, *self._size_at(step), self.pipeline.channels)
        parts = parts_of_batch(count, self._workers.count, place=len(self._under_way) + 1)
        self._under_way[step] = _UnderWay(local_batch, self._workers.submit(local_batch, shape, parts))

    def _assemble(self, local_batch: LocalBatch, pixels: torch.Tensor, parts: list[RowsRead]) -> Raw:
        """Join the workers' results, and drop the rows that hold no sample."""
        bad: dict[int, Unreadable] = {}
        for part in parts:
            bad.update(part.bad)
        indices = np.array([index for part in parts for index in part.indices], np.int64)
        filled = indices != LEFT_OUT
        if not filled.all():
            pixels = pixels[torch.from_numpy(filled)]
            indices = indices[filled]
        # A part without samples does not know the labels' dtype and shape.
        labels = [part.labels for part in parts if len(part.labels) > 0] or [np.zeros((0, *self.source.label_shape()))]
        return Raw(pixels, np.concatenate(labels), local_batch._replace(indices=indices), bad)


def training_depth(batch_bytes: int, budget: int | None, ranks_on_node: int) -> int:
    """Return the most batches that a rank's training loader has under way. It is never below `LEAST_DEPTH`.

    Args:
        batch_bytes: The size of the rank's largest batch, as uint8.
        budget: `--read-ahead`: the bytes that those batches may take. By default the ranks of a node together take
            5% of its free memory, and each at most 512 MB and 32 batches.
        ranks_on_node: How many ranks share the node's memory.
    """
    if budget is not None:
        return max(LEAST_DEPTH, min(_MOST_DEPTH, budget // batch_bytes))
    default = min(_DEFAULT_MOST_BYTES, int(resources.free_memory() // ranks_on_node * _DEFAULT_SHARE_OF_MEMORY))
    return max(LEAST_DEPTH, min(_DEFAULT_MOST_DEPTH, default // batch_bytes))


def parts_of_batch(samples: int, workers: int, place: int) -> int:
    """Return how many parts to cut a batch into, if it is number `place` of those under way, counted from 1.

    All the workers share a batch that is needed soon. But every part costs the rank a message, so a batch that has
    time is cut into fewer: with 16 workers, the 32nd is cut in two. The queue still holds several parts for each
    worker, and workers that keep up with the steps render the batch in a quarter of the time until it is needed.
    """
    enough = math.ceil(_PARTS_FOR_EACH_WORKER * workers / place)
    return max(1, min(samples, workers, enough))


def fits_easily(bytes_of_rank: int, ranks_on_node: int) -> bool:
    """Return whether every rank of the node could keep that much, in a quarter of the memory that is free."""
    return bytes_of_rank * ranks_on_node <= _SHARE_OF_MEMORY * resources.free_memory()


def may_gather(bytes_of_all: int, ranks_on_node: int) -> bool:
    """Return whether every rank of the node could have a data set of that size as an array of its own."""
    return bytes_of_all <= _MOST_GATHERED_BYTES and fits_easily(bytes_of_all, ranks_on_node)


class KeepingLoader(BatchLoader):
    """A `BatchLoader` for evaluation that renders each batch once. When it has them all, it stops its workers.

    Evaluation has no augmentation, so every pass makes the same pixels. They are small next to the work of making
    them: ImageNet's 50,000 images take 7.5 GB at 224 pixels. Each rank keeps its own part, which every pass repeats.

    A batch with an unreadable image is not kept, so that the image is tried again in each pass. Nor is any
    while memory is scarce, since other runs on the node may have taken what was free when this one began.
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
        if not raw.bad and self._resident is None and raw.pixels.nbytes <= memory_to_spare():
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
