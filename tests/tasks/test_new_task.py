"""A new kind of target is one file in `tasks/`, and the code that reads such labels."""

import csv
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.runs import NETS, assert_same_run, cue, metrics, summary, train

import dtrain
import dtrain.tasks
from dtrain.cli import main
from dtrain.data.index import formats
from dtrain.data.sources.base import WHOLE, Source
from dtrain.runtime.seeding import digest

TASK_FILE = '''
"""A vector of floats for each sample."""

import torch
import torch.nn.functional as F

from dtrain.tasks.base import Losses, Task
from dtrain.tasks.metrics.base import SampleMean


class Vectors(Task):
    name = "vectors"
    label_dtype = torch.float32
    loss_names = ("mse",)
    default_best_by = "distance"

    @classmethod
    def for_data(cls, config, data, class_list):
        return cls(num_outputs=data.labels.shape[1])

    def example_labels(self, count):
        return torch.linspace(0, 1, count * self.num_outputs).view(count, -1)

    def losses(self, name, config, train_data):
        return Losses(train=F.mse_loss, evaluation=F.mse_loss)

    def default_metrics(self, topk):
        def distance(outputs, labels):
            return (outputs - labels).norm(dim=1).mean()

        return [SampleMean("distance", distance, higher_is_better=False)]

    def predictions(self, outputs, top):
        return outputs.tolist()
'''
COLOURS = np.random.default_rng(0).integers(0, 256, (120, 3), np.uint8)
SETTINGS = {
    "data": "colours",
    "task": "vectors",
    "val_fraction": 0.2,
    "max_samples": None,
    "augment": "none",
    "image_size": 16,
}


class Colours(Source):
    """Images of one colour each. The label is that colour's red and green, from 0 to 1."""

    name = "colours"
    labels = COLOURS[:, :2] / 255
    fingerprint = digest(COLOURS)

    def read(self, index):
        return (np.tile(COLOURS[index], (16, 16, 1)),), self.labels[index]


@pytest.fixture(autouse=True)
def vectors(tmp_path_factory, monkeypatch):
    """As if vectors.py lay in the package `tasks`, and the source had its row in the table of formats."""
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "vectors.py").write_text(TASK_FILE)
    monkeypatch.setattr(dtrain.tasks, "__path__", [*dtrain.tasks.__path__, str(folder)])
    dtrain.tasks.known_tasks.cache_clear()
    monkeypatch.setitem(
        sys.modules, "colours", SimpleNamespace(index=lambda request: {WHOLE: Colours()}, __spec__=None)
    )
    monkeypatch.setattr(formats, "FORMATS", [formats.Format("colours", "^colours$"), *formats.FORMATS])
    yield
    sys.modules.pop("dtrain.tasks.vectors", None)
    dtrain.tasks.known_tasks.cache_clear()


def model_outputs(indices):
    model, transform, _ = dtrain.load_model("run")
    images = torch.stack([transform(np.tile(COLOURS[index], (16, 16, 1))) for index in indices])
    return model(images).detach().numpy()


@pytest.mark.parametrize("cache", ["none", "decoded"])
def test_it_learns_and_picks_the_best_by_its_own_score(cache):
    result = train(**SETTINGS, model=f"{NETS}:plain", epochs=8, lr=0.02, cache=cache)
    distances = [report["val/distance"] for report in metrics() if "val/distance" in report]
    assert result.best["distance"] == min(distances)
    assert result.best["distance"] < 0.15  # always guessing the middle gives about 0.38
    assert dtrain.Config(recipe="run/config.toml").task == "vectors"


def test_it_resumes_exactly(monkeypatch):
    train(**SETTINGS, mixup=1, out="unbroken")
    cue(monkeypatch, [5, 0, "SIGUSR1"])
    assert train(**SETTINGS, mixup=1).status == "interrupted"
    train(**SETTINGS, mixup=1)
    assert_same_run("run", "unbroken")


def test_mixing_blends_its_targets_as_replay_shows():
    seen = []

    def step(model, batch):
        if len(batch.labels) == 24:  # not a trial
            seen.append(batch)
        return {"loss": (model(batch.images) - batch.targets).square().mean()}

    train({"train_step": step}, **SETTINGS, mixup=1, cutmix=1, steps=3)
    main.run(["replay", "run", "--step", "3"])
    replayed = torch.load("run/replay/3/batch.pt", weights_only=True)
    labels = torch.tensor(Colours.labels[[int(key) for key in replayed["keys"]]], dtype=torch.float32)
    assert torch.equal(replayed["labels"], labels)
    own_share = replayed["mix_weight"][:, None]
    torch.testing.assert_close(seen[-1].targets, own_share * labels + (1 - own_share) * labels[torch.arange(24) ^ 1])


def test_eval_scores_it_with_a_users_metric_too(capsys):
    train(**SETTINGS, steps=3)
    Path("worst.py").write_text("def worst(outputs, labels):\n    return (outputs - labels).abs().max()\n")
    capsys.readouterr()
    main.run(["eval", "run", "--json", "--metric", "worst.py:worst"])
    scores = json.loads(capsys.readouterr().out)
    with Path("run/eval/val/predictions.csv").open() as file:
        held_out = [int(row["key"]) for row in csv.DictReader(file)]
    errors = model_outputs(held_out) - Colours.labels[held_out]
    assert scores["count"] == 24
    assert scores["distance"] == pytest.approx(np.linalg.norm(errors, axis=1).mean(), rel=1e-5)
    assert scores["worst"] == pytest.approx(abs(errors).max(), rel=1e-5)


def test_predict_writes_its_vectors():
    train(**SETTINGS, steps=3)
    main.run(["predict", "run", "--data", "colours", "--out", "said.jsonl"])
    said = [json.loads(line)["value"] for line in Path("said.jsonl").read_text().splitlines()]
    np.testing.assert_allclose(said, model_outputs(range(120)), atol=1e-5)


def test_status_export_and_the_loader_take_it(capsys):
    train(**SETTINGS, steps=3)
    main.run(["status", "run"])
    assert f"distance {summary()['best']['distance']:.2f}" in capsys.readouterr().out.splitlines()[-1]
    assert main.run(["export", "run", "--format", "safetensors", "--out", "model.safetensors"]) == 0
    ((_, labels),) = dtrain.Loader("colours", 120, train=False, device="cpu")
    np.testing.assert_allclose(labels, Colours.labels, rtol=1e-6)
