"""Asking SLURM about jobs, without `sacct`, which clusters without accounting lack."""

import re
import subprocess


def _ask(*command: str) -> str | None:
    try:
        answer = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return answer.stdout if answer.returncode == 0 else "" if "Invalid job id" in answer.stderr else None


def queue_states(jobs: list[str]) -> dict[str, str] | None:
    """The state of each of `jobs` that is still in the queue. None if SLURM does not answer."""
    listed = _ask("squeue", "--noheader", "--array", "--format=%i %T", f"--jobs={','.join(jobs)}") if jobs else ""
    return None if listed is None else dict(line.split()[:2] for line in listed.splitlines() if " " in line)


def job_fields(job: str) -> dict[str, str]:
    """The first line, the job's name, is left out: it is the user's text."""
    shown = (_ask("scontrol", "show", "job", job) or "").partition("\n")[2]
    return dict(reversed(re.findall(r"(\w+)=(\S*)", shown)))
