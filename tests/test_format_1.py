"""What dtrain 0.1.0 stored must open and resume. The fixtures are never written again.

fixtures/v1 holds runs whose data has moved since. fixtures/v1-release holds runs that dtrain 0.1.0 left in their
default folders, with the answers that it gave for them: see make_runs.py there.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.runs import curve, metrics, saved, summary
from support.stored import (
    FIXTURES,
    ONE_TASK_OF_JOB_7,
    assert_reached,
    assert_same_batch,
    copy_release,
    expected_of,
    replayed,
    runs_of,
    start_again,
)
from support.torchvision_kernels import warp_with_torchvisions_edge

import dtrain
from dtrain.cli import main
from dtrain.data.transforms import kernels

MOVED_DATA = {"folder": "images", "shards": "shards", "manifest": "ages.csv", "shapes": "shapes"}
RUNS = runs_of("v1-release")
UNFINISHED = [name for name in RUNS if name != "finished"]
FROM_A_COMMAND = [name for name in RUNS if name != "from-python"]
WITH_VALIDATION = [name for name in FROM_A_COMMAND if "--policy" not in RUNS[name]["command"]]


@pytest.fixture(autouse=True)
def seam_of_the_release(monkeypatch):
    """A rotation or a shear in 0.1.0 left a dark seam along its fill, one pixel wide, which today's kernel does not.

    In images as small as these, that would hide any other difference. So the seam, and nothing else, is put back.
    """
    monkeypatch.setattr(kernels, "warp", warp_with_torchvisions_edge)


@pytest.fixture
def moved_runs(own_folder):
    shutil.copytree(FIXTURES / "v1", ".", dirs_exist_ok=True)


@pytest.fixture
def released_runs(own_folder):
    copy_release("v1-release")


@pytest.mark.parametrize("name", MOVED_DATA)
def test_a_stored_run_draws_the_same_batches_and_resumes(moved_runs, name):
    run, expected = f"runs/{name}", expected_of(name)
    batch = replayed(run, 6, "--data", MOVED_DATA[name])
    assert batch.pop("keys") == expected["batch"].pop("keys")
    # Another CPU or library version may round a pixel the other way.
    assert (batch.pop("images").float() - expected["batch"].pop("images")).abs().mean() < 0.5
    torch.testing.assert_close(batch, expected["batch"])
    moved = {"data": MOVED_DATA[name], "model": "net.py:net", "out": run, "device": "cpu"}
    result = dtrain.train(dtrain.Config(recipe=f"{run}/config.toml", **moved))
    assert result.status == "finished"
    assert result.steps_now == result.step - 3
    torch.testing.assert_close(saved(run)["model"], expected["model"], atol=5e-3, rtol=0)
    assert curve(run, "train/loss") == [line["step"] for line in metrics(run)]


def test_a_stored_loader_state_continues(moved_runs):
    expected = json.loads(Path("expected/loader.json").read_text())
    loader = dtrain.Loader("shards", 6, image_size=12)
    loader.load_state_dict(expected["state"])
    assert [labels.tolist() for _, labels in loader] == expected["labels"]


@pytest.mark.parametrize("name", FROM_A_COMMAND)
def test_a_released_run_draws_the_batches_that_the_release_drew(released_runs, name):
    for expected in expected_of(name)["batches"]:
        batch = replayed(RUNS[name]["folder"], expected["step"])
        assert_same_batch(batch, expected, RUNS[name]["exact_pixels"])


@pytest.mark.parametrize("name", WITH_VALIDATION)
def test_a_released_run_keeps_its_validation_samples_and_their_labels(released_runs, name):
    expected = expected_of(name)["val"]
    main.run(["eval", RUNS[name]["folder"], "--metric", "user_metrics.py:record", "--eval-batch-size", "64"])
    seen = torch.load("seen.pt", weights_only=True)
    assert seen["labels"].tolist() == expected["labels"].tolist()
    # The stored weights tell the images apart, so equal outputs mean the same samples in the same order.
    tolerance = 1e-5 if RUNS[name]["exact_pixels"] else 5e-3
    torch.testing.assert_close(seen["outputs"], expected["outputs"], atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", UNFINISHED)
def test_the_same_command_finds_a_released_run_and_ends_where_the_release_did(released_runs, name, monkeypatch, logged):
    folder, exact_pixels, expected = RUNS[name]["folder"], RUNS[name]["exact_pixels"], expected_of(name)
    folders, before = sorted(os.listdir("runs")), saved(folder)
    start_again(RUNS[name]["command"], monkeypatch)
    assert sorted(os.listdir("runs")) == folders
    ending, after = summary(folder), saved(folder)
    assert ending["status"] == "finished"
    assert re.search("Changed: dtrain 0.1.0 -> .* not be bit-identical", logged())
    assert ending["starts"][-1]["step"] == before["step"]
    assert after["step"] == expected["step"]
    assert after["classes"] == expected["classes"]
    assert len(ending["bad_samples"]) == expected["bad_samples"]
    assert_reached(after["model"], expected["model"], before["model"], exact_pixels)
    if expected["ema"]:
        assert_reached(after["ema"], expected["ema"], before["ema"], exact_pixels)
    if exact_pixels:
        scores = {key: ending["val"][key] for key in expected["scores"]}
        assert scores == pytest.approx(expected["scores"], rel=1e-4)
    assert curve(folder, "train/loss") == [line["step"] for line in metrics(folder)]


def test_the_same_command_finds_a_finished_released_run_and_leaves_it_alone(released_runs, monkeypatch):
    last = Path(RUNS["finished"]["folder"], "checkpoints", "last.pt")
    folders, stored = sorted(os.listdir("runs")), last.read_bytes()
    start_again(RUNS["finished"]["command"], monkeypatch)
    assert sorted(os.listdir("runs")) == folders
    assert last.read_bytes() == stored
    assert summary(RUNS["finished"]["folder"])["status"] == "finished"


def test_a_released_run_loads_as_a_model(released_runs):
    expected = expected_of("finished")["val"]
    model, transform, classes = dtrain.load_model(RUNS["finished"]["folder"])
    images = torch.stack([transform(f"tiles/{key}") for key in expected["keys"]])
    torch.testing.assert_close(model(images), expected["outputs"], atol=1e-5, rtol=0)
    assert classes == ["ant", "bee", "cat"]


@pytest.mark.processes
def test_a_job_that_the_release_queued_still_starts(released_runs):
    """The job's pickle names `dtrain.cluster.job.run_task`, and holds every setting of the release."""
    job = subprocess.run(
        [sys.executable, "-u", "-m", "submitit.core._submit", "queued/slurm"],  # the batch script's last line
        env=os.environ | ONE_TASK_OF_JOB_7,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert job.returncode == 0, job.stdout + job.stderr
    assert summary("queued")["status"] == "finished"
    # The job has the flags of the finished run.
    torch.testing.assert_close(saved("queued")["model"], expected_of("finished")["model"], atol=1e-4, rtol=0)
