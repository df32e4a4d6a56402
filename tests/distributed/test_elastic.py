"""Two torchrun agents, each with its own disk."""

import os
import socket
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
import torch
from support.jobs import move_to_node
from support.runs import NETS, cue, curve, free_port, saved, started, summary, tiny_flags, train, wait_until

pytestmark = pytest.mark.processes

HOSTS = ("a", "b")
HOST_THE_STORE = """
import time, torch.distributed
store = torch.distributed.TCPStore("10.77.0.9", 29400, is_master=True)
print("listening")
time.sleep(600)
"""
# Only rank 0 calls back.
LOSE_POWER = f"""
import os, runpy, time
from pathlib import Path

def at_step_12(report):
    if Path("../died").exists():
        return
    if os.environ["WORLD_SIZE"] == "1":  # the other node is late, and its arrival restarts the job
        time.sleep(600)
    if report.step == 12:
        Path("../died").write_text(Path.cwd().name)
        runpy.run_path({str(NETS)!r})["kill_torchrun"]()
"""


def test_when_rank_zeros_node_dies_the_other_goes_on_alone(network, tmp_path, monkeypatch):
    def on(host):
        return partial(move_to_node, network(host)[-1], socket.gethostname(), "/etc/hosts")

    Path("power.py").write_text(LOSE_POWER)
    words = tiny_flags(checkpoint_every=2, callback=f"{tmp_path}/power.py:at_step_12")
    variables = {"GLOO_SOCKET_IFNAME": None}
    if torch.__version__ < "2.14":  # an older torchrun crashes when its node becomes the first
        variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    elastic = "--nnodes=1:2 --max-restarts=3 --rdzv-backend=c10d --rdzv-endpoint=10.77.0.9:29400 --rdzv-id=x"
    elastic += " --rdzv-conf=is_host=0,last_call_timeout=5,keep_alive_interval=2"
    agents = {}
    with ExitStack() as processes:
        store = processes.enter_context(started(0, HOST_THE_STORE, target=["-c"], set_up=on("hub")))
        wait_until(store.stdout)
        for number, host in enumerate(HOSTS, 1):
            Path(tmp_path, host).mkdir()
            monkeypatch.chdir(tmp_path / host)
            agent = [*elastic.split(), f"--local-addr=10.77.0.{number}"]
            agents[host] = processes.enter_context(
                started(1, *words, agent=agent, variables=variables, set_up=on(host))
            )
        monkeypatch.chdir(tmp_path)
        (survivor,) = set(HOSTS) - {wait_until(lambda: Path("died").exists() and Path("died").read_text())}
        assert agents[survivor].wait() == 0, agents[survivor].stderr()
    folder = f"{survivor}/run"
    together, last = summary(folder)["starts"][-2:]
    assert (summary(folder)["status"], saved(folder)["step"]) == ("finished", 24)
    assert (together["world_size"], last["world_size"]) == (2, 1)
    assert last["step"] >= together["step"] + 6
    assert curve(folder, "val/loss") == [8, 16, 24]


def test_the_newest_checkpoint_on_any_node_is_sent_to_all(monkeypatch):
    Path("a").mkdir()
    with monkeypatch.context() as patch:
        cue(patch, [10, 0, "SIGTERM"])
        train(out="b/run")
    shared = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with ExitStack() as processes:
        agents = []
        for number, host in enumerate(HOSTS):
            agent = [*shared, f"--node-rank={number}"]
            agents.append(
                processes.enter_context(started(1, *tiny_flags(), agent=agent, set_up=partial(os.chdir, host)))
            )
        assert [agent.wait() for agent in agents] == [0, 0]
    assert [start["step"] for start in summary("a/run")["starts"]] == [0, 11]
    assert summary("a/run")["test"] == summary("b/run")["test"] and saved("a/run")["step"] == 24
