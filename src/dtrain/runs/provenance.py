"""What each start of a run records about itself."""

import os
import platform
import shlex
import socket
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

import psutil
import torch

from dtrain.config import Config
from dtrain.config.redaction import redact
from dtrain.distributed.world import World

_LIBRARIES = ("dtrain", "torch", "torchvision", "numpy", "pillow", "simplejpeg", "timm")


def describe_start(world: World) -> dict[str, Any]:
    on_gpu = world.device.type == "cuda"
    device = torch.cuda.get_device_name(world.device) if on_gpu else f"CPU ({torch.backends.cpu.get_cpu_capability()})"
    hosts, devices, launchers = zip(*world.all_gather((socket.gethostname(), device, _launcher())), strict=True)
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": shlex.join(map(redact, sys.orig_argv)),
        "git_commit": _git_commit() if world.rank == 0 else None,
        "versions": versions,
        "hosts": sorted(set(hosts)),
        "devices": sorted(set(devices)),
        "world_size": world.size,
        "threads": torch.get_num_threads(),
        "job": slurm_job(),
        "launchers": sorted(set(filter(None, launchers))),
    }


def slurm_job() -> str | None:
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def _launcher() -> str | None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return f"{socket.gethostname()}:{os.getppid()}:{psutil.Process(os.getppid()).create_time():.0f}"
    return None


def is_automatic_restart(start: dict[str, Any], earlier: list[dict[str, Any]]) -> bool:
    """Whether torchrun or SLURM, and not the user, gave this command again. `--fresh` must not act twice."""
    requeued = int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0
    return any(
        set(start["launchers"]) & set(other["launchers"]) or (requeued and start["job"] == other["job"])
        for other in earlier
    )


def _git_commit() -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True, timeout=10).stdout.strip() or None
    return None


def numerics(start: dict[str, Any], config: Config, dtype: torch.dtype) -> dict[str, Any]:
    """What may change between starts, but changes the last bits of the weights."""
    settings = ("micro_batch_size", "compile", "bucket_mb", "compress_gradients")
    found = {name: start[name] for name in ("world_size", "threads", "devices")}
    found |= {"precision": str(dtype), "torch": start["versions"].get("torch")}
    return found | {name: getattr(config, name) for name in settings}
