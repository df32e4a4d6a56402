"""The accuracy and the CPU time of `--recipe cifar10-quick`, beside the recipe of another version of dtrain.

    git worktree add ../other COMMIT
    python benchmarks/time_to_accuracy.py DATA --other ../other/src

DATA holds CIFAR-10 as {train,test}/CLASS/*.jpg. A time is that of the whole command and its workers, from empty caches,
and an accuracy is that of the last weights on the test set. Any further flags go to both runs. Run nothing else
meanwhile.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from measuring import markdown

THIS_SOURCE = Path(__file__).absolute().parents[1] / "src"


class Outcome(NamedTuple):
    top1: float
    cpu_seconds: float
    wall_seconds: float


def trained(source, flags):
    with tempfile.TemporaryDirectory() as work:
        caches = {"DTRAIN_CACHE": f"{work}/cache", "DTRAIN_TABLES": f"{work}/tables"}
        command = [sys.executable, "-m", "dtrain", "train", "--recipe", "cifar10-quick", "--out", f"{work}/run", *flags]
        before = os.times()
        subprocess.run(command, env=os.environ | caches | {"PYTHONPATH": str(source)}, stdout=sys.stderr, check=True)
        after = os.times()
        summary = json.loads(Path(work, "run", "summary.json").read_text())
    cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
    scores = summary["val"] or summary["test"]  # the test set stands in for validation
    return Outcome(scores["top1"], cpu_seconds, after.elapsed - before.elapsed)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--other", type=lambda text: Path(text).absolute(), required=True, help="its src folder")
    parser.add_argument("--threads", type=int, default=1)
    arguments, further = parser.parse_known_args()
    if not (arguments.other / "dtrain").is_dir():  # Python would take the installed dtrain in its place
        parser.error(f"--other {arguments.other} holds no dtrain. Give the checkout's src folder.")

    flags = ["--data", str(arguments.data), "--device", "cpu", "--threads", str(arguments.threads), *further]
    ours, theirs = trained(THIS_SOURCE, flags), trained(arguments.other, flags)
    rows = [
        [name, f"{outcome.top1:.2f}", f"{outcome.cpu_seconds:.0f}", f"{outcome.wall_seconds:.0f}"]
        for name, outcome in (("this version", ours), ("the other", theirs))
    ]
    print(markdown(["cifar10-quick of", "Top-1", "CPU seconds", "Wall seconds"], rows, text_columns=1))
    print(f"\nThe other takes {theirs.cpu_seconds / ours.cpu_seconds:.2f} times the CPU time.")


if __name__ == "__main__":
    main()
