"""Run everything that needs a GPU, and write one Markdown report. `make test-gpu` calls it. It downloads nothing.

    python benchmarks/gpu.py [--report FILE] [--rehearse]

It uses every visible GPU. NCCL refuses two ranks on one GPU, so with a single GPU the checks that need several ranks
run as two ranks that share it, over gloo. NCCL is then tried with one rank.

`--rehearse` runs the same code on the CPU at toy size. That tests this script, and says nothing about any GPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import torch

from dtrain.runtime.resources import cores

ROOT = Path(__file__).resolve().parents[1]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
ON_SEVERAL_RANKS = [
    *("ddp", "fp32", "bf16", "fp16", "sync-bn", "compile", "cuda-graphs"),
    *("resume", "resume-attention", "micro-batch", "shard-optimizer"),
]
MOST_SECONDS = 900  # for one launch, so that a hang ends in a report too
LINES_SHOWN = 60  # of a failure's output


class Outcome(NamedTuple):
    check: str
    ranks: str
    verdict: str  # "passed", "FAILED" or "not checked"
    seconds: float | None
    finding: str
    speeds: tuple = ()  # rows of `measuring.compared`


def run_to_end(command, log):
    """Run a command with its output in the file `log`, and return whether it succeeded."""
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, cwd=ROOT) as process:
        try:
            process.wait(MOST_SECONDS)
        except subprocess.TimeoutExpired:
            process.terminate()  # torchrun passes it on to its ranks
    if process.returncode != 0:
        print(*log.read_text(errors="replace").splitlines()[-LINES_SHOWN:], f"The rest is in {log}", sep="\n")
    return process.returncode == 0


def run_checks(names, ranks, backend, work, logs):
    """Run checks of gpu_checks.py under torchrun. A failure ends the job, so the checks after it get a new one."""
    outcomes = []
    label = f"{ranks}, {backend}"
    while len(outcomes) < len(names):
        left = names[len(outcomes) :]
        print(f"Checking on {ranks} rank(s): {', '.join(left)}", flush=True)
        results = work / f"results-from-{left[0]}.jsonl"
        results.touch()
        log = logs / f"{left[0]}.log"
        script = [ROOT / "benchmarks" / "gpu_checks.py", backend, work, results, *left]
        succeeded = run_to_end([*TORCHRUN, f"--nproc-per-node={ranks}", *script], log)
        outcomes += [Outcome(ranks=label, **json.loads(line)) for line in results.read_text().splitlines()]
        if not succeeded:
            failed = names[len(outcomes)] if len(outcomes) < len(names) else "leaving the process group"
            outcomes.append(Outcome(failed, label, "FAILED", None, f"See {log.name}."))
    return outcomes


def run_marked_tests(work, logs):
    """Run the test suite's tests that are marked `gpu`."""
    print("Running the tests that are marked `gpu`", flush=True)
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "@pytest.mark.gpu" in path.read_text()]
    results, log = work / "tests.xml", logs / "tests.log"
    if not run_to_end([sys.executable, "-m", "pytest", "-m", "gpu", f"--junit-xml={results}", *files], log):
        return Outcome("tests", "1", "FAILED", None, f"See {log.name}.")
    totals = ElementTree.parse(results).find("testsuite").attrib
    skipped = int(totals["skipped"])
    passed = int(totals["tests"]) - skipped
    finding = f"Of the tests marked `gpu`, {passed} passed and {skipped} were skipped."
    return Outcome("tests", "1", "passed" if passed else "not checked", float(totals["time"]), finding)


def heading(gpus, seconds):
    versions = ", ".join(f"{name} {version(name)}" for name in ("dtrain", "torch", "timm"))
    when = f"Run on {date.today()} in {seconds:.0f} s, with {versions}."
    if not gpus:
        return [
            "# CPU rehearsal of `make test-gpu`",
            "",
            "**No GPU was used.** This is a CPU rehearsal at toy size, over gloo, and `--compile` built no kernels. "
            "It shows that the checks run. Its results and speeds say nothing about a GPU.",
            "",
            when,
        ]
    names = ", ".join(sorted({torch.cuda.get_device_name(index) for index in range(gpus)}))
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    lines = [
        f"# `make test-gpu` on {gpus} x {names}",
        "",
        f"{when} The machine has {cores()} CPU cores, CUDA {torch.version.cuda} and NCCL {nccl}.",
    ]
    if gpus == 1:
        lines += ["", "The checks on two ranks shared the one GPU over gloo. NCCL ran on one rank, and sent nothing."]
    return lines


def report(outcomes, gpus, seconds):
    lines = [*heading(gpus, seconds), "", "| check | ranks | result | seconds | finding |", "|---|---|---|--:|---|"]
    for outcome in outcomes:
        took = "" if outcome.seconds is None else f"{outcome.seconds:.0f}"
        lines.append(f"| {outcome.check} | {outcome.ranks} | {outcome.verdict} | {took} | {outcome.finding} |")
    speeds = [row for outcome in outcomes for row in outcome.speeds]
    if speeds:
        lines += ["", "## Speed, in images/s over all ranks", ""]
        lines += ["| work | beside | dtrain | peer | ratio (range) |", "|---|---|--:|--:|---|"]
    for row in speeds:
        ratio = f"{row['ratio']:.2f} ({row['low']:.2f} to {row['high']:.2f})"
        lines.append(f"| {row['work']} | {row['peer']} | {row['ours']:,.0f} | {row['theirs']:,.0f} | {ratio} |")
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--report", type=Path, default=Path("runs/test-gpu/report.md"), help="the logs go beside it")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, at toy size")
    arguments = parser.parse_args()
    if arguments.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        sys.exit("torch can use no GPU here. To try the checks on the CPU, run benchmarks/gpu.py --rehearse.")
    gpus = 0 if arguments.rehearse else torch.cuda.device_count()
    logs = arguments.report.absolute().parent
    logs.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # all ranks are on this machine

    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        os.environ["DTRAIN_CACHE"] = str(work / "cache")
        if gpus > 1:
            outcomes = run_checks(["all-reduce", *ON_SEVERAL_RANKS, "speed"], gpus, "nccl", work, logs)
        else:
            outcomes = run_checks(["all-reduce", "speed"], 1, "nccl" if gpus else "gloo", work, logs)
            outcomes += run_checks(ON_SEVERAL_RANKS, 2, "gloo", work, logs)
        outcomes.append(run_marked_tests(work, logs))

    text = report(outcomes, gpus, time.monotonic() - began)
    arguments.report.write_text(text)
    print(f"\n{text}\nThis report is in {arguments.report}")
    if any(outcome.verdict == "FAILED" for outcome in outcomes):
        sys.exit(1)


if __name__ == "__main__":
    main()
