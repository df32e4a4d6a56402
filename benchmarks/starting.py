"""What the sample table costs a start, beside an epoch's loading and beside another version of dtrain.

    git worktree add ../other COMMIT
    python benchmarks/starting.py DATA --other ../other/src

DATA holds photos/CLASS/*.JPEG. Each time is that of a run of one step with a tiny model, in new processes, without
the imports. Run nothing else meanwhile.
"""

import argparse
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import samples
from measuring import interleaved, markdown

ONE_STEP = """
import os, sys, time, torch, torchvision, torch._dynamo, dtrain
from torch import nn
train = dtrain.train
model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, len(os.listdir(sys.argv[1]))))
began = time.perf_counter()
train(dtrain.Config(data=sys.argv[1], out=sys.argv[2], steps=1, batch_size=8, workers=0, cache="none"), model=model)
print(f"<{time.perf_counter() - began} s>")
"""
ONE_EPOCH = """
import sys, time, dtrain
loader = dtrain.Loader(sys.argv[1], 64, cache="none", device="cpu", workers=2)
began = time.perf_counter()
for _ in loader:
    pass
print(f"<{time.perf_counter() - began} s>")
"""


def timed(script, folder, work, ranks=1, source=None):
    shutil.rmtree(work / "run", ignore_errors=True)
    (work / "timed.py").write_text(script)
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"] if ranks > 1 else []
    variables = os.environ | {"DTRAIN_CACHE": str(work / "cache"), "DTRAIN_TABLES": str(work / "tables")}
    if source:
        variables["PYTHONPATH"] = str(source)
    command = [sys.executable, *launcher, work / "timed.py", folder, work / "run"]
    said = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout
    return max(map(float, re.findall(r"<([\d.]+) s>", said)))


def stat_each(paths):
    began = time.perf_counter()
    for path in paths:
        os.stat(path)
    return time.perf_counter() - began


def measure(folder, ranks, arguments):
    work = arguments.work
    shutil.rmtree(work / "tables", ignore_errors=True)
    first = timed(ONE_STEP, folder, work, ranks)
    timed(ONE_STEP, folder, work, ranks, arguments.other)  # so that it has its listing too
    paths = [str(path) for path in folder.glob("*/*")]
    contenders = {
        "later": lambda: timed(ONE_STEP, folder, work, ranks),
        "other": lambda: timed(ONE_STEP, folder, work, ranks, arguments.other),
        "stats": lambda: stat_each(paths) / ranks,
    }
    times = interleaved(contenders, arguments.rounds)
    later, other, stats = map(statistics.median, times.values())
    ratio = statistics.median(ours / (theirs + stat) for ours, theirs, stat in zip(*times.values(), strict=True))
    return [f"{len(paths):,}", str(ranks), *(f"{value:.2f}" for value in (first, later, other, stats, ratio))]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--other", type=lambda text: Path(text).absolute(), required=True, help="its src folder")
    parser.add_argument("--counts", type=int, nargs="+", default=[130_000, 1_300_000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "dtrain-benchmarks"))
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)

    folders = [samples.many_files(arguments.data, arguments.work, count) for count in arguments.counts]
    print(f"An epoch of {arguments.counts[0]:,} photos: {timed(ONE_EPOCH, folders[0], arguments.work):.1f} s\n")
    rows = [measure(folder, ranks, arguments) for folder in folders for ranks in (1, 2)]
    header = ["Photos", "Ranks", "First start", "Later start", "The other's", "A rank's stats", "Later over their sum"]
    print(markdown(header, rows, text_columns=0))


if __name__ == "__main__":
    main()
