"""`dtrain supervise -- srun ...`: run a job's srun, and requeue the job if a rank hangs or is lost.

It runs in the batch script, which outlives the ranks. Once srun has failed, two things tell why: the event that the
first rank to fail has recorded (`runtime/slurm_job.py`), and srun's own reports of how each task ended. A hang or a
lost rank is worth another start, and so is a step that still waited for a busy server at the time limit. An error in
the config or the code would come again. But a job that is being preempted is requeued however it fails, since stopping
may be what made it fail.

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

from dtrain.cluster import scheduler
from dtrain.cluster.exclusion import excluded_nodes
from dtrain.config.slurm import SuperviseConfig
from dtrain.errors import UserError
from dtrain.runs import run_files
from dtrain.runtime.event_log import Event
from dtrain.runtime.signals import catch_signals
from dtrain.runtime.slurm_job import LOG_VARIABLE, slurm_job

# For example "srun: error: gpu07: task 12: Killed", or "srun: error: gpu08: tasks 16-23: Exited with exit code 1".
_SRUN_REPORT = re.compile(r"srun: error: (?P<node>\S+): tasks? [\d,-]+: (?P<ending>.+)")
_TORCHRUN_REPORT = re.compile(r"failed \(exitcode: -(?P<signal>\d+)\) local_rank")
# A process that ends by one of these was given no chance to say why. The signals that ask it to stop are not here.
_FATAL_SIGNALS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL)


class _Ending(NamedTuple):
    """How a task or one of torchrun's ranks ended."""

    node: str  # empty if the report does not say
    text: str  # such as "Killed" or "Exited with exit code 1"


class _Fault(NamedTuple):
    cause: str  # "hang", "lost rank" or "busy server"
    node: str  # empty if it is not known


def supervise(command: Sequence[str], settings: SuperviseConfig) -> int:
    """Run `command` and return its exit status, after requeueing the job if a fault that may pass ended it.

    Args:
        command: srun and its arguments.
        settings: How often to requeue, and the folder whose event log takes the job's faults and requeues.
    """
    job = slurm_job()
    if not job or not command:
        raise UserError("Run this in a SLURM batch script, as `dtrain supervise -- srun ...`.")
    notes = Path(settings.notes).expanduser().absolute()
    if not notes.is_dir():
        raise UserError(f"--notes {notes}: no such folder. Name one that all the job's nodes share.")
    earlier_faults = len(_events(notes, job, "fault"))

    with catch_signals() as told_to_stop:
        status, endings = _run(command, os.environ | {LOG_VARIABLE: str(notes / run_files.EVENTS)})
        failure, *_ = _events(notes, job, "fault")[earlier_faults:] or [{}]
        fault = _fault(failure, endings)
        if status != 0 and (fault or failure):
            # Requeueing has SLURM send SIGTERM to this script. The scontrol that starts next must not get it even
            # in the instant before it ignores it by itself.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            fields = scheduler.job_fields(job)
            if fields.get("JobState") == "RUNNING" and scheduler.is_preempted(fields):
                # The ranks never got to ask, and SLURM forgets a job that ends within its grace time.
                _say(f"Requeueing job {job}, which was preempted and failed while it stopped.")
                scheduler.requeue(job)  # a refusal is no error: SLURM may have been first
            elif fault and told_to_stop.signal_number != signal.SIGTERM:
                _requeue(job, fields, fault, settings.fault_requeues, notes)
    return status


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
    if by_torchrun and int(by_torchrun["signal"]) in _FATAL_SIGNALS:
        return _Ending("", signal.strsignal(int(by_torchrun["signal"])) or "")
    return None


def _events(folder: Path, job: str, kind: str) -> list[Event]:
    """Several jobs may share a log."""
    return [event for event in run_files.read_events(folder) if (event["event"], event.get("job")) == (kind, job)]


def _fault(failure: Event, endings: list[_Ending]) -> _Fault | None:
    """The fault that ended the job, or None if it was something that would come again.

    `failure` is what the first rank to fail has recorded, or {}.
    """
    if failure.get("cause") == "error":
        return None
    if any(ending.text == "Out Of Memory" for ending in endings):  # the job needs a larger --mem
        return None
    if failure.get("cause") in ("hang", "busy server"):
        return _Fault(failure["cause"], failure["node"])
    # Only the first ending is a cause. After it srun kills the other tasks.
    fatal_texts = tuple(signal.strsignal(number) or "" for number in _FATAL_SIGNALS)
    if endings and endings[0].text.startswith(fatal_texts):
        return _Fault("lost rank", endings[0].node)
    if failure.get("cause") == "lost rank":
        return _Fault("lost rank", "")
    return None


def _requeue(job: str, fields: dict[str, str], fault: _Fault, fault_requeues: int, notes: Path) -> None:
    """Requeue the job, unless it has been cancelled or has used up its requeues."""
    if not fields:
        _say(f"SLURM does not answer, so job {job} is not requeued. Submit it again to continue.")
        return
    if fields.get("JobState") != "RUNNING":  # `scontrol requeue` would bring back even a cancelled job
        return

    # Not SLURM's own count of restarts, which includes preemptions and time limits.
    earlier = _events(notes, job, "requeued")
    what = f"a {fault.cause} on {fault.node}" if fault.node else f"a {fault.cause}"
    if len(earlier) >= fault_requeues:
        _say(f"Job {job} ends after {what}, with no requeue left (--fault-requeues {fault_requeues}).")
        return
    try:
        run_files.record(notes, "requeued", job=job, cause=fault.cause, node=fault.node)
    except OSError as error:  # uncounted, the job could come back for ever
        _say(f"Job {job} is not requeued after {what}, because {notes} cannot be written to: {error.strerror}.")
        return

    to_exclude = excluded_nodes(fields, fault.node) if fault.node else None
    _say(f"Requeueing job {job} after {what} ({len(earlier) + 1} of {fault_requeues}).")
    if fault.node and not to_exclude:
        _say(f"It may run on {fault.node} again, because no other node is sure to suit it.")
    refusal = scheduler.requeue(job)
    if refusal:
        _say(f"SLURM refused to requeue job {job}: {refusal}. Submit it again to continue.")
    elif to_exclude:
        refusal = scheduler.exclude(job, to_exclude)  # SLURM takes this only for a job that is pending
        _say(f"SLURM refused to exclude {fault.node}: {refusal}." if refusal else f"It will avoid {fault.node}.")
        if not refusal:
            with suppress(OSError):
                run_files.record(notes, "excluded", job=job, node=fault.node)


def _say(text: str) -> None:
    with suppress(OSError):
        print(f"dtrain: {text}", file=sys.stderr, flush=True)
