"""From dtrain's SLURM settings to a submitit executor, which writes the batch script and calls `sbatch`.

A setting ends up in an `#SBATCH` line of a shell script. So text that could break out of its line is refused.
"""

import os
import re
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import submitit
import torch

from dtrain.cluster import gpu_request
from dtrain.config.slurm import SlurmConfig
from dtrain.config.values import flag
from dtrain.distributed.launch import uses_gpu
from dtrain.errors import UserError

# sbatch's options that `--sbatch` may not set, because logs, requeueing and the ranks depend on them.
_RESERVED_OPTIONS = {
    "output", "error", "signal", "array", "open-mode", "time", "nodes", "ntasks", "ntasks-per-node", "wrap",
}  # fmt: skip
_BACKSLASH_OR_CONTROL = re.compile(r"[\\\x00-\x1f]")
# Rank 0 holds about three files for each rank, and SLURM passes on the login shell's limit, which is usually 1,024.
_RAISE_FILE_LIMIT = 'ulimit -Sn "$(ulimit -Hn)"'
USUAL_CORES = 8  # for each GPU


class ScriptedSlurmExecutor(submitit.SlurmExecutor):
    """submitit's executor, which can show its script without SLURM."""

    @classmethod
    def affinity(cls) -> int:
        """Above 0, submitit takes it that SLURM is there, and does not look for `srun`."""
        return 1

    def script(self, runs: int) -> str:
        """The batch script that would be submitted for `runs` runs. More than one makes a job array."""
        if runs > 1:
            self.parameters["map_count"] = runs
        return self._make_submission_file_text(self._submitit_command_str, "")


def tasks_per_node(slurm: SlurmConfig) -> int:
    """The number of ranks on each node. SLURM calls them tasks, and by default there is one for each GPU."""
    return slurm.tasks_per_node or slurm.gpus_per_node or 1


def cpus_per_task(slurm: SlurmConfig) -> int:
    """The number of cores for each rank. `cores.py` chooses that of a job with GPUs, once it has seen the run."""
    default = USUAL_CORES if slurm.gpus_per_node else 2
    return slurm.cpus_per_task or default


def has_gpus(slurm: SlurmConfig) -> bool:
    """Whether the job asks for GPUs, by dtrain's flag or by one of sbatch's options."""
    return bool(slurm.gpus_per_node) or gpu_request.asks_for_gpus(sbatch_options(slurm))


def warning_lead(minutes: int) -> int:
    """How many seconds before a time limit of `minutes` the job is told to save and stop.

    It is a tenth of the limit, between 10 s and 5 minutes. A short job's lead must be short, because SLURM may send
    the signal half a minute earlier still.
    """
    a_tenth = minutes * 60 // 10
    return min(300, max(10, a_tenth))


def check(slurm: SlurmConfig, logs: Path) -> None:
    """Raise a `UserError` if a job with these settings, logging to the folder `logs`, cannot be submitted here."""
    if "%" in str(logs) or _BACKSLASH_OR_CONTROL.search(str(logs)):  # SLURM would expand %j and the like
        raise UserError(
            f"--out {str(logs.parent)!r}: SLURM cannot log to a path with %, \\ or a line break. Choose another."
        )
    # The lines of `--setup` are shell commands, and meant to be. The words of `--srun` are quoted.
    texts = [(name, value) for name, value in vars(slurm).items() if isinstance(value, str)]
    texts += [("sbatch", option) for option in slurm.sbatch]
    for name, text in texts:
        if _BACKSLASH_OR_CONTROL.search(text):
            raise UserError(f"{flag(name)} {text!r}: sbatch cannot take a backslash or a line break. Remove it.")
    sbatch_options(slurm)
    if slurm.doctor and slurm.sweep:
        raise UserError("--doctor checks the cluster in one job, and trains nothing. Remove --sweep.")
    if slurm.local and slurm.nodes > 1:
        raise UserError("--local runs on one node. Use --tasks-per-node instead of --nodes.")
    if not (slurm.local or slurm.dry_run or shutil.which("sbatch")):
        raise UserError("There is no sbatch here. Submit from a SLURM login node, or use --local or --dry-run.")


def sbatch_options(slurm: SlurmConfig) -> dict[str, Any]:
    """`--sbatch exclusive gres=gpu:2` as submitit takes it: `{"exclusive": True, "gres": "gpu:2"}`."""
    options: dict[str, Any] = {}
    for option in slurm.sbatch:
        name, equals, value = option.removeprefix("--").partition("=")
        name = name.replace("_", "-")
        if not re.fullmatch("[a-z][a-z-]+", name) or name in _RESERVED_OPTIONS:
            raise UserError(
                f"--sbatch {option}: give a long option as NAME or NAME=VALUE. dtrain itself sets "
                f"{', '.join(sorted(_RESERVED_OPTIONS))}."
            )
        options[name] = value if equals else True
    return gpu_request.without_binding(options, tasks_per_node(slurm))


def slurm_executor(slurm: SlurmConfig, logs: Path, name: str) -> ScriptedSlurmExecutor:
    """An executor that queues jobs on SLURM.

    Args:
        slurm: The job's resources.
        logs: The folder for the batch script and the jobs' output.
        name: The job's name, unless `--job-name` gives one.
    """
    options = sbatch_options(slurm)
    if "no-requeue" not in options:
        options.setdefault("requeue", True)
    gpus_per_node = slurm.gpus_per_node or None
    if gpu_request.asks_for_gpus(options):
        gpus_per_node = None
    cpus = cpus_per_task(slurm)
    setup = [_RAISE_FILE_LIMIT, *slurm.setup]
    if "no-requeue" not in options and not slurm.doctor:
        setup += _supervising(slurm.fault_requeues, notes=logs.parent)

    executor = ScriptedSlurmExecutor(logs)
    executor.update_parameters(
        job_name=slurm.job_name or name,
        nodes=slurm.nodes,
        ntasks_per_node=tasks_per_node(slurm),
        cpus_per_task=cpus,
        gpus_per_node=gpus_per_node,
        mem=slurm.mem,
        partition=slurm.partition,
        account=slurm.account,
        qos=slurm.qos,
        constraint=slurm.constraint,
        time=slurm.time,
        signal_delay_s=warning_lead(slurm.time),
        setup=setup,
        stderr_to_stdout=True,
        # From SLURM 22.05, srun does not inherit --cpus-per-task from sbatch.
        srun_args=[f"--cpus-per-task={cpus}", "--kill-on-bad-exit=1", *slurm.srun],
        additional_parameters=options,
    )
    return executor


def _supervising(fault_requeues: int, notes: Path) -> list[str]:
    """The lines that put the script's srun under `dtrain supervise`. submitit writes that srun, so they redefine it."""
    # A queued job may start after dtrain has been upgraded, so this command line is a stored format.
    supervise = [sys.executable, "-m", "dtrain", "supervise", "--fault-requeues", str(fault_requeues)]
    supervise += ["--notes", str(notes), "--", "srun"]
    # SLURM answers a requeue with SIGTERM. If that ended the shell, the faulty node would not be excluded.
    outlive_sigterm = '[ -n "$(trap -p TERM)" ] || trap : TERM'
    return [outlive_sigterm, f'function srun {{ {shlex.join(supervise)} "$@"; }}']


def on_this_machine(slurm: SlurmConfig, device: str) -> SlurmConfig:
    """The settings of a `--local` job. Unless they say otherwise, it has a rank for each GPU that it can see."""
    if not slurm.gpus_per_node:
        return replace(slurm, gpus_per_node=torch.cuda.device_count() if uses_gpu(device) else 0)
    if slurm.gpus_per_node > len(_local_gpus(slurm)):
        raise UserError(
            f"--gpus-per-node {slurm.gpus_per_node}: CUDA_VISIBLE_DEVICES names {len(_local_gpus(slurm))} GPU(s). "
            "Ask for fewer, or name more."
        )
    return slurm


def _local_gpus(slurm: SlurmConfig) -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return [str(number) for number in range(slurm.gpus_per_node or torch.cuda.device_count())]
    return listed.split(",") if listed else []


def local_executor(slurm: SlurmConfig, logs: Path) -> submitit.LocalExecutor:
    """An executor for `--local`, which starts the job's tasks as processes on this machine."""
    gpus = _local_gpus(slurm)
    executor = submitit.LocalExecutor(logs)
    executor.update_parameters(
        tasks_per_node=tasks_per_node(slurm),
        gpus_per_node=slurm.gpus_per_node or len(gpus),
        timeout_min=slurm.time,
        signal_delay_s=warning_lead(slurm.time),
        setup=list(slurm.setup),
        stderr_to_stdout=True,
    )
    # submitit writes CUDA_VISIBLE_DEVICES anew from these. `update_parameters` would refuse a GPU's UUID.
    executor.parameters["visible_gpus"] = gpus
    return executor
