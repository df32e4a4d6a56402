from pathlib import Path

import pytest
from support.images import write_folder
from support.runs import assert_same_run, run, saved, summary, tiny_flags, train

import dtrain
from dtrain.errors import UserError

# One epoch reads every image, and a constant rate lets a finished run be extended.
SETTINGS = {"image_size": 16, "schedule": "constant", "warmup_steps": 0, "workers": 0}


@pytest.fixture
def data(tmp_path):
    write_folder(tmp_path / "data/train", 8, size=(16, 16))
    write_folder(tmp_path / "data/val", 3, size=(16, 16), seed=1)
    return tmp_path / "data"


def damage(path):
    """Empty a file, and return what it held."""
    held = path.read_bytes()
    path.write_bytes(b"")
    return held


def test_an_image_counts_once_after_the_data_moves_and_is_shown_where_it_is(data):
    names = ["train/bee/002.jpg", "val/cat/001.jpg"]
    for name in names:
        damage(data / name)
    train(data=data, epochs=1, max_bad_samples=2, **SETTINGS)
    moved = data.rename(data.with_name("moved"))
    train(data=moved, epochs=2, max_bad_samples=2, **SETTINGS)
    assert summary()["starts"][-1]["step"] == 1
    assert sorted(summary()["bad_samples"]) == [str(moved / name) for name in names]


def test_a_repaired_image_leaves_the_budget_to_another(data):
    held = damage(data / "train/bee/002.jpg")
    train(data=data, epochs=1, max_bad_samples=1, **SETTINGS)
    (data / "train/bee/002.jpg").write_bytes(held)
    damage(data / "val/ant/000.jpg")
    train(data=data, epochs=2, max_bad_samples=1, **SETTINGS)
    assert summary()["starts"][-1]["step"] == 1
    assert list(summary()["bad_samples"]) == [str(data / "val/ant/000.jpg")]


@pytest.mark.parametrize(("lost", "step"), [("val", 6), ("train/bee/002.jpg", None), ("", None)])
def test_a_run_whose_images_vanish_is_saved_and_ends_as_an_unbroken_one_once_they_are_back(data, lost, step):
    settings = SETTINGS | {"data": data, "batch_size": 4, "cache": "none", "log_every": 1, "val_every": 6}
    reported = []

    def vanish(report):
        reported.append(report.step)
        if report.step == 1:
            (data / lost).rename("away")

    with pytest.raises(UserError, match=r"Cannot read the image|in a row are unreadable"):
        train({"callbacks": [vanish]}, **settings)
    assert (summary()["status"], saved()["step"]) == ("failed", step or reported[-1])
    assert saved()["progress"]["placed_bad_samples"] == []
    Path("away").rename(data / lost)
    train(**settings)
    train(**settings, out="unbroken")
    assert_same_run("run", "unbroken")


def test_a_loader_counts_each_unreadable_image_once(data):
    damage(data / "val/ant/000.jpg")
    loader = dtrain.Loader(data, 3, train=False, image_size=8, max_bad_samples=1, workers=0, cache="none")
    assert [sum(len(labels) for _, labels in loader) for _ in range(2)] == [8, 8]
    damage(data / "val/cat/002.jpg")
    with pytest.raises(UserError, match="2 images are unreadable"):
        list(loader)


@pytest.mark.processes
def test_all_ranks_save_the_step_before_the_one_in_which_one_meets_an_unreadable_image(data):
    damage(data / "train/bee/002.jpg")  # the 11th image, so in the third batch
    words = tiny_flags(**SETTINGS, data=data, batch_size=4, shuffle="none", max_samples=None)
    said = run(2, *words, ok=False).stderr  # torchrun's store outlives the rank that is first to leave
    assert said.count("Cannot read the image") == 1 and "src/dtrain" not in said
    assert (summary()["status"], saved()["step"]) == ("failed", 2)
