"""What earlier releases stored still opens, and continues as that release would have. See support/stored.py."""

import csv
import importlib.util
import inspect
import io
import json
import os
import pickle
import re
import runpy
import shlex
import shutil
import sys
import tarfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from PIL import Image
from support.runs import curve, metrics, run, saved, summary
from support.servers import serving
from support.stored import (
    ONE_TASK_OF_JOB_7,
    assert_reached,
    assert_same_batch,
    expected_of,
    replayed,
    stored_file,
    stored_json,
    unpack,
)
from support.torchvision_kernels import warp_with_torchvisions_edge

import dtrain
from dtrain.cli import main
from dtrain.data.transforms import jpeg, jpeg_regions, kernels
from dtrain.data.transforms.resampling import Box
from dtrain.errors import UserError

pytestmark = pytest.mark.slow

CPU = ["--device", "cpu", "--precision", "fp32", "--workers", "0"]


@dataclass
class Stored:
    """One run, as its place's runs.json lists it."""

    place: str
    name: str
    command: str | None  # None for a run from Python
    folder: str
    exact_pixels: bool
    program: str | None = None
    moved: bool = False  # whether its files are no longer where it found them

    def __str__(self):
        return f"{self.place}/{self.name}"

    @property
    def expected(self):
        return expected_of(self.place, self.name)

    @property
    def words(self):
        return self.command.split()

    @property
    def data_flags(self):
        """What a command needs to find the run's data, if that is now elsewhere."""
        if self.moved or self.name.startswith("served"):
            return ["--data", re.search(r"--data[ =](\S+)", self.command)[1]]
        return []

    @property
    def model_flags(self):
        return ["--model", "net.py:net"] if self.moved else []


RUNS = {
    f"{place}/{name}": Stored(place, name, **entry)
    for place in ("v1-release", "v2-release", "formats")
    for name, entry in stored_json(place, "runs.json").items()
}
# 0.1.0 trained on rows marked for validation, took label 10 for the eleventh name, and split by regression target.
MISREAD = ["v1-release/is-valid-column", "v1-release/numbered-folders", "v1-release/whole-number-targets"]
FINISHED = [name for name in RUNS if name.endswith("/finished")]
READ_RIGHTLY = [name for name in RUNS if name not in MISREAD]


@pytest.fixture
def seam_of_the_first_release(monkeypatch):
    """A rotation or a shear in 0.1.0 left a dark seam along its fill, one pixel wide, which today's kernel does not.

    In images as small as these, that would hide any other difference. So the seam, and nothing else, is put back.
    """
    monkeypatch.setattr(kernels, "warp", warp_with_torchvisions_edge)


@pytest.fixture
def stored(request, own_folder, need):
    """The run that the parameter names, among all the others of its place."""
    chosen = Stored(**vars(RUNS[request.param]))
    if "parquet" in chosen.name:
        need(importlib.util.find_spec("pyarrow"), "needs pyarrow")
    if chosen.place == "v1-release":
        request.getfixturevalue("seam_of_the_first_release")
    unpack(chosen.place)
    if chosen.name.startswith("served"):
        with serving(Path.cwd()) as server:
            chosen.command = chosen.command.replace("{server}", server.url)
            yield chosen
    else:
        yield chosen


def for_runs(names):
    return pytest.mark.parametrize("stored", names, indirect=True)


def command(*words):
    """Run `dtrain WORDS` in this process, which for that time has it as its command line."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "orig_argv", [sys.executable, "-m", "dtrain", *words])
        assert main.run(words) == 0


def start_again(stored):
    """Repeat the command, or the Python program, that started a run."""
    if stored.command:
        command(*stored.words)
    elif stored.program:
        runpy.run_path(os.path.abspath(stored.program), run_name="__main__")
    else:
        spec = importlib.util.spec_from_file_location("own_parts", os.path.abspath("own_parts.py"))
        program = importlib.util.module_from_spec(spec)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "own_parts", program)
            spec.loader.exec_module(program)
            program.train()


def part_of(now, before):
    """The entries of `now` that `before` has too. A later release may add scores and fields."""
    return {key: now[key] for key in before}


def unseen(stored):
    """The release's validation samples, without those of which the run trained on a copy."""
    val = stored.expected["val"]
    if stored.name != "copies":
        return val
    files = {str(path.relative_to("copies")): path.read_bytes() for path in Path("copies").glob("*/*")}
    trained_on = {content for key, content in files.items() if key not in val["keys"]}
    rows = [row for row, key in enumerate(val["keys"]) if files[key] not in trained_on]
    assert len(rows) == len(val["keys"]) - 2
    return {"keys": [val["keys"][row] for row in rows], "labels": val["labels"][rows], "outputs": val["outputs"][rows]}


def assert_scores(words, expected, exact_pixels):
    """`dtrain eval WORDS` sees these samples. The weights tell images apart, so equal outputs mean equal pixels."""
    command("eval", *words, "--out", "evaluated")
    with np.load("evaluated/samples.npz") as samples:
        assert samples["keys"].tolist() == expected["keys"]
        assert samples["labels"].flatten().tolist() == expected["labels"].flatten().tolist()
        outputs = samples["outputs"].reshape(expected["outputs"].shape)
        np.testing.assert_allclose(outputs, expected["outputs"], atol=1e-5 if exact_pixels else 5e-3, rtol=0)


@for_runs([name for name in READ_RIGHTLY if RUNS[name].command])
def test_a_stored_run_replays_its_batches_and_scores_its_validation_samples(stored):
    for expected in stored.expected["batches"]:
        assert_same_batch(replayed(stored.folder, expected["step"], *stored.data_flags), expected, stored.exact_pixels)
    if stored.expected["val"]:
        assert_scores([stored.folder, *stored.data_flags, *stored.model_flags], unseen(stored), stored.exact_pixels)


@for_runs([name for name in READ_RIGHTLY if name not in FINISHED])
def test_the_same_command_continues_a_stored_run_and_ends_where_its_release_did(stored, logged):
    expected, folders, before = stored.expected, sorted(os.listdir("runs")), saved(stored.folder)
    start_again(stored)
    assert sorted(os.listdir("runs")) == folders
    ending, after = summary(stored.folder), saved(stored.folder)
    assert ending["status"] == "finished"
    assert ending["starts"][-1]["step"] == before["step"]
    assert after["step"] == expected["step"]
    assert after["classes"] == expected["classes"]
    assert len(ending["bad_samples"]) == expected.get("bad_samples", 0)
    if stored.place == "v1-release":
        assert re.search("Changed: dtrain 0.1.0 -> .* not be bit-identical", logged())
    assert_reached(after["model"], expected["model"], before["model"], stored.exact_pixels)
    if expected.get("ema"):
        assert_reached(after["ema"], expected["ema"], before["ema"], stored.exact_pixels)
    if stored.name == "copies":
        assert ending["val"]["count"] == len(unseen(stored)["keys"])
    elif stored.exact_pixels:
        assert part_of(ending["val"], expected["scores"]) == pytest.approx(expected["scores"], rel=1e-4)
        if "best" in expected:
            assert part_of(ending["best"], expected["best"]) == pytest.approx(expected["best"], rel=1e-4)
    assert curve(stored.folder, "train/loss") == [line["step"] for line in metrics(stored.folder)]
    if stored.command:  # what it has now stored gives the release's last batches too
        last = expected["batches"][-1]
        assert_same_batch(replayed(stored.folder, last["step"], *stored.data_flags), last, stored.exact_pixels)


@for_runs(FINISHED)
def test_the_same_command_finds_a_finished_run_and_leaves_it_alone(stored):
    last = Path(stored.folder, "checkpoints", "last.pt")
    folders, before = sorted(os.listdir("runs")), last.read_bytes()
    start_again(stored)
    assert sorted(os.listdir("runs")) == folders
    assert last.read_bytes() == before
    assert summary(stored.folder)["status"] == "finished"


@for_runs(MISREAD)
def test_a_run_that_misread_its_data_is_refused_with_a_command_that_goes_on_from_its_checkpoint(stored):
    last = Path(stored.folder, "checkpoints", "last.pt")
    folders, before, step = set(os.listdir("runs")), last.read_bytes(), saved(stored.folder)["step"]
    with pytest.raises(UserError) as refusal:
        start_again(stored)
    assert set(os.listdir("runs")) == folders
    offered = re.search(r"\bdtrain ((?:train )?--[^`\n]*)", str(refusal.value))
    assert offered, refusal.value
    command(*shlex.split(offered[1]))
    assert last.read_bytes() == before
    (new,) = {path.parent for path in Path().rglob("summary.json") if path.parent.name not in folders}
    assert summary(new)["status"] == "finished"
    assert summary(new)["starts"][0]["step"] == step


def images_for(stored):
    return "scans" if "scans" in stored.command else "tiles"


def predict(stored):
    command("predict", stored.folder, "--data", images_for(stored), "--out", "predicted.csv")
    with open("predicted.csv") as file:
        assert len(list(csv.DictReader(file))) == len(list(Path(images_for(stored)).rglob("*.png")))


def export(stored):
    command("export", stored.folder, "--out", "new.safetensors")
    with safetensors.safe_open("new.safetensors", "pt") as file:
        assert json.loads(file.metadata()["dtrain"])["classes"] == stored.expected["classes"]


def compare(stored):
    command("compare", stored.folder, "--json")


def evaluate(stored):
    command("eval", stored.folder, "--out", "evaluated")
    assert Path("evaluated/samples.npz").exists()


def start_from(stored):
    flags = "--model net.py:net --data shapes --max-samples 8 --image-size 8 --batch-size 4 --steps 1 --out child"
    command(*flags.split(), "--pretrained", stored.folder, *CPU)
    assert summary("child")["status"] == "finished"


def branch(stored):
    command(*stored.words, "--resume-from", f"{stored.folder}/checkpoints/last.pt", "--steps", "11", "--out", "branch")
    assert summary("branch")["starts"][0]["step"] == saved(stored.folder)["step"]
    assert summary("branch")["step"] == 11


def use_as_recipe(stored):
    command("--recipe", f"{stored.folder}/config.toml", "--out", "again")
    assert_reached(saved("again")["model"], stored.expected["model"], saved(stored.folder)["model"], exact_pixels=True)


def show_status(stored):
    main.run(["status", stored.folder])


# Between them, each use meets both releases, and each kind of data meets a use.
USES = {
    predict: ["v1-release/twelve-bit", "v2-release/unknown-tags", "formats/parquet", "formats/16-bit", *MISREAD],
    export: ["v1-release/ema-metric", "v2-release/student", "formats/zip", "formats/child", *MISREAD],
    compare: ["v1-release/finished", "formats/finished"],
    evaluate: MISREAD,
    start_from: ["v1-release/shards", "v2-release/parquet-best-by-f1", "formats/beton", *MISREAD],
    branch: ["v1-release/lamb", "v2-release/packed-tags", "formats/csv", "formats/counted-shards"],
    use_as_recipe: ["v1-release/mixup-cutmix", "v2-release/grouped-two-targets", "formats/built-in-recipe"],
    show_status: ["v1-release/muon", "formats/folder"],
}


@pytest.mark.parametrize(
    ("use", "stored"), [(use, name) for use, names in USES.items() for name in names], indirect=["stored"]
)
def test_a_stored_run_opens_for(use, stored):
    last = Path(stored.folder, "checkpoints", "last.pt")
    before = last.read_bytes()
    use(stored)
    assert last.read_bytes() == before


@for_runs(["v1-release/finished", "formats/finished"])
def test_a_stored_run_loads_as_a_model(stored):
    expected = stored.expected["val"]
    model, transform, classes = dtrain.load_model(stored.folder)
    images = torch.stack([transform(f"tiles/{key}") for key in expected["keys"]])
    torch.testing.assert_close(model(images), expected["outputs"], atol=1e-5, rtol=0)
    assert classes == ["ant", "bee", "cat"]


@pytest.mark.parametrize(
    ("name", "data"), [("folder", "images"), ("shards", "shards"), ("manifest", "ages.csv"), ("shapes", "shapes")]
)
def test_a_stored_run_whose_data_has_moved_draws_the_same_batches_and_continues(name, data, seam_of_the_first_release):
    unpack("v1")
    folder, expected = f"runs/{name}", expected_of("v1", name)
    batch = replayed(folder, 6, "--data", data)
    assert batch.pop("keys") == expected["batch"].pop("keys")
    # Another CPU or library version may round a pixel the other way.
    assert (batch.pop("images").float() - expected["batch"].pop("images")).abs().mean() < 0.5
    torch.testing.assert_close(batch, expected["batch"])
    moved = {"data": data, "model": "net.py:net", "out": folder, "device": "cpu"}
    result = dtrain.train(dtrain.Config(recipe=f"{folder}/config.toml", **moved))
    assert result.status == "finished"
    assert result.steps_now == result.step - 3
    torch.testing.assert_close(saved(folder)["model"], expected["model"], atol=5e-3, rtol=0)
    assert curve(folder, "train/loss") == [line["step"] for line in metrics(folder)]


def test_a_loader_state_of_the_first_release_continues():
    unpack("v1", leave_out=["runs"])
    expected = stored_json("v1", "expected/loader.json")
    with closing(dtrain.Loader("shards", 6, image_size=12, workers=0)) as loader:
        loader.load_state_dict(expected["state"])
        assert [labels.tolist() for _, labels in loader] == expected["labels"]


LOADER_STATES = [
    ("v2-release", "packed-tags", stored_json("v2-release", "expected/loader.json")),
    *(("formats", *entry) for entry in stored_json("formats", "expected/loaders.json").items()),
]


@pytest.mark.parametrize(("place", "data", "expected"), LOADER_STATES, ids=[data for _, data, _ in LOADER_STATES])
def test_a_stored_loader_state_continues(place, data, expected, need):
    need(data != "parquet" or importlib.util.find_spec("pyarrow"), "needs pyarrow")
    unpack(place, leave_out=["runs"])
    with closing(dtrain.Loader(data, 4, image_size=8, lanes=2, seed=5, workers=0)) as loader:
        loader.load_state_dict(expected["state"])
        assert [loader.keys for _ in loader] == expected["keys"]


def test_the_index_in_a_stored_seekable_jpeg_spares_the_search_for_markers(monkeypatch):
    with tarfile.open(fileobj=io.BytesIO(stored_file("v2-release", "seekable/shard-000000.tar"))) as shard:
        data = shard.extractfile(min(name for name in shard.getnames() if name.endswith(".jpg"))).read()
    layout = jpeg.parse(data).layout
    region = layout.tiles_under(Box(top=64, left=64, height=48, width=64))
    monkeypatch.setattr(jpeg_regions, "_searched_lengths", lambda *_: pytest.fail("the index was not used"))
    cut = bytes(jpeg_regions.cut(data, layout, region))
    part, whole = (np.asarray(Image.open(io.BytesIO(file))) for file in (cut, data))
    inside = np.s_[1:-1, 1:-1]  # the colour at an edge depends on the pixels beyond it
    np.testing.assert_array_equal(part[inside], region.of(whole)[inside])


@for_runs(["v2-release/finished"])
def test_a_stored_export_brings_its_classes_and_preprocessing_and_a_new_one_says_as_much(stored):
    def description(path):
        with safetensors.safe_open(path, "pt") as file:
            return json.loads(file.metadata()["dtrain"])

    flags = "--pretrained export.safetensors --model net.py:net --data scans.csv --fold-field kfold --fold 2"
    assert_scores([*flags.split(), *CPU], stored.expected["val"], exact_pixels=True)
    command("export", stored.folder, "--out", "new.safetensors")
    before = description("export.safetensors")
    assert part_of(description("new.safetensors"), before) == before


def test_the_same_command_finds_a_stored_sweep_and_leaves_it_alone():
    def checkpoints():
        return {path: path.read_bytes() for path in Path("runs").rglob("*.pt")}

    unpack("v2-release")
    before = checkpoints()
    command(*stored_json("v2-release", "expected/sweep.json")["command"].split())
    assert checkpoints() == before


def test_a_stored_sweep_is_compared_from_its_stored_samples(capsys):
    unpack("v2-release")
    shutil.rmtree("tiles")  # so that no run can be evaluated again
    sweep = stored_json("v2-release", "expected/sweep.json")
    command("compare", sweep["folder"], "--paired", "--out-of-fold", "--metric", "top1", "loss", "auroc", "--json")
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
@pytest.mark.parametrize(
    ("place", "folder", "first_step"),
    [("v1-release", "queued", 0), ("v2-release", "queued", 0), ("formats", "queued", 0), ("formats", "preempted", 5)],
)
def test_a_job_that_a_release_queued_still_starts(place, folder, first_step, monkeypatch):
    """The job's pickle names `dtrain.cluster.job.run_task`, and holds every setting of its place's finished run."""
    unpack(place, leave_out=["runs"])
    for variable, value in ONE_TASK_OF_JOB_7.items():
        monkeypatch.setenv(variable, value)
    run(0, f"{folder}/slurm", target=("-m", "submitit.core._submit"))  # the batch script's last line
    assert summary(folder)["status"] == "finished"
    assert summary(folder)["starts"][-1]["step"] == first_step
    torch.testing.assert_close(saved(folder)["model"], expected_of(place, "finished")["model"], atol=1e-4, rtol=0)


def test_a_check_of_the_cluster_that_a_release_queued_still_fits_its_function():
    call = pickle.loads(stored_file("v2-release", "queued-doctor/slurm/7_submitted.pkl"))
    arguments = inspect.signature(call.function).bind(*call.args).arguments
    assert (call.function.__module__, call.function.__name__) == ("dtrain.cluster.job", "examine_task")
    assert arguments["settings"]["device"] == "cpu"
