"""Two torchrun agents, each in its own network namespace and with its own disk."""

import os
import subprocess
from pathlib import Path

import psutil
import pytest
import torch
from support.runs import command, cue, curve, free_port, saved, summary, tiny_flags, train, wait_until

pytestmark = pytest.mark.processes

HOSTS = ("a", "b")


def test_when_rank_zeros_node_dies_the_other_goes_on_alone(network):
    host_store = "import time, torch.distributed as d; s = d.TCPStore('10.77.0.9', 29400, is_master=True)"
    host_store += "; print(flush=True); time.sleep(600)"
    started = [subprocess.Popen([*network("hub"), *command(0, host_store, target=["-c"])], stdout=subprocess.PIPE)]
    try:
        started[0].stdout.readline()
        environment = os.environ | {"NET_STEP_SECONDS": "0.1"}
        del environment["GLOO_SOCKET_IFNAME"]
        if torch.__version__ < "2.14":  # an older torchrun crashes when its node becomes the first
            environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        for number, host in enumerate(HOSTS, 1):
            Path(host).mkdir()
            agent = [
                "--nnodes=1:2",
                "--max-restarts=3",
                "--rdzv-backend=c10d",
                "--rdzv-endpoint=10.77.0.9:29400",
                "--rdzv-id=x",
            ]
            agent += [
                f"--local-addr=10.77.0.{number}",
                "--rdzv-conf=is_host=0,last_call_timeout=5,keep_alive_interval=2",
            ]
            words = command(1, *tiny_flags(epochs=12, checkpoint_every=2), agent=agent)
            started.append(subprocess.Popen([*network(host), *words], cwd=host, env=environment))
        wait_until(lambda: all(summary(f"{h}/run").get("starts", [{}])[-1].get("world_size") == 2 for h in HOSTS))
        together = summary("b/run")["starts"][-1]["step"]
        wait_until(lambda: summary("b/run")["step"] >= together + 9)
        ranks = [psutil.Process(agent.pid).children()[0] for agent in started[1:]]
        first = [rank.environ()["RANK"] for rank in ranks].index("0")
        started[1 + first].kill()
        ranks[first].kill()
        assert started[2 - first].wait(300) == 0
    finally:
        for process in started:
            process.kill()
            process.communicate()
    folder = f"{HOSTS[1 - first]}/run"
    last = summary(folder)["starts"][-1]
    assert (summary(folder)["status"], saved(folder)["step"], last["world_size"]) == ("finished", 96, 1)
    assert last["step"] >= together + 6 and curve(folder, "val/loss") == list(range(8, 97, 8))


def test_the_newest_checkpoint_on_any_node_is_sent_to_all(monkeypatch):
    Path("a").mkdir()
    cue(monkeypatch, [10, 0, "SIGTERM"])
    train(out="b/run")
    Path("b/cue-10-0").touch()
    Path("a/cue-10-0").touch()
    shared = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    agents = [
        subprocess.Popen(command(1, *tiny_flags(), agent=[*shared, f"--node-rank={n}"]), cwd=h)
        for n, h in enumerate(HOSTS)
    ]
    assert [agent.wait(300) for agent in agents] == [0, 0]
    assert [start["step"] for start in summary("a/run")["starts"]] == [0, 11]
    assert summary("a/run")["test"] == summary("b/run")["test"] and saved("a/run")["step"] == 24
