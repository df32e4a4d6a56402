"""Estimating the cores that keep a GPU busy, so that `submit` can warn of a job that would wait for its loader.

The loader's side is measured here, on a few samples. The GPU cannot be seen from a login node, so its side is a guess:
it trains a ResNet-50 on 2,500 images a second, and other models in proportion to their arithmetic.
"""

import math
import time
from contextlib import suppress

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from dtrain.config import ResolvedConfig
from dtrain.data.image_defaults import SMALL_SIDE
from dtrain.data.loading.streams import MOST_WORKERS
from dtrain.data.transforms.decode import Picture, open_picture, pixels_of
from dtrain.data.transforms.geometry import shrink
from dtrain.data.transforms.jpeg import Jpeg
from dtrain.data.transforms.pipeline import Pipeline
from dtrain.errors import BadImage
from dtrain.runs.plan import Plan
from dtrain.runtime.logs import log

_FORWARD_FLOPS_PER_SECOND = 2500 * 8.18e9  # a ResNet-50's forward pass at 224 pixels has 8.18 GFLOPs
_SHORTEST_STEP_SECONDS = 0.015  # however small a step is, launching its kernels takes about this long
_SAMPLES_TRIED = 12


def gpu_speed(model: nn.Module, input_shape: tuple[int, int, int], local_batch_size: float) -> float:
    """Guess the images a second on which one GPU trains `model`. It leaves the model in evaluation mode."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model.eval()(torch.zeros(2, *input_shape))
    step_seconds = local_batch_size * counter.get_total_flops() / 2 / _FORWARD_FLOPS_PER_SECOND
    return local_batch_size / max(step_seconds, _SHORTEST_STEP_SECONDS)


def cores_needed(images_per_second: float, seconds_per_image: float) -> int:
    """The cores that load so many images, and one more that launches the GPU's kernels."""
    return math.ceil(images_per_second * seconds_per_image) + 1


def warn_of_too_few_cores(plan: Plan, cores: int, ranks: int) -> None:
    """Warn if `cores` for each of `ranks` GPUs would load less than half of what those can train on."""
    seconds = _seconds_per_image(plan)
    if not seconds:
        return
    config = plan.config
    most_workers = MOST_WORKERS if config.workers is None else config.workers
    loaded = max(1, min(cores - 1, most_workers)) / seconds
    trained = gpu_speed(plan.model, config.input_shape, config.batch_size / ranks)
    if loaded >= trained / 2:
        return
    needed = cores_needed(trained, seconds)
    log.warning(
        f"The GPUs may mostly wait for data. An image takes {seconds * 1000:.1f} ms to load here, so a rank loads "
        f"about {loaded:,.0f} a second, and a recent GPU may train this model on {trained:,.0f}. Ask for about "
        f"--cpus-per-task {needed} --workers {needed - 1}, or load less: see --cache and `dtrain pack --max-side`."
    )


def _seconds_per_image(plan: Plan) -> float | None:
    """The CPU time to decode and augment a training sample. None where a trial would fetch or run more than that."""
    source, config = plan.dataset.splits["train"], plan.config
    if source.runs_user_code or plan.parts.transform or source.is_fetched:
        return None
    pipeline = Pipeline(config, config.seed, train=True, transform=None)
    channels, height, width = config.input_shape
    out = np.empty((height, width, channels), np.uint8)
    indices = np.linspace(0, len(source) - 1, _SAMPLES_TRIED).astype(np.int64)
    times = []
    for index, draws in zip(indices.tolist(), pipeline.draw(0, indices), strict=True):
        with suppress(BadImage):
            images, _ = source.read(index)
            pictures = [open_picture(image, channels // len(images), config.pixel_range) for image in images]
            if _is_cached_as_pixels(pictures[0], config):
                cached = tuple(shrink(pixels_of(picture), config.cache_max_side) for picture in pictures)
                if pipeline.only_moves_pixels(cached[0].shape, (height, width)):
                    return None  # whole batches are cut from the cache, without workers
                images = cached
            began = time.thread_time()
            pipeline.render(images, draws, out)
            times.append(time.thread_time() - began)
    return float(np.median(times)) if times else None  # not the mean, since the first also loads code


def _is_cached_as_pixels(picture: Picture, config: ResolvedConfig) -> bool:
    """Whether the job will find this image in its cache, already decoded."""
    if config.cache_max_side:
        return True
    if config.cache == "decoded":  # which leaves a large JPEG encoded
        return not (isinstance(picture, Jpeg) and picture.is_large)
    return config.cache == "auto" and max(picture.shape[:2]) <= SMALL_SIDE
