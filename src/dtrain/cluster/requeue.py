"""`--requeue`: the ranks' part in requeueing a job that was stopped before its run's end.

They only leave word for `dtrain supervise`. In a batch script without that, rank 0 applies the same rules itself, which
takes `scontrol` on its node, and a launcher that lets it live long enough.
"""

import os
from contextlib import suppress

import torch.distributed as dist

from dtrain.cluster import restarts, scheduler
from dtrain.commands.train import Result, train
from dtrain.config import Config
from dtrain.data.store.locations import is_remote
from dtrain.distributed import rendezvous
from dtrain.distributed.world import Place, place_from
from dtrain.engine.stopping import TIME_BUDGET
from dtrain.runtime.signals import last_action
from dtrain.runtime.slurm_job import Stop, is_supervised, record_stop, slurm_job

_OUT_OF_TIME = ("SIGUSR1", "SIGUSR2", TIME_BUDGET)  # SLURM sends one of the signals as its warning


def train_and_requeue(config: Config) -> Result:
    """Every rank must call this. It trains, and with `--requeue` has a job that SLURM cuts short requeued."""
    job = slurm_job()
    if not (config.requeue and job):
        return train(config)
    place = place_from(os.environ)
    if not is_supervised():
        return _train_unsupervised(config, job, place)
    result = train(config)
    if result.stopped_by and place.local_rank == 0:  # on each node, since the first to leave may end the others
        record_stop(_stop_of(config, result))
    return result


def _stop_of(config: Config, result: Result) -> Stop:
    return Stop(str(result.out.absolute()), result.stopped_by in _OUT_OF_TIME, result.steps_now, is_remote(config.data))


def _train_unsupervised(config: Config, job: str, place: Place) -> Result:
    def requeue_before_first_step() -> None:
        if place.rank == 0 and scheduler.is_preempted(scheduler.job_fields(job)):
            restarts.requeue_preempted(job)

    with last_action(requeue_before_first_step):
        result = train(config)
    if not result.stopped_by:
        return result
    try:
        if place.rank == 0:
            restarts.requeue_after_stop(job, scheduler.job_fields(job), _stop_of(config, result))
    finally:
        # The others wait for rank 0. torchrun exits with 1 after a signal, so the first node to leave would have srun
        # kill rank 0 while it still talks to SLURM.
        if place.size > 1:
            with suppress(dist.DistError):  # the store's host has left
                rendezvous.connect(place, when_connected=lambda store: None)
    return result
