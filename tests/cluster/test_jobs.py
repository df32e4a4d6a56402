"""Jobs on a real SLURM.

They spend most of their time waiting: for a requeue, a time limit or a long step. So each fixture whose name ends in
`_job` or `_jobs` only queues its jobs, and all those that the selected tests need are queued before the first test.
"""

import json
import os
import re
import resource
import shlex
import shutil
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.hangs import SHORTEN_TIMEOUT
from support.images import write_shards
from support.runs import NETS, assert_same_run, cue, run, summary, tiny_flags, train
from support.servers import serving
from support.slurm import (
    events_in,
    in_an_interactive_shell,
    job_field,
    job_of,
    logs,
    slurm,
    submit,
    wait_for,
    wait_for_the_end,
)

from dtrain.cli import main
from dtrain.cluster import cores
from dtrain.cluster.scheduler import is_cancelled, job_fields
from dtrain.cluster.status import describe
from dtrain.errors import UserError

pytestmark = [pytest.mark.processes, pytest.mark.xdist_group("slurm")]

SCRIPTS = sorted((Path(__file__).parents[2] / "slurm").glob("*.sbatch"))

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
HANGING_STEP = f"""
import os, time, torch
{SHORTEN_TIMEOUT}
def step(model, batch):
    if batch.step == 2 and os.environ["SLURM_PROCID"] == "1" and "SLURM_RESTART_COUNT" not in os.environ:
        set_hang_timeout(10)
        time.sleep(600)
    return {{"loss": torch.nn.functional.cross_entropy(model(batch.images), batch.targets)}}
"""
SHORT = {"steps": 4, "workers": 0, "max_samples": 48}
LONG = {"epochs": 10, "workers": 0}


@pytest.fixture(scope="module", autouse=True)
def queue_everything(cluster, request):
    for test in request.session.items:
        for name in test.fixturenames if test.module is request.module else ():
            if name.endswith(("_job", "_jobs")):
                request.getfixturevalue(name)


@pytest.fixture(scope="module")
def new_folder(tmp_path_factory):
    """A context that works in a new folder, with these cues for the model. It yields the folder."""

    @contextmanager
    def enter(*cues):
        folder = tmp_path_factory.mktemp("job")
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            patch.setenv("DTRAIN_CACHE", str(folder / "node-cache"))
            patch.setenv("DTRAIN_TABLES", str(folder / "table-cache"))
            cue(patch, *cues)
            yield folder

    return enter


@pytest.fixture(scope="module")
def meanwhile():
    """Calls a function in a thread, and returns its future. It must not depend on the current folder."""
    with ThreadPoolExecutor(4) as threads:
        yield threads.submit


def ended(run):
    """Wait for the end of a run's job, and return its id."""
    wait_for_the_end(job_of(run))
    return job_of(run)


# Stopping and being requeued


def submit_slow_at_first(*words):
    """Queue ./run on two nodes. Its 80 steps take 2 s each until it is requeued, and its ranks list them in ./seen."""
    Path("seen").mkdir()
    setup = ["export NET_RECORD=seen", '[ -n "$SLURM_RESTART_COUNT" ] || export NET_STEP_SECONDS=2']
    submit("--nodes", "2", "--setup", *setup, *words, fresh=True, **LONG)
    return Path("run").absolute()


@pytest.fixture(scope="module")
def preempted_job(new_folder, meanwhile):
    def preempt():
        wait_for(lambda: summary(run).get("step", 0) >= 3)
        # With 70 of each node's 128 CPUs, it fits beside all jobs but this one.
        slurm("sbatch", "--nodes=2", "--cpus-per-task=70", "--chdir=/", "-o", "/dev/null", "--wrap", "sleep 1")
        wait_for(lambda: describe([run])[0]["state"] == "queued")
        return run

    with new_folder():
        run = submit_slow_at_first("--partition", "low", "--cpus-per-task", "60")
    return meanwhile(preempt)


@pytest.fixture(scope="module")
def timed_out_job(new_folder, meanwhile):
    def cut_the_limit():
        """Once the job trains, its limit is moved to within the 5 minutes by which SLURM warns ahead."""
        wait_for(lambda: summary(run).get("step"))
        _, minutes, _ = job_field(job_of(run), "RunTime").split(":")
        slurm("scontrol", "update", f"JobId={job_of(run)}", f"TimeLimit={int(minutes) + 4}")
        wait_for(lambda: summary(run)["status"] != "running")
        slurm("scontrol", "update", f"JobId={job_of(run)}", "TimeLimit=240")
        return run

    with new_folder():
        run = submit_slow_at_first("--srun=env", "--srun=PATH=/nowhere")  # as in a container without scontrol
    return meanwhile(cut_the_limit)


@pytest.fixture(scope="module")
def unbroken(new_folder):
    with new_folder() as folder:
        run(2, *tiny_flags(**LONG))
    return folder / "run"


@pytest.fixture(scope="module")
def sample_script_jobs(new_folder):
    """Each sample script is queued in a subfolder, all from one interactive shell and with a slow `scontrol`."""
    with new_folder([1, 0, "time limit in a 40-second step"]) as folder:
        Path("bin").mkdir()
        scontrol = Path("bin/scontrol")
        scontrol.write_text(f'#!/bin/sh\n[ "$1" != requeue ] || sleep 10\nexec {shutil.which("scontrol")} "$@"\n')
        scontrol.chmod(0o755)
        lines = [f"export PATH={folder}/bin:$PATH"]
        for script in SCRIPTS:
            # torchrun starts a rank for each GPU. Under plain srun the job takes none, so that all three fit at once.
            gpus = 0 if script.stem == "srun" else 1
            options = ["--parsable", f"--gpus-per-node={gpus}", "--ntasks-per-node=1", "--cpus-per-task=1"]
            sbatch = shlex.join(["sbatch", *options, str(script), *tiny_flags(steps=4, workers=0)])
            lines.append(f"mkdir {script.stem}; (cd {script.stem}; {sbatch} >job)")
        in_an_interactive_shell("\n".join(lines), folder)
    return folder


# Faults


def queue_supervised(options, commands, folder):
    script = f"exec python -m dtrain supervise -- srun --kill-on-bad-exit=1 bash -c {shlex.quote(commands)}"
    return slurm("sbatch", "--parsable", "--open-mode=append", *options, "--wrap", script, cwd=folder).strip()


@pytest.fixture(scope="module")
def shell_jobs(tmp_path_factory):
    """For each name in SHELL_JOBS, the job's id and folder."""
    jobs = {}
    for name, (options, commands) in SHELL_JOBS.items():
        folder = tmp_path_factory.mktemp("shell")
        jobs[name] = (queue_supervised(options, commands, folder), folder)
    return jobs


@pytest.fixture(scope="module")
def hung_job(new_folder):
    with new_folder() as folder:
        Path("own.py").write_text(HANGING_STEP)
        submit("--tasks-per-node", "2", train_step="own.py:step", **SHORT)
    return folder / "run"


@pytest.fixture(scope="module")
def lost_rank_job(new_folder):
    with new_folder([2, 1, "SIGKILL"]) as folder:
        submit("--nodes", "2", **SHORT)
    return folder / "run"


@pytest.fixture(scope="module")
def broken_gpu_job(new_folder):
    """Its second start then meets an outage of the storage."""
    with new_folder([20, 1, "ecc"], [44, 0, "stale file"]) as folder:
        submit("--tasks-per-node", "2", **LONG)
    return folder / "run"


@pytest.fixture(scope="module")
def twice_killed_job(new_folder):
    with new_folder([1, 0, "SIGKILL"], [2, 0, "SIGKILL"]) as folder:
        submit("--fault-requeues", "1", **SHORT)
    return folder / "run"


# The tests that queue their own jobs come first, and wait for them while the others run.


def test_the_error_of_the_rank_that_hosts_the_store_is_shown_and_not_requeued(monkeypatch, capfd):
    cue(monkeypatch, [2, 0, "raise"])
    assert submit("--nodes", "2", "--wait", **SHORT) == 1
    assert re.search(r"Job \d+: failed: .*the cued failure", capfd.readouterr().out)
    (row,) = describe([Path("run")])
    assert row["state"] == "failed" and "the cued failure" in row["error"]
    assert job_field(job_of(), "Restarts") == "0", logs()


def test_a_cancelled_run_is_saved_and_not_requeued(monkeypatch):
    monkeypatch.setenv("NET_STEP_SECONDS", "0.5")
    submit(epochs=100)
    wait_for(lambda: summary().get("step"))
    with pytest.raises(UserError, match="already running"):
        submit(epochs=100)
    slurm("scancel", describe([Path("run")])[0]["job"])
    assert job_field(ended("run"), "Restarts") == "0"
    assert summary()["status"] == "interrupted"
    assert describe([Path("run")])[0]["state"] == "cancelled"
    monkeypatch.setattr("dtrain.cluster.status.queue_states", lambda jobs: {})  # once SLURM has forgotten the job
    assert describe([Path("run")])[0]["state"] == "cancelled"


def test_a_sweep_that_is_cancelled_in_the_queue_is_shown_so(monkeypatch):
    submit("--sbatch", "hold", "--sweep", "seed=0,1")
    runs = [Path("run/seed=0"), Path("run/seed=1")]
    assert [row["state"] for row in describe(runs)] == ["queued"] * 2
    slurm("scancel", job_of(runs[0]))
    assert [row["state"] for row in describe(runs)] == ["cancelled", "queued"]
    slurm("scancel", job_of(runs[0]).partition("_")[0])
    assert [row["state"] for row in describe(runs)] == ["cancelled"] * 2
    monkeypatch.setattr("dtrain.cluster.status.queue_states", lambda jobs: {})  # once SLURM has forgotten the job
    assert [row["state"] for row in describe(runs)] == ["cancelled"] * 2


def test_a_job_gets_the_cores_that_its_nodes_can_give(monkeypatch):
    monkeypatch.setattr(cores, "demand_of", lambda *arguments: cores.Demand(1000, 0.1, most_workers=500))
    submit("--gpus-per-node", "2", "--sbatch", "hold", device="auto")
    assert job_field(job_of(), "CPUs/Task") == "64"  # of 128
    slurm("scancel", job_of())


def test_a_sweep_runs_a_snapshot_side_by_side_and_text_stays_text():
    odd = "a b'c\"$(touch sprung);#"
    Path("helper.py").write_text(NETS.read_text())
    Path("mine.py").write_text("from helper import plain\ndef net(num_classes, note): return plain(num_classes)\n")
    words = ["--tasks-per-node", "2", "--cpus-per-task", "1", "--job-name", odd + "%j", "--sweep", "lr=0.05,0.1"]
    words += ["--sbatch", "hold", f"comment={odd}", "nodelist=127.0.0.1", "--setup", "touch 'set up'"]
    words += [
        "--srun=sh",
        "--srun=-c",
        """--srun=printf '%s|%s' "$0" "$(ulimit -Sn)" >told; exec "$@\"""",
        f"--srun={odd}",
    ]
    submit(*words, model="mine.py:net", model_args=f"note={odd}%\n", out=odd, steps=2)
    array, _, _ = job_of(f"{odd}/lr=0.1").partition("_")
    assert slurm("squeue", "-h", f"--jobs={array}", "-o%j|%k").strip() == f"{odd}%j|{odd}"
    assert "dtrain supervise" in slurm("scontrol", "write", "batch_script", array, "-")
    Path("helper.py").write_text("raise SystemExit('edited')")
    slurm("scontrol", "release", array)
    for lr in (0.05, 0.1):
        ended(f"{odd}/lr={lr}")
        assert summary(f"{odd}/lr={lr}")["status"] == "finished", logs()
        config = tomllib.loads(Path(odd, f"lr={lr}", "config.toml").read_text())
        assert (config["lr"], config["model_args"]) == (lr, {"note": f"{odd}%\n"})
    assert Path("set up").exists() and not Path("sprung").exists()
    assert Path("told").read_text() == f"{odd}|{resource.getrlimit(resource.RLIMIT_NOFILE)[1]}"


def test_a_job_that_never_trains_does_not_pass_for_the_finished_run_that_it_was_to_extend(capfd):
    train(steps=2, schedule="constant")
    assert submit("--wait", "--setup", "exit 1", steps=4, schedule="constant") == 1
    assert "died: its job ended before it began to train" in capfd.readouterr().out
    assert submit("--wait", steps=2, schedule="constant") == 0  # there is nothing left to train
    assert describe([Path("run")])[0]["state"] == "finished"


def test_a_job_whose_time_limit_comes_while_it_waits_for_a_busy_server_is_requeued():
    first_time = threading.Lock()  # SLURM holds a later signal back, and gives it to the next start

    def busy_at_the_time_limit(name, attempt):
        is_first_start = events_in("run", "submitted") and job_field(job_of(), "Restarts") == "0"
        if name != "shard-000002.tar" or not is_first_start:
            return None
        if first_time.acquire(blocking=False):
            slurm("scancel", "--signal=USR2", job_of())
        return 429, {"Retry-After": "800"}

    main.run(["pack", str(write_shards(Path("d"), [72])), "packed", "--shard-samples", "24"])  # no start reads them all
    with serving(Path("packed"), busy_at_the_time_limit) as server:
        submit("--setup", "export DTRAIN_CACHE=of-the-node", data=server.url + "/index.json", steps=3)
        wait_for_the_end(job_of())
    assert f"Requeueing job {job_of()} after a storage outage (1 of 3)" in logs()
    assert summary()["status"] == "finished", logs()
    assert len(summary()["starts"]) == 2  # so the first start had begun to train


def test_of_all_that_an_interactive_shell_starts_only_sruns_tasks_are_ranks(tmp_path):
    Path("ask.py").write_text(
        "import os, sys\n"
        "from dtrain.runtime.slurm_job import is_srun_task\n"
        "is_rank = 'SLURM_STEP_NUM_TASKS' in os.environ and is_srun_task(os.environ)\n"
        "print(sys.argv[1], is_rank, file=open('answers', 'a'))\n"
    )
    commands = """
        python ask.py shell
        setsid --wait python ask.py detached
        srun --overlap --ntasks=2 python ask.py step
        sbatch --wait --ntasks=2 --wrap 'python ask.py batch; srun python ask.py batch-step; exec python ask.py exec'
    """
    in_an_interactive_shell(commands, tmp_path)
    assert Path("answers").read_text().splitlines() == [
        "shell False",
        "detached False",
        *["step True"] * 2,
        "batch False",
        *["batch-step True"] * 2,
        "exec False",
    ]


def test_a_job_submitted_from_an_interactive_shell_has_its_own_ranks_and_variables(tmp_path):
    words = ["--nodes", "2", "--cpus-per-task", "1", "--setup", "env >inherited", *tiny_flags(steps=2, workers=0)]
    stale = "export MASTER_ADDR=127.0.0.2 SLURM_CPU_BIND=quiet,mask_cpu:0x100000000"
    in_an_interactive_shell(f"{stale}\npython -m dtrain submit {shlex.join(words)}", tmp_path)
    wait_for_the_end(job_of("run"))
    assert summary().get("status") == "finished", logs()
    assert summary()["starts"][0]["world_size"] == 2
    inherited = {line.partition("=")[0] for line in Path("inherited").read_text().splitlines()}
    assert inherited & {"MASTER_ADDR", "SLURM_CPU_BIND", "SLURM_PTY_PORT", "SLURM_STEP_NUM_TASKS"} == set()


def test_the_doctor_examines_the_nodes_of_a_job_and_leaves_no_run(tmp_path):
    # By this clock, all that the ranks time takes equally long.
    Path("sitecustomize.py").write_text("import itertools, time\ntime.perf_counter = itertools.count(0.0).__next__\n")
    even_clock = f"export PYTHONPATH={tmp_path}:$PYTHONPATH"
    assert submit("--doctor", "--nodes", "2", "--wait", "--setup", even_clock, out="check") == 0, logs()
    assert os.listdir("check") == ["slurm"]
    assert len(list(Path("check/slurm").glob("*_log.out"))) == 2
    assert submit("--doctor", "--wait", "--setup", "exit 1", out="check") == 1


def test_a_cancelled_job_is_not_requeued_even_if_its_task_dies(shell_jobs):
    job, folder = shell_jobs["cancelled"]
    wait_for((folder / "started").exists)
    assert not is_cancelled(job_fields(job))
    slurm("scancel", job)
    assert is_cancelled(job_fields(job))
    wait_for_the_end(job)
    assert job_field(job, "JobState") == "CANCELLED"
    assert job_field(job, "Restarts") == "0"


def test_tasks_that_srun_kills_after_an_error_are_no_lost_ranks(shell_jobs):
    job, folder = shell_jobs["one task fails"]
    wait_for_the_end(job)
    assert job_field(job, "Restarts") == "0", logs(folder)
    assert job_field(job, "JobState") == "FAILED"


@pytest.mark.parametrize("name", ["named node", "other node excluded"])
def test_a_node_that_the_job_cannot_do_without_is_not_excluded(shell_jobs, name):
    job, folder = shell_jobs[name]
    wait_for_the_end(job)
    assert job_field(job, "JobState") == "COMPLETED", logs(folder)
    assert job_field(job, "Restarts") == "1"
    assert "It may run on 127.0.0.2 again" in logs(folder)


def test_a_job_that_always_dies_moves_once_and_is_requeued_three_times(shell_jobs):
    job, folder = shell_jobs["always dies"]
    wait_for_the_end(job)
    first, *later = (folder / "nodes").read_text().split()
    (other,) = {"127.0.0.1", "127.0.0.2"} - {first}
    assert later == [other, other, other]
    assert job_field(job, "ExcNodeList") == first
    assert "no requeue left (--fault-requeues 3)" in logs(folder)


def test_a_rank_that_torchrun_loses_is_told_from_an_error(shell_jobs):
    job, folder = shell_jobs["under torchrun"]
    wait_for_the_end(job)
    assert f"Requeueing job {job} after a lost rank (1 of 3)" in logs(folder)
    assert job_field(job, "JobState") == "COMPLETED"


def test_a_job_that_loses_a_rank_is_requeued_and_then_shown_as_finished(lost_rank_job):
    run, job = lost_rank_job, ended(lost_rank_job)
    assert summary(run)["status"] == "finished", logs(run)
    assert f"Requeueing job {job} after a lost rank" in logs(run)
    assert job_field(job, "ExcNodeList") == "(null)"  # it needs both nodes
    (row,) = describe([run])
    assert (row["state"], row["error"], row["restarts"]) == ("finished", None, 1)


def test_the_setting_limits_the_requeues(twice_killed_job):
    assert job_field(ended(twice_killed_job), "Restarts") == "1", logs(twice_killed_job)
    assert describe([twice_killed_job])[0]["state"] == "died"


def test_a_hung_job_finishes_on_another_node_and_the_runs_log_tells_the_story(hung_job):
    run, job = hung_job, ended(hung_job)
    assert summary(run)["status"] == "finished", logs(run)
    excluded = job_field(job, "ExcNodeList")
    assert f"after a hang on {excluded} (1 of 3)" in logs(run)
    assert {excluded, job_field(job, "NodeList")} == {"127.0.0.1", "127.0.0.2"}
    assert [event["node"] for kind in ("requeued", "excluded") for event in events_in(run, kind)] == [excluded] * 2
    assert [len(events_in(run, kind)) for kind in ("submitted", "start", "saved", "job finished")] == [1, 2, 1, 1]


def test_an_ecc_error_requeues_away_from_its_node_and_an_outage_from_none_and_the_run_ends_bit_identical(
    broken_gpu_job, unbroken
):
    run, job = broken_gpu_job, ended(broken_gpu_job)
    assert summary(run)["status"] == "finished", logs(run)
    broken = job_field(job, "ExcNodeList")
    assert {broken, job_field(job, "NodeList")} == {"127.0.0.1", "127.0.0.2"}
    requeues = [(event["cause"], event["node"]) for event in events_in(run, "requeued")]
    assert requeues == [("hardware fault", broken), ("storage outage", "")]
    assert_same_run(run, unbroken)


def assert_requeued_without_loss(run, unbroken, signal):
    job = ended(run)
    assert f"by {signal}" in logs(run)
    for rank in (0, 1):
        steps = [json.loads(line)[0] for line in (run.parent / f"seen/{rank}.jsonl").read_text().splitlines()]
        assert steps == list(range(80)), logs(run)
    assert_same_run(run, unbroken)
    (row,) = describe([run])
    assert (row["state"], row["restarts"], row["job"]) == ("finished", 1, job)


def test_a_preempted_job_is_requeued_and_ends_bit_identical(preempted_job, unbroken):
    assert_requeued_without_loss(preempted_job.result(), unbroken, "SIGTERM")


def test_a_job_at_its_time_limit_is_requeued_and_ends_bit_identical(timed_out_job, unbroken):
    assert_requeued_without_loss(timed_out_job.result(), unbroken, "SIGUSR2")


@pytest.mark.parametrize("name", [script.stem for script in SCRIPTS])
def test_every_sample_script_saves_after_a_long_step_is_requeued_and_finishes(sample_script_jobs, name):
    folder = sample_script_jobs / name
    job = (folder / "job").read_text().strip()
    wait_for_the_end(job)
    last = summary(folder / "run")
    assert last.get("status") == "finished", logs(folder)
    assert job_field(job, "JobState") == "COMPLETED"
    first, second = last["starts"]
    assert second["step"] >= 2  # the long step was saved
    assert first["world_size"] == (1 if name == "one-node" else 2)
    assert not events_in(folder, "requeued")  # the time limit is no fault


def test_a_drained_node_does_not_count_as_a_spare(tmp_path):
    wait_for(lambda: not slurm("squeue", "-h"))
    slurm("scontrol", "update", "NodeName=127.0.0.1", "State=DRAIN", "Reason=test")
    try:
        job = queue_supervised([], DIES_ONCE, tmp_path)
        wait_for_the_end(job)
    finally:
        slurm("scontrol", "update", "NodeName=127.0.0.1", "State=RESUME")
    assert job_field(job, "JobState") == "COMPLETED"
    assert "It may run on 127.0.0.2 again" in logs()
