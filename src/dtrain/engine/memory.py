"""Fitting the work into a device's memory: `--micro-batch-size auto`, and evaluation in pieces.

The global batch is fixed, and gradients add up over its micro-batches. So their size can be chosen by trying: each
rank runs the real step on noise, without DDP and so without any traffic. A rank that runs out of memory in the middle
of a pass then leaves no other waiting, and after each try the ranks tell each other how it went.
"""

import bisect
import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from dtrain.config.values import height_width
from dtrain.data.loading.prefetch import Batch
from dtrain.data.sampling.sampler import mixing_group_size
from dtrain.distributed.failures import is_out_of_memory
from dtrain.distributed.world import World
from dtrain.engine.ddp import check_batch_split, micro_batch_rows
from dtrain.errors import UserError
from dtrain.models.modes import uses_batch_statistics
from dtrain.runs.plan import Plan

T = TypeVar("T")

_MARGIN = 0.1  # of a GPU's free memory, for fragmentation, NCCL's buffers and what validation leaves
_BATCHES_ON_THE_DEVICE = 3  # the step's, the next one, and the next one before it is mixed
_OTHER_CURES = "--grad-checkpointing, --shard-optimizer, --lora, or a smaller --image-size or model"


def unless_out_of_memory(work: Callable[[], T]) -> T | None:
    """What `work` returns, or None if it runs out of memory. What it had allocated is then free again."""
    try:
        return work()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    return None


def out_of_memory(micro_batch_size: int, plan: Plan) -> UserError:
    """The error for a training pass of so many samples that did not fit."""
    smaller = micro_batch_size * 3 // 4
    if smaller < _fewest_samples(plan):
        return UserError(f"Out of memory with only {micro_batch_size} sample(s) in a pass. Try {_OTHER_CURES}.")
    return UserError(
        f"Out of memory with {micro_batch_size} samples in a pass. Run the same command with --micro-batch-size "
        f"{smaller} or less: gradients accumulate, so the global batch stays the same. Or try {_OTHER_CURES}."
    )


def find_micro_batch_size(
    plan: Plan, world: World, try_passes: Callable[[list[int]], None], bytes_to_come: int, recorded: int | None
) -> int | None:
    """Every rank must call this. It returns the most samples that fit in one pass on every rank.

    Args:
        plan: The run. Its model, moving average, teacher and DDP's buckets are on the device already.
        world: The ranks.
        try_passes: Runs forward and backward passes of these sizes, whose gradients add up, and leaves no trace.
        bytes_to_come: What this rank will hold besides, once it trains.
        recorded: What the last start of a continued run took. Batch norm sees a micro-batch, so another size would
            give other weights. It stands if it fits at all, even without the margin.

    Returns:
        The same number on every rank, or None if no rank needs to split its part of the batch.
    """
    whole = max(map(len, check_batch_split(plan, world.size)))
    image_bytes = plan.config.channels * math.prod(height_width(plan.config.image_size)) * torch.float32.itemsize
    bytes_to_come += _BATCHES_ON_THE_DEVICE * whole * image_bytes
    is_cuda = world.device.type == "cuda"
    torch.cuda.empty_cache()
    margin = int(_MARGIN * torch.cuda.mem_get_info(world.device)[0]) if is_cuda else 0

    def fits(size: int, margin: int = margin) -> bool:
        def passes() -> bool:
            ballast = torch.empty(bytes_to_come + margin, dtype=torch.uint8, device=world.device)
            try_passes([whole] if size >= whole else [size, size])  # the second has the first one's gradients beside it
            del ballast
            return True

        has_fitted = unless_out_of_memory(passes)
        torch.cuda.empty_cache()  # so that each try, and then the run, starts with memory that is not cut up
        if is_cuda:
            torch.cuda.reset_peak_memory_stats(world.device)  # the run's curves show its own peak
        return not world.any(not has_fitted)

    def splits_the_batch(size: int | None) -> bool:
        try:
            micro_batch_rows(plan, world.size, world.rank, size)
        except UserError:  # for one, 5 samples in pieces of 2 would leave batch norm a single sample
            return False
        return True

    if plan.is_continued and splits_the_batch(recorded) and fits(recorded or whole, margin=0):
        return recorded
    if fits(whole):
        return None
    sizes = range(_fewest_samples(plan), whole, mixing_group_size(plan.config))
    fitting = sizes[: bisect.bisect_left(sizes, True, key=lambda size: not fits(size))]
    for size in reversed(fitting):
        if splits_the_batch(size):
            return size
    raise UserError(
        f"Out of memory even with the smallest micro-batch that this run can have. Try {_OTHER_CURES}. A number for "
        "--micro-batch-size skips this search, and its margin."
    )


def _fewest_samples(plan: Plan) -> int:
    return 2 if uses_batch_statistics(plan.model) else mixing_group_size(plan.config)


class InPieces:
    """Runs `forward`, of a model in evaluation mode, on as many images at a time as fit.

    Such a pass changes nothing and holds no collective, and a sample's output does not depend on its neighbours. So
    each rank can simply try again with half as many.
    """

    def __init__(self, forward: Callable[[Tensor], Tensor]) -> None:
        self._forward = forward
        self._most = sys.maxsize

    def __call__(self, batch: Batch) -> Iterator[tuple[Batch, Tensor]]:
        """The consecutive pieces of `batch`, each with its outputs. Usually the whole batch is the only one."""
        done = 0
        while done < len(batch.labels):
            rows = slice(done, min(done + self._most, len(batch.labels)))
            piece = batch._replace(images=batch.images[rows], labels=batch.labels[rows], indices=batch.indices[rows])
            outputs = unless_out_of_memory(partial(self._forward, piece.images))
            if outputs is not None:
                yield piece, outputs
                done = rows.stop
            elif len(piece.labels) > 1:
                self._most = math.ceil(len(piece.labels) / 2)
            else:
                raise UserError(
                    "Out of memory in evaluation, even with one image in a pass. Try a smaller --eval-batch-size, "
                    "since the whole batch waits on the device, or smaller images."
                )
