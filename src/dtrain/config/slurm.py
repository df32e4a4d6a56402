"""The settings of `dtrain submit`. A site file holds the same keys."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dtrain.config import values
from dtrain.config.recipes import FORMAT, read_toml
from dtrain.config.values import checked, setting
from dtrain.errors import UserError


def minutes(value: Any) -> int:
    """SLURM's forms (MM, MM:SS, HH:MM:SS, D-HH, D-HH:MM, D-HH:MM:SS), or `90m`, `12h`, `2d`."""
    text = str(value).strip()
    if found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text):
        parts = [int(part) for part in found[2].split(":")]
        hours, mins, secs = [*parts, 0, 0][:3] if found[1] or len(parts) == 3 else [0, *parts, 0][:3]
        return (int(found[1] or 0) * 24 + hours) * 60 + mins + -(-secs // 60)
    if not re.search("[dhms]", text):
        raise ValueError(f"takes minutes, HH:MM:SS, D-HH:MM:SS or a time such as 12h, not {value!r}")
    return int(-(-values.seconds(text) // 60))


@dataclass(frozen=True, kw_only=True)
class SlurmConfig:
    """SLURM"""

    nodes: int = setting(1, "nodes", low=1)
    gpus_per_node: int = setting(0, "GPUs on each", low=0)
    tasks_per_node: int | None = setting(None, "ranks on each (one a GPU)", low=1)
    cpus_per_task: int | None = setting(None, "cores for each rank (8 with a GPU, otherwise 2)", low=1)
    mem: str | None = setting(None, "memory on each node, such as 200G", metavar="SIZE")
    partition: str | None = setting(None, "the partition")
    account: str | None = setting(None, "the account")
    qos: str | None = setting(None, "the quality of service")
    constraint: str | None = setting(None, "node features")
    time: int = setting(
        240, "the limit of each start, in minutes or as 12h or 1-00:00:00", low=1, parse=minutes, metavar="TIME"
    )
    job_name: str | None = setting(None, "the job's name (the run's)")
    setup: tuple[str, ...] = setting((), "shell lines to run first, such as 'module load cuda'", metavar="LINE")
    sbatch: tuple[str, ...] = setting((), "any other sbatch option", metavar="OPTION[=VALUE]")
    sweep: tuple[str, ...] = setting((), "a job array over every combination: lr=0.05,0.1 seed=0,1", metavar="KEY=A,B")
    dry_run: bool = setting(False, "print the batch script, and queue nothing")
    wait: bool = setting(False, "follow the log, and exit with the job's result")
    local: bool = setting(False, "run here, through submitit's local executor")


def read_site(file: str | None) -> dict[str, Any]:
    if not file:
        return {}
    table = read_toml(Path(file).expanduser())
    if table.pop("format", FORMAT) != FORMAT:
        raise UserError(f"{file} has a format that this dtrain does not read. Upgrade dtrain.")
    return checked(table, SlurmConfig, file)
