"""What the loader costs the thread that launches a step. Run nothing else meanwhile.

    python benchmarks/host.py [--baseline OTHER/src] [--photos FOLDER] [--only batches stalls decoding]

A sleep stands in for the device, so no GPU is needed, and neither the transfer to one nor the launch of the kernels
that normalise a batch is counted. Each figure is taken in a fresh process, through `dtrain.Loader`,
so `--baseline` can put any other version's source beside this one.

    batches    the time of a batch with 16 worker processes, on the step's thread and on the rank's other threads
    stalls     the share of the time spent waiting for data, when one read in 2,000 takes 200 ms
    decoding   the CPU time of an image in all processes, for the JPEGs in --photos
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from measuring import interleaved

import dtrain

WORKERS = 16
WARM_UP_STEPS = 40  # by then the loader reads as far ahead as it ever will
SLOW_READ_SECONDS, READS_FOR_A_SLOW_ONE = 0.2, 2000


class Blanks:
    """Images that cost next to nothing, so that 16 workers keep up on a few cores."""

    def __init__(self, side, has_slow_reads=False):
        self.image = np.zeros((side, side, 3), np.uint8)
        self.has_slow_reads = has_slow_reads

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        if self.has_slow_reads and index % READS_FOR_A_SLOW_ONE == READS_FOR_A_SLOW_ONE - 1:
            time.sleep(SLOW_READ_SECONDS)
        return self.image, index % 10


def open_loader(data, batch_size, **settings):
    options = {"worker_type": "processes", "cache": "none", "dtype": torch.uint8, "device": "cpu"}
    return closing(dtrain.Loader(data, batch_size, **options, **settings))


def time_steps(data, batch_size, step_seconds, steps):
    """Fetch a batch and sleep, `steps` times. Return the mean seconds of a step, by what they were spent on."""
    plain = {"image_size": len(data.image), "augment": "none", "flip": False, "crop_pct": 1, "num_classes": 10}
    with open_loader(data, batch_size, workers=WORKERS, **plain) as loader:
        batches = iter(loader)
        for _ in range(WARM_UP_STEPS):
            next(batches)
            time.sleep(step_seconds)
        wait_until_idle()

        fetching_cpu = waiting = 0.0
        began, others_began = time.perf_counter(), time.process_time() - time.thread_time()
        for _ in range(steps):
            asked, asked_cpu = time.perf_counter(), time.thread_time()
            next(batches)
            fetching_cpu += time.thread_time() - asked_cpu
            waiting += time.perf_counter() - asked
            time.sleep(step_seconds)
        totals = {
            "fetching_cpu": fetching_cpu,
            "waiting": waiting,
            "other_threads_cpu": time.process_time() - time.thread_time() - others_began,
            "whole": time.perf_counter() - began,
        }
    return {name: seconds / steps for name, seconds in totals.items()}


def family_cpu_seconds():
    """The CPU time of this process and its workers."""
    workers = [worker.cpu_times() for worker in psutil.Process().children()]
    return time.process_time() + sum(times.user + times.system for times in workers)


def wait_until_idle():
    """Wait until the workers have done all that they were asked to read ahead."""
    while True:
        before = family_cpu_seconds()
        time.sleep(0.5)
        if family_cpu_seconds() - before < 0.02:
            return


def measure_batches(_arguments):
    rows = {}
    for batch_size, side, step_seconds in [(256, 224, 0.1), (32, 224, 0.02), (256, 8, 0.1)]:
        seconds = time_steps(Blanks(side), batch_size, step_seconds, steps=60)
        name = f"batch of {batch_size} at {side} px"
        rows[f"{name}: CPU time of the step's thread (ms)"] = 1000 * seconds["fetching_cpu"]
        rows[f"{name}: time until it has the batch (ms)"] = 1000 * seconds["waiting"]
        # At 8 px there is nothing to copy, and a copy releases the GIL. So that row bounds their time with the GIL.
        rows[f"{name}: CPU time of the rank's other threads (ms)"] = 1000 * seconds["other_threads_cpu"]
    return rows


def measure_stalls(_arguments):
    rows = {}
    for batch_size, step_seconds, steps in [(32, 0.02, 500), (256, 0.08, 100)]:
        for has_slow_reads, reads in [(False, "no slow reads"), (True, "slow reads")]:
            seconds = time_steps(Blanks(224, has_slow_reads), batch_size, step_seconds, steps)
            name = f"batch of {batch_size}, steps of {1000 * step_seconds:.0f} ms, {reads}: waiting for data (%)"
            rows[name] = 100 * seconds["waiting"] / seconds["whole"]
    return rows


def measure_decoding(arguments):
    batch_size, steps = 64, 60
    with open_loader(arguments.photos, batch_size, workers=2, image_size=224) as loader:
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for _ in range(WARM_UP_STEPS):
            next(batches)
        wait_until_idle()  # at both ends, so that exactly `steps` batches are rendered in between
        before = family_cpu_seconds()
        for _ in range(steps):
            next(batches)
        wait_until_idle()
        seconds = family_cpu_seconds() - before
    return {"JPEGs to 224 px on 2 workers: CPU time of an image (ms)": 1000 * seconds / (steps * batch_size)}


PARTS = {"batches": measure_batches, "stalls": measure_stalls, "decoding": measure_decoding}


def in_fresh_process(part, source, arguments):
    """Measure one part with the dtrain in the folder `source`. Return its rows."""
    command = [sys.executable, str(Path(__file__).resolve()), "--measure", part]
    if arguments.photos:
        command += ["--photos", str(arguments.photos.resolve())]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PYTHONPATH": str(source.resolve()), "DTRAIN_CACHE": f"{folder}/cache"}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode != 0:
            sys.exit(f"Measuring {part} in {source} failed:\n{done.stdout}{done.stderr}")
        return json.loads(Path(folder, "rows.json").read_text())


def print_rows(results):
    """`results` has each source tree's rows in each round. A cell is the median, and the range if there is one."""
    cells = defaultdict(list)
    for rounds in results.values():
        for name in rounds[0]:
            values = [rows[name] for rows in rounds]
            cell = f"{statistics.median(values):.2f}"
            if len(values) > 1:
                cell += f" ({min(values):.2f} to {max(values):.2f})"
            cells[name].append(cell)
    for name, row in cells.items():
        print(f"| {name} | {' | '.join(row)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", type=Path, help="the folder that holds another version's dtrain package")
    parser.add_argument("--photos", type=Path, help="CLASS/*.JPEG; without it, decoding is left out")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", choices=PARTS, help=argparse.SUPPRESS)  # in the fresh process
    arguments = parser.parse_args()
    if arguments.measure:
        Path("rows.json").write_text(json.dumps(PARTS[arguments.measure](arguments)))
        return

    sources = {"dtrain": Path(__file__).resolve().parents[1] / "src"}
    if arguments.baseline:
        if not (arguments.baseline / "dtrain").is_dir():  # or the installed one would be measured in its place
            parser.error(f"--baseline {arguments.baseline} holds no dtrain package. Give a checkout's src folder.")
        sources["baseline"] = arguments.baseline
    print(f"| | {' | '.join(sources)} |\n|---|{'--:|' * len(sources)}")
    for part in arguments.only:
        if part == "decoding" and not arguments.photos:
            continue
        contenders = {name: partial(in_fresh_process, part, source, arguments) for name, source in sources.items()}
        print_rows(interleaved(contenders, arguments.rounds))


if __name__ == "__main__":
    main()
