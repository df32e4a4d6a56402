"""dtrain as a library leaves its host's process as it was, and never ends it."""

import json
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.runs import TINY, command, cue, run, summary, tiny_flags, train, wait_until

from dtrain.config import Config
from dtrain.distributed.launch import launch

HOST = Path(__file__).parent / "support" / "host_program.py"
SETTINGS = TINY | {"out": "run", "steps": 3}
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
@pytest.mark.parametrize("part", STATE)
@pytest.mark.parametrize("moment", ["imported", "returned", "raised"])
def test_the_host_process_is_as_it_was(host_states, moment, part):
    assert host_states[moment][part] == host_states["before"][part]


@pytest.mark.processes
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


def start_host(program, **settings):
    """A Python program in which `config` is a tiny run's. Its stdout and stderr go to the file `said`."""
    Path("host.py").write_text(f"import dtrain\nconfig = dtrain.Config(**{SETTINGS | settings!r})\n{program}")
    with open("said", "w") as file:
        return subprocess.Popen([sys.executable, "-u", "host.py"], stdout=file, stderr=subprocess.STDOUT)


def said():
    return Path("said").read_text()


def assert_stays_alive(process, seconds):
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(seconds)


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
        try:
            wait_until(lambda: "time.sleep(600)" in said() or host.poll() is not None)
            assert_stays_alive(host, 4)  # longer than the command takes to end a hung job
            host.send_signal(signal.SIGINT)
            wait_until(lambda: "Press Ctrl-C again" in said())
            assert_stays_alive(host, 2)  # a Ctrl-C that follows at once counts as the same one
            host.send_signal(signal.SIGINT)
            assert host.wait(120) == 0, said()
        finally:
            host.kill()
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
        assert launcher.wait(240) == 0
    wait_until(lambda: "still here" in said(), 60)


@pytest.mark.processes
def test_the_command_ends_a_hung_run_even_with_one_rank(monkeypatch):
    cue(monkeypatch, [1, 0, "hang"])
    done = subprocess.run(command(0, *tiny_flags(hang_timeout=3)), capture_output=True, text=True, timeout=240)
    assert done.returncode == 1
    assert "rank 0 made no progress for 3 s" in done.stderr
    assert summary()["status"] == "failed"


@pytest.mark.processes
def test_a_hung_run_with_several_ranks_ends_even_when_called_from_python(monkeypatch):
    cue(monkeypatch, [1, 1, "hang"])
    settings = SETTINGS | {"hang_timeout": 5}
    Path("host.py").write_text(f"import dtrain\ndtrain.train(dtrain.Config(**{settings!r}))\n")
    assert "rank 1 made no progress" in run(2, target=["host.py"], ok=False).stderr
