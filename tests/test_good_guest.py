"""dtrain as a library leaves its host's process as it was, and never ends it."""

import json
import os
import random
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from support import forking
from support.hangs import be_patient_until_a_cue
from support.jobs import job
from support.runs import TINY, cue, run, summary, tiny_flags, train, wait_until

from dtrain.config import Config
from dtrain.distributed.launch import launch

HOST = Path(__file__).parent / "support" / "host_program.py"
SETTINGS = TINY | {"out": "run", "steps": 3, "max_samples": 48}
STATE = [
    "warning filters", "allocator", "garbage collector", "deterministic mode", "cuBLAS workspace", "cudnn.benchmark",
    "threads", "signal handlers", "random", "numpy.random", "torch generator", "CUDA initialised",
]  # fmt: skip


@pytest.fixture(scope="module")
def host_states(tmp_path_factory):
    """What a fresh program sees before it imports dtrain, and after each use of it."""
    folder = tmp_path_factory.mktemp("host")
    settings = SETTINGS | {"out": str(folder / "run"), "deterministic": True, "cache_dir": str(folder / "cache")}
    run(0, json.dumps(settings), folder / "states.json", target=[HOST], new_interpreters=True)
    return json.loads((folder / "states.json").read_text())


@pytest.mark.processes
@pytest.mark.xdist_group("host")
@pytest.mark.parametrize("moment", ["imported", "returned", "raised"])
def test_the_host_process_is_as_it_was(host_states, moment):
    for part in STATE:
        assert host_states[moment][part] == host_states["before"][part], part


@pytest.mark.processes
@pytest.mark.xdist_group("host")
def test_the_command_tunes_its_own_process(host_states):
    before, after = host_states["before"], host_states["command"]
    assert "Grad strides do not match" in after["warning filters"][0]
    if before["allocator"] is not None:
        assert (before["allocator"], after["allocator"]) == ("maps large blocks", "reuses large blocks")


def test_a_hosts_strict_deterministic_mode_comes_back():
    torch.use_deterministic_algorithms(True, warn_only=False)
    try:
        with launch(Config(device="cpu", deterministic=True)):
            assert torch.is_deterministic_algorithms_warn_only_enabled()
        assert torch.are_deterministic_algorithms_enabled()
        assert not torch.is_deterministic_algorithms_warn_only_enabled()
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_host_draws_the_same_numbers_with_and_without_a_run_in_between():
    def draws_after(work):
        random.seed(1)
        np.random.seed(2)
        torch.manual_seed(3)
        work()
        return random.random(), np.random.rand(), torch.rand(()).item()

    assert draws_after(lambda: train(steps=2)) == draws_after(lambda: None)


@pytest.mark.gpu
def test_a_run_on_a_gpu_leaves_its_generator_and_cudnn_as_they_were():
    torch.cuda.manual_seed(3)
    expected = torch.rand(4, device="cuda")
    torch.cuda.manual_seed(3)
    train(steps=2, device="cuda")
    assert torch.equal(torch.rand(4, device="cuda"), expected)
    assert not torch.backends.cudnn.benchmark


@contextmanager
def start_host(program, **settings):
    """A Python program in which `config` is a tiny run's. Its stdout and stderr go to the file `said`."""
    Path("host.py").write_text(f"import dtrain\nconfig = dtrain.Config(**{SETTINGS | settings!r})\n{program}")
    Path("said").touch()
    process = forking.start(["host.py"], "said", "said", set_up=be_patient_until_a_cue)
    try:
        yield process
    finally:
        forking.end(process)


def said():
    return Path("said").read_text()


def assert_stays_alive(process, seconds):
    process.join(seconds)
    assert process.is_alive(), said()


def status_of(process):
    process.join(240)
    return process.exitcode


@pytest.mark.processes
def test_a_long_step_gets_one_warning_and_a_second_ctrl_c_raises(monkeypatch):
    cue(monkeypatch, [1, 0, "hang"])
    program = (
        "try:\n"
        "    dtrain.train(config)\n"
        "except KeyboardInterrupt:\n"
        "    print('the host caught it')\n"
        "print('the next run:', dtrain.train(config).status)\n"
    )
    with start_host(program, hang_timeout=3) as host:
        wait_until(lambda: "time.sleep(600)" in said() or not host.is_alive())
        assert_stays_alive(host, 4)  # longer than the command takes to end a hung job
        os.kill(host.pid, signal.SIGINT)
        wait_until(lambda: "Press Ctrl-C again" in said())
        assert_stays_alive(host, 1)  # a Ctrl-C that follows at once counts as the same one
        os.kill(host.pid, signal.SIGINT)
        assert status_of(host) == 0, said()
    assert "warning: The run has made no progress for 3 s (--hang-timeout)" in said()
    assert said().count("time.sleep(600)") == 1
    assert "the host caught it" in said()
    assert "the next run: finished" in said()


@pytest.mark.processes
def test_a_single_rank_outlives_the_launcher_that_started_it(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    program = (
        "import os, time\n"
        "launcher = os.getpid()\n"
        "if os.fork():\n"
        "    while not os.path.exists('run/summary.json'): time.sleep(0.05)\n"
        "    os._exit(0)\n"
        "dtrain.train(config)\n"
        "while os.getppid() == launcher: time.sleep(0.05)\n"
        "time.sleep(1)\n"
        "print('still here')\n"
    )
    with start_host(program) as launcher:
        wait_until(lambda: "still here" in said())
        assert status_of(launcher) == 0


@pytest.mark.processes
def test_the_command_ends_a_hung_run_even_with_one_rank(monkeypatch):
    cue(monkeypatch, [1, 0, "hang"])
    with job(1, *tiny_flags(hang_timeout=3, max_samples=48), set_up={0: be_patient_until_a_cue}) as started:
        assert started.statuses() == [1]
    assert "rank 0 made no progress for 3 s" in started.said()
    assert summary()["status"] == "failed"


@pytest.mark.processes
def test_a_hung_run_with_several_ranks_ends_even_when_called_from_python(monkeypatch):
    cue(monkeypatch, [1, 1, "hang"])
    settings = SETTINGS | {"hang_timeout": 3}
    Path("host.py").write_text(
        "import dtrain, support.hangs\n"
        "support.hangs.be_patient_until_a_cue()\n"
        f"dtrain.train(dtrain.Config(**{settings!r}))\n"
    )
    assert "rank 1 made no progress" in run(2, target=["host.py"], ok=False).stderr
