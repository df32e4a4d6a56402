from pathlib import Path

import pytest
import torch
import torchvision
from support import nets
from support.images import write_folder
from support.runs import saved, train
from torch import nn

import dtrain
from dtrain.errors import UserError
from dtrain.models.drop_path import add_drop_path
from dtrain.models.head_and_stem import adapt_stem

BRIEF = {"steps": 1, "batch_size": 2, "max_samples": 2, "keep_last": 1}


@pytest.mark.parametrize(
    ("name", "auxiliary"), [("googlenet", "aux1.fc2.weight"), ("inception_v3", "AuxLogits.fc.weight")]
)
def test_auxiliary_heads_are_trained(name, auxiliary):
    train(model=name, **BRIEF)
    state = saved()
    momentum = state["optimizer"]["state"][state["optimizer_parameters"].index(auxiliary)]["momentum_buffer"]
    assert momentum.abs().max() > 1e-3


def test_torchvisions_weights_bring_their_preprocessing_and_get_a_new_head(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    Path("hub/checkpoints").mkdir(parents=True)
    original = torchvision.models.mobilenet_v2().state_dict()
    torch.save(original, "hub/checkpoints/" + torchvision.models.MobileNet_V2_Weights.DEFAULT.url.rpartition("/")[2])
    train(model="mobilenet_v2", pretrained=True, freeze_backbone=True, **BRIEF)
    assert "New head: classifier.1.weight" in capsys.readouterr().out
    assert (saved()["config"]["image_size"], saved()["config"]["crop_pct"]) == (224, 224 / 232)
    assert all(
        torch.equal(tensor, original[name]) for name, tensor in saved()["model"].items() if "classifier" not in name
    )


@pytest.mark.parametrize(("limit", "size", "expected"), [(1.5, None, 48), (4, None, 64), (1.5, 56, 56)])
def test_small_images_are_enlarged_towards_the_weights_size_only_up_to_the_limit(limit, size, expected):
    train(out="parent", image_size=64, **BRIEF)
    train(pretrained="parent", max_upscale=limit, image_size=size, **BRIEF)
    assert saved()["config"]["image_size"] == saved()["config"]["eval_image_size"] == expected


def test_a_run_or_a_weights_file_is_fine_tuned_and_what_did_not_load_is_reported(tmp_path, capsys):
    train(out="parent", steps=2, mean=0.3, image_size=24)
    write_folder(tmp_path / "d", 1, classes="abcdefghij")
    train(data="d", model=None, pretrained="parent", lr=0.0, **BRIEF)
    ours, parents = saved(), saved("parent")
    assert (ours["config"]["mean"], ours["config"]["image_size"]) == ([0.3] * 3, 24)
    assert torch.equal(ours["model"]["body.0.weight"], parents["model"]["body.0.weight"])
    assert not torch.equal(ours["model"]["head.weight"], parents["model"]["head.weight"])  # as many classes, but others
    state = {f"module.{name}": tensor for name, tensor in parents["model"].items() if name != "body.0.bias"}
    torch.save({"state_dict": state | {"extra": torch.zeros(1)}}, "weights.pth")
    train(out="file", pretrained="weights.pth", channels=1, **BRIEF)
    said = capsys.readouterr().out
    assert "left as initialised: body.0.bias" in said and "not in the model: extra" in said
    with pytest.raises(UserError, match="does not fit this model"):
        train(out="other", pretrained="weights.pth", model="resnet9", **BRIEF)
    torch.save(nets.plain(3), "whole.pth")
    with pytest.raises(UserError, match="will not unpickle"):
        train(out="other", pretrained="whole.pth", **BRIEF)


@pytest.mark.parametrize("channels", [1, 6])
def test_an_adapted_stem_responds_alike_to_grey(channels):
    model, grey = nn.Sequential(nn.Conv2d(3, 4, 3)), torch.randn(1, 1, 5, 5)
    expected = model(grey.expand(-1, 3, -1, -1))
    adapt_stem(model, channels)
    torch.testing.assert_close(model(grey.expand(-1, channels, -1, -1)), expected)


def test_stochastic_depth_drops_whole_branches_in_training_only():
    model = torchvision.models.resnet18()
    add_drop_path(model, 0.5)
    block, x = model.layer4[1], torch.rand(400, 512, 1, 1)
    assert 0.4 < (block(x) == x).flatten(1).all(1).float().mean() < 0.6
    assert not (block.eval()(x) == x).flatten(1).all(1).any()


def test_a_model_from_python_is_checked_and_may_be_lazy():
    with pytest.raises(UserError, match=r"outputs shaped \[2, 4\].*10 classes"):
        train({"model": nets.plain(4)})
    assert train({"model": nn.Sequential(nn.Flatten(), nn.LazyLinear(10))}, **BRIEF).status == "finished"
    with pytest.raises(UserError, match="passed in from Python"):
        dtrain.load_model("run")
    assert dtrain.load_model("run", model=nn.Sequential(nn.Flatten(), nn.Linear(3072, 10))).classes[0] == "disc"
