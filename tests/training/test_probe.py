"""The linear probe, as step 0 of a run."""

import signal

import numpy as np
import pytest
import timm
import torch
from support import runs
from support.hub_models import save_timm
from support.runs import curve, saved, summary
from torch import nn
from torch.utils.data import TensorDataset

import dtrain
from dtrain.errors import UserError
from dtrain.models.head_inputs import HeadInputs

PLAIN = f"{runs.NETS}:plain"
PROBE = {"recipe": "probe", "model": PLAIN, "batch_size": 24, "epochs": 0}


def probe(parts=None, **settings):
    return runs.train(parts, **PROBE | settings)


def brightness_data(labels_of):
    """Images of one random colour each, with labels that are a function of that colour."""
    colours = torch.randint(0, 256, (260, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    images, labels = colours[:, :, None, None].expand(-1, -1, 8, 8), labels_of(colours.float())
    return TensorDataset(images[:200], labels[:200]), TensorDataset(images[200:], labels[200:])


def colour_model(outputs):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, outputs))


@pytest.mark.parametrize(
    ("task", "outputs", "labels_of", "is_good"),
    [
        ("classification", 3, lambda colours: colours.argmax(1), lambda best: best["top1"] > 94),
        ("multi-label", 3, lambda colours: (colours > 128).float(), lambda best: best["average_precision"] > 99),
        ("regression", 1, lambda colours: 1e5 + 100 * colours[:, 0], lambda best: best["mae"] < 10),
        ("regression", 2, lambda colours: colours[:, :2] * torch.tensor([1e-3, 1]), lambda best: best["mae"] < 0.1),
    ],
)
def test_a_probe_solves_a_linear_task_of_any_kind(task, outputs, labels_of, is_good):
    parts = {"model": colour_model(outputs), "data": brightness_data(labels_of)}
    result = probe(parts, task=task, max_samples=None)
    assert (result.status, result.step) == ("finished", 0)
    assert is_good(result.best), result.best
    assert ("knn_top1" in result.best) == (task == "classification")


def test_class_weights_shift_the_probe():
    def share_of_first_class(out, **settings):
        data = brightness_data(lambda colours: (colours[:, 0] + 90 * colours[:, 0].sin() > 128).long())
        model = probe({"model": colour_model(2), "data": data}, out=out, normalize=False, **settings).model
        return (model(data[1].tensors[0] / 255).argmax(1) == 0).float().mean()

    assert share_of_first_class("weighted", class_weights=[20, 1]) > share_of_first_class("even") + 0.1


def test_balanced_classes_give_a_rare_one_its_share():
    def share_of_rare_class(out, **settings):
        data = brightness_data(lambda colours: (colours[:, 0] + 90 * colours[:, 0].sin() > 260).long())
        model = probe({"model": colour_model(2), "data": data}, out=out, normalize=False, **settings).model
        return (model(data[1].tensors[0] / 255).argmax(1) == 1).float().mean()

    assert share_of_rare_class("balanced", balance_classes=True) > share_of_rare_class("plain") + 0.1


@pytest.mark.parametrize("counts", [(1, 1, 1), (2, 1, 1)])
def test_classes_of_one_image_are_learnt(counts):
    def pure_colours(labels, level):
        return TensorDataset((level * torch.eye(3)[labels]).byte()[:, :, None, None].expand(-1, -1, 8, 8), labels)

    labels = torch.arange(3).repeat_interleave(torch.tensor(counts))
    data = pure_colours(labels, 200), pure_colours(torch.arange(3), 210)
    best = probe({"model": colour_model(3), "data": data}, batch_size=3, max_samples=None).best
    assert best["top1"] == 100 and best["loss"] < 0.1


def test_a_probe_is_an_ordinary_run():
    result = probe()
    assert dtrain.evaluate(result.out, split="val")["top1"] == result.best["top1"]
    again = probe()
    assert (again.best, again.test) == (result.best, result.test)
    torch.testing.assert_close(again.model.state_dict(), result.model.state_dict(), rtol=0, atol=0)


def test_the_outputs_of_two_heads_are_those_of_one_probe():
    torch.manual_seed(0)
    model = timm.create_model("deit_tiny_distilled_patch16_224", img_size=32, depth=1, embed_dim=12, num_classes=3)
    data = brightness_data(lambda colours: colours.argmax(1))
    best = probe({"model": model, "data": data}, image_size=32).best
    assert best["top1"] > 90
    assert best["loss"] < 0.3


def test_fine_tuning_never_ends_below_its_probe():
    only_probe = probe(out="probe")
    result = runs.train(model=PLAIN, probe=True, optimizer="adamw", lr=10)
    assert result.val["top1"] < only_probe.best["top1"]
    assert (result.best["step"], result.best["top1"]) == (0, only_probe.best["top1"])
    torch.testing.assert_close(result.model.state_dict(), only_probe.model.state_dict())
    assert curve("run", "val/top1") == [0, 8, 16, 24]


def test_the_moving_average_starts_from_the_probe():
    runs.train(model=PLAIN, probe=True, ema=0.9, steps=1)
    first = runs.metrics()[0]
    assert (first["step"], first["val/loss"]) == (0, first["val_raw/loss"])


def test_a_head_that_was_trained_for_these_classes_is_kept_and_competes():
    parent = runs.train(model=PLAIN, out="parent")
    runs.train(model=None, pretrained="parent", steps=1)
    assert runs.metrics()[0]["val/loss"] == pytest.approx(parent.best["loss"])


def test_a_run_that_is_stopped_while_it_computes_features_ends_like_an_unbroken_one(monkeypatch):
    settings = {"probe": True, "epochs": 1}
    runs.train(out="unbroken", **settings)
    original = HeadInputs.take

    def take_and_get_a_signal(self):
        signal.raise_signal(signal.SIGTERM)
        monkeypatch.setattr(HeadInputs, "take", original)
        return original(self)

    monkeypatch.setattr(HeadInputs, "take", take_and_get_a_signal)
    stopped = runs.train(**settings)
    assert (stopped.status, stopped.step, stopped.best) == ("interrupted", 0, None)
    runs.train(**settings)
    torch.testing.assert_close(saved()["model"], saved("unbroken")["model"], rtol=0, atol=0)
    assert runs.metrics() == runs.metrics("unbroken")


def test_a_model_without_a_linear_head_is_refused_before_a_folder_is_made(tmp_path):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 10, bias=False))
    with pytest.raises(UserError, match="--no-probe"):
        probe({"model": model}, num_classes=10)
    assert not (tmp_path / "run").exists()


@pytest.mark.processes
def test_any_number_of_ranks_gives_the_same_head(photos):
    save_timm("backbone")
    settings = {"recipe": "probe", "model": "./backbone", "data": photos, "precision": "fp32", "batch_size": 7}
    dtrain.train(dtrain.Config(**settings, out="one"))
    runs.run(3, *runs.flags(**settings, out="three"), imports=["timm"])
    for name in ("head.weight", "head.bias"):
        one, three = (saved(folder, "best.pt")["model"][name] for folder in ("one", "three"))
        assert one.abs().max() > 0
        np.testing.assert_allclose(three, one, atol=1e-3 * one.abs().max())
    assert summary("three")["best"]["knn_top1"] == summary("one")["best"]["knn_top1"]


def test_a_parents_head_for_another_quantity_is_fitted_anew():
    prices, shares = (brightness_data(lambda colours, unit=unit: unit * colours[:, 0]) for unit in (1000, 0.001))
    probe({"model": colour_model(1), "data": prices}, out="prices")
    parts = {"model": colour_model(1), "data": shares}
    assert runs.train(parts, pretrained="prices", steps=1).best["mae"] < 0.01


def test_batch_norm_keeps_the_statistics_that_the_head_was_fitted_to():
    runs.train(out="parent")
    runs.train(model=None, pretrained="parent", steps=2)
    before, after = saved("parent", "best.pt")["model"], saved()["model"]
    assert torch.equal(after["body.1.running_mean"], before["body.1.running_mean"])
    assert not torch.equal(after["body.1.weight"], before["body.1.weight"])
