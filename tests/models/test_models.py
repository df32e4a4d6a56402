"""Building models, changing their parts, and starting from pretrained weights."""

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

ONE_STEP = {"steps": 1, "batch_size": 2, "max_samples": 2, "keep_last": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "auxiliary_weight"), [("googlenet", "aux1.fc2.weight"), ("inception_v3", "AuxLogits.fc.weight")]
)
def test_auxiliary_heads_are_trained(name, auxiliary_weight):
    train(model=name, **ONE_STEP)

    state = saved()
    position = state["optimizer_parameters"].index(auxiliary_weight)
    momentum = state["optimizer"]["state"][position]["momentum_buffer"]
    assert momentum.abs().max() > 1e-3  # more than weight decay alone would give


@pytest.mark.slow
def test_torchvisions_weights_bring_their_preprocessing_and_get_a_new_head(tmp_path, monkeypatch, capsys):
    # torchvision finds this file in its cache, and so downloads nothing.
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    cache = tmp_path / "hub" / "checkpoints"
    cache.mkdir(parents=True)
    original = torchvision.models.mobilenet_v2().state_dict()
    torch.save(original, cache / Path(torchvision.models.MobileNet_V2_Weights.DEFAULT.url).name)

    train(model="mobilenet_v2", pretrained=True, freeze_backbone=True, optimizer="sgd", **ONE_STEP)

    state = saved()
    assert "New head: classifier.1.weight" in capsys.readouterr().out
    assert state["config"]["image_size"] == 224
    assert state["config"]["crop_pct"] == 224 / 232
    for name, tensor in state["model"].items():
        if "classifier" not in name:
            assert torch.equal(tensor, original[name]), name


def test_small_images_are_enlarged_towards_the_weights_size_only_up_to_the_limit():
    train(out="parent", image_size=64, **ONE_STEP)  # the images themselves are 32x32

    for max_upscale, image_size, expected in [(1.5, None, 48), (4, None, 64), (1.5, 56, 56)]:
        train(pretrained="parent", max_upscale=max_upscale, image_size=image_size, out=f"at-{expected}", **ONE_STEP)
        config = saved(f"at-{expected}")["config"]
        assert config["image_size"] == config["eval_image_size"] == expected


def test_fine_tuning_a_run_keeps_its_body_and_preprocessing_and_renews_its_head(tmp_path):
    train(out="parent", mean=0.3, image_size=24, **ONE_STEP)
    write_folder(tmp_path / "letters", 1, classes="abcdefghij")  # as many classes as the parent's, but others

    train(data="letters", model=None, pretrained="parent", lr=0.0, **ONE_STEP)

    child = saved()
    parent = saved("parent")
    assert child["config"]["mean"] == [0.3, 0.3, 0.3]
    assert child["config"]["image_size"] == 24
    assert torch.equal(child["model"]["body.0.weight"], parent["model"]["body.0.weight"])
    assert not torch.equal(child["model"]["head.weight"], parent["model"]["head.weight"])


def test_a_frozen_backbone_needs_weights_unless_the_users_code_may_bring_them():
    with pytest.raises(UserError, match="would freeze random weights"):
        train(model="resnet9", freeze_backbone=True, **ONE_STEP)
    assert not Path("run").exists()
    assert train(freeze_backbone=True, **ONE_STEP).status == "finished"


def test_weights_of_another_architecture_are_refused():
    torch.save(nets.plain(3).state_dict(), "weights.pth")

    with pytest.raises(UserError, match="does not fit this model"):
        train(pretrained="weights.pth", model="resnet9", **ONE_STEP)


def test_a_pickled_model_is_refused_as_weights():
    torch.save(nets.plain(3), "whole.pth")

    with pytest.raises(UserError, match="will not unpickle"):
        train(pretrained="whole.pth", **ONE_STEP)


@pytest.mark.parametrize("channels", [1, 6])
def test_an_adapted_stem_responds_alike_to_grey(channels):
    model = nn.Sequential(nn.Conv2d(3, 4, kernel_size=3))
    grey = torch.randn(1, 1, 5, 5)
    expected = model(grey.expand(-1, 3, -1, -1))

    adapt_stem(model, channels)

    torch.testing.assert_close(model(grey.expand(-1, channels, -1, -1)), expected)


def test_stochastic_depth_drops_whole_branches_in_training_only():
    model = torchvision.models.resnet18()
    add_drop_path(model, 0.5)
    last_block = model.layer4[1]
    features = torch.rand(400, 512, 1, 1)

    def share_dropped():
        """Without its branch, a block returns a sample's non-negative features unchanged."""
        unchanged = (last_block(features) == features).flatten(1).all(dim=1)
        return unchanged.float().mean()

    assert 0.4 < share_dropped() < 0.6
    last_block.eval()
    assert share_dropped() == 0


def test_a_model_from_python_must_have_an_output_for_each_class():
    with pytest.raises(UserError, match=r"outputs shaped \[2, 4\].*10 classes"):
        train({"model": nets.plain(4)})


def test_a_model_from_python_may_be_lazy_and_is_needed_again_to_load_the_run():
    result = train({"model": nn.Sequential(nn.Flatten(), nn.LazyLinear(10))}, **ONE_STEP)
    assert result.status == "finished"

    with pytest.raises(UserError, match="passed in from Python"):
        dtrain.load_model("run")
    loaded = dtrain.load_model("run", model=nn.Sequential(nn.Flatten(), nn.Linear(3072, 10)))
    assert loaded.classes[0] == "disc"
