"""Agreeing on when to stop and when to save.

A signal reaches the ranks at different moments, or reaches only one, and their clocks differ. A rank that acted on its
own would leave the others waiting in the next all-reduce. So each only raises a flag, and after every step the ranks
all-reduce their flags and act together.
"""

import math
import signal
import time
from typing import NamedTuple

from dtrain.config import RunConfig
from dtrain.distributed.world import World
from dtrain.runtime.signals import StopFlag

TIME_BUDGET = "the time budget"
_OUT_OF_TIME = 1000  # stands for the time budget among the signals' numbers


class Flags(NamedTuple):
    """What any rank has noticed. It is the same on every rank."""

    stop_reason: str | None = None  # a signal's name, or TIME_BUDGET
    save_is_due: bool = False
    has_bad_samples: bool = False


class Coordinator:
    """Holds what this rank knows: whether a signal came, and how long ago the run started and last saved."""

    def __init__(self, config: RunConfig, world: World, signals: StopFlag, started_at: float) -> None:
        self._world = world
        self._signals = signals
        self._deadline = started_at + (config.time_budget or math.inf)
        self._save_interval = config.checkpoint_interval or math.inf
        self._saved_at = time.monotonic()

    def note_save(self) -> None:
        self._saved_at = time.monotonic()

    def all_reduce_flags(self, has_bad_samples: bool = False, mind_time_budget: bool = True) -> Flags:
        """Every rank must call this. It is one small message between the hosts, which does not wait for the GPU."""
        now = time.monotonic()
        stop_code = self._signals.signal_number
        if not stop_code and mind_time_budget and now > self._deadline:
            stop_code = _OUT_OF_TIME
        save_is_due = now - self._saved_at > self._save_interval
        stop_code, any_save_is_due, any_bad = self._world.all_reduce_max(stop_code, save_is_due, has_bad_samples)
        return Flags(_reason(stop_code), bool(any_save_is_due), bool(any_bad))


def _reason(stop_code: int) -> str | None:
    if stop_code == _OUT_OF_TIME:
        return TIME_BUDGET
    return signal.Signals(stop_code).name if stop_code else None
