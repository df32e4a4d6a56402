"""The GPUs of a rank that srun started with a *binding*, which shows each task only some of the job's GPUs.

`--gpus-per-task`, `--ntasks-per-gpu`, `--tres-per-task`, `--gpu-bind` and `--tres-bind` all bind. That is harmless
where SLURM only sets CUDA_VISIBLE_DEVICES. But many clusters also put each task in a cgroup that denies it the other
GPUs' device files, and NCCL cannot then connect the ranks of a node.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from dtrain.errors import UserError

DEVICE_FOLDER = Path("/dev")


def sees_only_its_own(visible: int, env: Mapping[str, str]) -> bool:
    """Whether a binding has set aside all of this rank's `visible` GPUs for it alone."""
    if _binding_option(env) is None:
        return False
    return visible == 1 or (_asks_per_task(env) and visible < int(env.get("SLURM_GPUS_ON_NODE", 0)))


def check(visible: int, env: Mapping[str, str]) -> None:
    """Raise a `UserError` if srun's options leave this rank, which sees `visible` GPUs, without one that it can use."""
    job_gpus = int(env.get("SLURM_GPUS_ON_NODE", 0))
    if _explicit_binding(env) == "none" and "CUDA_VISIBLE_DEVICES" not in env and visible > job_gpus > 0:
        raise UserError(
            f"With --gpu-bind=none this rank sees {visible} GPUs, and cannot tell which {job_gpus} are the job's. "
            f"Give sbatch or srun --gpus-per-node={job_gpus} as their only option about GPUs."
        )
    option = _binding_option(env)
    tasks = _tasks_on_node(env)
    if option is None or tasks == 1:
        return

    cure = (
        f"Remove {option}, and give sbatch or srun --gpus-per-node={tasks} --ntasks-per-node={tasks} "
        "and no other option about GPUs."
    )
    too_few_gpus = 0 < job_gpus < tasks and not _asks_per_task(env)
    if too_few_gpus or re.match(r"single:(?!1$)", _explicit_binding(env)):
        raise UserError(f"{option} puts several ranks on one GPU, which NCCL refuses. {cure}")
    sees_the_others = visible >= max(tasks, job_gpus)
    if not sees_the_others and 0 < _gpus_in_reach() <= visible:
        raise UserError(
            f"{option} hides the other ranks' GPUs from this one, so NCCL cannot connect them. {cure} "
            "From SLURM 23.11, you can add --gres-flags=allow-task-sharing instead."
        )
    if visible < tasks and not sees_only_its_own(visible, env):
        raise UserError(f"{option} leaves it open which of its {visible} GPUs is this rank's own. {cure}")


def _binding_option(env: Mapping[str, str]) -> str | None:
    """The option that binds this rank to GPUs, or None if there is none."""
    if "LOCAL_RANK" in env:  # the task is torchrun, whose ranks all see that task's GPUs
        return None
    binding = _explicit_binding(env)
    if binding == "none":
        return None
    # sbatch passes its options on as variables. Of srun's own options, a task sees only the binding that they imply.
    if "gpu" in env.get("SLURM_TRES_PER_TASK", "") and "SLURM_GPUS_PER_TASK" not in env:
        return "--tres-per-task"
    if _asks_per_task(env):
        return "--gpus-per-task"
    if "SLURM_NTASKS_PER_GPU" in env:
        return "--ntasks-per-gpu"
    if "SLURM_GPU_BIND" not in env and "gpu" in env.get("SLURM_TRES_BIND", ""):
        return "--tres-bind"
    if binding.startswith("single:"):
        return "--gpu-bind or --ntasks-per-gpu"
    if binding:
        return "--gpu-bind"
    return None


def _explicit_binding(env: Mapping[str, str]) -> str:
    """The binding as `--gpu-bind` writes it, such as "single:1" or "none". It is empty if SLURM does not say."""
    for name in ("SLURMD_TRES_BIND", "SLURM_TRES_BIND"):
        found = re.search(r"gpu:(?:verbose,)?([^+]*)", env.get(name, ""))
        if found:
            return found[1]
    return env.get("SLURM_GPU_BIND", "").removeprefix("verbose,")


def _asks_per_task(env: Mapping[str, str]) -> bool:
    if "SLURM_GPUS_PER_TASK" in env or "gpu" in env.get("SLURM_TRES_PER_TASK", ""):
        return True
    return _explicit_binding(env).startswith("per_task:")


def _tasks_on_node(env: Mapping[str, str]) -> int:
    """SLURM writes "8(x2),4" for two nodes with 8 tasks each and a third with 4."""
    counts: list[int] = []
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", "")):
        counts += [int(tasks)] * int(nodes or 1)
    node = int(env.get("SLURM_NODEID", 0))
    return counts[node] if node < len(counts) else 1


def _gpus_in_reach() -> int:
    """How many GPUs this process may open, whatever CUDA_VISIBLE_DEVICES says."""
    return len([path for path in DEVICE_FOLDER.glob("nvidia[0-9]*") if os.access(path, os.R_OK | os.W_OK)])
