"""What each start of a run records about itself: when and where it ran, and with which software.

`summary.json` lists these records under `starts`.
"""

import functools
import os
import platform
import shlex
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

import psutil
import torch

from dtrain.config import Config
from dtrain.config.redaction import redact
from dtrain.data.transforms import kernels
from dtrain.distributed.world import World
from dtrain.runtime.slurm_job import slurm_job

_LIBRARIES = ("dtrain", "torch", "torchvision", "numpy", "pillow", "simplejpeg", "timm", "transformers")
# The starts of the runs that this process has taken up, each with the launchers' counts of restarts at that time.
_met: set[tuple[str | None, ...]] = set()


def describe_start(world: World) -> dict[str, Any]:
    """Every rank must call this. It returns the record of this start.

    Only rank 0's has the git commit, and every host and launcher. The other ranks list just their own.
    """
    own = (socket.gethostname(), _device_name(world.device), _torchrun_id())
    hosts, devices, launchers = zip(*world.gather(own) or [own], strict=True)
    return {
        "id": world.broadcast(os.urandom(8).hex()),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": shlex.join(redact(word) for word in sys.orig_argv),
        "git_commit": _git_commit() if world.rank == 0 else None,
        "versions": world.broadcast(_versions()),
        "hosts": sorted(set(hosts)),
        "devices": world.broadcast(sorted(set(devices))),
        "world_size": world.size,
        "threads": world.broadcast(torch.get_num_threads()),
        "job": slurm_job() if "SLURM_JOB_ID" in os.environ else None,
        "launchers": sorted({launcher for launcher in launchers if launcher is not None}),
    }


def is_automatic_restart(start: Mapping[str, Any], earlier: Sequence[Mapping[str, Any]]) -> bool:
    """Whether torchrun or SLURM, and not the user, gave this command again. `--fresh` must not act twice.

    A rank may know only its own launcher, so the answer for the job is whether any rank says so.

    Args:
        start: What `describe_start` returned.
        earlier: The records of the run's earlier starts.
    """
    if any(_as_met(other) in _met for other in earlier):  # a script's second call is no restart of its first
        return False
    was_requeued = int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0
    for other in earlier:
        has_same_torchrun = not set(start["launchers"]).isdisjoint(other["launchers"])
        has_same_job = start["job"] == other["job"]
        if has_same_torchrun or (was_requeued and has_same_job):
            return True
    return False


def note_taken_up(starts: Sequence[Mapping[str, Any]]) -> None:
    """Remember that this process has taken up the run with these starts."""
    _met.update(map(_as_met, starts))


def _as_met(start: Mapping[str, Any]) -> tuple[str | None, ...]:
    counts = (os.environ.get(name) for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))
    return start.get("id", start.get("time")), *counts


def platform_of(start: Mapping[str, Any]) -> dict[str, Any]:
    """The hardware and the libraries. Where these are the same, the same code gives the same numbers."""
    return {name: start[name] for name in ("devices", "world_size", "threads", "versions")}


def numerics(start: Mapping[str, Any], config: Config, dtype: torch.dtype) -> dict[str, Any]:
    """What may change between the starts of a run, but shows in the last bits of its weights.

    Args:
        start: What `describe_start` returned, with the trainer's `micro_batch_size`.
        config: The run's settings.
        dtype: The precision of the forward pass.
    """
    return {
        "dtrain": start["versions"].get("dtrain"),
        "world_size": start["world_size"],
        "threads": start["threads"],
        "devices": start["devices"],
        "precision": str(dtype),
        "torch": start["versions"].get("torch"),
        "opencv": start["versions"].get("opencv"),
        "micro_batch_size": start.get("micro_batch_size"),  # as given, or as found for "auto"
        "compile": config.compile,
        "compile_mode": config.compile_mode,
        "bucket_mb": config.bucket_mb,
        "compress_gradients": config.compress_gradients,
    }


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({torch.backends.cpu.get_cpu_capability()})"  # the instruction set decides which kernels run


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "opencv": kernels.VERSION}  # several packages provide OpenCV
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions


def _torchrun_id() -> str | None:
    """A name for the torchrun process that started this rank, and that outlives a restart of its ranks."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    parent = psutil.Process(os.getppid())
    return f"{socket.gethostname()}:{parent.pid}:{parent.create_time():.0f}"  # with the time, since pids are reused


def _git_commit() -> str | None:
    """The working directory's commit, with "-dirty" if it has changes. None outside a repository, or without git."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]  # the hash, never a tag
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip() or None
