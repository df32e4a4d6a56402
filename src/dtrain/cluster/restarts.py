"""The rules by which a job that has ended early is put back in SLURM's queue.

A requeued job runs the same command again, and so continues from its run's last checkpoint.

    preempted                       always
    out of time                     if it has taken a step
    a fault that may pass           up to `--fault-requeues` times, and away from the faulty node if that is known
    an error, or `scancel`          never

Throughout, `fields` is what `scheduler.job_fields` says of the job. Nothing here imports torch.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dtrain.cluster import scheduler
from dtrain.cluster.exclusion import excluded_nodes
from dtrain.errors import UserError
from dtrain.runs import run_files
from dtrain.runtime.event_log import Event
from dtrain.runtime.slurm_job import Stop


class Fault(NamedTuple):
    cause: str  # such as "hang" or "hardware fault"
    node: str  # empty if it is not known, or no node is to blame


def so_far() -> int:
    """How often this job has been requeued, for any reason."""
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def events_of(job: str, folder: Path, *kinds: str) -> list[Event]:
    """The events of these `kinds` that `job` has left in the log in `folder`, which several jobs may share."""
    return [event for event in run_files.read_events(folder) if event["event"] in kinds and event.get("job") == job]


def requeue_preempted(job: str) -> None:
    """SLURM forgets a job that leaves within its grace time, unless that asks for itself."""
    _say(f"Requeueing job {job}, which was preempted.")
    scheduler.requeue(job)  # a refusal is no error: SLURM may have been first


def requeue_after_stop(job: str, fields: dict[str, str], stop: Stop) -> bool:
    """Requeue a job whose run has been saved, if it was preempted or is out of time. Returns whether it was."""
    # Preemption, the time limit and `scancel` can all arrive as SIGTERM. Only SLURM knows which it was.
    if scheduler.is_preempted(fields):
        requeue_preempted(job)
        return True
    if scheduler.is_cancelled(fields) or not (stop.is_out_of_time or fields.get("Reason") == "TimeLimit"):
        return False
    if not stop.steps:  # the next start would end the same way, for ever
        raise UserError("The job ran out of time before its first step, so it is not requeued. Raise --time.")
    _say(f"Requeueing job {job}, which is out of time.")
    refusal = scheduler.requeue(job)
    if refusal:
        raise UserError(f"Job {job} could not be requeued: {refusal}. Submit it again to continue.")
    return True


def requeue_after_fault(job: str, fields: dict[str, str], fault: Fault, fault_requeues: int, notes: Path) -> None:
    """Requeue the job, unless it has used up its `fault_requeues`. They are counted in the log in `notes`."""
    if not fields:
        _say(f"SLURM does not answer, so job {job} is not requeued. Submit it again to continue.")
        return
    if fields.get("JobState") != "RUNNING":  # `scontrol requeue` would bring back even a cancelled job
        return

    what = f"a {fault.cause} on {fault.node}" if fault.node else f"a {fault.cause}"
    used = len(events_of(job, notes, "requeued"))
    try:
        if used < fault_requeues:
            run_files.record(notes, "requeued", job=job, cause=fault.cause, node=fault.node)
    except OSError:  # SLURM's own count includes preemptions and time limits, but uncounted the job would never end
        used = so_far()
    if used >= fault_requeues:
        _say(f"Job {job} ends after {what}, with no requeue left (--fault-requeues {fault_requeues}).")
        return

    to_exclude = excluded_nodes(fields, fault.node) if fault.node else None
    _say(f"Requeueing job {job} after {what} ({used + 1} of {fault_requeues}).")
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
