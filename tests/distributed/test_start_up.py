"""Every wait shows progress or ends within --hang-timeout, from the rendezvous to the last barrier."""

import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.hangs import SHORTEN_TIMEOUT, be_patient_until_a_cue
from support.jobs import job
from support.runs import cue, run, summary, tiny_flags, train, wait_until

pytestmark = pytest.mark.processes

TIMEOUT = 3
NO_PROGRESS = f"made no progress for {TIMEOUT} s"
PATIENT = {0: be_patient_until_a_cue, 1: be_patient_until_a_cue}


def model_that(*lines, timeout=TIMEOUT):
    """A `--model` that runs these lines before it is first built. `rank` is defined for them.

    The ranks begin the lines together, and the short `timeout` holds until they have all ended them.
    """
    body = "".join(f"    {line}\n" for line in lines)
    Path("slow.py").write_text(
        "import functools, os, pathlib, signal, time, torch, torch.distributed as dist\n"
        "from dtrain.runtime.files import locked\n"
        "from dtrain.runtime.logs import slow_call, track\n"
        f"{SHORTEN_TIMEOUT}\n"
        "@functools.cache\n"
        "def misbehave(rank):\n"
        "    if dist.is_initialized(): dist.barrier()\n"
        f"    set_hang_timeout({timeout})\n"
        f"{body}"
        "    if dist.is_initialized(): dist.barrier()\n"
        "    set_hang_timeout(0)\n"
        "def model(num_classes):\n"
        "    misbehave(int(os.environ.get('RANK', 0)))\n"
        "    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, num_classes))\n"
    )
    return "slow.py:model"


def short_run(**settings):
    return tiny_flags(**{"steps": 2, "max_samples": 48, "workers": 0} | settings)


def test_a_rank_that_never_starts_is_named():
    with job(3, *short_run(hang_timeout=TIMEOUT), ranks=[0, 2]) as started:
        assert started.statuses() == [1, 1]
    assert started.said().count(f"rank 1 {NO_PROGRESS}") == 1
    assert "has not started" in started.said()


def test_a_rank_that_finds_no_store_says_where_it_looked():
    with job(2, *short_run(hang_timeout=TIMEOUT), ranks=[1]) as started:
        assert started.statuses() == [1]
    assert f"rank 1 {NO_PROGRESS}" in started.said()
    assert "waiting for the store at 127.0.0.1:" in started.said()


def test_a_rank_that_hangs_before_training_is_named_with_its_stack():
    model = model_that("if rank == 1: time.sleep(601)")
    with job(3, *short_run(model=model)) as started:
        assert started.statuses() == [1, 1, 1]
    assert started.said().count(f"rank 1 {NO_PROGRESS}") == 1
    assert "time.sleep(601)" in started.said()


def test_a_rank_ends_by_itself_when_the_stores_host_is_frozen():
    model = model_that(
        "from dtrain.distributed import watchdog; watchdog._REPORT_SECONDS = 1",  # no report can come
        "if rank == 0: os.kill(os.getpid(), signal.SIGSTOP)",
    )
    with job(2, *short_run(model=model)) as started:
        wait_until(lambda: f"rank 1 {NO_PROGRESS}" in started.said())
        started.signal(0, signal.SIGKILL)
        assert started.statuses() == [-signal.SIGKILL, 1]
    assert "no contact with the other ranks" in started.said()


def test_a_hang_while_leaving_the_process_group_ends():
    model = model_that(f"if rank: dist.destroy_process_group = lambda: (set_hang_timeout({TIMEOUT}), time.sleep(602))")
    with job(2, *short_run(model=model)) as started:
        assert started.statuses() == [0, 1]
    assert "time.sleep(602)" in started.said()
    assert summary()["status"] == "finished"


def test_ranks_wait_for_as_long_as_another_ranks_worker_makes_progress():
    model = model_that(
        "if rank == 1:",
        "    if os.fork() == 0:",
        f"        for _ in track(range({20 * TIMEOUT}), None, 'Working'): time.sleep(0.1)",
        "        os._exit(0)",
        "    os.wait()",
    )
    with job(2, *short_run(model=model)) as started:
        assert started.statuses() == [0, 0], started.said()


def test_a_slow_call_gets_a_longer_limit_on_every_rank_but_not_for_ever():
    model = model_that(
        f"import dtrain.runtime.logs as progress; progress._SLOW_CALL_SECONDS = {2 * TIMEOUT}",
        "if rank == 1:",
        f"    with slow_call('Compiling'): time.sleep({2 * TIMEOUT}); print('so far, so good'); time.sleep(600)",
    )
    with job(2, *short_run(model=model)) as started:
        assert started.statuses() == [1, 1]
    assert started.said().index("so far, so good") < started.said().index(f"rank 1 {NO_PROGRESS}")


@pytest.mark.parametrize("words", [["eval", "run"], ["predict", "run", "--split", "val"], ["doctor"]], ids=" ".join)
def test_the_other_commands_end_a_hang_too(words, monkeypatch):
    if words == ["doctor"]:
        model = model_that("if rank == 1: open('cue-', 'w'); time.sleep(600)")
        words = ["doctor", "--only", "speed", *short_run(model=model)]
    else:
        train(steps=1, max_samples=48)
        cue(monkeypatch, ["eval", 1, "hang"])
    with job(2, *words, "--hang-timeout", TIMEOUT, set_up=PATIENT) as started:
        assert started.statuses() == [1, 1]
    assert f"rank 1 {NO_PROGRESS}" in started.said()
    assert "time.sleep(600)" in started.said()


def test_a_hang_leaves_each_ranks_flight_record_in_the_runs_folder(monkeypatch):
    cue(monkeypatch, [1, 1, "hang"])
    with job(2, *short_run(hang_timeout=TIMEOUT), set_up=PATIENT) as started:
        assert started.statuses() == [1, 1]
    (folder,) = Path("run/hangs").iterdir()
    waiting, stuck = (pickle.loads((folder / f"gloo_rank_{rank}").read_bytes())["entries"] for rank in (0, 1))
    assert len(waiting) > len(stuck) > 0
    assert waiting[-1]["profiling_name"] == "gloo:all_reduce"
    assert folder.name in summary()["error"]


@pytest.fixture
def hold_lock():
    """A function that has another process hold `cache.lock` while it runs a line of Python. It returns that process."""
    holders = []

    def hold(line):
        program = (
            "import os, pathlib, time\n"
            "from dtrain.runtime.files import locked\n"
            f"with locked(pathlib.Path('cache.lock')):\n    print(flush=True)\n    {line}\n"
        )
        holders.append(subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE))
        holders[-1].stdout.readline()
        return holders[-1]

    yield hold
    for holder in holders:
        holder.kill()
        holder.communicate()


TAKE_LOCK = "open(f'waits-{rank}', 'w'); locked(pathlib.Path('cache.lock')).__enter__()"


def test_a_wait_for_a_lock_lasts_while_its_holder_gets_on_and_then_names_it(hold_lock):
    holder = hold_lock("while True: time.sleep(0.1); os.utime('cache.lock')")
    with job(1, *short_run(model=model_that(TAKE_LOCK))) as started:
        wait_until(Path("waits-0").exists)
        with pytest.raises(subprocess.TimeoutExpired):
            holder.wait(1.5 * TIMEOUT)
        assert NO_PROGRESS not in started.said()
        holder.send_signal(signal.SIGSTOP)
        assert started.statuses() == [1]
    assert "It is waiting for the process that holds the lock cache.lock" in started.said()


def test_a_wait_for_a_lock_obeys_sigterm_and_a_preempted_job_is_requeued(hold_lock):
    hold_lock("time.sleep(600)")
    stand_in = Path("bin/scontrol").absolute()
    stand_in.parent.mkdir()
    stand_in.write_text('#!/bin/sh\necho "$@" >> asked\nprintf "JobId=41\\n PreemptTime=2026-01-01T00:00:00\\n"\n')
    stand_in.chmod(0o755)
    env = {"PATH": str(stand_in.parent), "SLURM_JOB_ID": "41"}
    with job(2, *short_run(model=model_that(TAKE_LOCK, timeout=0), requeue=True), env=env) as started:
        wait_until(lambda: Path("waits-0").exists() and Path("waits-1").exists())
        started.signal(0, signal.SIGTERM)
        started.signal(1, signal.SIGTERM)
        assert started.statuses() == [128 + signal.SIGTERM] * 2
    assert started.said().count("Stopped by SIGTERM") == 1
    assert Path("asked").read_text().splitlines() == ["show job 41", "requeue 41"]


def test_ctrl_c_in_a_long_start_up_raises_in_the_users_own_program():
    model = model_that("os.kill(os.getpid(), signal.SIGINT)", "time.sleep(600)", timeout=0)
    program = (
        "import dtrain\n"
        f"try: dtrain.train(dtrain.Config(model='{model}', device='cpu'))\n"
        "except KeyboardInterrupt: print('the program caught it')\n"
    )
    assert "the program caught it" in run(0, program, target=["-c"]).stdout
