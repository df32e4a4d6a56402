"""The lines that open a run."""

import json
from pathlib import Path

import pytest
from support.images import numbered, write_folder, write_shards, write_tar
from support.runs import train

from dtrain import Config
from dtrain.commands.announce import describe_data
from dtrain.distributed.world import World
from dtrain.runs.dataset import open_for_training


def summary_of(data, **settings):
    config = Config(data=data, **settings)
    return [line.strip() for line in describe_data(open_for_training(config, World()), config)]


def test_the_log_has_the_splits_the_classes_and_what_was_left_out():
    write_folder(Path("d"), 5, classes=("cat", "dog"))
    Path("d/reef").mkdir()
    Path("d/reef/notes.txt").touch()
    train(data="d", val_fraction=0.2, batch_size=4, steps=1, image_size=16)
    log = Path("run/log.txt").read_text()
    assert f"Data: 8 train, 2 val; 2 classes\n  train: {Path.cwd()}/d\n  val: held out by --val-fraction 0.2\n" in log
    assert "classes: cat (4), dog (4)" in log
    assert "left out folders without images: reef" in log
    assert "left out what is no sample: 1 .txt" in log


def test_a_test_set_that_stands_in_for_validation_is_shown_as_such():
    write_folder(Path("d/train"), 1)
    write_folder(Path("d/test"), 1, seed=1)
    assert summary_of("d")[1:4] == ["train: d/train", "test: d/test", "val: the test set"]


@pytest.mark.parametrize(
    ("label_field", "expected"),
    [(None, "labels from cls; left out json, txt"), ("json", "labels from json.target; left out cls, txt")],
)
def test_the_fields_of_shards_are_shown(label_field, expected):
    members = {}
    for n in range(2):
        members |= {
            f"{n}.png": numbered(n),
            f"{n}.cls": b"%d" % n,
            f"{n}.json": b'{"target": %d}' % n,
            f"{n}.txt": b"a",
        }
    write_tar(Path("a.tar"), members.items())
    assert f"fields: images from png; {expected}" in summary_of("a.tar", label_field=label_field)


def test_classes_are_not_counted_where_that_takes_a_scan():
    write_shards(Path("d"), [3, 3])
    Path("d/sizes.json").write_text(json.dumps({"s-000.tar": 3, "s-001.tar": 3}))
    Path("d/s-001.tar").write_text("a scan would stop here")
    assert summary_of("d", num_classes=3)[-1] == "classes: 0, 1, 2"


def test_regression_shows_its_targets_range():
    write_shards(Path("d"), [3], label=lambda n: n + 0.5)
    assert summary_of("d")[-1] == "targets: 0.5 to 2.5, mean 1.5"
