"""Asking SLURM about jobs. It uses `squeue` and `scontrol`, because clusters without accounting lack `sacct`."""

import re
import subprocess

_TIMEOUT_SECONDS = 30


def queue_states(jobs: list[str]) -> dict[str, str] | None:
    """The state of each of `jobs` that is still in the queue, such as `{"812": "PENDING"}`.

    Returns None if SLURM does not answer, which says nothing about the jobs.
    """
    if not jobs:
        return {}
    listing = _ask("squeue", "--noheader", "--array", "--format=%i %T", f"--jobs={','.join(jobs)}")
    if listing is None:
        return None
    states = {}
    for line in listing.splitlines():
        words = line.split()
        if len(words) >= 2:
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


def _ask(*command: str) -> str | None:
    """The command's output, or None if it is missing, fails or takes too long."""
    try:
        answer = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    if answer.returncode == 0:
        return answer.stdout
    if "Invalid job id" in answer.stderr:  # an answer too: SLURM forgets a job some minutes after it ends
        return ""
    return None
