"""Jobs that hang, lose a rank or never train, on a real SLURM. A fixture queues its jobs at once, to wait only once."""

import os
import shlex
from pathlib import Path

import pytest
from support.images import write_shards
from support.runs import cue, summary, train, wait_until
from support.servers import serving
from support.slurm import job_field, job_of, logs, slurm, submit, wait_for_the_end

from dtrain.cli import main
from dtrain.cluster.scheduler import is_cancelled, job_fields
from dtrain.cluster.status import describe

pytestmark = [pytest.mark.processes, pytest.mark.xdist_group("slurm")]

# sbatch's options, and what the job's tasks run. Shell commands stand in for ranks, since srun reports on any task.
DIES = "kill -KILL $BASHPID"  # torchrun would turn $$ into $
DIES_ONCE = '[ -n "$SLURM_RESTART_COUNT" ] || kill -SEGV $$'
TORCHRUN = "torchrun --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 --no-python"
SHELL_JOBS = {
    "always dies": ([], f"echo $SLURMD_NODENAME >> nodes; {DIES}"),  # srun may drop a killed task's output
    "named node": (["--nodelist=127.0.0.2"], DIES_ONCE),
    "other node excluded": (["--exclude=127.0.0.1"], DIES_ONCE),
    "one task fails": (["--ntasks=2"], '[ "$SLURM_PROCID" = 0 ] && exit 1; sleep 600'),
    "under torchrun": ([], f'[ -n "$SLURM_RESTART_COUNT" ] || {TORCHRUN} bash -c {shlex.quote(DIES)}'),
    "cancelled": ([], "touch started; trap 'kill -KILL $$' TERM; sleep 600 & wait"),
}
ONE_CORE = ["--cpus-per-task", "1"]
TRAINING_JOBS = {
    "hang": (["--tasks-per-node", "2"], [[2, 1, "hang"]]),
    "lost rank": (["--nodes", "2"], [[2, 1, "SIGKILL"]]),
    "error on rank 0": (["--nodes", "2"], [[2, 0, "raise"]]),
    "no requeue left": (["--fault-requeues", "1"], [[1, 0, "SIGKILL"], [2, 0, "SIGKILL"]]),
}


def queue_supervised(options, commands, folder):
    script = f"exec python -m dtrain supervise -- srun --kill-on-bad-exit=1 bash -c {shlex.quote(commands)}"
    return slurm("sbatch", "--parsable", "--open-mode=append", *options, "--wrap", script, cwd=folder).strip()


@pytest.fixture(scope="module")
def shell_job(cluster, tmp_path_factory):
    """A function from a name in SHELL_JOBS to the job's id and folder."""
    jobs = {}
    for name, (options, commands) in SHELL_JOBS.items():
        folder = tmp_path_factory.mktemp("shell")
        jobs[name] = (queue_supervised(options, commands, folder), folder)
    return jobs.get


@pytest.fixture(scope="module")
def ended_run(cluster, tmp_path_factory):
    """A function from a name in TRAINING_JOBS to the job's id and its run's folder, once the job has ended."""
    runs = {}
    for name, (words, cues) in TRAINING_JOBS.items():
        folder = tmp_path_factory.mktemp("training")
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            cue(patch, *cues)
            submit(*ONE_CORE, *words, steps=4, workers=0, hang_timeout=45 if name == "hang" else None)
        runs[name] = folder / "run"

    def ended(name):
        job = job_of(runs[name])
        wait_for_the_end(job)
        return job, runs[name]

    return ended


@pytest.fixture(scope="module", autouse=True)
def queue_everything(shell_job, ended_run):
    """So that the jobs of both kinds run side by side."""


def test_a_cancelled_job_is_not_requeued_even_if_its_task_dies(shell_job):
    job, folder = shell_job("cancelled")
    wait_until((folder / "started").exists)
    assert not is_cancelled(job_fields(job))
    slurm("scancel", job)
    assert is_cancelled(job_fields(job))
    wait_for_the_end(job)
    assert job_field(job, "JobState") == "CANCELLED"
    assert job_field(job, "Restarts") == "0"


def test_tasks_that_srun_kills_after_an_error_are_no_lost_ranks(shell_job):
    job, folder = shell_job("one task fails")
    wait_for_the_end(job)
    assert job_field(job, "Restarts") == "0", logs(folder)
    assert job_field(job, "JobState") == "FAILED"


@pytest.mark.parametrize("name", ["named node", "other node excluded"])
def test_a_node_that_the_job_cannot_do_without_is_not_excluded(shell_job, name):
    job, folder = shell_job(name)
    wait_for_the_end(job)
    assert job_field(job, "JobState") == "COMPLETED", logs(folder)
    assert job_field(job, "Restarts") == "1"
    assert "It may run on 127.0.0.2 again" in logs(folder)


def test_a_job_that_always_dies_moves_once_and_is_requeued_three_times(shell_job):
    job, folder = shell_job("always dies")
    wait_for_the_end(job)
    first, *later = (folder / "nodes").read_text().split()
    (other,) = {"127.0.0.1", "127.0.0.2"} - {first}
    assert later == [other, other, other]
    assert job_field(job, "ExcNodeList") == first
    assert "no requeue left (--fault-requeues 3)" in logs(folder)


def test_a_rank_that_torchrun_loses_is_told_from_an_error(shell_job):
    job, folder = shell_job("under torchrun")
    wait_for_the_end(job)
    assert f"Requeueing job {job} after a lost rank (1 of 3)" in logs(folder)
    assert job_field(job, "JobState") == "COMPLETED"


def test_a_job_that_loses_a_rank_is_requeued_and_then_shown_as_finished(ended_run):
    job, run = ended_run("lost rank")
    assert summary(run)["status"] == "finished", logs(run)
    assert f"Requeueing job {job} after a lost rank" in logs(run)
    assert job_field(job, "ExcNodeList") == "(null)"  # it needs both nodes
    (row,) = describe([run])
    assert (row["state"], row["error"], row["restarts"]) == ("finished", None, 1)


def test_the_error_of_the_rank_that_hosts_the_store_is_the_one_that_is_shown(ended_run):
    job, run = ended_run("error on rank 0")
    assert job_field(job, "Restarts") == "0", logs(run)
    assert "the cued failure" in describe([run])[0]["error"]


def test_the_setting_limits_the_requeues(ended_run):
    job, run = ended_run("no requeue left")
    assert job_field(job, "Restarts") == "1", logs(run)
    assert describe([run])[0]["state"] == "died"


def test_a_job_that_never_trains_does_not_pass_for_the_finished_run_that_it_was_to_extend(capfd):
    train(steps=2, schedule="constant")
    assert submit(*ONE_CORE, "--wait", "--setup", "exit 1", steps=4, schedule="constant") == 1
    assert "died: its job ended before it began to train" in capfd.readouterr().out
    assert submit(*ONE_CORE, "--wait", steps=2, schedule="constant") == 0  # there is nothing left to train
    assert describe([Path("run")])[0]["state"] == "finished"


def test_a_job_whose_time_limit_comes_while_it_waits_for_a_busy_server_is_requeued():
    def busy_at_the_time_limit(name, attempt):
        is_first_start = Path("run/job.json").exists() and job_field(job_of(), "Restarts") == "0"
        if name != "shard-000002.tar" or not is_first_start:
            return None
        slurm("scancel", "--signal=USR2", job_of())
        return 429, {"Retry-After": "800"}

    main.run(["pack", str(write_shards(Path("d"), [72])), "packed", "--shard-samples", "24"])  # no start reads them all
    with serving(Path("packed"), busy_at_the_time_limit) as server:
        submit(*ONE_CORE, "--setup", "export DTRAIN_CACHE=of-the-node", data=server.url + "/index.json", steps=3)
        wait_for_the_end(job_of())
    assert f"Requeueing job {job_of()} after a busy server (1 of 3)" in logs()
    assert summary()["status"] == "finished", logs()
    assert len(summary()["starts"]) == 2  # so the first start had begun to train


def test_a_hung_job_finishes_on_another_node(ended_run):
    job, run = ended_run("hang")
    assert summary(run)["status"] == "finished", logs(run)
    excluded = job_field(job, "ExcNodeList")
    assert f"after a hang on {excluded} (1 of 3)" in logs(run)
    assert {excluded, job_field(job, "NodeList")} == {"127.0.0.1", "127.0.0.2"}


def test_a_drained_node_does_not_count_as_a_spare(tmp_path):
    wait_until(lambda: not slurm("squeue", "-h"), 600)
    slurm("scontrol", "update", "NodeName=127.0.0.1", "State=DRAIN", "Reason=test")
    try:
        job = queue_supervised([], DIES_ONCE, tmp_path)
        wait_for_the_end(job)
    finally:
        slurm("scontrol", "update", "NodeName=127.0.0.1", "State=RESUME")
    assert job_field(job, "JobState") == "COMPLETED"
    assert "It may run on 127.0.0.2 again" in logs()


def test_the_doctor_examines_the_nodes_of_a_job_and_leaves_no_run():
    assert submit(*ONE_CORE, "--doctor", "--nodes", "2", "--wait", out="check") == 0, logs()
    assert os.listdir("check") == ["slurm"]
    assert len(list(Path("check/slurm").glob("*_log.out"))) == 2
    assert submit(*ONE_CORE, "--doctor", "--wait", "--setup", "exit 1", out="check") == 1
