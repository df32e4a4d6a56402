"""Putting a stopped job back in SLURM's queue, when it was SLURM that stopped it."""

import os
import subprocess

from dtrain.cluster.scheduler import job_fields
from dtrain.commands.train import Result, train
from dtrain.config import Config
from dtrain.distributed.rendezvous import place_from
from dtrain.engine.loop import TIME_BUDGET
from dtrain.errors import UserError
from dtrain.runs.provenance import slurm_job
from dtrain.runtime.logs import log


def train_and_requeue(config: Config) -> Result:
    result = train(config)
    job = slurm_job()  # as ARRAY_TASK: the bare id of an array's last task stands for the whole array
    if config.requeue and job and result.stopped_by and place_from(os.environ).rank == 0:
        fields = job_fields(job)
        preempted = fields.get("PreemptTime", "None") != "None"
        out_of_time = result.stopped_by in ("SIGUSR1", "SIGUSR2", TIME_BUDGET) or fields.get("Reason") == "TimeLimit"
        if out_of_time and not preempted and not result.steps_now:
            raise UserError("The job ran out of time before its first step, so it is not requeued. Raise --time.")
        # Anything else is somebody's scancel. A job that leaves within its grace time must ask for itself.
        if preempted or out_of_time:
            log.info(f"Requeueing job {job}.")
            answer = subprocess.run(["scontrol", "requeue", job], capture_output=True, text=True)
            if answer.returncode and not preempted:
                raise UserError(
                    f"SLURM refused to requeue job {job}: {answer.stderr.strip()}. Submit it again to continue."
                )
    return result
