"""Keeping a new job from inheriting the job that `dtrain submit` runs in, such as an interactive shell's.

sbatch hands all of its environment to the new job. There srun would take the old job's variables for its own options,
such as a CPU binding that the new nodes cannot meet, and the ranks would look for each other at the old job's address.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_OF_A_JOB = ("SLURM_", "SLURMD_")
_OF_A_LAUNCH = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
# These describe the cluster or the user, and SLURM's commands may not work without them.
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_MPI_TYPE", "SLURM_EXPORT_ENV")


@contextmanager
def outside_any_job() -> Iterator[None]:
    """Within this block the environment lacks the variables of a surrounding job or launcher."""
    names = [name for name in _OF_A_LAUNCH if name in os.environ]
    if "SLURM_JOB_ID" in os.environ:
        names += [name for name in os.environ if name.startswith(_OF_A_JOB) and name not in _KEPT]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)
