import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.images import encoded
from support.runs import train
from tensorboard.summary.writer.record_writer import RecordWriter

import dtrain
from dtrain.data.index import formats
from dtrain.data.index.formats import absolute, open_source
from dtrain.data.sources.arrays import ArraySource
from dtrain.data.sources.view import View
from dtrain.distributed.world import World
from dtrain.errors import UserError


def field(number, content):
    length = len(content)
    return bytes([number << 3 | 2, *([length] if length < 128 else [length & 0x7F | 0x80, length >> 7])]) + content


def write_tfrecord(path, samples):
    with open(path, "wb") as file:
        for image, label in samples:
            features = {b"label": field(3, field(1, bytes([label]))), b"image": field(1, field(1, image))}
            entries = [field(1, field(1, name) + field(2, feature)) for name, feature in features.items()]
            RecordWriter(file).write(field(1, b"".join(entries)))


@pytest.fixture
def tfrecords(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    monkeypatch.setattr(formats, "FORMATS", [formats.Format("tfrecord_format", r"\.tfrecord"), *formats.FORMATS])
    colours = [(240, n, 0) if n % 2 else (0, n, 240) for n in range(64)]
    samples = [(encoded(Image.new("RGB", (16, 16), colour)), n % 2) for n, colour in enumerate(colours)]
    write_tfrecord("a.tfrecord", samples)
    return samples


def test_a_format_of_one_file_and_one_row_is_read_and_trained_on(tfrecords):
    source = open_source("a.tfrecord", "--data", dtrain.Config(), World())["all"]
    assert [source.read(n) for n in range(len(source))] == [((image,), label) for image, label in tfrecords]
    assert train(data="a.tfrecord", val_fraction=0.25, max_samples=None, batch_size=8, epochs=6).best["top1"] == 100


def test_the_example_format_refuses_a_cut_file(tfrecords):
    os.truncate("a.tfrecord", os.path.getsize("a.tfrecord") - 9)
    with pytest.raises(UserError, match="cut short or damaged at the record 63"):
        dtrain.Loader("a.tfrecord")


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


def test_a_view_selects_whole_rows_of_vector_labels():
    source = ArraySource("a", np.zeros((64, 2, 2, 3), np.uint8), np.arange(128).reshape(64, 2), classes=())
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
