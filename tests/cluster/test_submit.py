"""What needs no cluster."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.runs import events, summary, train
from support.servers import serving
from support.slurm import submit
from tensorboard.plugins.hparams import metadata

from dtrain.cli import main
from dtrain.cluster import job
from dtrain.errors import UserError

SITE = Path(__file__).parents[2] / "slurm" / "site.toml"


def test_a_dry_run_prints_the_script_and_touches_nothing(capsys):
    submit(
        "--dry-run", "--site", SITE, "--nodes", "2", "--gpus-per-node", "4", "--time", "1-00", "--sbatch", "exclusive"
    )
    script = capsys.readouterr().out
    options = ["nodes=2", "ntasks-per-node=4", "partition=gpu", "time=1440", "signal=USR2@300", "exclusive", "requeue"]
    assert script.startswith("#!/bin/bash") and all(f"#SBATCH --{option}\n" in script for option in options)
    assert not os.path.exists("run")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--job-name", "a\n#SBATCH --exclusive"], "--job-name"),
        (["--sbatch", "x y"], "--sbatch x y"),
        (["--sbatch", "output=a"], "dtrain itself sets"),
        (["--sweep", "lrr=1,2"], "Did you mean lr"),
        (["--sweep", "lr=1,1"], "distinct values"),
        (["--nodes", "13"], "use at most 12 ranks"),
        (["--data", "nowhere"], "no such folder"),
    ],
)
def test_mistakes_are_refused_before_queueing(words, message):
    with pytest.raises(UserError, match=message):
        submit("--dry-run", *words)


def test_a_local_sweep_warns_that_its_runs_all_start_at_once(logged):
    submit("--dry-run", "--sweep", "seed=0,1")
    assert "at once" not in logged()
    submit("--dry-run", "--local", "--sweep", "seed=0,1")
    assert "all 2 runs at once" in logged()


def test_sync_bn_is_tried_as_it_will_run_on_the_gpus():
    assert submit("--dry-run", "--nodes", "24", sync_bn=True, device="auto") == 0  # one sample a rank is enough
    with pytest.raises(UserError, match="equally many micro-batches"):
        submit("--dry-run", "--nodes", "13", sync_bn=True, device="auto", micro_batch_size=1)


def test_a_path_that_slurm_would_rewrite_and_a_missing_sbatch_are_named(monkeypatch):
    with pytest.raises(UserError, match=r"--out .*50%j"):
        submit("--dry-run", out="50%j")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="no sbatch here"):
        submit()


@pytest.mark.processes
def test_a_local_job_trains_and_stores_no_credentials(photos, tmp_path, capfd):
    main.run(["pack", str(photos), "p"])
    out = "a b'$(touch sprung)"
    with serving(tmp_path / "p", authorization="Basic bWU6aHVudGVyMg==") as server:
        url = server.url.replace("//", "//me:hunter2@")
        assert submit("--local", "--wait", "--tasks-per-node", "2", data=url, image_size=16, out=out) == 0
    assert summary(out)["starts"][0]["world_size"] == 2 and "Finished at step 6" in capfd.readouterr().out
    assert not [path for path in Path().rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert not os.path.exists("sprung")


@pytest.mark.parametrize(
    ("visible", "present", "words", "gpus", "ranks"),
    [
        ("4,5,6", 3, ["--gpus-per-node", "2"], "4,5", "2"),
        ("4,GPU-a", 2, [], "4,GPU-a", "2"),
        (None, 4, [], "0,1,2,3", "4"),
        (None, 4, ["--tasks-per-node", "2"], "0,1,2,3", "2"),
        (None, 0, [], "", "1"),
    ],
)
def test_a_local_job_has_the_gpus_that_its_user_can_see(visible, present, words, gpus, ranks, monkeypatch):
    started = []
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr("torch.cuda.device_count", lambda: present)
    monkeypatch.setattr("dtrain.cluster.batch_script.uses_gpu", lambda device: present > 0)

    def start(command, shell, env):
        started.append((env["CUDA_VISIBLE_DEVICES"], env["SUBMITIT_LOCAL_NTASKS"]))
        return SimpleNamespace(pid=2**22, poll=lambda: 0)

    monkeypatch.setattr("submitit.local.local.subprocess", SimpleNamespace(Popen=start))
    submit("--local", *words, device="auto")
    assert started == [(gpus, ranks)]


def test_a_job_does_not_get_the_data_of_an_earlier_one_whose_url_had_a_password():
    first = {"data": "https://me:hunter2@example.org/shards"}
    assert job._with_secrets(job.without_secrets(first, 0), 0) == first
    second = {"data": "photos"}
    assert job._with_secrets(job.without_secrets(second, 0), 0) == second


def test_status_tabulates_runs_and_hparams_tell_them_apart(capsys):
    train(out="runs/[red]a", steps=2, lr=0.05)
    train(out="runs/deep/b", time_budget=0.001)
    capsys.readouterr()
    main.run(["status"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [row[:3] for row in rows[1:]] == [["[red]a", "finished", "2/2"], ["deep/b", "interrupted", "1/24"]]
    stored = events("runs/[red]a/tensorboard").PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    assert metadata.parse_session_start_info_plugin_data(stored).hparams["lr"].number_value == 0.05
