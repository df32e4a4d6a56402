"""The cores, memory and files that this process may use.

A SLURM job or a container gets only part of its node, and `os.cpu_count()` does not know. The part is set by the
affinity mask (which cores the process may run on) and by Linux's control groups, or cgroups (how much CPU time and
memory it may take). cgroups come in two versions with different files, and both are read.
"""

import ctypes
import errno
import math
import os
import resource
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

import psutil

from dtrain.errors import UserError

_CGROUP_V2 = ""  # version 2 has one hierarchy for all controllers, and it has no name
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_ENOUGH_OPEN_FILES = 65_536


def allowed_cores() -> frozenset[int]:
    """The numbers of the cores in this process's affinity mask. On macOS, which has none, all cores."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def cores(sharing: int = 1, on_node: int = 1) -> int:
    """The number of cores that one rank can keep busy, at least 1.

    Args:
        sharing: How many ranks have the same affinity mask as this one, itself included.
        on_node: How many ranks run on this node. They share the cgroup's CPU quota.
    """
    limits = [len(allowed_cores()) / sharing]
    limits += [quota / on_node for quota in _cpu_quotas()]
    return max(1, math.floor(min(limits)))


def total_memory() -> int:
    """The bytes of the node's memory, or its cgroup's limit if that is less."""
    limits = [*_read_cgroups(_CGROUP_V2, "memory.max"), *_read_cgroups("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def free_memory() -> int:
    """The bytes that this process can still allocate before the node or its cgroup runs out."""
    own = psutil.Process().memory_info().rss
    free = psutil.virtual_memory().available
    for controller, limit_file in ((_CGROUP_V2, "memory.max"), ("memory", "memory.limit_in_bytes")):
        limits, statistics = _read_cgroups(controller, limit_file), _read_cgroups(controller, "memory.stat")
        for limit, statistic in zip_longest(limits, statistics, fillvalue=""):
            if limit.isdigit():  # "max" means no limit
                free = min(free, int(limit) - max(own, _held_bytes(statistic)))
    return free


def _held_bytes(statistics: str) -> int:
    """What all the processes of a cgroup hold, by its `memory.stat`. Cached files give way, so they do not count."""
    counters = dict(line.split() for line in statistics.splitlines())
    names = ("total_rss", "total_shmem") if "total_rss" in counters else ("anon", "shmem")  # versions 1 and 2
    return sum(int(counters.get(name, 0)) for name in names)


def _cpu_quotas() -> list[float]:
    """Each quota that applies, in cores. A cgroup may use `quota` microseconds of CPU time in every `period`."""
    pairs = [tuple(text.split()) for text in _read_cgroups(_CGROUP_V2, "cpu.max")]
    pairs += zip(_read_cgroups("cpu", "cpu.cfs_quota_us"), _read_cgroups("cpu", "cpu.cfs_period_us"), strict=False)
    return [int(quota) / int(period) for quota, period in pairs if quota.isdigit()]  # "max" and -1 mean no limit


def _read_cgroups(controller: str, name: str) -> list[str]:
    """The text of the file `name` in this process's cgroup and in each cgroup above it, whose limits apply too."""
    membership = Path("/proc/self/cgroup")
    if not membership.exists():
        return []
    texts = []
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controller not in controllers.split(","):
            continue
        for folder in (Path(group), *Path(group).parents):
            file = Path("/sys/fs/cgroup", controller, *folder.parts[1:], name)
            if os.access(file, os.R_OK):
                texts.append(file.read_text().strip())
    return texts


def allow_more_open_files() -> None:
    """Raise the soft limit on open files, as far as the hard one allows.

    It is usually 1,024, and rank 0 holds about three connections for each rank of the job.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _ENOUGH_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH_OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower limit than the one that it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def need_open_files(more: int) -> None:
    """Raise a `UserError` unless this process may open so many `more` files. gloo would abort it, were it to try."""
    most, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= most < psutil.Process().num_fds() + more:
        raise UserError(_too_many_open_files())


def _too_many_open_files() -> str:
    most, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return (
        f"Too many open files: a process may have {most:,} (ulimit -n), and needs up to 4 for each of the job's ranks, "
        "and a few for each of its --workers. Raise that limit, which above `ulimit -Hn` takes an administrator."
    )


def limit_reached(error: BaseException | None) -> str | None:
    """The cause and its cure, if `error` or an error behind it comes from a limit on files. Otherwise None."""
    if error is None:
        return None
    text = str(error).lower()  # gloo and torch give only the system's words, not its number
    if os.strerror(errno.ENFILE).lower() in text:
        return "The system has too many open files. End other programs, or have fs.file-max raised."
    if os.strerror(errno.EMFILE).lower() in text:
        return _too_many_open_files()
    if os.strerror(errno.EFBIG).lower() in text:
        most, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        if most != resource.RLIM_INFINITY:
            return f"A file is too large: each may have {most:,} bytes (ulimit -f). Raise that limit."
    return limit_reached(error.__cause__ or error.__context__)


_reused_bytes = 0


def reuse_freed_memory(up_to: int = 2**31 - 1) -> None:
    """Have glibc keep up to `up_to` bytes of freed memory for reuse. A later call can only raise the amount.

    By default glibc hands large blocks back to the kernel at once, so every image and activation pays for its page
    faults anew. The change holds for the whole process and cannot be undone. It is therefore only for processes
    that are dtrain's own: the command, and a loader's workers.
    """
    global _reused_bytes
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)  # other C libraries lack it
    if mallopt is None or up_to <= _reused_bytes:
        return
    _reused_bytes = up_to
    mallopt(_M_TRIM_THRESHOLD, up_to)
    mallopt(_M_MMAP_THRESHOLD, up_to // 2)


def release_freed_memory() -> None:
    """Have glibc hand back the pages of freed blocks, also of those that lie between blocks in use."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # other C libraries lack it
    if malloc_trim is not None:
        malloc_trim(0)
