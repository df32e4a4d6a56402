"""Putting a stopped job back in SLURM's queue, when it was SLURM that stopped it.

A requeued job runs the same command again, and so continues from the checkpoint that the run saved as it stopped.
"""

import os
import subprocess

from dtrain.cluster.scheduler import job_fields
from dtrain.commands.train import Result, train
from dtrain.config import Config
from dtrain.distributed.rendezvous import place_from
from dtrain.engine.stopping import TIME_BUDGET
from dtrain.errors import UserError
from dtrain.runtime.logs import log
from dtrain.runtime.slurm_job import slurm_job

_OUT_OF_TIME = ("SIGUSR1", "SIGUSR2", TIME_BUDGET)  # SLURM sends one of the signals as its warning


def train_and_requeue(config: Config) -> Result:
    """Every rank must call this. It trains, and with `--requeue` has rank 0 requeue a job that was cut short."""
    result = train(config)
    job = slurm_job()  # ARRAY_TASK in a sweep, because the bare id of an array's last task stands for the whole array
    if config.requeue and job and result.stopped_by and place_from(os.environ).rank == 0:
        _requeue_unless_cancelled(job, result)
    return result


def _requeue_unless_cancelled(job: str, result: Result) -> None:
    # Preemption, the time limit and `scancel` can all arrive as SIGTERM. Only SLURM knows which it was.
    fields = job_fields(job)
    if fields.get("PreemptTime", "None") != "None":
        # A job that leaves within its grace time must ask for itself. A refusal is no error: SLURM may have been first.
        _requeue(job)
    elif result.stopped_by in _OUT_OF_TIME or fields.get("Reason") == "TimeLimit":
        if not result.steps_now:  # the next start would end the same way, for ever
            raise UserError("The job ran out of time before its first step, so it is not requeued. Raise --time.")
        answer = _requeue(job)
        if answer.returncode != 0:
            raise UserError(
                f"SLURM refused to requeue job {job}: {answer.stderr.strip()}. Submit it again to continue."
            )


def _requeue(job: str) -> subprocess.CompletedProcess[str]:
    log.info(f"Requeueing job {job}.")
    return subprocess.run(["scontrol", "requeue", job], capture_output=True, text=True)
