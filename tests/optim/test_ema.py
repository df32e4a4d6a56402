"""The moving average of what is not a plain weight."""

import math

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from dtrain.optim.ema import Ema

SPECTRAL = [nn.utils.spectral_norm, parametrizations.spectral_norm]


def trained_with_average(norm, decay, steps):
    torch.manual_seed(0)
    model, inputs, targets = norm(nn.Linear(6, 6)), torch.randn(32, 6), torch.randn(32, 6)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    model(inputs)
    ema = Ema(model, decay, every=1)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        (model(inputs) - targets).square().mean().backward()
        optimizer.step()
        ema.update(step)
    return model.eval(), ema.model


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("norm", [*SPECTRAL, nn.utils.weight_norm, parametrizations.weight_norm])
def test_an_average_that_forgets_at_once_gives_the_outputs_of_a_normalised_layer(norm):
    model, average = trained_with_average(norm, decay=1e-9, steps=5)
    torch.testing.assert_close(average(torch.eye(6)), model(torch.eye(6)))


@pytest.mark.parametrize("norm", SPECTRAL)
def test_an_averaged_weight_still_has_a_spectral_norm_of_one(norm):
    _, average = trained_with_average(norm, decay=0.9, steps=8)
    weight = average(torch.eye(6)) - average.bias
    assert torch.linalg.matrix_norm(weight, 2).item() == pytest.approx(1, abs=0.02)


def test_constants_keep_their_bits_and_a_replaced_buffer_is_followed():
    constant = torch.tensor([-math.inf, math.inf, -0.0, 0.1, 1e-42, 3e38])
    model = nn.Linear(2, 2)
    model.frozen = nn.Parameter(constant.clone(), requires_grad=False)
    model.register_buffer("mask", constant.clone())
    model.register_buffer("mean", torch.zeros(()))
    ema, expected = Ema(model, 0.9, every=1), 0
    for step in range(1, 30):
        model.mean = model.mean + 1
        ema.update(step)
        expected += (1 - min(0.9, (step - 1) / (step + 9))) * (step - expected)
    for kept in (ema.model.mask, ema.model.frozen):
        assert torch.equal(kept.view(torch.int32), constant.view(torch.int32))
    assert ema.model.mean.item() == pytest.approx(expected)
