import pytest
from support.images import write_folder
from support.runs import summary, train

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


def test_a_loader_counts_each_unreadable_image_once(data):
    damage(data / "val/ant/000.jpg")
    loader = dtrain.Loader(data, 3, train=False, image_size=8, max_bad_samples=1, workers=0, cache="none")
    assert [sum(len(labels) for _, labels in loader) for _ in range(2)] == [8, 8]
    damage(data / "val/cat/002.jpg")
    with pytest.raises(UserError, match="2 images are unreadable"):
        list(loader)
