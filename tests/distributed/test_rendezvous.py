"""Ranks meet at their store. Two threads play the ranks."""

import threading
from concurrent.futures import Future

import pytest
from support.runs import free_port, wait_until

from dtrain.distributed import rendezvous, slurm_store
from dtrain.distributed.world import Place
from dtrain.runtime.logs import current_waits


def start_connecting(rank):
    """A future of the rank's store. Its thread is a daemon, since a rank at the wrong store would wait for ever."""
    store = Future()

    def connect():
        store.set_result(rendezvous.connect(Place(rank=rank, size=2), when_connected=lambda store: None))

    threading.Thread(target=connect, daemon=True).start()
    return store


@pytest.mark.parametrize("launcher", ["srun", "MASTER_PORT"])
def test_the_ranks_meet_again_for_a_second_run_of_the_same_script(monkeypatch, launcher):
    if launcher == "srun":
        monkeypatch.setenv("SLURM_STEP_NODELIST", "127.0.0.1")
        monkeypatch.setattr(slurm_store, "_MEETING_PORTS", [free_port() for _ in range(8)])
    else:
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        monkeypatch.setenv("MASTER_PORT", str(free_port()))
    first_run = [start_connecting(rank) for rank in (0, 1)]
    first_run[0].result(60).set("run", "first")
    assert first_run[1].result(60).get("run") == b"first"

    early = start_connecting(1)  # while rank 0 is still finishing the first run
    wait_until(lambda: any("has not reached the launcher's store" in what for what in current_waits()), 60)
    del first_run
    late = start_connecting(0)
    assert not early.result(60).check(["run"])
    late.result(60).set("run", "second")
    assert early.result().get("run") == b"second"
