"""Putting a stopped job back in SLURM's queue, when it was SLURM that stopped it.

A requeued job runs the same command again, and so continues from the checkpoint that the run saved as it stopped.
A job whose ranks hang or die is requeued from its batch script instead (`supervise.py`).
"""

import os
from contextlib import suppress

import torch.distributed as dist

from dtrain.cluster import scheduler
from dtrain.commands.train import Result, train
from dtrain.config import Config
from dtrain.distributed import rendezvous
from dtrain.distributed.world import place_from
from dtrain.engine.stopping import TIME_BUDGET
from dtrain.errors import UserError
from dtrain.runtime.logs import log
from dtrain.runtime.signals import last_action
from dtrain.runtime.slurm_job import slurm_job

_OUT_OF_TIME = ("SIGUSR1", "SIGUSR2", TIME_BUDGET)  # SLURM sends one of the signals as its warning


def train_and_requeue(config: Config) -> Result:
    """Every rank must call this. It trains, and with `--requeue` has rank 0 requeue a job that was cut short."""
    job = slurm_job()
    if not (config.requeue and job):
        return train(config)
    place = place_from(os.environ)

    def requeue_before_first_step() -> None:
        if place.rank == 0:
            _requeue_if_preempted(job, scheduler.job_fields(job))

    with last_action(requeue_before_first_step):
        result = train(config)
    if not result.stopped_by:
        return result
    try:
        if place.rank == 0:
            _requeue_unless_cancelled(job, result)
    finally:
        # The others wait for rank 0. torchrun exits with 1 after a signal, so the first node to leave would have srun
        # kill rank 0 while it still talks to SLURM.
        if place.size > 1:
            with suppress(dist.DistError):  # the store's host has left
                rendezvous.connect(place, when_connected=lambda store: None)
    return result


def _requeue_if_preempted(job: str, fields: dict[str, str]) -> bool:
    """Returns whether the job with these `job_fields` was preempted."""
    if not scheduler.is_preempted(fields):
        return False
    # A job that leaves within its grace time must ask for itself. A refusal is no error: SLURM may have been first.
    log.info(f"Requeueing job {job}.")
    scheduler.requeue(job)
    return True


def _requeue_unless_cancelled(job: str, result: Result) -> None:
    # Preemption, the time limit and `scancel` can all arrive as SIGTERM. Only SLURM knows which it was.
    fields = scheduler.job_fields(job)
    if _requeue_if_preempted(job, fields):
        return
    if result.stopped_by in _OUT_OF_TIME or fields.get("Reason") == "TimeLimit":
        if scheduler.is_cancelled(fields):  # between the warning and the end of the step
            return
        if not result.steps_now:  # the next start would end the same way, for ever
            raise UserError("The job ran out of time before its first step, so it is not requeued. Raise --time.")
        log.info(f"Requeueing job {job}.")
        refusal = scheduler.requeue(job)
        if refusal:
            raise UserError(f"SLURM refused to requeue job {job}: {refusal}. Submit it again to continue.")
