"""Choosing the cores that keep a job's GPUs busy, so that it neither waits for its loader nor holds idle cores.

The loader's side is measured here, on a few samples. The GPU cannot be seen from a login node, so its side is a guess:
an A100 trains a ResNet-50 on 2,500 images a second, and other models in proportion to their arithmetic. Other GPUs are
known by the name that SLURM or the job's flags give them.
"""

import math
import os
import re
import time
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from dtrain.cluster import batch_script, scheduler
from dtrain.cluster.batch_script import USUAL_CORES
from dtrain.commands.dry_run import cache_of
from dtrain.config.slurm import SlurmConfig
from dtrain.data.loading.streams import MOST_WORKERS
from dtrain.data.transforms.decode import open_picture, pixels_of
from dtrain.data.transforms.geometry import shrink
from dtrain.data.transforms.jpeg import Jpeg
from dtrain.data.transforms.pipeline import Pipeline
from dtrain.errors import BadImage
from dtrain.runs.plan import Plan
from dtrain.runtime.logs import log

_FORWARD_FLOPS_PER_SECOND = 2500 * 8.18e9  # an A100's. A ResNet-50's forward pass at 224 pixels has 8.18 GFLOPs.
_TIMES_AN_A100 = {"v100": 0.5, "a40": 0.6, "l40": 1.0, "a100": 1.0, "h100": 2.0, "h200": 2.0, "b200": 3.5}
_OF_AN_UNKNOWN_GPU = 2.0  # an idle core costs less than an idle GPU
_SHORTEST_STEP_SECONDS = 0.015  # however small a step is, launching its kernels takes about this long
_SAMPLES_TRIED = 12


class Hardware(NamedTuple):
    """What is known of the nodes that a job may get."""

    nodes: int
    memory: int | None  # the job's bytes on each of them
    gpu_speed: float  # as a multiple of an A100's
    most_cores: int | None  # that each rank can have


class Demand(NamedTuple):
    """What one GPU of a run asks of its loader."""

    images_per_second: float
    seconds_per_image: float
    most_workers: int

    @property
    def cores(self) -> int:
        """Those that load so many images, and one more that launches the GPU's kernels."""
        return math.ceil(self.images_per_second * self.seconds_per_image) + 1


def hardware_of(slurm: SlurmConfig) -> Hardware:
    """Ask SLURM about the nodes that have the job's GPUs."""
    options = batch_script.sbatch_options(slurm)
    partition = options.get("partition") or slurm.partition or os.environ.get("SBATCH_PARTITION")
    in_service = scheduler.working_nodes(partition) if scheduler.is_configured() or not slurm.dry_run else {}
    nodes = [node for node in in_service.values() if node.gpus >= max(1, slurm.gpus_per_node)]

    asked_for = " ".join([slurm.constraint or "", partition or "", *slurm.sbatch])
    on_offer = " ".join(word for node in nodes for word in (node.gres, *node.features))
    speed = _speed_of_any_in(asked_for) or _speed_of_any_in(on_offer) or _OF_AN_UNKNOWN_GPU
    if not nodes:
        return Hardware(slurm.nodes, _bytes_in(slurm.mem), speed, most_cores=None)
    # Beyond the usual number, a rank takes only its GPU's share on the leanest node, so that the job fits on any.
    tasks = batch_script.tasks_per_node(slurm)
    usual = min(USUAL_CORES, max(node.cpus for node in nodes) // tasks)
    share = min(node.cpus // max(node.gpus, tasks) for node in nodes)
    megabytes = min(node.memory * tasks // max(node.gpus, tasks) for node in nodes)
    return Hardware(slurm.nodes, _bytes_in(slurm.mem) or megabytes * 2**20, speed, most_cores=max(1, usual, share))


def _bytes_in(mem: str | None) -> int | None:
    """sbatch's `--mem` is in megabytes, unless it has a unit."""
    size = re.fullmatch(r"(\d+)([KMGT]?)B?", (mem or "").upper())
    return int(size[1]) * 1024 ** " KMGT".index(size[2] or "M") if size else None


def _speed_of_any_in(text: str) -> float | None:
    return max((speed for name, speed in _TIMES_AN_A100.items() if name in text.lower()), default=None)


def choose(slurm: SlurmConfig, hardware: Hardware, demands: list[Demand]) -> int:
    """The cores for each rank: the user's number, or else what the most demanding run needs and the nodes can give.

    It is not below the usual number where the nodes have that, since many clusters hand out memory by the core. It
    warns if the cores would load less than half of what the GPUs can train on.
    """
    demand = max(demands, key=lambda one: one.cores, default=None)
    cores = batch_script.cpus_per_task(slurm)
    if not (slurm.cpus_per_task or batch_script.sbatch_options(slurm).keys() & {"cpus-per-task", "cpus-per-gpu"}):
        cores = max(USUAL_CORES, min(demand.cores, demand.most_workers + 1) if demand else 0)
        cores = min(cores, hardware.most_cores or cores)
        log.info(f"Cores of each GPU: {cores}. --cpus-per-task asks for another number.")
    if demand:
        _warn_if_too_few(cores, demand)
    return cores


def _warn_if_too_few(cores: int, demand: Demand) -> None:
    loaded = max(1, min(cores - 1, demand.most_workers)) / demand.seconds_per_image
    if loaded >= demand.images_per_second / 2:
        return
    log.warning(
        f"The GPUs may mostly wait for data. An image takes {demand.seconds_per_image * 1000:.1f} ms to load here, so "
        f"a rank loads about {loaded:,.0f} a second, and its GPU may train this model on "
        f"{demand.images_per_second:,.0f}. Ask for about --cpus-per-task {demand.cores} --workers {demand.cores - 1}, "
        "if the nodes have them, or load less: see --cache and `dtrain pack --max-side`."
    )


def demand_of(plan: Plan, ranks: int, hardware: Hardware) -> Demand | None:
    """None if the run needs no workers, or its loading cannot be timed here."""
    seconds = _seconds_per_image(plan, hardware)
    if not seconds:
        return None
    config = plan.config
    speed = gpu_speed(plan.model, config.input_shape, config.batch_size / ranks, hardware.gpu_speed)
    return Demand(speed, seconds, MOST_WORKERS if config.workers is None else config.workers)


def gpu_speed(model: nn.Module, input_shape: tuple[int, int, int], local_batch_size: float, times: float) -> float:
    """Guess the images a second of a GPU that is `times` an A100. It leaves the model in evaluation mode."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model.eval()(torch.zeros(2, *input_shape, device=next(model.parameters()).device))
    step_seconds = local_batch_size * counter.get_total_flops() / 2 / (_FORWARD_FLOPS_PER_SECOND * times)
    return local_batch_size / max(step_seconds, _SHORTEST_STEP_SECONDS)


def _seconds_per_image(plan: Plan, hardware: Hardware) -> float | None:
    """The CPU time to decode and augment a training sample. None where a trial would fetch or run more than that."""
    source, config = plan.dataset.splits["train"], plan.config
    if source.runs_user_code or plan.parts.transform or source.is_fetched:
        return None
    is_decoded = source.pixels is not None or cache_of(plan, hardware.nodes, hardware.memory).kind == "decoded"
    pipeline = Pipeline(config, config.seed, train=True, transform=None)
    channels, height, width = config.input_shape
    out = np.empty((height, width, channels), np.uint8)
    indices = np.linspace(0, len(source) - 1, _SAMPLES_TRIED).astype(np.int64)
    times = []
    for index, draws in zip(indices.tolist(), pipeline.draw(0, indices), strict=True):
        with suppress(BadImage):
            images, _ = source.read(index)
            pictures = [open_picture(image, channels // len(images), config.pixel_range) for image in images]
            stays_encoded = isinstance(pictures[0], Jpeg) and pictures[0].is_large and not config.cache_max_side
            if is_decoded and not stays_encoded:
                cached = tuple(shrink(pixels_of(picture), config.cache_max_side) for picture in pictures)
                if pipeline.only_moves_pixels(cached[0].shape, (height, width)):
                    return None  # whole batches are cut from the cache, without workers
                images = cached
            began = time.thread_time()
            pipeline.render(images, draws, out)
            times.append(time.thread_time() - began)
    return float(np.median(times)) if times else None  # not the mean, since the first also loads code
