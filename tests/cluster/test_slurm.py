"""On a real two-node SLURM, started for these tests."""

import re
import tomllib
from pathlib import Path

import pytest
from support.runs import NETS, assert_same_run, consumed, cue, summary, wait_until
from support.slurm import job_field, job_of, logs, slurm, submit

from dtrain.cluster.status import describe
from dtrain.errors import UserError

pytestmark = [pytest.mark.processes, pytest.mark.xdist_group("slurm")]


def wait_for_the_queue():
    wait_until(lambda: not slurm("squeue", "-h"), 400)


def wait_for_the_requeue(job):
    wait_until(
        lambda: "Restarts=1" in slurm("scontrol", "show", "job", job) and "PENDING" in slurm("squeue", "-h", "-o%T")
    )
    assert describe([Path("run")])[0]["state"] == "queued"


@pytest.fixture(scope="module")
def unbroken(cluster, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert submit("--nodes", "2", "--wait", out=out, epochs=10) == 0
    return out


@pytest.mark.parametrize("cause", ["preemption", "time limit"])
def test_a_job_is_requeued_and_ends_bit_identical(unbroken, monkeypatch, cause):
    Path("seen").mkdir()
    monkeypatch.setenv("NET_RECORD", "seen")
    monkeypatch.setenv("NET_STEP_SECONDS", "2")
    monkeypatch.setenv("NET_PAUSE_WHILE", "slow")
    Path("slow").touch()
    submit("--nodes", "2", "--time", "2" if cause == "time limit" else "10", epochs=10, fresh=True)
    job = job_of("run")
    wait_until(lambda: summary().get("step", 0) >= 3)
    if cause == "preemption":
        slurm("sbatch", "-p", "high", "-N2", "--exclusive", "-o", "/dev/null", "--wrap", "sleep 1")
    wait_for_the_requeue(job)
    first = consumed("seen")
    Path("slow").unlink()
    wait_for_the_queue()
    assert ("by SIGTERM" if cause == "preemption" else "by SIGUSR2") in logs()
    assert sorted([*first, *consumed("seen")]) == list(range(80)), logs()
    assert_same_run("run", unbroken)
    assert describe([Path("run")])[0] | {"state": "finished", "restarts": 1, "job": job} == describe([Path("run")])[0]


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
    assert slurm("squeue", "-h", "-o%j|%k").strip() == f"{odd}%j|{odd}"
    Path("helper.py").write_text("raise SystemExit('edited')")
    slurm("scontrol", "release", slurm("squeue", "-h", "-o%F").strip())
    wait_for_the_queue()
    for lr in (0.05, 0.1):
        assert summary(f"{odd}/lr={lr}")["status"] == "finished", logs()
        config = tomllib.loads(Path(odd, f"lr={lr}", "config.toml").read_text())
        assert (config["lr"], config["model_args"]) == (lr, {"note": f"{odd}%\n"})
    assert Path("set up").exists() and not Path("sprung").exists()
