"""The settings of `dtrain submit`, which say what to ask SLURM for.

A *site file* is a TOML file with the same keys. It holds what every job on one cluster needs, such as the
partition and the account.
"""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from dtrain.config import values
from dtrain.config.recipes import FORMAT, read_toml
from dtrain.config.values import checked, setting
from dtrain.errors import UserError

# A time as sbatch takes it: days and a dash if there are any, then up to three numbers. `90`, `1:30:00`, `2-12`.
_SLURM_TIME = re.compile(r"(?:(?P<days>\d+)-)?(?P<clock>\d+(?::\d+){0,2})")

FAULT_REQUEUES = 3


def minutes(value: Any) -> int:
    """A time limit in minutes, rounded up as SLURM rounds it.

    It takes SLURM's forms (MM, MM:SS, HH:MM:SS, D-HH, D-HH:MM and D-HH:MM:SS), or a time such as `90m` or `12h`.
    """
    text = str(value).strip()
    slurm_time = _SLURM_TIME.fullmatch(text)
    if slurm_time:
        return math.ceil(Fraction(_seconds_in(slurm_time), 60))
    if not any(unit in text for unit in "dhms"):
        raise ValueError(f"takes minutes, HH:MM:SS, D-HH:MM:SS or a time such as 12h, not {value!r}")
    return math.ceil(values.seconds(text) / 60)


def _seconds_in(slurm_time: re.Match[str]) -> int:
    numbers = [int(number) for number in slurm_time["clock"].split(":")]
    starts_with_hours = slurm_time["days"] is not None or len(numbers) == 3
    units = (3600, 60, 1) if starts_with_hours else (60, 1)
    clock_seconds = sum(number * unit for number, unit in zip(numbers, units, strict=False))
    return int(slurm_time["days"] or 0) * 86400 + clock_seconds


@dataclass(frozen=True, kw_only=True)
class SlurmConfig:
    """SLURM"""  # the heading of these flags in --help

    nodes: int = setting(1, "the number of nodes", low=1)
    gpus_per_node: int = setting(0, "the GPUs on each node", low=0)
    tasks_per_node: int | None = setting(None, "the ranks on each node (one for each GPU)", low=1)
    cpus_per_task: int | None = setting(
        None, "the cores for each rank (with a GPU, what the run needs and the nodes have; otherwise 2)", low=1
    )
    mem: str | None = setting(None, "the memory on each node, such as 200G", metavar="SIZE")
    partition: str | None = setting(None, "the partition to queue in")
    account: str | None = setting(None, "the account to charge")
    qos: str | None = setting(None, "the quality of service")
    constraint: str | None = setting(None, "the features that the nodes must have")
    time: int = setting(
        240, "the time limit of each start, in minutes or as 12h or 1-00:00:00", low=1, parse=minutes, metavar="TIME"
    )
    job_name: str | None = setting(None, "the job's name (the run's name)")
    setup: tuple[str, ...] = setting((), "shell lines to run first, such as 'module load cuda'", metavar="LINE")
    sbatch: tuple[str, ...] = setting((), "any other sbatch option", metavar="OPTION[=VALUE]")
    srun: tuple[str, ...] = setting(
        (), "an argument for srun, as in --srun=--container-image=IMAGE; it may be repeated", metavar="ARG"
    )
    sweep: tuple[str, ...] = setting(
        (), "queue a run for every combination, as in lr=0.05,0.1 seed=0,1", metavar="KEY=A,B"
    )
    fault_requeues: int = setting(
        FAULT_REQUEUES, "how often to requeue the job after a fault, such as a hang or a broken GPU", low=0
    )
    doctor: bool = setting(False, "check the job's devices and network with `dtrain doctor`, and do not train")
    dry_run: bool = setting(False, "describe the run, print its batch script, and queue nothing")
    wait: bool = setting(False, "follow the log, and exit with the job's result")
    local: bool = setting(False, "run on this machine, through submitit's local executor")


@dataclass(frozen=True, kw_only=True)
class SuperviseConfig:
    """Requeueing"""  # the heading of `dtrain supervise`'s flags in --help

    fault_requeues: int = setting(
        FAULT_REQUEUES, "how often to requeue the job after a fault, such as a hang or a broken GPU", low=0
    )
    notes: str = setting(".", "a folder that the nodes share, where the ranks say why they ended", metavar="DIR")


@dataclass(frozen=True, kw_only=True)
class LocalSweepConfig:
    """Sharing the machine"""  # the heading of `dtrain sweep`'s own flags in --help

    parallel: int = setting(1, "how many runs train at a time, each on its share of the GPUs and cores", low=1)
    ranks_per_run: int = setting(1, "the ranks of each run, and so its GPUs", low=1, high=1024)


def read_site(file: str | None) -> dict[str, Any]:
    """The checked settings in a site file, as keywords for `SlurmConfig`, or {} if no file is named."""
    if not file:
        return {}
    table = read_toml(Path(file).expanduser())
    if table.pop("format", FORMAT) != FORMAT:
        raise UserError(f"{file} has a format that this dtrain does not read. Upgrade dtrain.")
    return checked(table, SlurmConfig, file)
