"""The files in examples/ run as their docstrings say, and do what they claim."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
from PIL import Image
from sklearn.metrics import cohen_kappa_score
from support.runs import NETS, assert_same_run, metrics, run, saved, summary, tiny_flags

import dtrain
from dtrain.cli import main

EXAMPLES = Path(__file__).parents[1] / "examples"
STEP_OF_THE_KILL = 150  # in the third epoch of 64 steps

# One launch runs every example, so that each rank imports torch only once. Then it starts the first example again in
# another folder, where a callback kills the whole job. A callback is no part of a run's identity.
EVERY_EXAMPLE_THEN_A_KILL = f"""
import functools, os, runpy, sys
from pathlib import Path
import dtrain

examples = Path(sys.argv[1])
for name in ("feature_loss", "cohens_kappa", "picture_each_epoch", "own_loop"):
    runpy.run_path(str(examples / f"{{name}}.py"), run_name="__main__")

kill_torchrun = runpy.run_path({str(NETS)!r})["kill_torchrun"]

def kill_the_job(report):
    if report.step == {STEP_OF_THE_KILL}:
        kill_torchrun()

os.chdir("killed")
dtrain.train = functools.partial(dtrain.train, callbacks=[kill_the_job])
runpy.run_path(str(examples / "feature_loss.py"), run_name="__main__")
"""


def run_as_script(name):
    with torch.random.fork_rng():
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def assert_feature_loss_falls(folder):
    curve = [report["train/feature_loss"] for report in metrics(folder)]
    assert curve[-1] < 0.8 * curve[0]


def assert_kappa_picked_the_best(folder):
    model, _, _ = dtrain.load_model(folder)
    loader = dtrain.Loader("shapes", 512, train=False, device="cpu")
    ((images, labels),) = loader
    best = summary(folder)["best"]
    assert best["kappa"] == pytest.approx(cohen_kappa_score(labels, model(images).argmax(1)), abs=0.005)
    assert best["kappa"] == max(report.get("val/kappa", -1) for report in metrics(folder))
    assert summary(folder)["best_by"] == "kappa"


def assert_a_picture_each_epoch(folder):
    paths = sorted(Path(folder, "pictures").iterdir())
    assert [path.name for path in paths] == ["epoch-001.png", "epoch-002.png", "epoch-003.png"]
    assert len({Image.open(path).tobytes() for path in paths}) == 3


def assert_own_loop_learns(printed):
    scores = re.findall(r"epoch \d: top1 ([\d.]+) on 512 images", printed)
    assert len(scores) == 3
    assert float(scores[-1]) > 50


@pytest.mark.slow
def test_each_example_runs_in_one_process(capsys):
    for path in sorted(EXAMPLES.glob("*.py")):
        if path.name != "tfrecord_format.py":  # it needs a file, and is tested with the other formats
            run_as_script(path.name)
    assert_feature_loss_falls("runs/feature-loss")
    assert_kappa_picked_the_best("runs/cohens-kappa")
    assert_a_picture_each_epoch("runs/picture-each-epoch")
    assert_own_loop_learns(capsys.readouterr().out)


@pytest.mark.parametrize("name", ["cohens_kappa.py", "picture_each_epoch.py"])
def test_the_command_line_in_an_examples_docstring_runs(name):
    (line,) = re.findall(r"(?m)^ +dtrain (--.*)$", (EXAMPLES / name).read_text())
    words = [word.replace("examples/", f"{EXAMPLES}/") for word in shlex.split(line)]
    assert main.run([*words, *tiny_flags(epochs=1)]) == 0
    assert summary()["status"] == "finished"


@pytest.mark.processes
def test_each_example_runs_on_three_ranks_and_a_killed_feature_loss_run_ends_bit_identical(monkeypatch, tmp_path):
    Path("killed").mkdir()
    Path("launch.py").write_text(EVERY_EXAMPLE_THEN_A_KILL)
    done = run(3, EXAMPLES, target=["launch.py"], ok=False)
    assert summary("killed/runs/feature-loss").get("step") == STEP_OF_THE_KILL, done.stderr
    assert_feature_loss_falls("runs/feature-loss")
    assert_kappa_picked_the_best("runs/cohens-kappa")
    assert_a_picture_each_epoch("runs/picture-each-epoch")
    assert_own_loop_learns(done.stdout)

    monkeypatch.chdir("killed")
    saved_step = saved("runs/feature-loss")["step"]
    assert saved_step < STEP_OF_THE_KILL
    assert f"Resuming at step {saved_step}." in run(3, target=[EXAMPLES / "feature_loss.py"]).stdout
    assert_same_run("runs/feature-loss", tmp_path / "runs/feature-loss")
