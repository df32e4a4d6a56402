"""The cores and memory that this process really has: the job's, not the node's; and sparing them."""

import ctypes
import gc
import math
import os
import sys
from pathlib import Path

import psutil


def allowed_cores() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def _cgroup_values(controller: str, name: str) -> list[list[str]]:
    """The words of the file `name` in this process's control group and each of its parents."""
    own = Path("/proc/self/cgroup")
    found = []
    for line in own.read_text().splitlines() if own.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            folder = Path(group)
            files = [Path("/sys/fs/cgroup", controller, *up.parts[1:], name) for up in (folder, *folder.parents)]
            found += [file.read_text().split() for file in files if os.access(file, os.R_OK)]
    return found


def cores(sharing: int = 1, on_node: int = 1) -> int:
    """Cores for one of `sharing` ranks with this affinity mask, of `on_node` under this CPU quota."""
    version_1 = zip(*(_cgroup_values("cpu", f"cpu.cfs_{part}_us") for part in ("quota", "period")), strict=False)
    quotas = _cgroup_values("", "cpu.max") + [quota + period for quota, period in version_1]
    limits = [int(quota) / int(period) / on_node for quota, period in quotas if quota.isdigit()]
    return max(1, math.floor(min([len(allowed_cores()) / sharing, *limits])))


def free_memory() -> int:
    limits = _cgroup_values("", "memory.max") + _cgroup_values("memory", "memory.limit_in_bytes")
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available] + [int(n) - used for (n,) in limits if n.isdigit()])


def import_torch_quickly() -> None:
    """The collector would walk torch's modules again and again as they load, and once more at exit."""
    if "torch" not in sys.modules:
        gc.disable()
        import torchvision  # noqa: F401

        gc.freeze()
        gc.enable()


_reused_bytes = 0


def reuse_freed_memory(up_to: int = 2**31 - 1) -> None:
    """glibc hands large blocks back at once, so that each image and activation would be faulted in anew."""
    global _reused_bytes
    if up_to > _reused_bytes and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        _reused_bytes = up_to
        mallopt(-1, up_to)  # M_TRIM_THRESHOLD
        mallopt(-3, up_to // 2)  # M_MMAP_THRESHOLD
