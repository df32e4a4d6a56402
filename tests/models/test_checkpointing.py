"""`--grad-checkpointing` must save memory and change no number."""

import copy

import pytest
import timm
import torch
import torchvision
from support import runs
from support.hub_models import save_transformers
from torch import nn

from dtrain.errors import UserError
from dtrain.models.checkpointing import add_checkpointing
from dtrain.models.drop_path import add_drop_path
from dtrain.models.hub.of_transformers import TransformersModel
from dtrain.models.resnet9 import ResNet9


def resnet():
    model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [2, 1, 1, 1])
    add_drop_path(model, 0.5)
    return model


MODELS = {
    "resnet9": lambda: ResNet9(3, width=4),
    "resnet": resnet,
    "densenet": lambda: torchvision.models.DenseNet(4, (2, 2), 8),
    "vgg": lambda: torchvision.models.vgg.make_layers([4, 4, "M", 4, 4, 4], batch_norm=True),
    "vit": lambda: torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32, dropout=0.2),
    "timm's efficientnet": lambda: timm.create_model("test_efficientnet", drop_path_rate=0.5),
    "timm's vit": lambda: timm.create_model("test_vit", img_size=32, depth=2, drop_path_rate=0.5),
    "transformers' resnet": lambda: TransformersModel(save_transformers("resnet", "model"), 3, (3, 32, 32)),
    "transformers' dinov2": lambda: TransformersModel(save_transformers("dinov2", "model"), 3, (3, 32, 32)),
}


def step(model):
    """Run a forward and a backward pass. Return the bytes of activations that were kept from one for the other."""
    torch.manual_seed(1)
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        outputs = model(torch.randn(4, 3, 32, 32))
    outputs.backward(torch.randn_like(outputs))
    return sum(size for address, size in kept.items() if address not in weights)


@pytest.mark.parametrize("name", MODELS)
def test_it_keeps_less_and_gives_the_same_gradients_and_statistics(name):
    plain = MODELS[name]().train()
    for parameter in plain.parameters():
        nn.init.normal_(parameter, std=0.2)  # some start at zero, which would hide the gradients before them
    checkpointed = copy.deepcopy(plain)
    add_checkpointing(checkpointed)
    assert step(checkpointed) < 0.6 * step(plain)
    torch.testing.assert_close(checkpointed.state_dict(), plain.state_dict(), rtol=0, atol=0)
    gradients = [[parameter.grad for parameter in model.parameters()] for model in (checkpointed, plain)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_a_run_may_turn_it_on_halfway(monkeypatch):
    settings = {"epochs": 1, "ema": 0.9, "max_samples": 40, "batch_size": 8, "micro_batch_size": 4}
    runs.train(**settings, out="plain")
    runs.cue(monkeypatch, [3, 0, "SIGTERM"])
    assert runs.train(**settings).status == "interrupted"
    model = runs.train(**settings, grad_checkpointing=True).model
    assert "forward" in vars(model.body)
    runs.assert_same_run("run", "plain")


def test_a_model_without_blocks_is_refused():
    with pytest.raises(UserError, match="no blocks"):
        add_checkpointing(nn.Sequential(nn.Flatten(), nn.Linear(4, 2)))
