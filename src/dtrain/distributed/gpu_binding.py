"""Which GPU a rank takes, also if srun started it with a *binding*, which shows each task only some of the job's.

`--gpus-per-task`, `--ntasks-per-gpu`, `--tres-per-task`, `--gpu-bind` and `--tres-bind` all bind. That is harmless
where SLURM only sets CUDA_VISIBLE_DEVICES. But many clusters also put each task in a cgroup that denies it the other
GPUs' device files, and NCCL cannot then connect the ranks of a node.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from dtrain.errors import UserError

DEVICE_FOLDER = Path("/dev")
_CURE = "Give sbatch or srun --gpus-per-node=N --ntasks-per-node=N, and no other option about GPUs."


def gpu_index(local_rank: int, visible: int, env: Mapping[str, str]) -> int:
    """Which of the `visible` GPUs a rank takes. Two ranks may not share one, because NCCL refuses that."""
    binding = _binding(env)
    if "none" in binding:
        if "CUDA_VISIBLE_DEVICES" not in env and visible > int(env.get("SLURM_GPUS_ON_NODE", visible)):
            raise UserError(f"With --gpu-bind=none this rank cannot tell its job's GPUs from other jobs'. {_CURE}")
    elif binding and local_rank > 0:  # a node's first rank takes its first GPU in any case, and may be its only one
        if visible == 1 and _gpus_in_reach() != 1:
            return 0
        if visible == 1 or visible < int(env.get("SLURM_GPUS_ON_NODE", 0)):
            raise UserError(f"srun hides the other ranks' GPUs from this one, so NCCL may not connect them. {_CURE}")
    if local_rank >= visible:
        raise UserError(
            f"This node has more ranks than its {visible} GPU(s). Launch with --nproc_per_node={visible} (or as many "
            "tasks per node), and set no CUDA_VISIBLE_DEVICES for each rank. Or give --device cpu."
        )
    return local_rank


def _binding(env: Mapping[str, str]) -> str:
    """What SLURM's variables say of this rank's binding to GPUs, such as "single:1" or "none". It may be empty."""
    if "LOCAL_RANK" in env:  # the task is torchrun, whose ranks all see that task's GPUs
        return ""
    of_gpus = [env.get(name, "") for name in ("SLURM_GPU_BIND", "SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU")]
    of_any_resource = [env.get(name, "") for name in ("SLURMD_TRES_BIND", "SLURM_TRES_BIND", "SLURM_TRES_PER_TASK")]
    return " ".join(of_gpus + [text for text in of_any_resource if "gpu" in text]).strip()


def _gpus_in_reach() -> int:
    """How many GPUs this process may open, whatever CUDA_VISIBLE_DEVICES says."""
    return len([path for path in DEVICE_FOLDER.glob("nvidia[0-9]*") if os.access(path, os.R_OK | os.W_OK)])
