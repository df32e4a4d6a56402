"""Agreeing on when to stop and when to save.

A signal reaches the ranks at different moments, or reaches only one, and their clocks differ. A rank that acted on its
own would leave the others waiting in the next all-reduce. So each only raises a flag, and in every step the ranks
all-reduce their flags and act together.

Among hundreds of ranks that small all-reduce takes milliseconds, which a fast step cannot spare. So it starts when
the forward pass has been launched, and travels during the backward pass. A signal that comes later waits for the next
step. If steps are long, that could cost the few seconds that a preemption allows, so the ranks then ask once more.
"""

import math
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from dtrain.config import RunConfig
from dtrain.distributed.world import World
from dtrain.runtime.signals import StopFlag

TIME_BUDGET = "the time budget"
_LONG_STEP_SECONDS = 0.5
_OUT_OF_TIME = 1000  # stands for the time budget among the signals' numbers


class Flags(NamedTuple):
    """What any rank has noticed. It is the same on every rank."""

    stop_reason: str | None = None  # a signal's name, or TIME_BUDGET
    save_is_due: bool = False
    has_bad_samples: bool = False
    steps_are_long: bool = False


class Coordinator:
    """Holds what this rank knows: whether a signal came, and how long ago the run started and last saved."""

    def __init__(self, config: RunConfig, world: World, signals: StopFlag, started_at: float) -> None:
        self._world = world
        self._signals = signals
        self._deadline = started_at + (config.time_budget or math.inf)
        self._save_interval = config.checkpoint_interval or math.inf
        self._saved_at = time.monotonic()
        self._last_step_seconds = math.inf  # not known yet
        self._wait_for_flags: Callable[[], Flags] = Flags

    def note_save(self) -> None:
        self._saved_at = time.monotonic()

    def all_reduce_flags(self, mind_time_budget: bool = True) -> Flags:
        """Every rank must call this. It is one small message between the hosts, which does not wait for the GPU."""
        wait = self._start_all_reduce(mind_time_budget=mind_time_budget)
        return wait()

    def send_flags(self, step_began_at: float, has_bad_samples: bool) -> None:
        """Every rank must call this in the middle of each step, and `receive_flags` at its end. It does not wait."""
        is_long = max(self._last_step_seconds, time.monotonic() - step_began_at) > _LONG_STEP_SECONDS
        self._wait_for_flags = self._start_all_reduce(has_bad_samples=has_bad_samples, is_long=is_long)

    def receive_flags(self, step_began_at: float) -> Flags:
        """Every rank must call this. It waits for the answer to `send_flags`, and after a long step asks again."""
        flags = self._wait_for_flags()
        self._last_step_seconds = time.monotonic() - step_began_at
        if flags.steps_are_long or self._world.size == 1:  # then asking again costs next to nothing
            return self.all_reduce_flags()._replace(has_bad_samples=flags.has_bad_samples)
        return flags

    def _start_all_reduce(
        self, has_bad_samples: bool = False, is_long: bool = False, mind_time_budget: bool = True
    ) -> Callable[[], Flags]:
        now = time.monotonic()
        stop_code = self._signals.signal_number
        if not stop_code and mind_time_budget and now > self._deadline:
            stop_code = _OUT_OF_TIME
        save_is_due = now - self._saved_at > self._save_interval
        wait_for_numbers = self._world.start_all_reduce_max(stop_code, save_is_due, has_bad_samples, is_long)

        def wait() -> Flags:
            highest_code, *switches = wait_for_numbers()
            return Flags(_reason(highest_code), *map(bool, switches))

        return wait


def _reason(stop_code: int) -> str | None:
    if stop_code == _OUT_OF_TIME:
        return TIME_BUDGET
    return signal.Signals(stop_code).name if stop_code else None
