"""`dtrain doctor --only cluster`: what each rank has, whether the ranks connect, and whether one of them is slow.

Training goes at the pace of its slowest rank, and looks the same from every rank. So each device is timed by
itself here.
"""

import math
import re
import socket
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from dtrain.distributed.launch import autocast_dtype
from dtrain.distributed.world import World
from dtrain.runtime.logs import log

_SLOW_DEVICE = 0.6  # of the median speed
_TRIES = 10


class _Sizes(NamedTuple):
    matrix_side: int
    message_bytes: int


_SIZES = {"cuda": _Sizes(8192, 128 * 2**20), "cpu": _Sizes(512, 4 * 2**20)}


class _Rank(NamedTuple):
    host: str
    device: str
    driver: str
    cores: int
    gigaflops: float


def check_cluster(world: World) -> int:
    """Every rank must call this. Rank 0 prints the report, and gets the number of faults."""
    if world.size > 1:
        _check_connections(world)
    own = _Rank(socket.gethostname(), _device_name(world), _driver(world), world.cores, _gigaflops(world))
    ranks = world.gather(own)
    if world.rank != 0:
        return 0

    for number, rank in enumerate(ranks):
        log.info(
            f"rank {number}: {rank.host}, {rank.device}, driver {rank.driver}, {rank.cores} core(s), "
            f"{rank.gigaflops:,.0f} GFLOP/s"
        )
    if world.size == 1:
        log.info("There is one rank, so no network was tried. Start this under torchrun or srun, as you start a run.")
        return 0
    usual = statistics.median_high(rank.gigaflops for rank in ranks)
    slow = {number: rank for number, rank in enumerate(ranks) if rank.gigaflops < _SLOW_DEVICE * usual}
    for number, rank in slow.items():
        share = rank.gigaflops / usual
        log.warning(f"Rank {number} on {rank.host} is slow: its matrix product reaches {share:.0%} of the usual speed.")
    if not slow:
        log.info("No rank is far slower than the rest.")
    return len(slow)


def _check_connections(world: World) -> None:
    """Each line is printed as soon as it is known, so that a hang shows which step it came in."""
    _check_sum("gloo", world.all_reduce_sum(1), world)
    backend = dist.get_backend()
    if world.device.type == "cuda":
        ones = torch.ones(1, device=world.device)
        dist.all_reduce(ones)
        _check_sum("NCCL", int(ones.item()), world)
    else:
        log.info("NCCL is not used, because the ranks are on CPUs.")

    size = _SIZES[world.device.type].message_bytes
    gradients = torch.zeros(size // 4, device=world.device)
    seconds = _best_seconds(partial(dist.all_reduce, gradients), world)
    bytes_on_each_link = 2 * size * (world.size - 1) / world.size  # what NCCL's own tests call the bus bandwidth
    log.info(
        f"An all-reduce of {size / 1e6:.0f} MB over {backend} takes {1e3 * seconds:.1f} ms: "
        f"a bus bandwidth of {bytes_on_each_link / seconds / 1e9:.2f} GB/s."
    )


def _check_sum(library: str, total: int, world: World) -> None:
    if total != world.size:
        raise RuntimeError(f"{library} added up a 1 from each of {world.size} ranks to {total}.")
    log.info(f"{library} connects all {world.size} ranks.")


def _gigaflops(world: World) -> float:
    side = _SIZES[world.device.type].matrix_side
    matrix = torch.randn(side, side, device=world.device).to(autocast_dtype("auto", world.device))
    return 2 * side**3 / _best_seconds(partial(torch.mm, matrix, matrix), world) / 1e9


def _best_seconds(work: Callable[[], object], world: World) -> float:
    """The quickest of several tries. The others hold the warming up, and waits for a partner that came late."""
    best = math.inf
    for _ in range(_TRIES):
        began = time.perf_counter()
        work()
        if world.device.type == "cuda":
            torch.cuda.synchronize(world.device)
        best = min(best, time.perf_counter() - began)
    return best


def _device_name(world: World) -> str:
    if world.device.type == "cuda":
        return f"{world.device} ({torch.cuda.get_device_name(world.device)})"
    return f"cpu ({torch.backends.cpu.get_cpu_capability()})"


def _driver(world: World) -> str:
    """NVIDIA's driver, and the CUDA that torch was built for."""
    if world.device.type != "cuda":
        return "none"
    file = Path("/proc/driver/nvidia/version")
    version = re.search(r"\d+\.\d+(\.\d+)?", file.read_text()) if file.exists() else None
    return f"{version[0] if version else 'unknown'} for CUDA {torch.version.cuda}"
