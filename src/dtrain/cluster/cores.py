"""Choosing the cores that keep a job's GPUs busy, so that it neither waits for its loader nor holds idle cores.

The loader's side is measured here, on a few samples, with the cache that fits in this machine's memory. The GPU cannot
be seen from a login node, so its side is a guess: an A100 trains a ResNet-50 on 2,500 images a second, and other models
in proportion to their arithmetic. Other GPUs are known by the name that SLURM or the job's flags give them.
"""

import math
import os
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
from dtrain.data.loading.cache import as_kept
from dtrain.data.loading.streams import MOST_WORKERS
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
        return Hardware(slurm.nodes, speed, most_cores=None)
    # Beyond the usual number, a rank takes only its GPU's share on the leanest node, so that the job fits on any.
    tasks = batch_script.tasks_per_node(slurm)
    usual = min(USUAL_CORES, max(node.cpus for node in nodes) // tasks)
    share = min(node.cpus // max(node.gpus, tasks) for node in nodes)
    return Hardware(slurm.nodes, speed, most_cores=max(1, usual, share))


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
    seconds = _seconds_per_image(plan, hardware.nodes)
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


def _seconds_per_image(plan: Plan, nodes: int) -> float | None:
    """The CPU time to decode and augment a training sample. None where a trial would fetch or run more than that."""
    source, config = plan.dataset.splits["train"], plan.config
    if source.runs_user_code or plan.parts.transform or source.is_fetched:
        return None
    cache = cache_of(plan, nodes)
    pipeline = Pipeline(config, config.seed, train=True, transform=None)
    channels, height, width = config.input_shape
    out = np.empty((height, width, channels), np.uint8)
    indices = np.linspace(0, len(source) - 1, _SAMPLES_TRIED).astype(np.int64)
    times = []
    for index, draws in zip(indices.tolist(), pipeline.draw(0, indices), strict=True):
        with suppress(BadImage):
            images, _ = as_kept(source.read(index), cache, config)
            if isinstance(images[0], np.ndarray) and pipeline.only_moves_pixels(images[0].shape, (height, width)):
                return None  # whole batches are cut from the cache, without workers
            began = time.thread_time()
            pipeline.render(images, draws, out)
            times.append(time.thread_time() - began)
    return float(np.median(times)) if times else None  # not the mean, since the first also loads code
