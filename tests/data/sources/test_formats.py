import os
from pathlib import Path

import numpy as np
import pytest
import torch
from support.runs import train

import dtrain
from dtrain.data.index import formats
from dtrain.data.index.formats import absolute, open_source
from dtrain.data.sources.base import WHOLE, Source
from dtrain.data.sources.view import View
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runtime.seeding import digest


class Swatches(Source):
    """A made-up format: each line of the file is an image's one colour and its label, as in `ff0000 1`."""

    def __init__(self, path):
        rows = [line.split() for line in path.read_text().splitlines()]
        self.name = str(path)
        self.labels = np.array([int(label) for _, label in rows])
        self.colours = [list(bytes.fromhex(colour)) for colour, _ in rows]

    def read(self, index):
        return (np.full((16, 16, 3), self.colours[index], np.uint8),), self.labels[index]

    @property
    def fingerprint(self):
        return digest(self.colours, self.labels)


@pytest.fixture
def swatches(monkeypatch):
    row = formats.Format(
        name="swatches",
        recognises=lambda text: text.endswith(".swatches"),
        open=lambda request: {WHOLE: Swatches(request.path)},
    )
    monkeypatch.setattr(formats, "FORMATS", [row, *formats.FORMATS])
    Path("a.swatches").write_text("".join(f"f0{n:02x}00 0\n00{n:02x}f0 1\n" for n in range(32)))
    return "a.swatches"


def test_a_format_added_by_one_row_is_loaded(swatches):
    images, labels = next(iter(dtrain.Loader(swatches, 3, False, dtype=torch.uint8)))
    assert images[:, :, 0, 0].tolist() == [[240, 0, 0], [0, 0, 240], [240, 1, 0]]
    assert labels.tolist() == [0, 1, 0]


def test_a_format_added_by_one_row_is_trained_on(swatches):
    result = train(data=swatches, val_fraction=0.25, max_samples=None, batch_size=8, epochs=6)
    assert result.best["top1"] == 100


def test_data_that_no_format_recognises_is_refused_with_a_suggestion():
    with pytest.raises(UserError, match=r"no such folder, file or dataset.*cifar10"):
        dtrain.Loader("cifar-10")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("photos", "{here}/photos"),
        ("absent", "absent"),
        ("shapes", "shapes"),
        ("mnist:downloads", "mnist:{here}/downloads"),
        ("a-*.tar,b.tar", "{here}/a-*.tar::{here}/b.tar"),
        ("s3://bucket/set", "s3://bucket/set"),
        ("pipe:cat a.tar", "pipe:cat a.tar"),
    ],
)
def test_data_is_renamed_to_open_from_any_folder(given, expected):
    os.mkdir("photos")
    assert absolute(given) == expected.format(here=os.getcwd())


def test_a_view_selects_whole_rows_of_vector_labels(swatches):
    source = Swatches(Path(swatches))
    source.labels = np.arange(128).reshape(64, 2)
    view = View(source, np.array([1, 3]))
    assert view.labels.tolist() == [[2, 3], [6, 7]]
    assert view.read(1)[1].tolist() == [6, 7]


def test_unlabelled_data_is_opened_by_split_when_a_split_is_wanted(photos):
    rows = f"path,split\n{photos}/train/ant/000.jpg,train\n{photos}/train/ant/001.jpg,train\n"
    Path("m.csv").write_text(f"{rows}{photos}/val/ant/000.jpg,valid\n")

    def sizes(data, split):
        sources = open_source(str(data), "--data", dtrain.Config(), World(), labelled=False, split=split)
        return {name: len(source) for name, source in sources.items()}

    assert sizes("m.csv", "val") == {"train": 2, "val": 1}
    assert sizes("m.csv", None) == {"all": 3}
    assert sizes(photos, "val") == {"val": 15}
    assert sizes(photos, "test") == {"train": 48, "val": 15}
    assert sizes(photos / "val", "val") == {"all": 15}
    assert sizes(photos, None) == {"all": 63}
