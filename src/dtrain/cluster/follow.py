"""`dtrain submit --wait`: copy the jobs' logs to stdout until they have all ended."""

import sys
import time
from pathlib import Path

import submitit

from dtrain.cluster import scheduler, status
from dtrain.runtime.logs import log


def follow(jobs: dict[Path, submitit.Job[None]], logs: Path, local: bool) -> int:
    """`jobs` holds each run's job by the run's folder. Returns 0 if every run has finished, and otherwise 1."""
    show_logs([job.job_id for job in jobs.values()], logs, local)
    rows = status.describe(list(jobs))
    for row in rows:
        reason = f": {row['error']}" if row["error"] else ""
        log.info(f"Job {row['job']}: {row['state']}{reason}")
    return 0 if all(row["state"] == "finished" for row in rows) else 1


def show_logs(job_ids: list[str], logs: Path, local: bool) -> None:
    """Copy what the jobs write in the folder `logs` to stdout, and return when the last of them has ended."""
    bytes_shown: dict[Path, int] = {}
    is_going = True
    while is_going:
        time.sleep(1)
        is_going = _any_is_going(job_ids, local)  # asked first, so that the last lines are not missed
        for path in sorted(path for job_id in job_ids for path in logs.glob(f"{job_id}_*_log.out")):
            with path.open("rb") as file:
                file.seek(bytes_shown.get(path, 0))
                sys.stdout.buffer.write(file.read())
                bytes_shown[path] = file.tell()
        sys.stdout.flush()


def _any_is_going(job_ids: list[str], local: bool) -> bool:
    if local:  # a local job's id is its process's
        return any(status.is_alive(int(job_id)) for job_id in job_ids)
    states = scheduler.queue_states(job_ids)
    return states is None or any(state != "CANCELLED" for state in states.values())  # None is no answer
