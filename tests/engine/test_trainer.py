"""What the trainer learns from its trial, and what it tells others."""

import pytest
import torch
from support.big_models import SETTINGS, Centred, conv_net, deep_net
from timm.layers import BatchNormAct2d
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from dtrain import Config
from dtrain.distributed.world import World
from dtrain.engine.trainer import Trainer
from dtrain.optim.optimizers import NAMES, build_optimizer, state_bytes
from dtrain.runs.parts import take_objects
from dtrain.runs.plan import make_plan


def trainer_of(model, train_step=None, **settings):
    parts = {"model": model, "train_step": train_step}
    config, objects = take_objects(Config(**SETTINGS | settings), parts, None, None)
    return Trainer(make_plan(config, objects, World()), World())


def spectral(channels):
    return nn.utils.parametrizations.spectral_norm(nn.Conv2d(channels, channels, 1))


@pytest.mark.parametrize(
    ("layer", "expected"),
    [(nn.BatchNorm2d, False), (BatchNormAct2d, False), (FrozenBatchNorm2d, False), (Centred, True), (spectral, True)],
)
def test_buffers_are_sent_before_each_step_only_if_training_reads_one_that_changes(layer, expected):
    assert trainer_of(conv_net(layer)).findings.reads_changing_buffers == expected


def test_a_step_of_the_users_may_read_any_buffer():
    def step(model, batch):
        return {"loss": model(batch.images).mean()}

    assert trainer_of(conv_net(), step).findings.reads_changing_buffers


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"head": 0.5}),
        ({"backbone_lr_scale": 0.1}, {"backbone": 0.05, "head": 0.5}),
        ({"layer_decay": 0.5}, {str(block): 0.5 ** (10 - block) for block in range(9)} | {"head": 0.5}),
    ],
)
def test_each_distinct_rate_has_a_name(settings, expected):
    trainer = trainer_of(deep_net(), lr=1, schedule="constant", warmup_steps=2, **settings)
    rates = {name.partition(".")[0]: rate for name, rate in trainer.learning_rates(0).items()}
    assert rates == pytest.approx(expected)


def test_the_average_can_start_again_from_new_weights():
    trainer = trainer_of(conv_net(), ema=0.9)
    nn.init.ones_(trainer.model[-1].weight)
    trainer.restart_average()
    assert trainer.ema.model[-1].weight.eq(1).all()


def test_a_run_without_steps_takes_no_backward_pass():
    model = conv_net()
    model[-1].weight.register_hook(lambda gradient: pytest.fail("a backward pass"))
    trainer = trainer_of(model, steps=None, epochs=0, probe=True, micro_batch_size="auto", schedule="one-cycle")
    assert trainer.learning_rates(0) == {"head": 0}


@pytest.mark.parametrize("name", NAMES)
def test_the_size_of_an_optimizers_state_is_known_without_its_weights(name):
    config, head = Config(optimizer=name), {"8.weight", "8.bias"}
    model = conv_net()
    optimizer = build_optimizer(model, config, 0.1, head, None)
    model(torch.randn(2, 3, 8, 8)).sum().backward()
    optimizer.step()
    held = sum(value.nbytes for entries in optimizer.state.values() for value in entries.values() if value.ndim)
    model.to("meta")
    assert state_bytes(model.parameters(), model, config, head) == held
