"""Two nodes in network namespaces, each of whose names resolves to 127.0.1.1 on the node itself."""

import os
import subprocess
from functools import partial
from pathlib import Path

import pytest
from support.jobs import job, move_to_node
from support.runs import summary, tiny_flags

from dtrain.runtime.process_state import default_variable


def run_on_two_nodes(network, *words, interface=None):
    """Ranks 0 and 1 are on node a, and rank 2 on node b. Returns their exit statuses, and what they printed."""
    known = {"a": "127.0.1.1 node-a\n10.77.0.2 node-b\n", "b": "127.0.1.1 node-b\n10.77.0.1 node-a\n"}
    move_to = {}
    for number, host in enumerate(known, 1):
        Path(f"hosts-{host}").write_text(f"127.0.0.1 localhost\n{known[host]}")
        # Another interface, which leads nowhere.
        for line in (
            "link add aside type veth peer name end",
            f"addr add 10.88.{number}.1/24 dev aside",
            "link set aside up",
        ):
            subprocess.run([*network(host), "ip", *line.split()], check=True)
        move_to[host] = partial(move_to_node, network(host)[-1], f"node-{host}", f"hosts-{host}")
    env = {"MASTER_ADDR": "node-a", "GLOO_SOCKET_IFNAME": interface}
    with job(3, *words, env=env, set_up={0: move_to["a"], 1: move_to["a"], 2: move_to["b"]}) as started:
        return started.statuses(), started.said()


@pytest.mark.processes
def test_the_ranks_find_the_interface_that_joins_them(network):
    Path("show.py").write_text(
        "import os\ndef show(report): print('variable:', os.environ.get('GLOO_SOCKET_IFNAME'))\n"
    )
    statuses, said = run_on_two_nodes(network, *tiny_flags(steps=2, callback="show.py:show"))
    assert statuses == [0, 0, 0], said
    assert summary()["starts"][0]["hosts"] == ["node-a", "node-b"]
    assert "variable: None" in said


@pytest.mark.processes
def test_the_users_interface_wins_and_its_failure_is_explained(network):
    statuses, said = run_on_two_nodes(network, *tiny_flags(steps=2, hang_timeout=30), interface="aside")
    assert 0 not in statuses
    assert "through the interface aside of node-" in said
    assert "Set GLOO_SOCKET_IFNAME" in said


def test_a_default_variable_is_gone_after_an_error():
    with pytest.raises(ZeroDivisionError), default_variable("DTRAIN_TEST_VARIABLE", "0"):
        _ = 1 / int(os.environ["DTRAIN_TEST_VARIABLE"])
    assert "DTRAIN_TEST_VARIABLE" not in os.environ
