"""Timing each stage of a step by itself, on all ranks at once, as a run would load them."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist

from dtrain.data.loading import streams
from dtrain.distributed.world import World
from dtrain.engine.trainer import Trainer
from dtrain.errors import BadImage
from dtrain.runs.plan import Plan
from dtrain.runtime.logs import log

_SECONDS = 2.0  # for each stage
_PROBES = 128


def _seconds_each(work: Callable[[int], object], world: World, warm_up: int) -> float:
    """The slowest rank's mean, over as many calls on every rank."""
    for n in range(warm_up):
        work(n)
    calls, began, elapsed = 0, time.perf_counter(), 0.0
    while calls < 3 or elapsed < _SECONDS:
        work(warm_up + calls)
        if world.device.type == "cuda":
            torch.cuda.synchronize()
        calls, elapsed = calls + 1, world.all_reduce_max(int(1e6 * (time.perf_counter() - began)))[0] / 1e6
    return elapsed / calls


def time_stages(plan: Plan, world: World) -> None:
    config, trainer = plan.config, Trainer(plan, world)
    stream = streams.train_stream(
        plan.dataset.splits["train"],
        replace(config, start_image_size=None),
        world,
        plan.task,
        transform=plan.parts.transform,
    )
    pipeline, share = stream.loader.pipeline, stream.sampler.local_batch(plan.steps_per_epoch - 1)
    began, samples = time.perf_counter(), []
    for index in share.indices[:_PROBES].tolist():
        with suppress(BadImage):
            samples.append(stream.source.read(index)[0])
    reading = (time.perf_counter() - began) / max(1, len(samples))
    batch = stream.get(0)
    began, out = time.perf_counter(), np.empty((*batch.images.shape[2:], pipeline.channels), np.uint8)
    for images, draws in zip(samples, pipeline.draw(0, share.positions), strict=False):
        with suppress(BadImage):
            pipeline.render(images, draws, out)
    decoding = (time.perf_counter() - began) / max(1, len(samples))
    loading = _seconds_each(lambda n: stream.get(n + 1), world, warm_up=3)
    stream.loader.close()
    stepping = _seconds_each(lambda n: trainer.step(batch, n), world, warm_up=2)
    gradients = torch.zeros(sum(p.numel() for p in plan.model.parameters() if p.requires_grad), device=world.device)
    reducing = _seconds_each(lambda _: dist.all_reduce(gradients), world, warm_up=1) if world.size > 1 else 0

    log.info(f"Stages, for batches of {config.batch_size} on {world.size} rank(s) with {world.cores} core(s) each:")
    for name, seconds in (("reading", reading), ("decoding and augmenting", decoding)):
        log.info(f"  {name:<26}{1e3 * seconds:>9.3f} ms an image{1 / seconds:>12,.0f} images/s on one core")
    for name, seconds in (("the loader", loading), ("the step, without data", stepping), ("the all-reduce", reducing)):
        log.info(
            f"  {name:<26}"
            + (
                f"{1e3 * seconds:>9.3f} ms a batch {config.batch_size / seconds:>12,.0f} images/s"
                if seconds
                else "  none on one rank"
            )
        )
    cores = math.ceil(len(share.indices) * (reading + decoding) / stepping)
    if loading > stepping and reading > decoding:
        cure = "reading. Try --cache encoded --cache-in disk, more --workers, or shards from `dtrain pack`"
    elif loading > stepping:
        cure = f"decoding. Give a rank {cores} cores and --workers, or try --cache decoded or `dtrain pack --max-side`"
    elif reducing > stepping / 2:
        cure = "the all-reduce. Try --compress-gradients, a larger --batch-size, or another --bucket-mb"
    else:
        hints = (
            ["--compile"] * (not config.compile)
            + ["--precision auto"] * (config.precision == "fp32")
            + ["--start-image-size"]
        )
        cure = f"the model's step, as it should be. {', '.join(hints)} or more ranks may shorten it"
    log.info(f"The bottleneck is {cure}.")
