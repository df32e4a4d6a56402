"""Costs that must stay small as things grow: planning, indexing, workers' memory, and saving."""

import json
import shutil
import signal
import statistics
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import psutil
import samples
import torch
import torchvision
from measuring import interleaved

import dtrain
from dtrain.data.index.formats import open_source
from dtrain.data.sampling.order import Lanes
from dtrain.data.sampling.sampler import TrainSampler
from dtrain.distributed.world import World
from dtrain.runs.checkpoint import Checkpoints


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def cost(work):
    """Time without tracing, then memory with it."""
    elapsed = seconds(work)
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{elapsed:.2f} s, {peak / 1e6:.0f} MB"


def opened(data):
    return open_source(str(data), "--data", dtrain.Config(), World())["all"]


def planning(work, count):
    """The shards are never read, so they need not exist."""
    shards = [
        {"name": f"http://127.0.0.1/{n}.tar", "count": 1250, "size": 10**8, "sha256": f"{n:064x}"}
        for n in range(count // 1250)
    ]
    (index := work / "made-up.json").write_text(
        json.dumps({"kind": "dtrain-shards", "format": 1, "splits": {"all": {"shards": shards}}})
    )

    def seek():
        sampler = TrainSampler(Lanes(opened(index).block_sizes, 4096, 0, 16, 2), 3, 64)
        sampler.local_batch(sampler.steps * 79 // 10)

    return f"open an index of {count:,} samples, plan an epoch and seek", cost(seek)


def first_batch(folder):
    """In a process of its own, so that the workers inherit nothing but what a run would have."""
    began = time.perf_counter()
    loader = dtrain.Loader(folder, 64, workers=2, worker_type="processes", steps_per_epoch=30, device="cpu")
    next(iter(loader))
    waited, private = time.perf_counter() - began, []
    for _ in range(4):
        for _ in loader:
            pass
        private.append(max(child.memory_full_info().uss for child in psutil.Process().children()))
    print(f"{waited:.1f} s; " + ", ".join(f"{size / 1e6:.0f}" for size in private) + " MB")


def indexing(data, work):
    for count in (130_000, 1_300_000):
        folder = samples.many_files(data, work, count)

        def index(folder=folder):
            shutil.rmtree(work / "tables", ignore_errors=True)
            opened(folder)

        yield f"index a folder of {count:,} files", cost(index)
        yield f"read a manifest of {count:,} rows", cost(lambda folder=folder: opened(folder.with_suffix(".csv")))
    said = subprocess.run([sys.executable, __file__, folder], capture_output=True, text=True, check=True).stdout.strip()
    yield "that folder, once indexed: the first batch; a worker's private memory after 4 epochs of 30 steps", said


def saving(work, rounds):
    model = torchvision.models.resnet50()
    state = {"model": model.state_dict(), "optimizer": [torch.randn_like(p) for p in model.parameters()], "step": 1}
    store = Checkpoints(work / "checkpoints", 1)

    def held(blocking):
        elapsed = seconds(lambda: (store.save(state, False, False), blocking and store.wait()))
        store.wait()
        return elapsed

    held(True)
    times = interleaved({"background": lambda: held(False), "blocking": lambda: held(True)}, rounds)
    background, blocking = map(statistics.median, times.values())
    return (
        "a ResNet-50 save holds training: in the background, blocking",
        f"{background:.3f} s, {blocking:.3f} s ({background / blocking:.0%})",
    )


def stopping(work):
    shutil.rmtree(out := work / "stopped", ignore_errors=True)
    flags = f"-m dtrain --data fake --max-samples 4096 --model resnet50 --batch-size 16 --log-every 1 --out {out}"

    def summary():
        return json.loads((out / "summary.json").read_text()) if (out / "summary.json").exists() else {"step": 0}

    with subprocess.Popen([sys.executable, *flags.split()], stdout=subprocess.DEVNULL) as run:
        while summary()["step"] < 4 and run.poll() is None:
            time.sleep(0.01)
        run.send_signal(signal.SIGTERM)
        sent = time.perf_counter()
        while summary()["status"] == "running":
            time.sleep(0.005)
        waited = time.perf_counter() - sent
    step = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["speed/step_seconds"]
    return "ResNet-50: from SIGTERM early in a step to a finished save; that step", f"{waited:.2f} s; {step:.2f} s"


def measure(data, work, rounds):
    return [
        planning(work, 1_300_000),
        planning(work, 100_000_000),
        *indexing(data, work),
        saving(work, rounds),
        stopping(work),
    ]


if __name__ == "__main__":
    first_batch(Path(sys.argv[1]))
