"""Driving the SLURM that the `cluster` fixture starts."""

import os
import subprocess
import time
from pathlib import Path

from dtrain.cli import main
from dtrain.runs import run_files
from support.runs import tiny_flags, wait_until


def slurm(*words, **options):
    """Run one of SLURM's commands, and return its output."""
    assert "SLURM_CONF" in os.environ, "the test needs the cluster fixture"
    return subprocess.run(words, capture_output=True, text=True, check=True, **options).stdout


def submit(*words, **settings):
    """`dtrain submit` for the tiny run. `words` are submit's own flags, and `settings` the run's."""
    return main.run(["submit", *map(str, words), *tiny_flags(**settings)])


def job_of(run="run"):
    """The id of the job that was last submitted for a run."""
    return events_in(run, "submitted")[-1]["job"]


def events_in(folder, kind):
    """The events of one kind in a folder's event log."""
    return [event for event in run_files.read_events(Path(folder)) if event["event"] == kind]


def job_field(job, name):
    """One field of `scontrol show job`, such as "Restarts"."""
    return slurm("scontrol", "show", "job", job).partition(f" {name}=")[2].split()[0]


def logs(folder="."):
    """All that the jobs have written in or below `folder`."""
    return "\n".join(path.read_text() for path in sorted(Path(folder).rglob("*.out")))


def wait_for_the_end(job):
    """Wait until `job` has left the queue. A requeued job stays in it."""
    wait_for(lambda: job not in slurm("squeue", "-h", "--array", "-o%i").split())


def wait_for(condition):
    """`wait_until`, with the patience that a queue needs, and without taking the jobs' CPU time to ask."""
    wait_until(lambda: condition() or time.sleep(0.5), 900)


def in_an_interactive_shell(commands, folder):
    """Run the bash `commands` in `folder`, in the first of two tasks of `srun --pty`."""
    assert "SLURM_CONF" in os.environ, "the test needs the cluster fixture"
    script = Path(folder, "typed.sh")
    script.write_text(f'[ "$SLURM_PROCID" = 0 ] || exit 0\nexec >typed.out 2>&1\nset -e\n{commands}')
    keyboard, terminal = os.openpty()
    try:
        words = ["srun", "--nodes=1", "--ntasks=2", "--pty", "bash", script]
        done = subprocess.run(words, cwd=folder, stdin=terminal, stdout=terminal, stderr=terminal, timeout=400)
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert done.returncode == 0, logs(folder)
