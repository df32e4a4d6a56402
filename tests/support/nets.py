"""Models for `--model tests/support/nets.py:NAME`.

Tests steer `Tiny` through the environment, which reaches every rank and is no part of a run's identity:

NET_CUES          A JSON list of [step, rank, action]. Each acts once, in that rank's forward pass of that step.
                  Steps count from 0, and the step "eval" is any validation. `_act` has the actions.
NET_STEP_SECONDS  How long each training step sleeps.
NET_RECORD        A folder, where each rank lists a hash of every image that it trains on.
"""

import errno
import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import psutil
import torch
from torch import nn

from dtrain.runtime.seeding import key
from dtrain.runtime.signals import ignoring_signals

_MOST_STEPS = 2000


def plain(num_classes, in_channels=3):
    """A model with neither batch norm nor dropout, so that any number of ranks computes the same gradient."""
    return nn.Sequential(
        nn.Conv2d(in_channels, 6, kernel_size=3, stride=2),
        nn.Tanh(),
        nn.AdaptiveAvgPool2d(3),
        nn.Flatten(),
        nn.Linear(54, num_classes),
    )


class Tiny(nn.Module):
    """A model with batch norm and dropout, the two things that make an exact resume hard.

    It misbehaves on cue, as the top of this file describes. `record` takes the place of NET_RECORD.
    """

    def __init__(self, num_classes, in_channels=3, record=None):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(in_channels, 8, kernel_size=3, stride=2),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.Conv2d(8, 16, kernel_size=3, stride=2),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
            nn.Dropout(0.1),
        )
        self.head = nn.Linear(64, num_classes)
        self._record = record or os.environ.get("NET_RECORD")
        self._rank = int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))

    def forward(self, x):
        step = self._current_step()
        if isinstance(step, int):
            time.sleep(float(os.environ.get("NET_STEP_SECONDS", 0)))
            self._record_inputs(step, x)
        for cued_step, cued_rank, action in json.loads(os.environ.get("NET_CUES", "[]")):
            if (cued_step, cued_rank) != (step, self._rank):
                continue
            acted = Path(f"cue-{step}-{self._rank}")  # a file, so that a restarted process does not act again
            if not acted.exists():
                acted.touch()
                x = _act(action, x)
        return self.head(self.body(x))

    def _current_step(self):
        """The training step, "eval" in a validation, or None in a pass that is no step, such as a warm-up."""
        if not self.training:
            return "eval"
        return _steps_by_seed(self._rank).get(torch.initial_seed())

    def _record_inputs(self, step, images):
        if not self._record:
            return
        hashes = [fingerprint(image) for image in images.cpu()]
        with Path(self._record, f"{self._rank}.jsonl").open("a") as file:
            file.write(json.dumps([step, hashes]) + "\n")


@cache
def _steps_by_seed(rank):
    """A model is not told the step. But dtrain seeds torch from the step and the rank, which with --seed 0 tells."""
    return {key("model", 0, step, rank): step for step in range(_MOST_STEPS)}


def fingerprint(image):
    """A hash of a tensor's values."""
    return hashlib.md5(image.contiguous().numpy().tobytes()).hexdigest()


def _act(action, images):
    """Carry out a cue, and return the images to go on with."""
    if action == "nan":
        return images * float("nan")
    if action == "raise":
        raise ZeroDivisionError("the cued failure")
    if action == "ecc":
        raise torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")
    if action == "stale file":
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), "/scratch/photos")
    if action == "hang":
        time.sleep(600)
    elif action == "time limit in a 40-second step":
        for seconds in (2, 2, 36):  # torchrun would leave at the third signal
            # SLURM's warning, which also reaches the scancel that sends it.
            subprocess.run(ignoring_signals(["scancel", "--signal=USR2", os.environ["SLURM_JOB_ID"]]), check=True)
            time.sleep(seconds)
    elif action == "hog":
        torch.empty(2**50)  # more memory than any machine has
    elif action == "kill a worker":
        psutil.Process().children()[0].kill()
    elif action == "kill the agent and its ranks":
        kill_torchrun()
    elif action.startswith("SIG"):
        _signal_this_rank(signal.Signals[action])
    else:
        raise ValueError(f"NET_CUES has the unknown action {action!r}")
    return images


def kill_torchrun():
    """Kill torchrun's agent and its ranks, this one last, as if the node had lost power."""
    this_rank = psutil.Process()
    agent = this_rank.parent()
    other_ranks = [rank for rank in agent.children() if rank.pid != this_rank.pid]
    for process in [agent, *other_ranks]:
        process.suspend()  # so that none of them sees another die, and reacts
    for process in [*other_ranks, agent, this_rank]:
        process.kill()


def _signal_this_rank(number):
    """Signal this process and its loader workers, as torchrun and SLURM do."""
    is_pytest = getattr(sys.modules.get("support.markers"), "running_test", None) is not None
    if not is_pytest:  # pytest's children may belong to other tests
        for worker in psutil.Process().children():
            worker.send_signal(number)
    psutil.Process().send_signal(number)
