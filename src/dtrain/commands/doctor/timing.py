"""The speed half of `dtrain doctor`: timing each stage of a step by itself, and naming the slowest.

All ranks time a stage at once, so that they compete for the disk and the cores as they would in a run.
"""

import math
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist

from dtrain.commands.dry_run import cache_of
from dtrain.config import ResolvedConfig
from dtrain.data.loading import streams
from dtrain.data.loading.prefetch import Prefetcher
from dtrain.data.sampling.sampler import LocalBatch
from dtrain.distributed.world import World
from dtrain.engine.trainer import Trainer
from dtrain.errors import BadImage
from dtrain.runs.plan import Plan
from dtrain.runtime.logs import log, progress_bar

_SECONDS = 2.0  # for each stage that works on whole batches
_FEWEST_CALLS = 3
_MOST_SAMPLES = 128  # that are read and decoded one by one


def time_stages(plan: Plan, world: World) -> None:
    """Every rank must call this. It logs the time of each stage, and which of them limits the run."""
    trainer = Trainer(plan, world)
    at_full_size = replace(plan.config, start_image_size=None)
    source = plan.dataset.splits["train"]
    cache = cache_of(plan, world.nodes)
    if cache.is_default:  # these few batches would only pay for filling it
        at_full_size = replace(at_full_size, cache="none")
    stream = streams.train_stream(source, at_full_size, world, plan.task, transform=plan.parts.transform)
    with closing(stream):
        # The epoch's last batch: timing the loader on the first ones must not find them in the page cache.
        local_batch = stream.sampler.local_batch(plan.steps_per_epoch - 1)
        reading, decoding = _time_samples(stream, local_batch, plan.config)
        batch = stream.get(0)
        loading = _seconds_per_call(lambda call: stream.get(call + 1), world, warm_up=3)
    # The workers have gone, so the step has the cores to itself.
    stepping = _seconds_per_call(lambda call: trainer.step(batch, call), world, warm_up=2)
    per_batch = {"the loader": loading, "the step, without data": stepping}
    if world.size > 1:
        count = sum(parameter.numel() for parameter in plan.model.parameters() if parameter.requires_grad)
        gradients = torch.zeros(count, device=world.device)
        per_batch["the all-reduce"] = _seconds_per_call(lambda _: dist.all_reduce(gradients), world, warm_up=1)

    batch_size = plan.config.batch_size
    log.info(f"Stages, for batches of {batch_size} on {world.size} rank(s) with {world.cores} core(s) each:")
    for name, seconds in {"reading": reading, "decoding and augmenting": decoding}.items():
        log.info(f"  {name:<26}{1e3 * seconds:>9.3f} ms an image{1 / seconds:>12,.0f} images/s on one core")
    for name, seconds in per_batch.items():
        log.info(f"  {name:<26}{1e3 * seconds:>9.3f} ms a batch {batch_size / seconds:>12,.0f} images/s")

    if loading > stepping and reading > decoding:
        bottleneck = "reading. Try --cache encoded --cache-in disk, more --workers, or shards from `dtrain pack`"
    elif loading > stepping:
        cores = math.ceil(len(local_batch.indices) * (reading + decoding) / stepping)
        bottleneck = f"decoding. To keep up with the step, a rank needs {cores} core(s) and as many --workers"
    elif per_batch.get("the all-reduce", 0) > stepping / 2:
        bottleneck = "the all-reduce. Try --compress-gradients, a larger --batch-size, or another --bucket-mb"
    else:
        bottleneck = "the model's step, as it should be. --compile, --start-image-size or more ranks may shorten it"
    log.info(f"The bottleneck is {bottleneck}.")
    if cache.is_default:
        log.info(f"That is without the cache, with which later epochs load faster: {cache.description}.")


def _time_samples(stream: Prefetcher, local_batch: LocalBatch, config: ResolvedConfig) -> tuple[float, float]:
    """Return the seconds that one core takes to read a sample, and to decode and augment it."""
    samples = []
    began = time.perf_counter()
    for index in local_batch.indices[:_MOST_SAMPLES].tolist():
        with suppress(BadImage):
            images, _ = stream.source.read(index)
            samples.append(images)
    reading = time.perf_counter() - began

    pipeline = stream.loader.pipeline
    channels, height, width = config.input_shape
    out = np.empty((height, width, channels), np.uint8)
    began = time.perf_counter()
    for images, draws in zip(samples, pipeline.draw(0, local_batch.positions), strict=False):
        with suppress(BadImage):
            pipeline.render(images, draws, out)
    decoding = time.perf_counter() - began

    count = max(1, len(samples))
    return reading / count, decoding / count


def _seconds_per_call(work: Callable[[int], object], world: World, warm_up: int) -> float:
    """Every rank must call this. Return the slowest rank's mean time for `work`, which is given each call's number."""
    for call in range(warm_up):
        work(call)
    calls = 0
    elapsed = 0.0
    began = time.perf_counter()
    with progress_bar("Timing a stage") as advance:
        while calls < _FEWEST_CALLS or elapsed < _SECONDS:
            work(warm_up + calls)
            calls += 1
            advance(1)
            if world.device.type == "cuda":
                torch.cuda.synchronize()
            # `work` may be a collective, so the ranks must agree on when to stop.
            (microseconds,) = world.all_reduce_max(int(1e6 * (time.perf_counter() - began)))
            elapsed = microseconds / 1e6
    return elapsed / calls
