"""`dtrain predict --embeddings`."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from support import runs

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

    _, *rows = csv.reader(Path("e.csv").read_text().splitlines())
    assert [row[0] for row in rows] == keys
    np.testing.assert_array_equal(np.array([row[1:] for row in rows], np.float32), vectors)
    records = [json.loads(line) for line in Path("e.jsonl").read_text().splitlines()]
    np.testing.assert_array_equal(np.array([record["embedding"] for record in records], np.float32), vectors)


def test_the_input_of_a_convolutional_head_is_averaged_over_the_image():
    model = torchvision.models.squeezenet1_1(num_classes=3).eval()
    images = torch.randn(2, 3, 48, 48)
    torch.testing.assert_close(Embedder(model, 3)(images), model.features(images).mean(dim=(2, 3)))


def test_a_name_that_promises_another_format_is_refused():
    with pytest.raises(UserError, match=r"End the name in \.npz"):
        main.run(["predict", "run", "--data", "shapes", "--embeddings", "--out", "e.npy"])
