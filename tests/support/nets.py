"""Models for `--model tests/support/nets.py:NAME`. The environment makes them misbehave on cue."""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import torch
from torch import nn

from dtrain.runtime.seeding import key


def plain(num_classes, in_channels=3):
    """Neither batch norm nor dropout, so that any number of ranks computes the same gradient."""
    layers = nn.Conv2d(in_channels, 6, 3, 2), nn.Tanh(), nn.AdaptiveAvgPool2d(3), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(54, num_classes))


class Tiny(nn.Module):
    """Batch norm and dropout: all that makes a resume hard.

    NET_CUES is a JSON list of [step, rank, action]; each acts once, in the forward pass of that step
    (from 0), or with the step "eval" in a validation. A step takes NET_STEP_SECONDS, if need be only while
    the file NET_PAUSE_WHILE exists. `record` or NET_RECORD names a folder for hashes of the inputs.
    """

    def __init__(self, num_classes, in_channels=3, record=None):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(in_channels, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.BatchNorm2d(16),
            nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(0.1),
        )  # fmt: skip
        self.head = nn.Linear(64, num_classes)
        self._record = record or os.environ.get("NET_RECORD")
        self._rank = int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))
        self._steps = {key("model", 0, step, self._rank): step for step in range(2000)}

    def forward(self, x):
        step = self._steps.get(torch.initial_seed()) if self.training else "eval"
        if isinstance(step, int):
            if os.path.exists(os.environ.get("NET_PAUSE_WHILE", ".")):
                time.sleep(float(os.environ.get("NET_STEP_SECONDS", 0)))
            if self._record:
                hashes = list(map(fingerprint, x.cpu()))
                with Path(self._record, f"{self._rank}.jsonl").open("a") as file:
                    file.write(json.dumps([step, hashes]) + "\n")
        for when, rank, action in json.loads(os.environ.get("NET_CUES", "[]")):
            if (when, rank) == (step, self._rank) and not (done := Path(f"cue-{when}-{rank}")).exists():
                done.touch()
                x = _act(action, x)
        return self.head(self.body(x))


def fingerprint(image):
    return hashlib.md5(image.contiguous().numpy().tobytes()).hexdigest()


def _act(action, x):
    if action == "raise":
        raise ZeroDivisionError("the cued failure")
    if action == "hang":
        time.sleep(600)
    elif action == "hog":
        torch.empty(2**50)
    elif action == "kill a worker":
        psutil.Process().children()[0].kill()
    elif action == "kill the agent and its ranks":
        agent = psutil.Process().parent()
        for process in [agent, *(rank for rank in agent.children() if rank.pid != os.getpid()), psutil.Process()]:
            process.kill()
    elif action.startswith("SIG"):
        workers = psutil.Process().children() if "pytest" not in sys.modules else []
        for process in (*workers, psutil.Process()):
            process.send_signal(signal.Signals[action])
    return x * float("nan") if action == "nan" else x
