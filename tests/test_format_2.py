"""What dtrain 0.2.0 stored must open and resume. The fixtures are never written again.

fixtures/v2-release holds what that release added, or stored in a new version, with the answers that it gave: see
make_runs.py there. test_format_1.py covers the rest.
"""

import importlib.util
import inspect
import io
import json
import os
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from PIL import Image
from support.runs import curve, metrics, run, saved, summary
from support.stored import (
    ONE_TASK_OF_JOB_7,
    assert_reached,
    assert_same_batch,
    copy_release,
    expected_of,
    replayed,
    runs_of,
    start_again,
)

import dtrain
from dtrain.cli import main
from dtrain.cluster import job
from dtrain.data.transforms import jpeg, jpeg_regions
from dtrain.data.transforms.box import Box

RUNS = runs_of("v2-release")
UNFINISHED = [name for name in RUNS if name != "finished"]
FROM_A_COMMAND = [name for name in RUNS if name != "from-python"]


@pytest.fixture(autouse=True)
def released_runs(own_folder):
    copy_release("v2-release")


@pytest.fixture
def released(name, need):
    """The entry of runs.json for the test's parameter `name`."""
    if "parquet" in name:
        need(importlib.util.find_spec("pyarrow"), "needs pyarrow")
    return RUNS[name]


def expected_json(name):
    return json.loads(Path("expected", f"{name}.json").read_text())


def part_of(now, before):
    """The entries of `now` that `before` has too. A later release may add settings, scores and fields."""
    return {key: now[key] for key in before}


def assert_validates_as_released(words, expected, exact_pixels):
    assert main.run(["eval", *words, "--out", "evaluated"]) == 0
    with np.load("evaluated/samples.npz") as samples:
        assert samples["keys"].tolist() == expected["keys"]
        assert samples["labels"].tolist() == expected["labels"].tolist()
        np.testing.assert_allclose(samples["outputs"], expected["outputs"], atol=1e-5 if exact_pixels else 5e-3)


@pytest.mark.parametrize("name", FROM_A_COMMAND)
def test_a_released_run_draws_the_batches_that_the_release_drew(released, name):
    for expected in expected_of(name)["batches"]:
        assert_same_batch(replayed(released["folder"], expected["step"]), expected, released["exact_pixels"])


@pytest.mark.parametrize("name", FROM_A_COMMAND)
def test_a_released_run_keeps_its_validation_samples_and_their_labels(released, name):
    assert_validates_as_released([released["folder"]], expected_of(name)["val"], released["exact_pixels"])


@pytest.mark.parametrize("name", UNFINISHED)
def test_the_same_command_finds_a_released_run_and_ends_where_the_release_did(released, name, monkeypatch):
    folder, exact_pixels, expected = released["folder"], released["exact_pixels"], expected_of(name)
    folders, before = sorted(os.listdir("runs")), saved(folder)
    start_again(released["command"], monkeypatch)
    assert sorted(os.listdir("runs")) == folders
    ending, after = summary(folder), saved(folder)
    assert ending["status"] == "finished"
    assert ending["starts"][-1]["step"] == before["step"]
    assert after["step"] == expected["step"]
    assert after["classes"] == expected["classes"]
    assert_reached(after["model"], expected["model"], before["model"], exact_pixels)
    if exact_pixels:
        assert part_of(ending["val"], expected["scores"]) == pytest.approx(expected["scores"], rel=1e-4)
        assert part_of(ending["best"], expected["best"]) == pytest.approx(expected["best"], rel=1e-4)
    assert curve(folder, "train/loss") == [line["step"] for line in metrics(folder)]


def test_no_setting_that_decides_a_run_has_another_default():
    """An identity leaves out the defaults, so a stored run would take a new one without a word."""
    defaults = expected_json("defaults")
    assert part_of(json.loads(json.dumps(vars(dtrain.Config()))), defaults) == defaults


def test_the_index_in_a_released_seekable_jpeg_spares_the_search_for_markers(monkeypatch):
    with tarfile.open(min(Path("seekable").rglob("*.tar"))) as shard:
        data = shard.extractfile(min(name for name in shard.getnames() if name.endswith(".jpg"))).read()
    layout = jpeg.parse(data).layout
    region = layout.tiles_under(Box(top=64, left=64, height=48, width=64))
    monkeypatch.setattr(jpeg_regions, "_searched_lengths", lambda *_: pytest.fail("the index was not used"))
    cut = bytes(jpeg_regions.cut(data, layout, region))
    part, whole = (np.asarray(Image.open(io.BytesIO(file))) for file in (cut, data))
    inside = np.s_[1:-1, 1:-1]  # the colour at an edge depends on the pixels beyond it
    np.testing.assert_array_equal(part[inside], region.of(whole)[inside])


def test_a_released_loader_state_continues():
    expected = expected_json("loader")
    loader = dtrain.Loader("packed-tags", 4, image_size=8, lanes=2, seed=5, workers=0)
    loader.load_state_dict(expected["state"])
    assert [loader.keys for _ in loader] == expected["keys"]


def test_an_export_still_says_all_that_a_released_one_said():
    def description(path):
        with safetensors.safe_open(path, "pt") as file:
            return json.loads(file.metadata()["dtrain"])

    assert main.run(["export", RUNS["finished"]["folder"], "--out", "new.safetensors"]) == 0
    before = description("export.safetensors")
    assert part_of(description("new.safetensors"), before) == before


def test_a_released_export_brings_its_classes_and_preprocessing():
    flags = "--pretrained export.safetensors --model net.py:net --data scans.csv --fold-field kfold --fold 2"
    words = [*flags.split(), "--device", "cpu", "--precision", "fp32"]
    assert_validates_as_released(words, expected_of("finished")["val"], exact_pixels=True)


def test_the_same_command_finds_a_released_sweep_and_leaves_it_alone():
    sweep = expected_json("sweep")

    def checkpoints():
        return {path: path.read_bytes() for path in Path("runs").rglob("*.pt")}

    before = checkpoints()
    assert main.run(sweep["command"].split()) == 0
    assert checkpoints() == before


def test_a_released_sweep_is_compared_from_its_stored_samples(capsys):
    sweep = expected_json("sweep")
    shutil.rmtree("tiles")  # so that no run can be evaluated again
    flags = "--paired --out-of-fold --metric top1 loss auroc --json"
    assert main.run(["compare", sweep["folder"], *flags.split()]) == 0
    assert_holds(json.loads(capsys.readouterr().out), sweep["comparison"])


def assert_holds(now, before):
    """The JSON value `now` has all that `before` has, with numbers that are the same but for rounding."""
    if isinstance(before, dict):
        for key in before.keys() - {"low", "high"}:  # how an interval is worked out is no stored format
            assert_holds(now[key], before[key])
    elif isinstance(before, list):
        for item_now, item_before in zip(now, before, strict=True):
            assert_holds(item_now, item_before)
    elif isinstance(before, float):
        assert now == pytest.approx(before, rel=1e-4, abs=1e-6)
    else:
        assert now == before


@pytest.mark.processes
def test_a_job_that_the_release_queued_still_starts(monkeypatch):
    """The job's pickle names `dtrain.cluster.job.run_task`, and holds every setting of the release."""
    for variable, value in ONE_TASK_OF_JOB_7.items():
        monkeypatch.setenv(variable, value)
    run(0, "queued/slurm", target=("-m", "submitit.core._submit"))  # the batch script's last line
    assert summary("queued")["status"] == "finished"
    # The job has the flags of the finished run.
    torch.testing.assert_close(saved("queued")["model"], expected_of("finished")["model"], atol=1e-4, rtol=0)


def test_a_check_of_the_cluster_that_the_release_queued_still_fits_its_function():
    call = pickle.loads(Path("queued-doctor/slurm/7_submitted.pkl").read_bytes())
    arguments = inspect.signature(call.function).bind(*call.args).arguments
    assert call.function is job.examine_task
    assert dtrain.Config(**arguments["settings"]).device == "cpu"
