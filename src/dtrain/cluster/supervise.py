"""`dtrain supervise -- srun ...`: run a job's srun, find out why it has ended, and requeue the job if that helps.

It runs in the batch script, which outlives the ranks. Two things tell why they have ended: the event that the first of
them has recorded (`runtime/slurm_job.py`), and srun's own reports of how each task ended. `restarts.py` has the rules
that follow from that.

Nothing here imports torch.
"""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dtrain.cluster import restarts, scheduler
from dtrain.cluster.restarts import Fault
from dtrain.config.slurm import SuperviseConfig
from dtrain.errors import UserError
from dtrain.runs import run_files
from dtrain.runtime import event_log
from dtrain.runtime.event_log import Event
from dtrain.runtime.signals import catch_signals
from dtrain.runtime.slurm_job import LOG_VARIABLE, Stop, is_outage, slurm_job

# For example "srun: error: gpu07: task 12: Killed", or "srun: error: gpu08: tasks 16-23: Exited with exit code 1".
_SRUN_REPORT = re.compile(r"srun: error: (?P<node>\S+): tasks? [\d,-]+: (?P<ending>.+)")
# Of a signal that has ended one of its ranks, or torchrun itself.
_TORCHRUN_REPORT = re.compile(r"(failed \(exitcode: -|SignalException: Process \d+ got signal: )(?P<signal>\d+)")
# A process that ends by one of these was given no chance to say why. The signals that ask it to stop are not here.
_FATAL_SIGNALS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL)
_WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


class _Ending(NamedTuple):
    """How a task or one of torchrun's ranks ended."""

    node: str  # empty if the report does not say
    text: str  # such as "Killed" or "Exited with exit code 1"

    def is_by(self, signals: Sequence[signal.Signals]) -> bool:
        return self.text.startswith(tuple(signal.strsignal(number) or "" for number in signals))


def supervise(command: Sequence[str], settings: SuperviseConfig) -> int:
    """Run `command` and return its exit status, after requeueing the job if another start would get further.

    Args:
        command: srun and its arguments.
        settings: How often to requeue after a fault, and the folder whose event log takes the job's events.
    """
    job = slurm_job()
    if not job or not command:
        raise UserError("Run this in a SLURM batch script, as `dtrain supervise -- srun ...`.")
    notes = Path(settings.notes).expanduser().absolute()
    if not notes.is_dir():
        raise UserError(f"--notes {notes}: no such folder. Name one that all the job's nodes share.")
    earlier = len(restarts.events_of(job, notes, "fault", "stopped"))

    with catch_signals() as told_to_stop:
        status, endings = _run(command, os.environ | {LOG_VARIABLE: str(notes / run_files.EVENTS)})
        # Requeueing has SLURM send SIGTERM to this script. The scontrol that starts next must not get it even in the
        # instant before it ignores it by itself.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        reports = restarts.events_of(job, notes, "fault", "stopped")[earlier:]
        stop = _stop_in(reports)
        if stop and not _has_only_waited(stop):
            _after_stop(job, stop)
        elif stop or status != 0:
            fields = scheduler.job_fields(job)
            fault = _fault(next((one for one in reports if one["event"] == "fault"), {}), endings)
            if stop or (not reports and _is_out_of_reach(notes)):
                fault = Fault("storage outage", "")
            if scheduler.is_cancelled(fields):
                _record(notes, "cancelled", job=job)
            elif scheduler.is_preempted(fields):  # however it has failed, since stopping may be what made it fail
                restarts.requeue_preempted(job)
            elif fault and told_to_stop.signal_number != signal.SIGTERM:
                restarts.requeue_after_fault(job, fields, fault, settings.fault_requeues, notes)
    return status


def _stop_in(reports: list[Event]) -> Stop | None:
    """A fault before it is one that torchrun has got over by restarting its ranks."""
    for report in reports:
        if report["event"] == "stopped":
            return Stop(*(report[name] for name in Stop._fields))
    return None


def _has_only_waited(stop: Stop) -> bool:
    """Whether the time ran out before a server gave the first batch. It may be back by the next start."""
    return stop.is_out_of_time and not stop.steps and stop.has_remote_data


def _after_stop(job: str, stop: Stop) -> None:
    """What `dtrain status` needs to know goes to the run's own log, which in a sweep is not the job's."""
    fields = scheduler.job_fields(job)
    try:
        is_requeued = restarts.requeue_after_stop(job, fields, stop)
    except UserError as error:
        _record(Path(stop.run), "job failed", job=job, error=str(error), restart=restarts.so_far())
        raise
    if not is_requeued and scheduler.is_cancelled(fields):
        _record(Path(stop.run), "cancelled", job=job)


def _record(folder: Path, kind: str, **facts: object) -> None:
    with suppress(OSError):
        run_files.record(folder, kind, **facts)


def _is_out_of_reach(notes: Path) -> bool:
    """Whether the file system of `notes` has failed. The ranks then had no way to say so."""
    try:
        event_log.append(notes / run_files.EVENTS, [])
    except OSError as error:
        return is_outage(error)
    return False


def _run(command: Sequence[str], env: dict[str, str]) -> tuple[int, list[_Ending]]:
    """Run `command`, passing its stderr on line by line. Returns its exit status, and the endings that it reported."""
    try:
        process = subprocess.Popen(command, stderr=subprocess.PIPE, env=env)
    except OSError as error:
        raise UserError(f"Cannot run {command[0]}: {error.strerror}.") from None
    endings = []
    with process:
        for line in process.stderr or ():
            with suppress(OSError):  # a full disk for the log is no reason to end the job
                sys.stderr.buffer.write(line)
                sys.stderr.flush()
            ending = _parse_ending(line.decode(errors="replace"))
            if ending:
                endings.append(ending)
    if process.returncode < 0:
        return 128 - process.returncode, endings  # as a shell reports death by a signal
    return process.returncode, endings


def _parse_ending(line: str) -> _Ending | None:
    by_srun = _SRUN_REPORT.search(line)
    if by_srun:
        return _Ending(by_srun["node"], by_srun["ending"])
    by_torchrun = _TORCHRUN_REPORT.search(line)
    if by_torchrun and int(by_torchrun["signal"]) in (*_FATAL_SIGNALS, *_WARNING_SIGNALS):
        return _Ending("", signal.strsignal(int(by_torchrun["signal"])) or "")
    return None


def _fault(failure: Event, endings: list[_Ending]) -> Fault | None:
    """The fault that ended the job, or None if it was something that would come again.

    `failure` is what the first rank to fail has recorded, or {}.
    """
    if failure.get("cause") == "error":
        return None
    if any(ending.text == "Out Of Memory" for ending in endings):  # the job needs a larger --mem
        return None
    if failure and failure["cause"] != "lost rank":
        return Fault(failure["cause"], failure["node"])
    # torchrun kills its ranks if they take too long after the warning, and abandons them if more signals follow it.
    if any(ending.is_by(_WARNING_SIGNALS) for ending in endings):
        return Fault("stop that was cut short", "")
    # Only the first ending is a cause. After it srun kills the other tasks.
    if endings and endings[0].is_by(_FATAL_SIGNALS):
        return Fault("lost rank", endings[0].node)
    return Fault("lost rank", "") if failure else None
