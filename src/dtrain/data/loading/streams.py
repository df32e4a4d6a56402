"""Putting the stages of loading together, for training or for evaluation.

source -> cache -> sampler -> pipeline, in workers -> prefetcher -> a batch on the device
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from dtrain.config import BatchConfig, ResolvedConfig, ResolvedImageConfig
from dtrain.config.values import height_width
from dtrain.data.loading import batch_loader
from dtrain.data.loading.batch_loader import BatchLoader
from dtrain.data.loading.cache import with_cache
from dtrain.data.loading.cache_choice import CacheChoice, choose_cache
from dtrain.data.loading.prefetch import LabelRules, Prefetcher
from dtrain.data.sampling import order
from dtrain.data.sampling.sampler import EvalSampler, TrainSampler, mixing_group_size
from dtrain.data.sources.base import Source
from dtrain.data.transforms.pipeline import Pipeline
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runtime.logs import log

Transform = Callable[[Any], Any]
MOST_WORKERS = 16
_MOST_LABELS_READ = 64  # to tell whether shards are sorted by class


def train_stream(
    source: Source,
    config: ResolvedConfig,
    world: World,
    label_rules: LabelRules,
    *,
    transform: Transform | None,
    start: int = 0,
    stop: int | None = None,
    dtype: torch.dtype = torch.float32,
    forgiving: bool = False,
) -> Prefetcher:
    """This rank's shuffled and augmented batches, by their step from the start of the run.

    Args:
        source: The training set.
        config: The run's settings.
        world: This rank's place, device and cores.
        label_rules: The task.
        transform: The user's own, in place of the crop and the flip.
        start: The step that will be asked for first.
        stop: The step from which on nothing is read ahead. Without it, the run is taken to be long enough for a cache.
        dtype: Of the images.
        forgiving: Whether an unreadable image is reported in `Batch.bad` even without `--max-bad-samples`.
    """
    steps = steps_per_epoch(source, config)
    group_size = mixing_group_size(config)
    most_ranks = math.ceil(config.batch_size / group_size)
    if world.size > most_ranks:
        raise UserError(
            f"--batch-size {config.batch_size} is the global batch, and too small for {world.size} ranks. "
            f"Raise it to {world.size * group_size}, or use at most {most_ranks} ranks."
        )
    pipeline = Pipeline(config, config.seed, True, transform)
    cache = training_cache(source, config, transform, math.inf if stop is None else stop - start, world.nodes)
    source = with_cache(source, cache, config, world, train=True)
    sampler = TrainSampler(_order(source, config, config.seed), world.rank, world.size, group_size, steps)
    sampler.stop = stop
    if source.block_sizes is not None:
        _check_room_for_order(source, source.block_sizes, config, world)
    total_steps = config.steps or config.epochs * steps
    largest_size = height_width(config.image_size)
    batch_bytes = sampler.local_batch_size * math.prod(largest_size) * pipeline.channels
    gathers_after = None
    bytes_of_all = len(source) * math.prod(largest_size) * pipeline.channels
    if cache.kind == "decoded" and not source.is_fetched and batch_loader.may_gather(bytes_of_all, world.local_size):
        gathers_after = steps if cache.is_default else 0
    loader = BatchLoader(
        source=source,
        sampler=sampler,
        pipeline=pipeline,
        size_at=lambda step: size_at(config, step, total_steps),
        largest_size=largest_size,
        depth=batch_loader.training_depth(batch_bytes, config.read_ahead, world.local_size),
        gathers_after=gathers_after,
        **_worker_settings(config, world, forgiving),
    )
    return Prefetcher(loader, world.device, dtype, label_rules, cache.description)


def training_cache(
    source: Source, config: ResolvedConfig, transform: Transform | None, steps: float, nodes: int
) -> CacheChoice:
    """The training set's cache for so many `steps`, on each of so many `nodes` that are like this one."""
    # Only a random crop of RGB decodes a part of a JPEG. For any other channels, Pillow decodes the whole file.
    for_crops = config.augment == "resized-crop" and transform is None and config.channels % 3 == 0
    passes = steps * config.batch_size / config.repeats / len(source)
    return choose_cache(source, config, passes / nodes, for_crops)


def eval_stream(
    source: Source,
    config: ResolvedConfig,
    world: World,
    label_rules: LabelRules,
    *,
    transform: Transform | None,
    dtype: torch.dtype = torch.float32,
    forgiving: bool = False,
    is_repeated: bool = False,
) -> Prefetcher:
    """This rank's part of a split, in order and without augmentation.

    `is_repeated` says that it will be read more than once, so that its batches are worth keeping. The other arguments
    are those of `train_stream`.
    """
    pipeline = Pipeline(config, config.seed, False, transform)
    batch_size = config.eval_batch_size or config.batch_size
    if isinstance(config.micro_batch_size, int) and not config.eval_batch_size:
        batch_size = min(batch_size, config.micro_batch_size * world.size)
    size = height_width(config.eval_image_size)
    bytes_of_rank = math.ceil(len(source) / world.size) * math.prod(size) * pipeline.channels
    may_change = source.runs_user_code or transform is not None  # a user's code may give other pixels next time
    may_keep = is_repeated and config.cache != "none" and not may_change
    loader_class: type[BatchLoader] = BatchLoader
    if may_keep and batch_loader.fits_easily(bytes_of_rank, world.local_size):
        loader_class = batch_loader.KeepingLoader
    is_read_again = is_repeated and loader_class is BatchLoader
    cache = choose_cache(source, config, passes=math.inf if is_read_again else 1)
    source = with_cache(source, cache, config, world)
    if source.block_sizes is not None:  # each rank of the node holds the block that it is reading, and its next one
        source.check_room(min(len(source.block_sizes), 2 * world.local_size), "evaluation")
    loader = loader_class(
        source=source,
        sampler=EvalSampler(len(source), batch_size, world.rank, world.size, source.block_sizes),
        pipeline=pipeline,
        size_at=lambda step: size,
        largest_size=size,
        depth=batch_loader.LEAST_DEPTH,  # more would hold memory all through training, for little gain
        **_worker_settings(config, world, forgiving),
    )
    return Prefetcher(loader, world.device, dtype, label_rules, cache.description)


def steps_per_epoch(source: Source, config: ResolvedConfig) -> int:
    """An epoch has whole batches only. The samples that are left over differ from epoch to epoch."""
    whole_batches = len(source) // config.batch_size
    if not whole_batches:
        raise UserError(
            f"--batch-size {config.batch_size} is larger than the training set, {len(source)} samples. Lower it."
        )
    if config.steps_per_epoch and config.steps_per_epoch > whole_batches:
        raise UserError(
            f"--steps-per-epoch {config.steps_per_epoch} would repeat samples: the training set fills only "
            f"{whole_batches} batches. Lower it, and use --steps and --val-every for a longer rhythm."
        )
    return config.steps_per_epoch or whole_batches


def size_at(config: ResolvedImageConfig, step: int, total_steps: int) -> tuple[int, int]:
    """The images' (height, width) in `step`.

    Under progressive resizing they grow in stages of 32 pixels, or 8 for small images, counted down from the end.
    """
    final = height_width(config.image_size)
    start = height_width(config.start_image_size or final)
    grows_from, grows_until = (part * total_steps for part in config.resize_span)
    if step >= grows_until:
        return final
    growth_left = 1.0 if step <= grows_from else (grows_until - step) / (grows_until - grows_from)
    stage = 32 if min(final) > 64 else 8

    def side(first: int, last: int) -> int:
        stages_left = math.ceil(growth_left * (last - first) / stage)
        return max(first, last - stage * stages_left)

    return side(start[0], final[0]), side(start[1], final[1])


def _order(source: Source, config: BatchConfig, seed: int) -> order.Order:
    distinct = math.ceil(config.batch_size / config.repeats)  # the samples of a batch, before they are repeated
    chosen: order.Order
    if config.balance_classes:
        if source.labels.ndim > 1 or (source.labels % 1).any():
            raise UserError(
                "--balance-classes needs classes, one for each sample. Leave it out; for tags, give --balance-loss."
            )
        chosen = order.ClassBalanced(source.labels, distinct, seed)
    elif config.shuffle == "lanes":
        if source.block_sizes is None:
            raise UserError(f"--shuffle lanes needs shards, and {source.name} has none. Use --shuffle full.")
        chosen = order.Lanes(source.block_sizes, distinct, seed, config.lanes, config.lane_window)
    elif config.shuffle == "full":
        chosen = order.FullShuffle(len(source), distinct, seed)
    else:
        chosen = order.Order(len(source), distinct, seed)
    return order.Repeated(chosen, config.batch_size) if config.repeats > 1 else chosen


def _worker_settings(config: ResolvedConfig, world: World, forgiving: bool) -> dict[str, Any]:
    workers = config.workers
    if workers is None:
        spare_cores = world.cores - 1 if world.device.type == "cuda" else world.cores  # one launches the GPU's kernels
        workers = max(1, min(MOST_WORKERS, spare_cores))
    return {
        "workers": workers,
        "worker_type": config.worker_type,
        "forgiving": forgiving or config.max_bad_samples > 0,
        "device": world.device,
        "rank": world.rank,
    }


def _check_room_for_order(source: Source, block_sizes: np.ndarray, config: BatchConfig, world: World) -> None:
    """Refuse a cache that is too small for the order, and warn of what would be slow."""
    filled = block_sizes[block_sizes > 0]
    if config.shuffle == "none":
        source.check_room(min(len(filled), 2), "reading in order")
        return
    if config.shuffle == "full" or config.balance_classes:
        flag = "--balance-classes" if config.balance_classes else "--shuffle full"
        source.check_room(len(filled), f"a full shuffle ({flag}), which reads every shard all the time,")
        return

    lanes = min(config.lanes, config.batch_size)
    lanes_on_node = config.repeats * math.ceil(lanes / world.nodes)
    if lanes % world.nodes:  # a node's rows of the batch then start or end in the middle of a lane
        lanes_on_node += 1
    lanes_on_node = min(lanes, lanes_on_node)
    # Each lane holds the window that it is reading, and fetches its next one.
    at_hand = min(len(filled), 2 * config.lane_window * lanes_on_node)
    source.check_room(at_hand, f"feeding {lanes_on_node} lanes (--lanes)")
    if world.nodes > lanes:
        log.warning(f"With {world.nodes} nodes on {lanes} lanes, each shard is read by several. Raise --lanes.")


def default_shuffle(source: Source, config: BatchConfig) -> str:
    """Blocks are read in lanes, unless they are sorted by class. A batch would then hold few classes for long."""
    if source.block_sizes is None or config.balance_classes:
        return "full"
    filled = source.block_sizes[source.block_sizes > 0]
    is_all_in_the_lanes = len(filled) <= min(config.lanes, config.batch_size) * config.lane_window
    if is_all_in_the_lanes or not _is_sorted_by_class(source, int(filled[0])):
        return "lanes"
    log.info(f"The shards of {source.name} are sorted by class, so they get --shuffle full. `dtrain pack` mixes them.")
    return "full"


def _is_sorted_by_class(source: Source, first_block_size: int) -> bool:
    """Whether neighbours share a label clearly more often than chance would have it."""
    if not source.labels_at_hand:  # then only the first block is
        labels = np.array([source.read(index)[1] for index in range(min(first_block_size, _MOST_LABELS_READ))])
        return len(labels) >= 4 and bool((labels[1:] == labels[:-1]).reshape(len(labels) - 1, -1).all(1).mean() > 0.85)
    _, kinds, counts = np.unique(source.labels, axis=0, return_inverse=True, return_counts=True)
    by_chance = ((counts / len(kinds)) ** 2).sum()
    return bool((kinds[1:] == kinds[:-1]).mean() - by_chance > 0.25 * (1 - by_chance))
