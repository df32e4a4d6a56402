"""The doctor names a rank that is made slow on purpose, and names none in an even job."""

import re
from pathlib import Path

import pytest
from support.runs import run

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
    def call(tensor, other):
        global now
        now += 6 if is_slow(other) else 1
        return function(tensor, other)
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
def test_the_doctor_lists_the_ranks_and_names_a_slow_device_and_a_slow_link():
    Path("script.py").write_text(DOCTOR)
    even, uneven, _ = re.split(r"(?<=STATUS \d)", run(3, target=["script.py"]).stdout)
    assert re.findall(r"rank (\d): \S+, cpu .* core", even) == ["0", "1", "2"]
    assert "gloo connects all 3 ranks" in even
    assert "bus bandwidth" in even
    assert even.endswith("No rank is far slower than the rest.\nSTATUS 0")
    assert re.findall(r"Rank (\d) on \S+ is slow: its (\w+)", uneven) == [("1", "matrix"), ("2", "link")]
    assert uneven.endswith("STATUS 1")
