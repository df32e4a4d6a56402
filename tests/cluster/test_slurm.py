"""On a real two-node SLURM, started for these tests."""

import contextlib
import json
import re
import tomllib
from pathlib import Path

import pytest
from support.runs import NETS, assert_same_run, cue, summary, wait_until
from support.slurm import job_field, job_of, logs, slurm, submit, wait_for_the_end

from dtrain.cluster.status import describe
from dtrain.errors import UserError

pytestmark = [pytest.mark.processes, pytest.mark.xdist_group("slurm")]


def wait_for_the_queue():
    wait_until(lambda: not slurm("squeue", "-h", "--partition=low"), 400)


def submit_slow_at_first(*words):
    """Queue ./run on two nodes. Its 80 steps take 2 s each until it is requeued, and its ranks list them in ./seen."""
    Path("seen").mkdir()
    setup = ["export NET_RECORD=seen", '[ -n "$SLURM_RESTART_COUNT" ] || export NET_STEP_SECONDS=2']
    submit("--nodes", "2", "--setup", *setup, *words, epochs=10, fresh=True)


def assert_requeued_without_loss(folder, unbroken, signal):
    run = Path(folder, "run")
    wait_for_the_end(job_of(run))
    assert f"by {signal}" in logs(run)
    for rank in (0, 1):
        steps = [json.loads(line)[0] for line in Path(folder, "seen", f"{rank}.jsonl").read_text().splitlines()]
        assert steps == list(range(80)), logs(run)
    assert_same_run(run, unbroken)
    (row,) = describe([run])
    assert (row["state"], row["restarts"], row["job"]) == ("finished", 1, job_of(run))


@pytest.fixture(scope="module", autouse=True)
def short_of_time(cluster, tmp_path_factory):
    """The folder of a job that reaches its time limit while the other tests run. Nothing preempts its partition."""
    folder = tmp_path_factory.mktemp("limit")
    with contextlib.chdir(folder):
        submit_slow_at_first("--partition", "high", "--cpus-per-task", "1", "--time", "2")
    return folder


@pytest.fixture(scope="module")
def unbroken(cluster, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert submit("--nodes", "2", "--wait", out=out, epochs=10) == 0
    return out


def test_a_preempted_job_is_requeued_and_ends_bit_identical(unbroken):
    submit_slow_at_first()
    wait_until(lambda: summary().get("step", 0) >= 3)
    # With 7 of each node's 8 CPUs, it fits beside `short_of_time` but not beside this job.
    slurm("sbatch", "--partition=high", "--nodes=2", "--cpus-per-task=7", "-o", "/dev/null", "--wrap", "sleep 1")
    wait_until(lambda: describe([Path("run")])[0]["state"] == "queued")
    assert_requeued_without_loss(".", unbroken, "SIGTERM")


def test_an_error_or_a_cancel_is_not_requeued(cluster, monkeypatch, capfd):
    cue(monkeypatch, [2, 1, "raise"])
    assert submit("--nodes", "2", "--wait") == 1
    assert re.search(r"Job \d+: failed: .*the cued failure", capfd.readouterr().out)
    monkeypatch.setenv("NET_STEP_SECONDS", "0.5")
    submit(epochs=100, out="cancelled")
    wait_until(lambda: summary("cancelled").get("step"))
    with pytest.raises(UserError, match="already running"):
        submit(epochs=100, out="cancelled")
    slurm("scancel", describe([Path("cancelled")])[0]["job"])
    wait_for_the_queue()
    assert [row["state"] for row in describe([Path("run"), Path("cancelled")])] == ["failed", "interrupted"]
    assert [job_field(job_of(run), "Restarts") for run in ("run", "cancelled")] == ["0", "0"]


def test_a_sweep_runs_a_snapshot_side_by_side_and_text_stays_text(cluster):
    odd = "a b'c\"$(touch sprung);#"
    Path("helper.py").write_text(NETS.read_text())
    Path("mine.py").write_text("from helper import plain\ndef net(num_classes, note): return plain(num_classes)\n")
    words = ["--tasks-per-node", "2", "--cpus-per-task", "1", "--job-name", odd + "%j", "--sweep", "lr=0.05,0.1"]
    words += ["--sbatch", "hold", f"comment={odd}", "nodelist=127.0.0.1", "--setup", "touch 'set up'"]
    submit(*words, model="mine.py:net", model_args=f"note={odd}%\n", out=odd, steps=2)
    assert slurm("squeue", "-h", "--partition=low", "-o%j|%k").strip() == f"{odd}%j|{odd}"
    Path("helper.py").write_text("raise SystemExit('edited')")
    slurm("scontrol", "release", slurm("squeue", "-h", "--partition=low", "-o%F").strip())
    wait_for_the_queue()
    for lr in (0.05, 0.1):
        assert summary(f"{odd}/lr={lr}")["status"] == "finished", logs()
        config = tomllib.loads(Path(odd, f"lr={lr}", "config.toml").read_text())
        assert (config["lr"], config["model_args"]) == (lr, {"note": f"{odd}%\n"})
    assert Path("set up").exists() and not Path("sprung").exists()


def test_a_job_at_its_time_limit_is_requeued_and_ends_bit_identical(short_of_time, unbroken):
    assert_requeued_without_loss(short_of_time, unbroken, "SIGUSR2")
