"""A rank that is made slow on purpose is named, during training and by the doctor, and an even job names none."""

import re
import socket
from pathlib import Path

import pytest
from support.runs import NETS, run

from dtrain.engine.stragglers import Pace, find_stragglers

# The ranks' clocks leap by minutes, beside which the real work takes no time.
TRAINING = f"""
import time, types, torch, torch.distributed as dist, dtrain
from dtrain.data.loading.prefetch import Prefetcher
from dtrain.engine import loop, stopping, stragglers
dist.init_process_group("gloo")

leaps = []
def clock(): return time.monotonic() + sum(leaps)
loop.time = stopping.time = stragglers.time = types.SimpleNamespace(perf_counter=clock, monotonic=clock)

def get(stream, step, plain_get=Prefetcher.get):
    leaps.append(100 if is_slow and cause == "data" else 0)
    return plain_get(stream, step)
Prefetcher.get = get

def step(model, batch):
    leaps.append(200 if is_slow and cause == "compute" else 100)
    return {{"loss": torch.nn.functional.cross_entropy(model(batch.images), batch.targets)}}

images = [(torch.full((3, 12, 12), index, dtype=torch.uint8), index % 2) for index in range(180)]
is_slow = dist.get_rank() == 1
for cause in ("nothing", "data", "compute"):
    config = dtrain.Config(model="{NETS}:plain", out=cause, batch_size=6, steps=30, log_every=10, workers=0, threads=1)
    dtrain.train(config, data={{"train": images}}, train_step=step)
dist.destroy_process_group()
"""

DOCTOR = """
import types, torch, torch.distributed as dist
from dtrain.cli.main import run
dist.init_process_group("gloo")

from dtrain.commands.doctor import cluster

now = 0.0
def read_clock():
    global now
    now += 1e-6
    return now
cluster.time = types.SimpleNamespace(perf_counter=read_clock)

def taking(function, is_slow):
    def call(tensor, other, *more):
        global now
        now += 6 if is_slow(other) else 1
        return function(tensor, other, *more)
    return call

torch.mm = taking(torch.mm, lambda _: dist.get_rank() == product_rank)
dist.send = taking(dist.send, lambda peer: link_rank in (dist.get_rank(), peer))
for product_rank, link_rank in ((None, None), (1, 2)):
    status = run(["doctor", "--only", "cluster", "--threads", "1"])
    if dist.get_rank() == 0:
        print("STATUS", status, flush=True)
dist.destroy_process_group()
"""


@pytest.mark.processes
def test_training_names_a_slow_rank_with_its_host_and_the_cause():
    Path("script.py").write_text(TRAINING)
    run(3, target=["script.py"])

    def named(folder):
        return re.findall(r"Rank (\d) on (\S+) is steadily slower.*cause is (\w+)", Path(folder, "log.txt").read_text())

    assert named("nothing") == []
    assert named("data") == [("1", socket.gethostname(), "data")]
    assert named("compute") == [("1", socket.gethostname(), "compute")]


@pytest.mark.processes
def test_the_doctor_lists_the_ranks_and_names_a_slow_device_and_a_slow_link():
    Path("script.py").write_text(DOCTOR)
    even, uneven, _ = re.split(r"(?<=STATUS \d)", run(3, target=["script.py"]).stdout)
    assert re.findall(r"rank (\d): \S+, cpu .* core", even) == ["0", "1", "2"]
    assert "gloo connects all 3 ranks" in even
    assert "bus bandwidth" in even
    assert even.endswith("No rank is far slower than the rest.\nSTATUS 0")
    assert re.findall(r"Rank (\d) on \S+ is slow: its (\w+)", uneven) == [("1", "matrix"), ("2", "link")]
    assert uneven.endswith("STATUS 1")


def test_a_rank_with_a_larger_part_of_the_batch_is_no_straggler():
    assert find_stragglers([Pace("a", 2, 0, 0.2), Pace("b", 3, 0, 0.3)], step_seconds=0.9) == []


def test_a_rank_with_one_micro_batch_more_is_no_straggler():
    """Forward passes take 0.1 s a sample, and backward passes 0.2 s. The last rank cuts its 4 samples in two."""
    paces = [Pace("a", 3, 0, 0.3), Pace("b", 3, 0, 0.3), Pace("c", 4, 0, 0.2 + 0.4 + 0.2, micro_batches=2)]
    assert find_stragglers(paces, step_seconds=1.2) == []


def test_a_rank_that_only_waits_for_anothers_data_is_not_blamed():
    paces = [Pace("a", 2, data_wait=0, forward=0.5), Pace("b", 2, data_wait=0.4, forward=0.1)]
    assert find_stragglers(paces, step_seconds=0.7) == [(1, "data", 0.4)]
