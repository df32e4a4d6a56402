"""`dtrain predict --embeddings`."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from support import runs
from support.images import write_shards

import dtrain
from dtrain.cli import main
from dtrain.errors import UserError
from dtrain.models.embeddings import Embedder


def test_each_format_holds_the_vectors_from_which_the_head_makes_the_logits(photos):
    runs.train(data=str(photos), image_size=24, steps=2, eval_flip=True, workers=0)
    for out in ("e.npz", "e.csv", "e.jsonl"):
        main.run(["predict", "run", "--data", str(photos / "val"), "--embeddings", "--workers", "0", "--out", out])
    keys, vectors = np.load("e.npz")["keys"].tolist(), np.load("e.npz")["embeddings"]
    assert vectors.shape == (15, 64)

    model, transform, _ = dtrain.load_model("run")
    logits = model(torch.stack([transform(photos / "val" / key) for key in keys]))
    torch.testing.assert_close(model.head(torch.from_numpy(vectors)), logits)

    labels, classes = np.load("e.npz")["labels"], np.load("e.npz")["classes"]
    folders = [key.partition("/")[0] for key in keys]
    assert classes[labels].tolist() == folders

    _, *rows = csv.reader(Path("e.csv").read_text().splitlines())
    assert [tuple(row[:2]) for row in rows] == list(zip(keys, folders, strict=True))
    np.testing.assert_array_equal(np.array([row[2:] for row in rows], np.float32), vectors)
    records = [json.loads(line) for line in Path("e.jsonl").read_text().splitlines()]
    np.testing.assert_array_equal(np.array([record["embedding"] for record in records], np.float32), vectors)


def test_labels_follow_their_images_wherever_those_come_from(photos):
    result = runs.train(data=str(photos), image_size=24, steps=1, workers=0)
    shutil.copytree(photos, "all")
    shutil.copytree(photos / "val" / sorted(os.listdir(photos / "val"))[0], "all/test")

    found = dtrain.predict(result, "all", embeddings=True, workers=0, max_samples=60, out="e.jsonl")
    expected = [None if key.startswith("test/") else key.split("/")[1] for key in found["keys"]]
    assert None in expected and len(set(expected)) == 4
    assert [found["classes"][label] if label >= 0 else None for label in found["labels"]] == expected
    assert [json.loads(line)["label"] for line in Path("e.jsonl").read_text().splitlines()] == expected

    own = dtrain.predict(result, split="val", embeddings=True, workers=0)
    assert own["classes"][own["labels"]].tolist() == [key.partition("/")[0] for key in own["keys"]]
    assert dtrain.predict(result, "all/test", embeddings=True, workers=0).keys() == {"keys", "embeddings"}

    # Other classes than the head's, and targets.
    images = sorted(Path("all/test").iterdir())[:3]
    for cells, labels, classes in ((["z", "y", "z"], [1, 0, 1], ["y", "z"]), ([0.5, 1.5, -1], [0.5, 1.5, -1], [])):
        Path("m.csv").write_text("path,label\n" + "".join(map("{},{}\n".format, images, cells)))
        found = dtrain.predict(result, "m.csv", embeddings=True, workers=0)
        assert (found["labels"].tolist(), found["classes"].tolist()) == (labels, classes)

    # Shards, whose labels show only as they are read, and go past the head's three classes.
    write_shards(Path("shards"), [4, 3], label=lambda number: number)
    found = dtrain.predict(result, "shards", embeddings=True, workers=0, out="e.csv")
    assert found["labels"].tolist() == list(range(7))


def test_the_input_of_a_convolutional_head_is_averaged_over_the_image():
    model = torchvision.models.squeezenet1_1(num_classes=3).eval()
    images = torch.randn(2, 3, 48, 48)
    torch.testing.assert_close(Embedder(model, 3)(images), model.features(images).mean(dim=(2, 3)))


def test_a_name_that_promises_another_format_is_refused():
    with pytest.raises(UserError, match=r"End the name in \.npz"):
        main.run(["predict", "run", "--data", "shapes", "--embeddings", "--out", "e.npy"])
