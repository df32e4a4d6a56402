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
from dtrain.data.loading import advice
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
    with pytest.raises(UserError, match="The data has changed"):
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


@pytest.mark.parametrize(("slow", "verdict"), [("step", "the model's step"), ("reading", "reading. Try --cache")])
def test_the_doctor_names_the_slow_stage(slow, verdict, monkeypatch, capsys):
    monkeypatch.setattr(timing, "_SECONDS", 0.1)
    monkeypatch.setenv("NET_STEP_SECONDS", "0.3" if slow == "step" else "0")
    Path("mine.py").write_text(
        "import time, torch\nclass Data:\n    targets = [0, 1] * 8\n    def __len__(self): return 16\n"
        f"    def __getitem__(self, n): time.sleep({0.05 * (slow == 'reading')}); return torch.zeros(3, 9, 9), n % 2\n"
    )
    run(["doctor", "--only", "speed", *tiny_flags(data="mine.py:Data", batch_size=4, workers=0)])
    assert f"The bottleneck is {verdict}" in capsys.readouterr().out
    if slow == "reading":
        train(data="mine.py:Data", batch_size=4, workers=0, log_every=1, steps=5)
        assert capsys.readouterr().out.count("waits for data") == 1


@pytest.mark.parametrize("cache", ["auto", "decoded"])
def test_the_doctor_advises_shrinking_large_photos_which_a_decoded_cache_leaves_encoded(cache, monkeypatch, capsys):
    monkeypatch.setattr(timing, "_seconds_per_call", lambda work, world, warm_up: warm_up)  # the loader's is longest
    monkeypatch.setattr(timing, "_time_samples", lambda *arguments: (0.001, 1.0))
    for name in ("ant", "bee"):
        Path("d", name).mkdir(parents=True)
        Image.new("RGB", (1200, 1000)).save(f"d/{name}/0.jpg")
    monkeypatch.setattr(advice, "MOST_WORKERS", 0)  # more workers are not the advice, however many cores there are
    run(["doctor", "--only", "speed", *tiny_flags(data="d", batch_size=2, workers=0, image_size=16, cache=cache)])
    said = capsys.readouterr().out
    assert "`--cache-max-side 48` should help most" in said
    assert "--cache decoded" not in said
