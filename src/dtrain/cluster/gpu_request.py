"""Asking SLURM for a job's GPUs so that every rank can reach all those on its node.

NCCL needs that to connect a node's ranks. The options that hand out GPUs task by task prevent it on many clusters,
as `distributed/gpu_binding.py` explains.
"""

import re
from typing import Any

from dtrain.errors import UserError


def asks_for_gpus(options: dict[str, Any]) -> bool:
    """Whether the sbatch `options`, by name, ask for GPUs in the cluster's own way."""
    if "gpus-per-node" in options or "gpus-per-task" in options:
        return True
    # These also ask for other things, such as a scratch disk.
    return any("gpu" in str(options.get(name, "")) for name in ("gres", "tres-per-task"))


def without_binding(options: dict[str, Any], tasks_per_node: int) -> dict[str, Any]:
    """The sbatch `options` with `gpus-per-task` turned into as many GPUs for the node. Other bindings are refused.

    Example:
        >>> without_binding({"gpus-per-task": "a100:1"}, tasks_per_node=8)
        {'gpus-per-node': 'a100:8'}
    """
    cure = "Remove it and give --gpus-per-node N: each rank then takes a GPU of its own."
    if "ntasks-per-gpu" in options:
        raise UserError(f"--sbatch ntasks-per-gpu: sbatch refuses it beside a number of tasks for each node. {cure}")
    if tasks_per_node == 1 or "allow-task-sharing" in str(options.get("gres-flags", "")):
        return options

    for name in ("gpu-bind", "tres-bind", "tres-per-task"):
        value = str(options.get(name, ""))
        is_about_gpus = "gpu" in value or (name == "gpu-bind" and value != "")
        if is_about_gpus and not value.endswith("none"):
            raise UserError(
                f"--sbatch {name}={value} hides the other ranks' GPUs from each rank, and NCCL may then fail to "
                f"connect them. {cure} From SLURM 23.11, you can add --sbatch gres-flags=allow-task-sharing instead."
            )

    if "gpus-per-task" not in options:
        return options
    unbound = dict(options)
    per_task = re.fullmatch(r"(?P<kind>[^,]+:)?(?P<count>\d{1,4})", str(unbound.pop("gpus-per-task")))
    if not per_task:
        raise UserError(f"--sbatch gpus-per-task={options['gpus-per-task']}: write it as N or TYPE:N.")
    if "gpus-per-node" not in options and "gpu" not in str(options.get("gres", "")):
        unbound["gpus-per-node"] = f"{per_task['kind'] or ''}{int(per_task['count']) * tasks_per_node}"
    return unbound
