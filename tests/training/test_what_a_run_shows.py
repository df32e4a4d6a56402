"""The opening lines, the progress line, the last lines, and the pictures of the weights that a run ends with."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.runs import TINY, cue, curve, events, metrics, run, summary, train
from torch import nn
from torch.utils.data import TensorDataset

import dtrain
from dtrain.engine import kept_samples, review, validation
from dtrain.trackers import Scalars
from dtrain.trackers.console import Console


def picture(folder, tag):
    png = events(folder).Tensors(tag)[-1].tensor_proto.string_val[-1]
    return np.asarray(Image.open(io.BytesIO(png)))


def assert_agrees_with_eval(result, key):
    """`eval` makes a pass of its own, with the weights that it reads from best.pt."""
    for name, split in (("best", "val"), ("test", "test")):
        scores = dtrain.evaluate(result, split=split, workers=0)
        assert summary()["intervals"][name][key] == pytest.approx([scores[f"{key}_low"], scores[f"{key}_high"]])
        drawn = [path for path in Path("run/eval", split).glob("*.png") if path.stem not in ("roc", "precision_recall")]
        assert "mistakes" in [path.stem for path in drawn]
        for path in drawn:
            np.testing.assert_array_equal(picture("run/tensorboard", f"{split}/{path.stem}"), Image.open(path))


@pytest.fixture
def passes(monkeypatch):
    """The split of each pass that the model makes."""
    splits, run_model = [], validation.run_model
    monkeypatch.setattr(
        validation, "run_model", lambda *args, **more: splits.append(more.get("split")) or run_model(*args, **more)
    )
    return splits


def test_the_opening_lines_give_weights_input_optimizer_and_steps(logged):
    settings = {"model": "resnet9", "model_args": {"width": 4}, "max_samples": 48, "workers": 0}
    parent = train(steps=1, out="parent", **settings)
    total = sum(parameter.numel() for parameter in parent.model.parameters())
    assert f"Model: resnet9 ({total:,} parameters, all trainable)\n  weights: random\n" in logged()

    settings |= {"pretrained": "parent", "optimizer": "adamw", "lr": 0.01, "mean": 0.5, "std": 0.25, "steps": 3}
    train(image_size=24, eval_image_size=32, backbone_lr_scale=0.1, warmup_steps=2, log_every=1, **settings)
    assert (
        f"  weights: {Path.cwd()}/parent/checkpoints/best.pt\n"
        "  input: 24x24, 32x32 in evaluation, mean 0.5 0.5 0.5, std 0.25 0.25 0.25\n"
        "Training: 3 steps of 24, or 1.5 epoch(s)\n"
        "  optimizer: adamw, lr 0.01 (head) and 0.001 (backbone); schedule: cosine, after a warm-up of 2 steps\n"
    ) in logged()
    assert [(line["lr/head"], line["lr/backbone"]) for line in metrics()[:2]] == [(0.005, 0.0005), (0.01, 0.001)]
    assert curve("run", "lr/backbone") == [1, 2, 3]

    (head,) = (layer for layer in parent.model.modules() if isinstance(layer, nn.Linear))
    weights = sum(parameter.numel() for parameter in head.parameters())
    train(freeze_backbone=True, out="frozen", **settings)
    assert f"({total:,} parameters, {weights:,} trainable)" in logged()


@pytest.mark.parametrize("score", ["top1", "a_long_name_of_a_number_from_a_train_step"])
def test_a_progress_line_fits_in_100_columns_and_says_whose_score_it_has(score, logged):
    averages = {"train/loss": 2.5, f"train/{score}": 70.0, "train/top5": 90.0, "speed/step_seconds": 1.0}
    values = averages | {"train/loss": 2.25, f"train/{score}": 76.25, "speed/images_per_second": 12345}
    Console(0, 375_300, 1251, hidden=()).log_scalars(Scalars(125_100, 99, values, averages))
    assert len(logged()) <= 100
    assert logged().startswith("step 125100/375300  train: loss 2.2500 (2.5000)")
    assert score != "top1" or logged().endswith("top1 76.25  12,345 images/s  69:30:00 left")


def test_the_best_weights_get_an_interval_and_pictures_without_another_pass(passes, monkeypatch, logged):
    monkeypatch.setattr(kept_samples, "_MOST_BYTES_ON_DEVICE", 2000)
    result = train(ema=0.5, best_by="loss", best_mode="max", workers=0)  # so that the best weights are not the last
    assert result.best["step"] < result.step and passes == ["val"] * 6 + ["test"]
    assert_agrees_with_eval(result, "top1")

    low, high = result.intervals["test"]["top1"]
    ending = f"top1 {result.test['top1']:.2f} (95% interval {low:.2f} to {high:.2f})"
    assert train(ema=0.5, best_by="loss", best_mode="max", workers=0).steps_now == 0
    assert logged().count(ending) == logged().count("Next: dtrain predict run ") == 2


def test_best_weights_from_an_earlier_start_are_validated_once_more(passes, monkeypatch):
    cue(monkeypatch, [10, 0, "SIGTERM"])
    assert train(best_by="loss", best_mode="max", workers=0).intervals == {}
    result = train(best_by="loss", best_mode="max", workers=0)
    assert result.best["step"] == 8 and passes == ["val"] * 4 + ["test"]
    assert_agrees_with_eval(result, "loss")


def train_on_labels(labels, task, outputs, **settings):
    torch.manual_seed(0)
    images = torch.randint(256, (3, len(labels), 3, 8, 8), dtype=torch.uint8)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, outputs))
    data = tuple(TensorDataset(of_split, labels) for of_split in images)
    return train({"model": model, "data": data}, task=task, steps=2, lr=0.001, workers=0, **settings)


@pytest.mark.parametrize(
    ("task", "key", "labels"),
    [
        ("multi-label", "average_precision", (torch.arange(120).view(40, 3) % 5 < 2).long()),
        ("regression", "mae", torch.linspace(0, 1, 40)),
        ("regression", "mae", torch.linspace(0, 1, 80).view(40, 2)),
    ],
)
def test_tags_and_targets_get_them_too(task, key, labels):
    assert_agrees_with_eval(train_on_labels(labels, task, labels[0].numel()), key)


def test_the_worst_mistakes_of_a_regression_are_its_largest_errors():
    dtrain.evaluate(train_on_labels(torch.linspace(0, 1, 40), "regression", 1), workers=0)
    rows = np.loadtxt("run/eval/val/predictions.csv", delimiter=",", skiprows=1)
    worst = np.loadtxt("run/eval/val/mistakes.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(worst, rows[np.argsort(-abs(rows[:, 1] - rows[:, 2]))[:32]], atol=1e-5)


def test_of_too_many_outputs_only_the_likeliest_class_is_kept(monkeypatch):
    monkeypatch.setattr(review, "_MOST_OUTPUTS", 10)
    assert train(steps=1, best_by="auroc", workers=0).intervals["best"].keys() == {"top1"}
    assert train_on_labels(torch.linspace(0, 1, 40), "regression", 1, out="targets").intervals == {}


ON_RANKS = """
import json, os, sys
import dtrain
result = dtrain.train(dtrain.Config(**json.loads(sys.argv[1])))
found = [result.intervals, dtrain.evaluate(result, workers=0), dtrain.predict(result, split="val", workers=0)]
with open(os.environ["RANK"] + ".json", "w") as file:
    json.dump(found, file)
"""


@pytest.mark.processes
def test_uneven_ranks_get_the_intervals_and_scores_of_one():
    Path("script.py").write_text(ON_RANKS)
    run(3, json.dumps(TINY | {"out": "run", "steps": 2, "max_samples": 50, "workers": 0}), target=["script.py"])
    (intervals, scores, rows), *others = (json.loads(Path(f"{rank}.json").read_text()) for rank in range(3))
    assert others == [[intervals, scores, None]] * 2
    assert [row["key"] for row in rows] == [row["key"] for row in dtrain.predict("run", split="val", workers=0)]
    assert intervals == summary()["intervals"]
    assert_agrees_with_eval("run", "top1")
