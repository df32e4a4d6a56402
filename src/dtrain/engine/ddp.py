"""Wrapping the train step in DistributedDataParallel, and dividing a batch among its ranks.

Each rank holds a whole copy of the model, and runs it on its own part of the batch. During the backward pass DDP
*all-reduces* the gradients: every rank ends with their average over the ranks. All ranks then take the same
optimizer step, so their copies stay equal without the weights ever being sent.

To overlap that traffic with the backward pass, DDP groups the gradients into *buckets*, and sends each bucket as soon
as its last gradient is ready.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from dtrain.config import SpeedConfig
from dtrain.data.sampling.sampler import micro_batches, mixing_group_size, split_evenly
from dtrain.distributed.world import World
from dtrain.engine.compiling import CompiledStep
from dtrain.engine.train_step import StepOutput, TrainBatch, TrainStep, checked_output
from dtrain.errors import UserError
from dtrain.models.modes import communicates_in_forward, uses_batch_statistics
from dtrain.runs.plan import Plan


class StepModule(nn.Module):
    """A module whose forward pass is the whole train step.

    DDP prepares its all-reduce in the `forward` of the module that it wraps. If that were the model, a step which
    called `model.forward_features` would go around DDP, and the ranks would drift apart. Wrapping this module instead
    lets the step use the bare model in any way.
    """

    def __init__(self, model: nn.Module, train_step: TrainStep, own_modules: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.own_modules = own_modules  # the user's loss and step, so that DDP averages their gradients too
        self._call_step = lambda batch: train_step(model, batch)

    def forward(self, batch: TrainBatch) -> StepOutput:
        return checked_output(self._call_step(batch))


class DistributedStep:
    """The train step as one rank runs it: under DDP if there are other ranks, and compiled if that was asked for.

    Every rank must build it, because DDP starts by copying rank 0's weights to the others.

    Args:
        module: The model with its train step.
        world: The ranks.
        config: The settings for buckets, compression and compilation.
        has_unused_parameters: Whether some parameter may get no gradient. DDP would wait for that one for ever,
            unless it is told to search each step's graph, which costs time.
        reads_changing_buffers: Whether a training pass may depend on a buffer that an earlier one has changed.
    """

    def __init__(
        self,
        module: StepModule,
        world: World,
        config: SpeedConfig,
        has_unused_parameters: bool,
        reads_changing_buffers: bool,
    ) -> None:
        self._ddp = None
        if world.size > 1:
            self._ddp = DistributedDataParallel(
                module,
                bucket_cap_mb=config.bucket_mb,
                gradient_as_bucket_view=True,  # gradients live in the buckets, which saves a copy of them
                find_unused_parameters=has_unused_parameters,
            )
            # By default DDP sends rank 0's buffers to the others before every step. Batch norm only writes its
            # statistics while it trains, so it is enough to send those before they are validated or saved. This is
            # set afterwards, since the argument of the same name would also stop the copy at the start.
            self._ddp.broadcast_buffers = reads_changing_buffers
            if config.compress_gradients:
                self._ddp.register_comm_hook(None, _all_reduce_in_bf16)
        self._eager = self._ddp or module
        self._compiled = None
        if config.compile or config.compile_mode:
            # Around DDP, so that the compiler can cut its graph where the buckets end.
            self._compiled = CompiledStep(self._eager, config.compile_mode)

    def __call__(self, batch: TrainBatch) -> StepOutput:
        return (self._compiled or self._eager)(batch)

    @contextmanager
    def micro_batch(self, batch: TrainBatch, is_last: bool) -> Iterator[None]:
        """Put one micro-batch's forward and backward pass inside this.

        Until the last one, `no_sync` lets gradients add up on each rank without any traffic. Only the last backward
        pass all-reduces their sum, so DDP does not need the ranks to have equally many micro-batches.
        """
        with ExitStack() as stack:
            if self._compiled:
                stack.enter_context(self._compiled.micro_batch(batch.images.shape[2:], is_last))
            if self._ddp and not is_last:
                stack.enter_context(self._ddp.no_sync())
            yield
        if self._ddp and is_last:
            self._check_all_reduced(self._ddp)

    @staticmethod
    def _check_all_reduced(ddp: DistributedDataParallel) -> None:
        """DDP itself would complain only in the next step, after the ranks had each taken a different update."""
        try:
            ddp._check_reducer_finalized()
        except RuntimeError as error:
            if "finished reduction" not in str(error):
                raise
            raise UserError(
                "A parameter that had a gradient in the trial steps has none in this step, so DDP cannot average the "
                "gradients. Keep it in every step's loss, with a weight of 0 where it should not count."
            ) from error


def _all_reduce_in_bf16(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """torch's hook under another name, because DDP refuses it by its own name on any backend but NCCL."""
    return bf16_compress_hook(group, bucket)


def check_batch_split(plan: Plan, world_size: int, micro_batch_size: int | None = None) -> list[range]:
    """Each rank's rows of a global batch.

    It refuses a split that leaves a rank without a sample, parts a pair that Mixup blends, or gives batch norm a
    single sample.
    """
    batch_size = plan.config.batch_size
    group_size = mixing_group_size(plan.config)
    fewest_samples = 2 if uses_batch_statistics(plan.model) else 1

    def works(ranks: int, micro_batch_size: int | None) -> bool:
        local_sizes = {len(rows) for rows in split_evenly(batch_size, ranks, group_size)}
        if 0 in local_sizes:
            return False
        pieces = [piece for size in local_sizes for piece in micro_batches(size, micro_batch_size, group_size)]
        return min(map(len, pieces)) >= fewest_samples

    if not works(world_size, None):
        why = "batch norm needs 2 samples on each" if fewest_samples > 1 else "each needs a sample, or a pair to mix"
        cure = f"Raise it to {world_size * max(fewest_samples, group_size)}"
        for ranks in range(min(world_size, batch_size), 0, -1):
            if works(ranks, None):
                cure += f", or use at most {ranks} ranks"
                break
        raise UserError(
            f"--batch-size {batch_size} is the global batch, and too small for {world_size} ranks: {why}. {cure}."
        )
    if micro_batch_size and (micro_batch_size < group_size or not works(world_size, micro_batch_size)):
        raise UserError(
            f"--micro-batch-size {micro_batch_size} would split a mixed pair, or leave batch norm a single sample. "
            "Raise it."
        )
    return split_evenly(batch_size, world_size, group_size)


def micro_batch_rows(plan: Plan, world_size: int, rank: int, found: int | None = None) -> list[range]:
    """The rows of each micro-batch within the part of a global batch that `rank` has. It refuses a bad split.

    `found` is the size for `--micro-batch-size auto`, without which the part stays whole.

    Ranks with parts of different sizes may need different numbers of micro-batches. `SyncBatchNorm` communicates in
    every forward pass, so a rank with one more would wait for ever. With it, all take as many as the largest part.
    """
    config = plan.config
    group_size = mixing_group_size(config)
    largest = config.micro_batch_size if isinstance(config.micro_batch_size, int) else found
    local_sizes = [len(rows) for rows in check_batch_split(plan, world_size, largest)]
    if not communicates_in_forward(plan.model):
        return micro_batches(local_sizes[rank], largest, group_size)

    count = len(micro_batches(max(local_sizes), largest, group_size))
    fewest_samples = 2 if uses_batch_statistics(plan.model) else 1
    if any(len(rows) < fewest_samples for size in set(local_sizes) for rows in split_evenly(size, count, group_size)):
        raise UserError(
            f"Synchronized batch norm needs equally many micro-batches on each rank, but --micro-batch-size "
            f"{largest} makes {count} of the largest part of the batch, and the smallest part has only "
            f"{min(local_sizes)} sample(s). Raise --micro-batch-size, or make --batch-size a multiple of "
            f"{world_size * group_size}."
        )
    return split_evenly(local_sizes[rank], count, group_size)
