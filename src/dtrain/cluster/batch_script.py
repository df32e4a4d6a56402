"""From dtrain's SLURM settings to a submitit executor. Users' text stays text, or is refused."""

import re
import shutil
from pathlib import Path
from typing import Any

import submitit

from dtrain.config.slurm import SlurmConfig
from dtrain.config.values import flag
from dtrain.errors import UserError

_OURS = {"output", "error", "signal", "array", "open-mode", "time", "nodes", "ntasks", "ntasks-per-node", "wrap"}


class _Slurm(submitit.SlurmExecutor):
    @classmethod
    def affinity(cls) -> int:
        return 1  # so that --dry-run works without SLURM

    def script(self, runs: int) -> str:
        self.parameters |= {"map_count": runs} if runs > 1 else {}
        return self._make_submission_file_text(self._submitit_command_str, "")


def tasks_per_node(slurm: SlurmConfig) -> int:
    return slurm.tasks_per_node or slurm.gpus_per_node or 1


def warning_lead(minutes: int) -> int:
    """Seconds before the limit. SLURM may signal half a minute early, so a short job's lead is short."""
    return min(300, max(10, minutes * 60 // 10))


def check(slurm: SlurmConfig, logs: Path) -> None:
    if re.search(r"[%\\\x00-\x1f]", str(logs)):
        raise UserError(
            f"--out {str(logs.parent)!r}: SLURM cannot log to a path with %, \\ or a line break. Choose another."
        )
    for name, value in vars(slurm).items():
        for text in value if name == "sbatch" else [value]:
            if isinstance(text, str) and re.search(r"[\\\x00-\x1f]", text):
                raise UserError(f"{flag(name)} {text!r}: sbatch cannot take a backslash or a line break. Remove it.")
    _extra_options(slurm)
    if slurm.local and slurm.nodes > 1:
        raise UserError("--local runs on one node. Use --tasks-per-node instead of --nodes.")
    if not (slurm.local or slurm.dry_run or shutil.which("sbatch")):
        raise UserError("There is no sbatch here. Submit from a SLURM login node, or use --local or --dry-run.")


def _extra_options(slurm: SlurmConfig) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for option in slurm.sbatch:
        name, equals, value = option.removeprefix("--").partition("=")
        name = name.replace("_", "-")
        if not re.fullmatch("[a-z][a-z-]+", name) or name in _OURS:
            raise UserError(
                f"--sbatch {option}: give a long option as NAME or NAME=VALUE. dtrain itself sets "
                f"{', '.join(sorted(_OURS))}."
            )
        options[name] = value if equals else True
    return options


def slurm_executor(slurm: SlurmConfig, logs: Path, name: str) -> _Slurm:
    cpus, extra = slurm.cpus_per_task or (8 if slurm.gpus_per_node else 2), _extra_options(slurm)
    executor = _Slurm(logs)
    executor.update_parameters(
        job_name=slurm.job_name or name,
        nodes=slurm.nodes,
        ntasks_per_node=tasks_per_node(slurm),
        cpus_per_task=cpus,
        gpus_per_node=None
        if extra.keys() & {"gres", "gpus-per-task", "gpus-per-node"}
        else slurm.gpus_per_node or None,
        time=slurm.time,
        signal_delay_s=warning_lead(slurm.time),
        setup=list(slurm.setup) or None,
        stderr_to_stdout=True,
        srun_args=[f"--cpus-per-task={cpus}", "--kill-on-bad-exit=1"],  # srun no longer inherits the first
        additional_parameters=({} if "no-requeue" in extra else {"requeue": True}) | extra,
        **{name: getattr(slurm, name) for name in ("mem", "partition", "account", "qos", "constraint")},
    )
    return executor


def local_executor(slurm: SlurmConfig, logs: Path) -> submitit.LocalExecutor:
    executor = submitit.LocalExecutor(logs)
    executor.update_parameters(
        tasks_per_node=tasks_per_node(slurm),
        gpus_per_node=slurm.gpus_per_node,
        timeout_min=slurm.time,
        signal_delay_s=warning_lead(slurm.time),
        setup=list(slurm.setup),
        stderr_to_stdout=True,
    )
    return executor
