"""Putting a source, an order, a pipeline and workers together, for training or for evaluation."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from dtrain.config import BatchConfig, Config, ImageConfig
from dtrain.config.values import height_width
from dtrain.data.loading.batch_loader import BatchLoader
from dtrain.data.loading.cache import with_cache
from dtrain.data.loading.prefetch import Prefetcher
from dtrain.data.sampling import order
from dtrain.data.sampling.sampler import EvalSampler, TrainSampler
from dtrain.data.sources.base import Source
from dtrain.data.transforms import mixing
from dtrain.data.transforms.pipeline import Pipeline, Size
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runtime import user_code
from dtrain.runtime.logs import log

Transform = Callable[[Any], Any]
_MOST_WORKERS = 16


def steps_per_epoch(source: Source, config: Config) -> int:
    whole = len(source) // config.batch_size
    if not whole:
        raise UserError(
            f"--batch-size {config.batch_size} is larger than the training set, {len(source)} samples. Lower it."
        )
    if (config.steps_per_epoch or 0) > whole:
        raise UserError(
            f"--steps-per-epoch {config.steps_per_epoch} would repeat samples: the training set fills only "
            f"{whole} batches. Lower it, and use --steps and --val-every for a longer rhythm."
        )
    return config.steps_per_epoch or whole


def size_at(config: ImageConfig, step: int, total_steps: int) -> Size:
    """Progressive resizing, in stages of 32 pixels (8 for small images) down from the final size."""
    end = height_width(config.image_size)
    start = height_width(config.start_image_size or end)
    first, last = (part * total_steps for part in config.resize_span)
    left = 0 if step >= last else 1 if step <= first else (last - step) / (last - first)
    stage = 32 if min(end) > 64 else 8
    height, width = (max(s, e - stage * math.ceil(left * (e - s) / stage)) for s, e in zip(start, end, strict=True))
    return height, width


def _order(source: Source, config: BatchConfig, seed: int) -> order.Order:
    lap = -(-config.batch_size // config.repeats)
    chosen: order.Order
    if config.balance_classes:
        if source.labels.dtype.kind == "f" and (source.labels % 1).any():
            raise UserError("--balance-classes needs classes, but the labels are floats. Leave it out.")
        chosen = order.ClassBalanced(source.labels, lap, seed)
    elif config.shuffle == "lanes":
        if source.shards is None:
            raise UserError(f"--shuffle lanes needs shards, and {source.name} has none. Use --shuffle full.")
        chosen = order.Lanes(source.shards.sizes, lap, seed, config.lanes, config.lane_window)
    else:
        chosen = (order.FullShuffle if config.shuffle == "full" else order.Order)(len(source), lap, seed)
    return order.Repeated(chosen, config.batch_size) if config.repeats > 1 else chosen


def _check_shards(source: Source, config: BatchConfig, world: World) -> None:
    assert source.shards
    fetcher = source.shards.fetcher
    check_room = fetcher.check_room if fetcher else lambda count, purpose: None
    filled = int(np.count_nonzero(source.shards.sizes))
    if config.shuffle == "none":
        return check_room(min(filled, 2), "reading in order")
    if config.shuffle == "full" or config.balance_classes:
        return check_room(filled, "a full shuffle, which reads every shard all the time,")
    lanes = min(config.lanes, config.batch_size)
    on_node = min(lanes, config.repeats * -(-lanes // world.nodes) + (lanes % world.nodes > 0))
    check_room(min(filled, 2 * config.lane_window * on_node), f"feeding {on_node} lanes")
    if world.nodes > lanes:
        log.warning(f"With {world.nodes} nodes on {lanes} lanes, each shard is read by several. Raise --lanes.")
    if filled > lanes * config.lane_window and _is_sorted_by_class(source):
        log.warning(
            f"The shards of {source.name} are sorted by class, so batches will be poorly mixed. "
            "Shuffle them once with `dtrain pack`, or give --shuffle full."
        )


def _is_sorted_by_class(source: Source) -> bool:
    """Whether neighbours in the first shard nearly always share a label. That shard is at hand already."""
    assert source.shards
    count = min(64, int(source.shards.sizes[source.shards.sizes > 0][0]))
    labels = source.labels[:count] if source.labels_at_hand else np.array([source.read(n)[1] for n in range(count)])
    return count >= 4 and bool(np.mean(labels[1:] == labels[:-1]) > 0.85)


def train_stream(
    source: Source,
    config: Config,
    world: World,
    num_classes: int | None,
    total_steps: int | None = None,
    dtype: torch.dtype = torch.float32,
    transform: Transform | None = None,
) -> Prefetcher:
    steps, unit = steps_per_epoch(source, config), mixing.group_size(config)
    if -(-config.batch_size // unit) < world.size:
        raise UserError(
            f"--batch-size {config.batch_size} is the global batch, and too small for {world.size} ranks. "
            f"Raise it to {world.size * unit}, or use at most {-(-config.batch_size // unit)} ranks."
        )
    source = with_cache(source, config)
    sampler = TrainSampler(_order(source, config, config.seed), world.rank, world.size, unit, steps)
    sampler.stop = total_steps
    if source.shards:
        _check_shards(source, config, world)
    pipeline = Pipeline(
        config, config.seed, True, transform or user_code.load_callable(config.transform, "--transform")
    )
    total = total_steps or config.steps or config.epochs * steps
    sizes = (lambda step: size_at(config, step, total)), height_width(config.image_size)
    return Prefetcher(_feed(source, sampler, pipeline, sizes, config, world), world.device, dtype, num_classes)


def eval_stream(
    source: Source,
    config: Config,
    world: World,
    num_classes: int | None,
    dtype: torch.dtype = torch.float32,
    transform: Transform | None = None,
) -> Prefetcher:
    source = with_cache(source, config)
    if source.shards and source.shards.fetcher:
        source.shards.fetcher.check_room(min(len(source.shards.sizes), 2 * world.local_size), "evaluation")
    batch_size = config.eval_batch_size or min(config.batch_size, (config.micro_batch_size or 2**31) * world.size)
    sampler = EvalSampler(
        len(source), batch_size, world.rank, world.size, source.shards.sizes if source.shards else None
    )
    transform = transform or user_code.load_callable(config.eval_transform, "--eval-transform")
    size = height_width(config.eval_image_size)
    feed = _feed(
        source, sampler, Pipeline(config, config.seed, False, transform), (lambda _: size, size), config, world
    )
    return Prefetcher(feed, world.device, dtype, num_classes)


def _feed(
    source: Source,
    sampler: TrainSampler | EvalSampler,
    pipeline: Pipeline,
    sizes: tuple[Callable[[int], Size], Size],
    config: Config,
    world: World,
) -> BatchLoader:
    workers = config.workers
    if workers is None:  # on a GPU, one core is left to launch kernels
        workers = max(1, min(_MOST_WORKERS, world.cores - (world.device.type == "cuda")))
    forgiving = config.max_bad_samples > 0
    return BatchLoader(
        source, sampler, pipeline, *sizes, workers, config.worker_type, forgiving, world.device, world.rank
    )
