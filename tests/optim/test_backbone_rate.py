"""`--backbone-lr-scale auto`, and the recipes for fine-tuning."""

import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.runs import assert_same_run, cue, saved, train
from torch import nn
from torchvision.ops import Conv2dNormActivation

from dtrain import Config
from dtrain.errors import UserError
from dtrain.optim.optimizers import parameter_groups

AUTO = {"optimizer": "adamw", "backbone_lr_scale": "auto"}
SHORT = {"max_samples": 48, "batch_size": 8, "epochs": 1, "workers": 0}


def scales(norms, sizes, **settings):
    """The learning rates' scales, the backbone's first, in a net whose layers have weights of these `sizes`."""
    blocks = [Conv2dNormActivation(4, 4, norm_layer=norm) for norm in norms]
    for block, size in zip(blocks, sizes, strict=True):
        block[0].weight.data = size * torch.randn(4, 4, 3, 3).sign()
    model = nn.Sequential(*blocks, nn.Linear(4, 2))
    groups = parameter_groups(model, Config(**AUTO, **settings), head={"3.weight", "3.bias"})
    return [group["lr_scale"] for group in groups]


@given(st.floats(1e-3, 0.2))
def test_the_rate_follows_the_median_size_of_the_weights_and_the_commonest_norm(size):
    sizes = [0, size, 50 * size]
    convolutional = [nn.BatchNorm2d, nn.BatchNorm2d, nn.LayerNorm]
    transformer = [nn.BatchNorm2d, nn.LayerNorm, nn.LayerNorm]
    assert scales(convolutional, sizes) == pytest.approx([1.2 * size, 1], rel=0.01)
    assert scales(transformer, sizes) == pytest.approx([0.28 * size, 1], rel=0.01)


def test_after_a_probe_weights_of_the_size_of_dinov2s_learn_at_a_fiftieth_of_the_heads_rate():
    assert scales([nn.LayerNorm] * 3, [0.016] * 3, probe=True) == pytest.approx([1 / 50, 1], rel=0.01)


def test_a_run_keeps_its_rate_when_it_continues_without_its_pretrained_weights(monkeypatch):
    train(**SHORT, out="parent")
    settings = SHORT | AUTO | {"pretrained": "parent", "lr": 0.1}
    train(**settings, out="unbroken")
    cue(monkeypatch, [2, 0, "SIGUSR1"])
    assert train(**settings).status == "interrupted"
    shutil.rmtree("parent")
    train(**settings)
    assert_same_run("run", "unbroken")
    backbone, head = saved()["optimizer"]["param_groups"]
    assert backbone["lr"] == pytest.approx(head["lr"] * backbone["lr_scale"])
    assert backbone["lr_scale"] != 1


@pytest.mark.parametrize(("classes", "is_new"), [(10, False), (12, True)])
def test_only_a_new_head_starts_at_zero(classes, is_new):
    train(**SHORT, out="parent")
    head = train(**SHORT, pretrained="parent", num_classes=classes, zero_head=True, lr=0).model.head
    expected = torch.zeros(12, 64) if is_new else saved("parent", "best.pt")["model"]["head.weight"]
    torch.testing.assert_close(head.weight.detach(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "sgd"}, "Give --backbone-lr-scale a number"),
        ({"backbone_lr_scale": "automatic"}, "takes a number or auto"),
        ({"backbone_lr_scale": "-1"}, "at least 0"),
    ],
)
def test_a_scale_that_cannot_be_meant_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        Config(**{"optimizer": "adamw", "backbone_lr_scale": "auto"} | settings)
