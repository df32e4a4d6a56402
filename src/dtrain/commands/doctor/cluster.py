"""`dtrain doctor --only cluster`: what each rank has, whether the ranks connect, and whether one of them is slow.

Training goes at the pace of its slowest rank, and looks the same from every rank. So each device and each link is
timed by itself here.
"""

import math
import re
import socket
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from dtrain.distributed.launch import autocast_dtype
from dtrain.distributed.world import World
from dtrain.runtime.logs import log

_SLOW_DEVICE = 0.6  # of the median speed
_SLOW_LINK = 0.33  # links vary more than devices do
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
    link_speeds: dict[str, float]  # in GB/s: its best link "within its node" and "to other nodes", where it has such


def check_cluster(world: World) -> int:
    """Every rank must call this. Rank 0 prints the report, and gets the number of faults."""
    link_speeds = {}
    if world.size > 1:
        _check_connections(world)
        for kind, ring in _rings(world).items():
            speeds = _time_links(ring, world)
            if speeds:  # one slow rank slows a link of each of its two neighbours, but only one
                link_speeds[kind] = max(speeds)
    own = _Rank(socket.gethostname(), _device_name(world), _driver(world), world.cores, _gigaflops(world), link_speeds)
    ranks = world.gather(own)
    if world.rank != 0:
        return 0

    for number, rank in enumerate(ranks):
        links = "".join(f", {speed:.2f} GB/s {kind}" for kind, speed in rank.link_speeds.items())
        log.info(
            f"rank {number}: {rank.host}, {rank.device}, driver {rank.driver}, {rank.cores} core(s), "
            f"{rank.gigaflops:,.0f} GFLOP/s{links}"
        )
    if world.size == 1:
        log.info("There is one rank, so no network was tried. Start this under torchrun or srun, as you start a run.")
        return 0
    faults = _slow_ranks(ranks)
    for fault in faults:
        log.warning(fault)
    if not faults:
        log.info("No rank is far slower than the rest.")
    return len(faults)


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


def _rings(world: World) -> dict[str, list[int]]:
    """This rank's node-mates, and the ranks in its place on the other nodes. The two kinds of link do not compare."""
    local_ranks = world.broadcast(world.gather(world.local_rank))
    first_of_node = world.rank - world.local_rank
    return {
        "within its node": [rank for rank, local in enumerate(local_ranks) if rank - local == first_of_node],
        "to other nodes": [rank for rank, local in enumerate(local_ranks) if local == world.local_rank],
    }


def _time_links(ring: Sequence[int], world: World) -> list[float]:
    """Every rank of `ring` must call this. It returns the GB/s to each of this rank's neighbours in the ring."""
    neighbours = list(pairwise(ring))
    # First every other pair, then the pairs between those, and then the ends. So no rank is in two at once.
    pairs = neighbours[0::2] + neighbours[1::2]
    if len(ring) > 2:
        pairs.append((ring[-1], ring[0]))
    size = _SIZES[world.device.type].message_bytes
    message = torch.zeros(size, dtype=torch.uint8, device=world.device)
    speeds = []
    for first, second in pairs:
        if world.rank in (first, second):
            seconds = _best_seconds(partial(_there_and_back, message, first, second), world)
            speeds.append(2 * size / seconds / 1e9)
    return speeds


def _there_and_back(message: torch.Tensor, first: int, second: int) -> None:
    if dist.get_rank() == first:
        dist.send(message, second)
        dist.recv(message, second)
    else:
        dist.recv(message, first)
        dist.send(message, first)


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


def _slow_ranks(ranks: Sequence[_Rank]) -> list[str]:
    def far_below(speeds: dict[int, float], share: float, what: str) -> list[str]:
        usual = statistics.median_high(speeds.values())
        return [
            f"Rank {number} on {ranks[number].host} is slow: {what} reaches {speed / usual:.0%} of the usual speed."
            for number, speed in speeds.items()
            if speed < share * usual
        ]

    faults = far_below(dict(enumerate(rank.gigaflops for rank in ranks)), _SLOW_DEVICE, "its matrix product")
    for kind in sorted({kind for rank in ranks for kind in rank.link_speeds}):
        speeds = {number: rank.link_speeds[kind] for number, rank in enumerate(ranks) if kind in rank.link_speeds}
        faults += far_below(speeds, _SLOW_LINK, f"its link {kind}")
    return faults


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
