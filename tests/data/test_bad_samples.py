import json
from pathlib import Path

import pytest
from support.images import numbered, write_folder, write_tar
from support.runs import summary, train

import dtrain
from dtrain.config import Config
from dtrain.data.loading.bad_samples import BadSamples
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runs.dataset import open_dataset
from dtrain.runs.resolve import resolve

# One epoch reads every image, and a constant rate lets a finished run be extended.
SETTINGS = {"image_size": 16, "schedule": "constant", "warmup_steps": 0, "workers": 0}


@pytest.fixture
def data(tmp_path):
    write_folder(tmp_path / "data/train", 8, size=(16, 16))
    write_folder(tmp_path / "data/val", 3, size=(16, 16))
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


def known_after_loading(descriptions, data):
    """What is left of a format-1 checkpoint's images, after a further round trip through today's format."""
    given = Config(data=data, image_size=8)
    dataset = open_dataset(given, World())
    config = resolve(given, next(iter(dataset.splits.values())), dataset.task)
    state = {"bad_samples": dict.fromkeys(descriptions, "an earlier reason")}
    for _ in range(2):
        bad_samples = BadSamples(9)
        bad_samples.load_state_dict(state, dataset.splits)
        bad_samples.check_again(dataset.splits, config, World())
        state = json.loads(json.dumps(bad_samples.state_dict()))
    return bad_samples.known


def test_a_format_1_path_is_found_in_the_moved_folder_unless_repaired(data):
    damage(data / "val/bee/002.jpg")
    known = known_after_loading(["/once in a time/val/bee/002.jpg", "/once in a time/train/ant/001.jpg"], data)
    assert known == {str(data / "val/bee/002.jpg"): "it is empty"}


def test_a_format_1_sample_is_found_in_the_moved_shard(tmp_path):
    members = [("a.png", numbered(0)), ("a.cls", b"0"), ("b.png", b"no image"), ("b.cls", b"1")]
    shard = write_tar(tmp_path / "shards/0.tar", members)
    assert list(known_after_loading(["b in /old/0.tar"], shard)) == [f"b in {shard}"]


def test_a_loader_stops_counting_a_repaired_image(data):
    first, second = Path(data, "val/ant/000.jpg"), Path(data, "val/cat/002.jpg")
    held = damage(first)
    loader = dtrain.Loader(data, 3, train=False, image_size=8, max_bad_samples=1, workers=0, cache="none")
    assert sum(len(labels) for _, labels in loader) == 8
    first.write_bytes(held)
    damage(second)
    assert sum(len(labels) for _, labels in loader) == 8
    damage(first)
    with pytest.raises(UserError, match="2 images are unreadable"):
        list(loader)
