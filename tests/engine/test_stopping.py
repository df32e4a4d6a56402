"""When the ranks stop, and what they save first."""

import json
import os
import signal
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from support.images import write_shards
from support.jobs import job
from support.runs import NETS, assert_same_run, run, saved, started, summary, tiny_flags, train, wait_until
from support.servers import serving
from torch import nn

from dtrain.data.store.transfer import retries
from dtrain.engine import stopping
from dtrain.errors import StorageOutage
from dtrain.runtime.signals import catch_signals

SIGNAL_IN_BACKWARD = """
import os, signal, torch

def step(model, batch):
    loss = torch.nn.functional.cross_entropy(model(batch.images), batch.targets)
    if os.environ["RANK"] == "1" and batch.step == 3:
        loss.register_hook(lambda gradient: os.kill(os.getpid(), signal.SIGUSR1))
    return {"loss": loss}
"""
TORCHRUN_LEAVES = """
import os, signal, time
from dtrain.runtime.signals import stop_was_requested

def leave(report):
    while not os.path.exists("ranks-are-known"):
        time.sleep(0.05)
    os.kill(os.getppid(), signal.SIGTERM)
    while not stop_was_requested():
        time.sleep(0.05)
    time.sleep(1)  # for torchrun to reach the other rank
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(5)  # longer than a rank that was not told to stop would live
"""


@pytest.mark.processes
def test_a_signal_in_one_ranks_backward_pass_stops_every_rank_after_that_step():
    Path("own.py").write_text(SIGNAL_IN_BACKWARD)
    run(2, *tiny_flags(train_step="own.py:step", model=f"{NETS}:plain"))
    assert (summary()["status"], summary()["step"]) == ("interrupted", 4)


@pytest.mark.processes
def test_ranks_that_were_told_to_stop_save_even_if_torchrun_leaves_first():
    Path("own.py").write_text(TORCHRUN_LEAVES)
    with started(2, *tiny_flags(callback="own.py:leave")) as torchrun:
        wait_until(Path("run/log.txt").exists)
        ranks = torchrun.children()
        Path("ranks-are-known").touch()
        wait_until(lambda: summary().get("status") == "interrupted" or not any(map(is_alive, ranks)))
        for rank in filter(is_alive, ranks):  # as forks they hold torchrun's store open, and would wait for its answer
            with suppress(psutil.NoSuchProcess):
                rank.kill()
        assert summary()["status"] == "interrupted", torchrun.stderr()
    assert saved()["step"] == 3


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_run_that_is_stopped_before_its_first_step_continues():
    with catch_signals():
        os.kill(os.getpid(), signal.SIGUSR1)
        assert (train().status, saved()["step"]) == ("interrupted", 0)
    train()
    train(out="unbroken")
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize(("before", "stopped_by", "step"), [(signal.SIG_DFL, "SIGHUP", 3), (signal.SIG_IGN, None, 6)])
def test_a_hangup_stops_and_saves_unless_it_is_ignored_as_under_nohup(before, stopped_by, step):
    original = signal.signal(signal.SIGHUP, before)
    try:
        result = train({"callbacks": [lambda report: signal.raise_signal(signal.SIGHUP)]}, steps=6)
    finally:
        signal.signal(signal.SIGHUP, original)
    assert (result.stopped_by, saved()["step"]) == (stopped_by, step)


@pytest.fixture
def server():
    """It has shards of two images. `faults` maps a file to an HTTP status, or to what to call before a stall."""
    for split, count in (("train", 12), ("val", 4)):
        folder = write_shards(Path("served", split), [2] * count)
        (folder / "sizes.json").write_text(json.dumps({path.name: 2 for path in sorted(folder.glob("*.tar"))}))
    faults = {}
    test_is_over = threading.Event()

    def fault(name, attempt):
        if not callable(faults.get(name)):
            return faults.get(name)
        faults[name]()
        while name in faults and not test_is_over.wait(0.05):
            pass

    with serving(Path("served"), fault, etags=True) as server:
        server.faults = faults
        server.settings = {
            "data": f"{server.url}/train/sizes.json",
            "val_data": f"{server.url}/val/sizes.json",
            "max_samples": None,
            "num_classes": 3,
            "image_size": 16,
            "shuffle": "none",  # so step N has the shards 2N and 2N + 1, and of two ranks each has one of them
            "batch_size": 4,
            "epochs": 1,
            "log_every": 1,
            "workers": 0,
        }
        yield server
        test_is_over.set()


def test_an_outage_and_a_signal_while_validation_waits_for_a_shard_lose_no_step(server, monkeypatch):
    monkeypatch.setattr(retries, "_WAIT_SECONDS", (0,))
    server.faults["train/s-008.tar"] = 503
    with pytest.raises(StorageOutage, match=r"s-008\.tar"):
        train(**server.settings)
    assert (summary()["status"], saved()["step"]) == ("failed", 4)

    server.faults.clear()
    server.faults["val/s-002.tar"] = lambda: os.kill(os.getpid(), signal.SIGUSR1)
    assert (train(**server.settings).stopped_by, saved()["step"]) == ("SIGUSR1", 6)

    server.faults.clear()
    assert train(**server.settings).steps_now == 0
    train(**server.settings, out="unbroken")
    assert_same_run("run", "unbroken")


class Counting(nn.CrossEntropyLoss):
    def __init__(self):
        super().__init__()
        self.register_buffer("samples", torch.tensor(0))

    def forward(self, logits, labels):
        self.samples += len(labels)
        return super().forward(logits, labels)


@pytest.mark.parametrize(("shard", "step"), [("train/s-008.tar", 4), ("val/s-002.tar", 6)])
def test_a_run_saves_while_it_waits_long_for_a_shard_and_goes_on_unchanged(server, monkeypatch, shard, step):
    monkeypatch.setattr(stopping, "_POLL_SECONDS", 0.01)

    def answer_once_it_is_saved():
        wait_until(lambda: Path("run/checkpoints/last.pt").exists() and saved()["step"] == step)
        counts.extend(saved()["own_modules"].values())
        server.faults.clear()

    counts = []
    server.faults[shard] = answer_once_it_is_saved
    assert train({"loss": Counting()}, **server.settings).status == "finished"
    assert not server.faults
    assert counts == [4 * step]  # and none of the validation's samples
    train({"loss": Counting()}, **server.settings, out="unbroken")
    assert_same_run("run", "unbroken")


@pytest.mark.processes
def test_all_ranks_save_and_leave_when_only_one_lacks_its_shard(server):
    server.faults["train/s-007.tar"] = lambda: None
    with job(2, *tiny_flags(**server.settings)) as ranks:
        wait_until(lambda: summary().get("step") == 3)
        ranks.signal(0, signal.SIGTERM)  # which is not the rank that waits
        assert ranks.statuses() == [0, 0], ranks.said()
    assert (summary()["status"], saved()["step"]) == ("interrupted", 3)

    server.faults.clear()
    server.faults["train/s-011.tar"] = 404
    with job(2, *tiny_flags(**server.settings)) as ranks:
        assert ranks.statuses() == [1, 2], ranks.said()
    assert ranks.said().count("s-011.tar") == 1
    assert (summary()["status"], saved()["step"]) == ("failed", 5)
    assert "s-011.tar" in summary()["error"]
