"""Timing loaders in turns, each in a process of its own that is frozen while the others run.

A loader that merely waited for its turn would read ahead meanwhile, on another's time. A frozen one wakes in the state
in which it stopped, so a turn can be short, and the machine's drift then reaches every loader alike.
"""

import ctypes
import itertools
import multiprocessing
import os
import signal
import time
from contextlib import suppress

import psutil


class Contender:
    """A loader in a forked process, on one core. The process that forks it should have started no threads.

    Args:
        make: Returns an endless iterator of batches.
        batches: How many make a turn.
    """

    def __init__(self, make, batches):
        context = multiprocessing.get_context("fork")
        self._results, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_take_turns, args=(make, batches, sender))
        self._process.start()
        sender.close()
        self._wait_for_turn()  # the first does not count

    def take_turn(self):
        """Return its images per second of CPU time: that of all its processes and threads, in the kernel too."""
        os.killpg(self._process.pid, signal.SIGCONT)
        return self._wait_for_turn()

    def _wait_for_turn(self):
        try:
            turn = self._results.recv()
        except EOFError:
            self.close()
            raise RuntimeError("A loader failed. Its traceback is above.") from None
        os.waitpid(self._process.pid, os.WUNTRACED)  # until it is frozen
        return turn

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()


def _take_turns(make, batches, results):
    os.setpgid(0, 0)  # so that a signal to the group reaches its workers too
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    loader = make()
    images = batches * len(next(loader))
    for _ in itertools.islice(loader, batches):  # it starts, and compiles, and its files come into memory
        pass
    workers = psutil.Process().children(recursive=True)
    clocks = [_cpu_clock(process.pid) for process in (psutil.Process(), *workers)]
    while True:
        before = sum(map(time.clock_gettime, clocks))
        for _ in itertools.islice(loader, batches):
            pass
        results.send(images / (sum(map(time.clock_gettime, clocks)) - before))
        os.killpg(0, signal.SIGSTOP)


def _cpu_clock(pid):
    """The clock of a process's CPU time. It counts nanoseconds, where psutil counts hundredths of a second."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return clock.value
