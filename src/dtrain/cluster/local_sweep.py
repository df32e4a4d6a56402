"""`dtrain sweep`: train the runs of a sweep on this machine, a set number at a time.

The sweep keeps no state of its own. Each run's folder says how far that run has got, so the same command continues.
"""

import os
import signal
import subprocess
import sys
import time
import traceback
from collections import deque
from pathlib import Path
from typing import NamedTuple

from dtrain.cluster.planning import check_folder, plan_runs
from dtrain.cluster.slots import Slot, divide_machine
from dtrain.cluster.sweep import print_results
from dtrain.commands.train import train
from dtrain.config import Config
from dtrain.config.slurm import LocalSweepConfig
from dtrain.distributed.world import place_from
from dtrain.errors import UserError, abbreviate
from dtrain.runs import run_files
from dtrain.runtime.console import outliving_console
from dtrain.runtime.logs import configure_logging, log
from dtrain.runtime.signals import StopFlag, catch_signals

_POLL_SECONDS = 0.2
_ERROR_PREFIX = "dtrain: error: "


class _Job(NamedTuple):
    """One run of the sweep."""

    folder: Path
    config: Config
    words: list[str]  # the same settings as flags

    @property
    def console_file(self) -> Path:
        """What the run prints goes here. Unlike its own `log.txt`, it also has the errors of a run that never began."""
        return self.folder.parent / "logs" / f"{self.folder.name}.txt"


def run_sweep(configs: dict[str, Config], words: dict[str, list[str]], sharing: LocalSweepConfig) -> int:
    """Train every run that is not finished. One that fails does not stop the others.

    Args:
        configs: Each run's settings, by the name of its folder.
        words: The same settings as flags, for a run in a process of its own.
        sharing: How many runs train at a time, and on how many ranks.

    Returns:
        0 if every run has finished, and otherwise 1.
    """
    configure_logging(0, "stdout")
    if place_from(os.environ).size > 1:
        raise UserError("dtrain sweep starts the ranks itself. Run it without torchrun or srun, with --ranks-per-run.")
    if any(config.requeue for config in configs.values()):
        raise UserError("--requeue: a sweep on one machine is not requeued. Use `dtrain submit --sweep`.")
    slots = divide_machine(min(sharing.parallel, len(configs)), sharing.ranks_per_run, list(configs.values()))
    root, jobs = _plan(configs, words, sharing.ranks_per_run)

    with outliving_console(), catch_signals() as stop:
        if len(slots) == 1 and sharing.ranks_per_run == 1:
            finished = _train_in_this_process(jobs, stop)
        else:
            finished = _train_in_processes(jobs, slots, sharing.ranks_per_run, stop)

    if finished and not stop.signal_number:
        print_results(root)
    unfinished = [job.folder.name for job in jobs if job.folder not in finished]
    if unfinished:
        command = "The same command without --fresh" if jobs[0].config.fresh else "The same command"
        log.info(f"Not finished: {abbreviate(unfinished)}. {command} continues the sweep.")
        return 1
    return 0


def _plan(configs: dict[str, Config], words: dict[str, list[str]], ranks: int) -> tuple[Path, list[_Job]]:
    """Check every run before the first one trains. Returns the sweep's folder, and its runs.

    The finished ones are among them. Only a start reads the images, and so can tell that they are still the same.
    """
    log.info(f"Checking {len(configs)} run(s).")
    root, runs = plan_runs(configs, ranks, on_meta=False)  # this process may train them, with the same user's code
    jobs = []
    for name, run in runs.items():
        check_folder(run)
        out = str(run.folder)
        jobs.append(_Job(run.folder, configs[name].overridden(out=out), [*words[name], f"--out={out}"]))
    left = sum(not run.is_finished for run in runs.values())
    log.info(f"The sweep is in {root}, with {left} of {len(runs)} run(s) left to train.")
    return root, jobs


def _train_in_this_process(jobs: list[_Job], stop: StopFlag) -> set[Path]:
    """One after another, which spares each run the import of torch. Returns the folders of those that finished."""
    finished = set()
    for number, job in enumerate(jobs, 1):
        if stop.signal_number:
            break
        log.info(f"\nRun {number} of {len(jobs)}: {job.folder.name}")
        try:
            if train(job.config).status == "finished":
                finished.add(job.folder)
        except UserError as error:
            log.warning(f"{job.folder.name} failed: {error}")
        except Exception:
            log.warning(f"{job.folder.name} failed:\n{traceback.format_exc()}")
    return finished


def _train_in_processes(jobs: list[_Job], slots: list[Slot], ranks: int, stop: StopFlag) -> set[Path]:
    """Each slot takes the next run as soon as it is free. Returns the folders of the runs that finished."""
    waiting, free = deque(jobs), deque(slots)
    running: dict[subprocess.Popen[bytes], tuple[_Job, Slot]] = {}
    finished = set()
    try:
        while (waiting or running) and not stop.signal_number:
            while waiting and free:
                job, slot = waiting.popleft(), free.popleft()
                running[_start(job, slot, ranks)] = job, slot
            time.sleep(_POLL_SECONDS)
            for process in [process for process in running if process.poll() is not None]:
                job, slot = running.pop(process)
                free.append(slot)
                if _report_end(job, process.returncode):
                    finished.add(job.folder)
    finally:  # after a signal or an error here, each run saves a checkpoint and leaves
        for process in running:
            process.send_signal(signal.SIGTERM)
        for process in running:
            process.wait()
    return finished


def _start(job: _Job, slot: Slot, ranks: int) -> subprocess.Popen[bytes]:
    torchrun = ["-m", "dtrain.cluster.torchrun", "--standalone", "--local-addr=127.0.0.1", f"--nproc_per_node={ranks}"]
    command = [sys.executable, *(torchrun if ranks > 1 else []), "-m", "dtrain", *job.words]
    try:
        job.console_file.parent.mkdir(parents=True, exist_ok=True)
        console = job.console_file.open("wb")
    except OSError as error:
        raise UserError(f"Cannot write {job.console_file}: {error.strerror}. Choose another --out.") from None
    with console:
        # In a session of its own, the run does not get the terminal's Ctrl-C as well as the sweep's signal. It would
        # take the two for a second Ctrl-C, and leave without saving.
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=console,
            stderr=subprocess.STDOUT,
            env=slot.environment(),
            start_new_session=True,
        )
    slot.confine(process.pid)
    log.info(f"Started {job.folder.name} on {slot}")
    return process


def _report_end(job: _Job, exit_status: int) -> bool:
    """Say how the run ended, and return whether it is finished."""
    if exit_status == 0:
        status = run_files.read_summary(job.folder).get("status", "interrupted")
        log.info(f"{status.capitalize()} {job.folder.name}")
        return bool(status == "finished")
    lines = job.console_file.read_text(errors="replace").splitlines()
    errors = [line.removeprefix(_ERROR_PREFIX) for line in lines if line.startswith(_ERROR_PREFIX)]
    reason = errors[0] if errors else f"Its exit status is {exit_status}."
    log.warning(f"{job.folder.name} failed. {reason} See {job.console_file}")
    return False
