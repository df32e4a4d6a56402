"""`replay` and `doctor`."""

import csv
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.images import write_folder
from support.runs import tiny_flags, train

from dtrain.cli.main import run
from dtrain.commands.doctor import timing
from dtrain.data.store.reader import TableSource
from dtrain.data.transforms.pipeline import Pipeline
from dtrain.engine import loop, stopping
from dtrain.engine.trainer import Trainer
from dtrain.errors import UserError


def test_replay_lists_a_steps_samples_and_refuses_changed_data(tmp_path, capsys):
    write_folder(tmp_path / "d", 8, classes=["=1+1", "b", "c"], size=(16, 16))
    train(data="d", batch_size=12, mixup=1)
    keys = []
    for step in (3, 4):
        capsys.readouterr()
        run(["replay", "run", "--step", str(step)])
        rows = list(csv.DictReader(capsys.readouterr().out.splitlines()[:13]))
        assert all(row["key"].startswith(row["label"]) for row in rows) and rows[0]["mixed_with"] == rows[1]["key"]
        keys += [row["key"] for row in rows]
    assert len(set(keys)) == 24 and "'=1+1/000.jpg" in keys
    assert Image.open("run/replay/4/batch.png").width > 1000
    Path("d/b/000.jpg").unlink()
    with pytest.raises(UserError, match=r"has changed since the run.*the training set's files"):
        run(["replay", "run", "--step", "1"])


def test_the_doctor_counts_measures_and_finds_faults(tmp_path, capsys):
    write_folder(tmp_path / "d/train", 4, size=(20, 30))
    write_folder(tmp_path / "d/val", 1, classes=["bee"], seed=1)
    assert run(["doctor", "--data", "d", "--only", "data"]) == 0
    pixels = np.array([Image.open(path) for path in Path("d/train").rglob("*.jpg")]).reshape(-1, 3) / 255
    said = capsys.readouterr().out
    measured = re.search(r"--mean (.*) --std (.*)", said)
    assert list(map(float, " ".join(measured.groups()).split())) == pytest.approx(
        [*pixels.mean(0), *pixels.std(0)], abs=1e-4
    )
    assert re.search(r"bee +4 +1\n", said) and "largest 20x30" in said
    shutil.copy("d/train/ant/002.jpg", "d/val/bee/copy.jpg")
    Path("d/train/cat/001.jpg").write_text("no")
    assert run(["doctor", "--data", "d", "--only", "data"]) == 1
    said = capsys.readouterr().out
    assert re.search(r"val/bee/copy.jpg = .*train/ant/002.jpg", said) and "cat/001.jpg: it is in no known" in said


class Clock:
    """Stands in for the module `time`. It moves only where a test says so, and by a tick whenever it is read."""

    seconds = 0.0

    def perf_counter(self):
        self.seconds += 1e-6
        return self.seconds

    monotonic = perf_counter


@pytest.fixture
def slow_down(monkeypatch):
    """A function that makes each call of a method take `seconds`, by the clock of the doctor and of the loop."""
    clock = Clock()
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(loop, "time", clock)
    monkeypatch.setattr(stopping, "time", clock)

    def slow_down(owner, name, seconds):
        method = getattr(owner, name)

        def slowly(*arguments, **keywords):
            clock.seconds += seconds
            return method(*arguments, **keywords)

        monkeypatch.setattr(owner, name, slowly)

    return slow_down


UNCACHED = {"max_samples": 16, "batch_size": 4, "workers": 0, "cache": "none", "augment": "resized-crop"}


@pytest.mark.parametrize(
    ("reading", "decoding", "verdict"),
    [
        (0.05, 0.05, "the model's step"),
        (0.3, 0.05, "reading. Try --cache"),
        (0.05, 0.3, "decoding. To keep up.* 2 core"),
    ],
)
def test_the_doctor_names_the_slow_stage(reading, decoding, verdict, slow_down, photos, capsys):
    slow_down(TableSource, "read", reading)
    slow_down(Pipeline, "open", decoding)
    slow_down(Trainer, "step", 1)
    run(["doctor", "--only", "speed", *tiny_flags(data=photos, image_size=16, **UNCACHED)])
    assert re.search(f"The bottleneck is {verdict}", capsys.readouterr().out)


@pytest.mark.parametrize(("reading", "warnings"), [(0.001, 0), (0.3, 1)])
def test_a_run_that_waits_for_data_says_so_once(reading, warnings, slow_down, photos, capsys):
    slow_down(TableSource, "read", reading)
    slow_down(Trainer, "step", 1)
    train(data=photos, image_size=16, log_every=1, steps=5, **UNCACHED)
    assert capsys.readouterr().out.count("waits for data") == warnings
