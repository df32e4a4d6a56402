"""`dtrain average`: its weights, its batch norm, what it has trained on, and what it refuses."""

import json
from pathlib import Path

import pytest
import torch
from support.runs import NETS, saved, summary, train

import dtrain
from dtrain.cli import main
from dtrain.commands.average import average
from dtrain.errors import UserError

SHORT = {"max_samples": 48, "epochs": 2, "workers": 0}
BOTH = ["run/checkpoints/milestone-00000002.pt", "run/checkpoints/last.pt"]
BOTH_KEPT = {"keep_every": 2}


def on_photos(photos, **settings):
    return train(**SHORT | {"data": str(photos / "train"), "image_size": 16, "batch_size": 8} | settings)


def test_it_has_the_mean_weights_and_batch_norm_measured_on_the_training_set(photos):
    on_photos(photos, **BOTH_KEPT, steps=4, batch_size=48, augment="none", flip=False)
    assert main.run(["average", *BOTH, "--out", "mean", "--workers", "0"]) == 0

    model, transform, _ = dtrain.load_model("mean")
    first, second = (torch.load(path, weights_only=True)["model"] for path in BOTH)
    for name, parameter in model.named_parameters():
        assert not torch.equal(first[name], second[name]) or name in ("body.0.bias", "body.3.bias")
        torch.testing.assert_close(parameter.data, (first[name] + second[name]) / 2)
    with torch.no_grad():
        features = model.body[0](torch.stack([transform(path) for path in (photos / "train").glob("*/*.jpg")]))
    torch.testing.assert_close(model.body[1].running_mean, features.mean(dim=(0, 2, 3)), atol=1e-4, rtol=0)
    torch.testing.assert_close(model.body[1].running_var, features.var(dim=(0, 2, 3)), atol=1e-4, rtol=0)


def test_frozen_batch_norm_keeps_its_statistics():
    train(**SHORT, out="parent")
    train(**SHORT, **BOTH_KEPT, pretrained="parent", freeze_backbone=True)
    average(BOTH, "mean", workers=0)
    ours, theirs = saved("mean")["model"], saved("parent", "best.pt")["model"]
    assert {name for name in ours if not torch.equal(ours[name], theirs[name])} == {"head.weight", "head.bias"}


def test_every_command_takes_it_and_training_does_not_replace_it(capsys):
    train(**SHORT, **BOTH_KEPT)
    average(BOTH, "mean", workers=0)
    capsys.readouterr()
    main.run(["eval", "mean", "--json", "--workers", "0"])
    loss = json.loads(capsys.readouterr().out)["loss"]
    assert loss == summary("mean")["best"]["loss"] != summary()["best"]["loss"]

    for words in (["export", "mean"], ["status", "mean"], ["predict", "mean", "--split", "val", "--workers", "0"]):
        assert main.run(words) == 0
    capsys.readouterr()
    main.run(["compare", "run", "mean"])
    assert {"run", "mean"} <= {word for line in capsys.readouterr().out.splitlines()[1:] for word in line.split()}
    assert train(**SHORT, pretrained="mean", teacher="mean", out="child").status == "finished"
    assert train(**SHORT | {"epochs": 3}, resume_from="mean", out="branch").steps_now == 2
    with pytest.raises(UserError, match="holds a mean of checkpoints"):
        train(**SHORT, **BOTH_KEPT, out="mean")
    with pytest.raises(UserError, match="holds a run already"):
        average(BOTH, "run")


def test_what_any_of_its_runs_trained_on_is_never_scored(photos):
    for fold in (0, 1):
        on_photos(photos, folds=3, fold=fold, epochs=1, out=f"fold{fold}")
    average(["fold0", "fold1"], "mean", workers=0)

    assert summary("mean")["best"] is None
    for flags in ([], ["--val-data", str(photos / "train")]):
        with pytest.raises(UserError, match=r"has trained on (16 of the 16|48 of the 48) samples"):
            main.run(["eval", "mean", *flags])
    assert main.run(["eval", "mean", "--val-data", str(photos / "val"), "--workers", "0"]) == 0


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"seed": 1}, "began from different weights"),
        ({"model": f"{NETS}:plain"}, "their models' layers"),
        ({"mean": [0.1, 0.2, 0.3]}, "--mean"),
        ({"num_classes": 12}, "their classes"),
    ],
)
def test_checkpoints_that_do_not_belong_together_are_refused(other, message):
    train(**SHORT, steps=1)
    train(**SHORT, steps=1, out="other", **other)
    with pytest.raises(UserError, match=message):
        average(["run", "other"], "mean")
    assert not Path("mean").exists()
