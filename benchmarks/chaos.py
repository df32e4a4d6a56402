"""Strike one 3-rank run again and again, then compare it with an unbroken run.

    python benchmarks/chaos.py --strikes 50

A strike is SIGKILL or SIGTERM to a rank, a loader worker or the torchrun agent, during start-up,
training, a validation or a save. Whenever the job has ended, the same command is run again.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

MODEL = """
import os, time
from torch import nn

class Net(nn.Sequential):
    def __init__(self, num_classes):
        super().__init__(
            nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1),
            nn.Linear(8 * 11 * 11, 256), nn.ReLU(), nn.Linear(256, num_classes),
        )

    def forward(self, x):
        with open("phase", "w") as file:
            file.write("training" if self.training else "validation")
        time.sleep(0.05 * os.path.exists("slow"))
        return super().forward(x)
"""
STEPS_PER_EPOCH = 5
PHASES = {
    "start-up": lambda: True,
    "training": lambda: Path("phase").exists() and Path("phase").read_text() == "training",
    "validation": lambda: Path("phase").exists() and Path("phase").read_text() == "validation",
    "save": lambda: Path("phase").exists() and any(Path("struck/checkpoints").glob(".*.tmp")),
}


def launch(out, epochs):
    Path("phase").unlink(missing_ok=True)
    agent = "-m torch.distributed.run --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    flags = (
        f"--out {out} --epochs {epochs} --model net.py:Net --max-samples {24 * STEPS_PER_EPOCH} --batch-size 24 "
        "--image-size 24 --workers 1 --worker-type processes --mixup 0.2 --ema 0.9 --lr 0.02 --precision fp32 "
        "--threads 1 --device cpu --checkpoint-every 2 --log-every 2 --best-by loss"
    )
    with open(f"{out}.log", "a") as log:
        words = [sys.executable, *agent.split(), "--nproc-per-node=3", "-m", "dtrain", *flags.split()]
        return psutil.Popen(words, stdout=log, stderr=subprocess.STDOUT)


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def strike(agent, rng):
    """Returns what was done, or None if the job ended first."""
    phase, number = rng.choice(list(PHASES)), rng.choice([signal.SIGKILL, signal.SIGTERM])
    target = rng.choice(["a rank", "the agent"] if phase == "start-up" else ["a rank", "the agent", "a worker"])
    while agent.poll() is None and not (Path("phase").exists() or (phase == "start-up" and len(agent.children()) == 3)):
        time.sleep(0.01)
    time.sleep(rng.uniform(0, 3 if phase == "start-up" else 1.5))
    workers = []
    with suppress(psutil.NoSuchProcess):
        while agent.poll() is None and phase != "start-up" and len(workers) < 3:
            workers = [worker for rank in agent.children() for worker in rank.children()]
            time.sleep(0.01)
        ranks = agent.children()
        victim = rng.choice({"a rank": ranks, "a worker": workers, "the agent": [agent]}[target] or [agent])
        while agent.poll() is None and not PHASES[phase]():
            time.sleep(0.0005)
        if agent.poll() is None:
            victim.send_signal(number)
            return (phase, target, number.name), [*ranks, *workers]
    return None


def outcome(folder):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    numbers = [{tag: value for tag, value in line.items() if not tag.startswith("speed/")} for line in lines]
    summary = json.loads(Path(folder, "summary.json").read_text())
    events = EventAccumulator(f"{folder}/tensorboard", tensor_size_guidance={"scalars": 0})
    events.Reload()
    curves = {tag: [event.step for event in events.Tensors(tag)] for tag in ("train/loss", "val/loss", "test/loss")}
    states = [torch.load(f"{folder}/checkpoints/{name}.pt", weights_only=True) for name in ("last", "best")]
    weights = [{name: state[name] for name in ("step", "model", "ema")} for state in states]
    return weights, [numbers, curves, [summary[name] for name in ("status", "val", "best", "test")]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strikes", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, epochs, tally = random.Random(arguments.seed), 4 * arguments.strikes, Counter()
    Path("net.py").write_text(MODEL)
    assert launch("unbroken", epochs).wait() == 0, Path("unbroken.log").read_text()
    Path("slow").touch()
    agent = launch("struck", epochs)
    for done in range(1, arguments.strikes + 1):
        struck = strike(agent, rng)
        assert struck, f"the job ended by itself:\n{Path('struck.log').read_text()[-3000:]}"
        (phase, target, name), family = struck
        tally.update([phase, target, name])
        print(f"{done}: {name} to {target} in {phase}", flush=True)
        if (target, name) != ("a worker", "SIGTERM"):  # which workers ignore
            agent.wait(120)
            deadline = time.monotonic() + 120
            while alive(family):
                assert time.monotonic() < deadline, f"left behind: {alive(family)}"
                time.sleep(0.05)
            agent = launch("struck", epochs)
    Path("slow").unlink()
    assert agent.wait() == 0, Path("struck.log").read_text()[-3000:]
    (weights, numbers), (expected_weights, expected_numbers) = outcome("struck"), outcome("unbroken")
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    assert numbers == expected_numbers
    assert numbers[1]["train/loss"] == sorted({line["step"] for line in numbers[0]})
    print(f"{dict(tally)}\nThe weights are bit-identical, the metrics equal, and each step is once in TensorBoard.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main()
