"""Naming a rank that holds the others back.

Every rank's steps take equally long, because each waits for the slowest in the gradients' all-reduce. So the ranks
compare what comes before that: the wait for data, and the forward pass.
"""

import socket
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from dtrain.distributed.world import World
from dtrain.runtime.logs import log

_FEWEST_STEPS = 10  # in one comparison
_COMPARISONS_IN_A_ROW = 3
_NOTICEABLE = 0.1  # a delay, as a share of the step
_SLOWER = 1.25  # a forward pass over the usual one


class Pace(NamedTuple):
    """One rank's median times, in seconds. A median does not see the odd slow step."""

    host: str
    samples: int  # in its part of the batch
    data_wait: float
    forward: float  # until its last backward pass begins
    micro_batches: int = 1


class Straggler(NamedTuple):
    rank: int
    cause: str  # "data" or "compute"
    delay: float  # in seconds a step


def find_stragglers(paces: Sequence[Pace], step_seconds: float) -> list[Straggler]:
    """The ranks that are noticeably later than the usual one."""
    usual_wait = statistics.median_low(pace.data_wait for pace in paces)
    usual = sorted(paces, key=lambda pace: pace.forward)[(len(paces) - 1) // 2]
    usual_arrival = statistics.median_low(pace.data_wait + pace.forward for pace in paces)
    found = []
    for rank, pace in enumerate(paces):
        extra_wait = pace.data_wait - usual_wait
        # DDP's forward pass starts by sharing buffers, and so may only be waiting for a rank whose data is late.
        lateness = pace.data_wait + pace.forward - usual_arrival
        fair_forward = usual.forward * max(1, pace.samples / usual.samples)
        # The time of a rank with one micro-batch more includes one backward pass more, so it does not compare.
        is_slower = pace.forward > _SLOWER * fair_forward and pace.micro_batches <= usual.micro_batches
        if extra_wait > _NOTICEABLE * step_seconds:
            found.append(Straggler(rank, "data", extra_wait))
        elif lateness > _NOTICEABLE * step_seconds and is_slower:
            found.append(Straggler(rank, "compute", lateness))
    return found


class StragglerWatch:
    """Times each step's beginning, and warns once of each rank that is slow in several comparisons in a row."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._samples = 0
        self._micro_batches = 1
        self._data_waits: list[float] = []
        self._forward_began: list[Any] = []
        self._forward_ended: list[Any] = []
        self._in_a_row: Counter[tuple[int, str]] = Counter()
        self._named: set[tuple[int, str]] = set()

    def note_batch(self, samples: int, micro_batches: int, data_wait: float) -> None:
        """Call it just before the forward pass."""
        self._samples = samples
        self._micro_batches = micro_batches
        self._data_waits.append(data_wait)
        self._forward_began.append(_now(self._world.device))

    def note_end_of_forward(self) -> None:
        self._forward_ended.append(_now(self._world.device))

    def compare(self, step_seconds: float) -> None:
        """Every rank must call this at each report, when the device has caught up with the host."""
        if len(self._data_waits) < _FEWEST_STEPS:
            return
        forward = statistics.median(map(_seconds_between, self._forward_began, self._forward_ended))
        data_wait = statistics.median(self._data_waits)
        own = Pace(socket.gethostname(), self._samples, data_wait, forward, self._micro_batches)
        self._data_waits, self._forward_began, self._forward_ended = [], [], []
        paces = self._world.gather(own)
        if self._world.rank == 0:
            self._warn_of(find_stragglers(paces, step_seconds), paces, step_seconds)

    def _warn_of(self, stragglers: list[Straggler], paces: list[Pace], step_seconds: float) -> None:
        self._in_a_row = Counter({(rank, cause): self._in_a_row[rank, cause] + 1 for rank, cause, _ in stragglers})
        for rank, cause, delay in stragglers:
            if self._in_a_row[rank, cause] >= _COMPARISONS_IN_A_ROW and (rank, cause) not in self._named:
                self._named.add((rank, cause))
                cure = "Check its disk, network and cores" if cause == "data" else "Try `dtrain doctor --only cluster`"
                log.warning(
                    f"Rank {rank} on {paces[rank].host} is steadily slower than the others, and the cause is {cause}: "
                    f"it is {1e3 * delay:.0f} ms late in a step of {1e3 * step_seconds:.0f} ms. {cure}."
                )


def _now(device: torch.device) -> Any:
    """A moment in the device's own work. The host only queues a GPU's work, so its clock would not see a slow GPU."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _seconds_between(began: Any, ended: Any) -> float:
    if isinstance(began, float):
        return ended - began
    return began.elapsed_time(ended) / 1e3
