"""Talking to SLURM. It uses `squeue`, `sinfo` and `scontrol`, because clusters without accounting lack `sacct`."""

import os
import re
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from dtrain.runtime.signals import ignoring_signals

_TIMEOUT_SECONDS = 30
# sinfo's states of a node that can take a job, now or once it is free. `~`, `#` and `%` are stages of power saving.
_WORKING = re.compile(r"(idle|mixed|allocated|completing|planned)[-+~#%]?")
_ENDED = ("COMPLETED", "FAILED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY")
_CONFIG_FILES = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")


class Node(NamedTuple):
    """What a node has to offer."""

    cpus: int
    memory: int  # in megabytes
    gres: str  # such as "gpu:a100:8"
    features: frozenset[str]

    @property
    def gpus(self) -> int:
        return sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:,]+:)?(\d+)(?=$|[,(])", self.gres)))


def is_configured() -> bool:
    """Whether this machine is known to belong to a cluster. Elsewhere SLURM's commands search the network for one."""
    return "SLURM_CONF" in os.environ or any(map(os.path.exists, _CONFIG_FILES))


def queue_states(jobs: list[str]) -> dict[str, str] | None:
    """The state of each of `jobs` that is still in the queue, such as `{"812": "PENDING"}`.

    A job that has ended is left out, unless it is `CANCELLED`: SLURM remembers that for some minutes. Returns None if
    SLURM does not answer, which says nothing about the jobs.
    """
    if not jobs:
        return {}
    listing = _ask("squeue", "--noheader", "--array", "--states=all", "--format=%i %T", f"--jobs={','.join(jobs)}")
    if listing is None:
        return None
    states = {}
    for line in listing.splitlines():
        words = line.split()
        if len(words) >= 2 and words[1] not in _ENDED:
            states[words[0]] = words[1]
    return states


def job_fields(job: str) -> dict[str, str]:
    """What `scontrol show job` says, such as `{"Reason": "TimeLimit", ...}`. Empty if SLURM does not answer."""
    shown = _ask("scontrol", "show", "job", job) or ""
    # The user's text could look like a field. So the first line, which holds the job's name, is left out, and a
    # field's first value counts, since paths and comments come last.
    _, _, after_name = shown.partition("\n")
    fields: dict[str, str] = {}
    for name, value in re.findall(r"(\w+)=(\S*)", after_name):
        fields.setdefault(name, value)
    return fields


def is_cancelled(fields: dict[str, str]) -> bool:
    """Whether `scancel` has ended the job with these `job_fields`, whose processes may still be running."""
    return fields.get("JobState") in ("CANCELLED", "COMPLETING") and fields.get("Reason") != "TimeLimit"


def is_preempted(fields: dict[str, str]) -> bool:
    """Whether SLURM has chosen the job with these `job_fields` for preemption. It may still be in its grace time."""
    return fields.get("PreemptTime", "None") != "None"


def node_names(node_list: str | None) -> list[str]:
    """The names in one of `job_fields`' node lists: "gpu[07-08]" gives gpu07 and gpu08."""
    if not node_list or node_list == "(null)":
        return []
    return (_ask("scontrol", "show", "hostnames", node_list) or "").split()


def working_nodes(partition: str | None) -> dict[str, Node]:
    """The nodes in service, by name, of `partition` or else of the whole cluster. Empty if SLURM does not answer."""
    only = [f"--partition={partition}"] if partition else []
    listing = _ask("sinfo", "--noheader", "--Node", *only, "--format=%N|%T|%c|%m|%G|%f")
    nodes = {}
    for line in (listing or "").splitlines():
        name, state, cpus, memory, gres, features = line.split("|", 5)
        if _WORKING.fullmatch(state):
            without_sockets = re.sub(r"\(S:[^)]*\)", "", gres)
            nodes[name] = Node(int(cpus), int(memory), without_sockets, frozenset(features.split(",")))
    return nodes


def requeue(job: str) -> str | None:
    """Put a running job back in the queue, which ends it. Returns SLURM's reason if it refuses."""
    return _tell("requeue", job)


def exclude(job: str, nodes: list[str]) -> str | None:
    """Keep a pending job off `nodes`, in place of those that it avoided. Returns SLURM's reason if it refuses."""
    return _tell("update", f"JobId={job}", f"ExcNodeList={','.join(nodes)}")


def _tell(*words: str) -> str | None:
    """There is no time-out, because the job has nothing better to do than to wait for a busy controller."""
    try:
        answer = _run(["scontrol", *words], timeout=None)
    except OSError as error:
        return f"cannot run scontrol ({error.strerror})"
    if answer.returncode == 0:
        return None
    return answer.stderr.strip() or f"scontrol ended with status {answer.returncode}"


def _ask(*command: str) -> str | None:
    """The command's output, or None if it is missing, fails or takes too long."""
    try:
        answer = _run(command, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    if answer.returncode == 0:
        return answer.stdout
    if "Invalid job id" in answer.stderr:  # an answer too: SLURM forgets a job some minutes after it ends
        return ""
    return None


def _run(command: Sequence[str], timeout: float | None) -> subprocess.CompletedProcess[str]:
    """Run a command that ignores stop signals: a job needs SLURM while it stops, and a requeue brings a SIGTERM."""
    return subprocess.run(ignoring_signals(command), capture_output=True, text=True, errors="replace", timeout=timeout)
