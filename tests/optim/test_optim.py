import copy
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
import torchvision
from timm.data.mixup import mixup_target
from timm.loss import BinaryCrossEntropy, SoftTargetCrossEntropy
from timm.optim import param_groups_layer_decay, param_groups_weight_decay
from torch import nn
from torch.optim import lr_scheduler as lrs
from torch.optim import swa_utils

from dtrain import Config
from dtrain.optim import schedule
from dtrain.optim.ema import Ema
from dtrain.optim.optimizers import build_optimizer, parameter_groups
from dtrain.optim.skipping import step_if_finite
from dtrain.tasks.classification import Classification


def after_warm_up(make):
    return lambda o: lrs.SequentialLR(o, [lrs.LinearLR(o, 1 / 10, total_iters=9), make(o)], [10])


@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        ({"warmup_epochs": 2, "min_lr": 0.01}, after_warm_up(lambda o: lrs.CosineAnnealingLR(o, 40, 0.01))),
        ({"schedule": "linear", "warmup_steps": 10}, after_warm_up(lambda o: lrs.LinearLR(o, 1, 0, 40))),
        ({"schedule": "step", "lr_step_epochs": 3}, lambda o: lrs.StepLR(o, 15)),
        ({"schedule": "one-cycle"}, lambda o: lrs.OneCycleLR(o, 0.5, 50, cycle_momentum=False)),
        ({"schedule": "constant"}, lambda o: lrs.ConstantLR(o, 1)),
    ],
)
def test_schedules_are_torchs(settings, reference):
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], 0.5)
    theirs, ours = reference(optimizer), schedule.Schedule(Config(**settings), 5, 0.5)
    for step in range(50):
        assert 0.5 * ours(step) == pytest.approx(optimizer.param_groups[0]["lr"])
        optimizer.step()
        theirs.step()


def test_the_rate_scales_with_the_batch():
    assert schedule.peak_lr(Config(lr_batch_size=256), 0.1, 1024) == 0.4
    assert schedule.peak_lr(Config(lr_batch_size=256, lr_scaling="sqrt"), 0.1, 1024) == 0.2


def by_parameter(groups):
    return {
        id(p): (group.get("lr_scale", 1), group.get("weight_decay", 1) > 0) for group in groups for p in group["params"]
    }


@pytest.mark.parametrize("name", ["resnet18", "deit_tiny_patch16_224"])
def test_parameter_groups_are_timms(name):
    model = timm.create_model(name)
    exempt = getattr(model, "no_weight_decay", tuple)()
    for decay, theirs in (
        (1, param_groups_weight_decay(model, 1, no_weight_decay_list=exempt)),
        (0.5, param_groups_layer_decay(model, 1, no_weight_decay_list=exempt, layer_decay=0.5)),
    ):
        ours = parameter_groups(model, Config(decay_norms=False, decay_biases=False, layer_decay=decay), set())
        assert by_parameter(ours) == by_parameter(theirs)


def test_norms_alone_are_exempt_as_in_torchvision_and_the_backbone_may_go_slower():
    model = torchvision.models.resnet18()
    norms, _ = torchvision.ops._utils.split_normalization_params(model)
    ours = by_parameter(
        parameter_groups(model, Config(decay_norms=False, backbone_lr_scale=0.1), {"fc.weight", "fc.bias"})
    )
    assert {number for number, (_, decays) in ours.items() if not decays} == set(map(id, norms))
    assert {number for number, (scale, _) in ours.items() if scale == 1} == set(map(id, model.fc.parameters()))
    scales = by_parameter(parameter_groups(model, Config(layer_decay=0.5), set()))
    assert [scales[id(m.weight)][0] for m in (model.conv1, model.layer4[1].conv1, model.fc)] == [2**-9, 0.5, 1]


def test_muon_is_torchs_on_hidden_weights_and_adamw_on_the_rest():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Linear(8, 24), nn.Linear(24, 5))
    model.pos_embed = nn.Parameter(torch.randn(1, 4, 8))
    model.to(memory_format=torch.channels_last)
    start = copy.deepcopy(model.state_dict())
    config = Config(optimizer="muon", momentum=0.8, betas=(0.7, 0.9), weight_decay=0.3)
    ours = build_optimizer(model, config, 0.1, {"3.weight", "3.bias"}, None)
    rest = {name: nn.Parameter(parameter.detach().clone()) for name, parameter in model.named_parameters()}
    hidden = {name: nn.Parameter(rest.pop(name).detach().flatten(1)) for name in ("0.weight", "2.weight")}
    muon = torch.optim.Muon(hidden.values(), 0.1, 0.3, 0.8, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(rest.values(), 0.1, (0.7, 0.9), weight_decay=0.3)
    for _ in range(4):
        for name, theirs in (hidden | rest).items():
            theirs.grad = torch.randn_like(theirs)
            model.get_parameter(name).grad = theirs.grad.clone().reshape_as(start[name])
        for optimizer in (ours, muon, adamw):
            optimizer.step()
    torch.testing.assert_close({name: model.get_parameter(name) for name in rest}, rest)
    for name, theirs in hidden.items():  # torch's iterations are in bf16
        error = model.get_parameter(name).flatten(1) - theirs
        assert error.norm() < 0.02 * (theirs - start[name].flatten(1)).norm()


def test_the_ema_is_torchs_with_a_rising_decay():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    ours = Ema(model, 0.6, every=2)

    def average(old, new, count):
        decay = min(0.6, count / (count + 10))
        return decay * old + (1 - decay) * new if old.is_floating_point() else new

    theirs = swa_utils.AveragedModel(model, avg_fn=average, use_buffers=True)
    for step in range(1, 61):
        model(torch.randn(4, 3))
        nn.init.normal_(model[0].weight)
        ours.update(step)
        if step % 2 == 0:
            theirs.update_parameters(model)
            torch.testing.assert_close(ours.model.state_dict(), theirs.module.state_dict())


def test_losses_are_timms_and_torchs():
    torch.manual_seed(0)
    output, labels, weights = torch.randn(8, 5), torch.randint(5, (8,)), torch.rand(5)
    mixed, smoothed = mixup_target(labels, 5, 0.85), mixup_target(labels, 5, 0.85, 0.1)

    def ours(target, weights=(), loss="cross-entropy", **settings):
        config = Config(label_smoothing=0.1, class_weights=weights, **settings)
        return Classification(5).losses(loss, config, SimpleNamespace()).train(output, target)

    torch.testing.assert_close(ours(mixed), SoftTargetCrossEntropy()(output, smoothed))
    torch.testing.assert_close(ours(labels, loss="bce"), BinaryCrossEntropy(0.1)(output, labels))
    torch.testing.assert_close(
        ours(mixed, loss="bce", bce_threshold=0.2), BinaryCrossEntropy(target_threshold=0.2)(output, smoothed)
    )
    torch.testing.assert_close(
        ours(labels, weights),
        nn.CrossEntropyLoss(weights, label_smoothing=0.1)(output, nn.functional.one_hot(labels, 5).float()),
    )


def test_a_balanced_loss_weights_each_class_by_the_inverse_of_its_frequency():
    data = SimpleNamespace(labels=np.array([0, 0, 0, 1]))
    loss = Classification(2).losses("cross-entropy", Config(balance_loss=True), data).train
    weights = [loss(torch.zeros(1, 2), torch.tensor([label])).item() / np.log(2) for label in (0, 1)]
    assert weights == pytest.approx([2 / 3, 2])


def small_net():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3), nn.Linear(8, 5)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def set_gradients(seed, *models, scale=1.0):
    for model in models:
        generator = torch.Generator().manual_seed(seed)
        for parameter in model.parameters():
            parameter.grad = torch.empty_like(parameter).copy_(
                scale * torch.randn(parameter.shape, generator=generator)
            )


@pytest.mark.parametrize("scale", [1e-3, 1.0])  # below and above the norm at which LAMB clips
def test_lamb_is_timms_and_takes_over_its_state(scale):
    ours, theirs = small_net(), small_net()
    config = Config(optimizer="lamb", weight_decay=0.1, decay_norms=False)
    reference = timm.optim.Lamb(parameter_groups(theirs, config, set()), 0.01, weight_decay=0.1)
    optimizer = build_optimizer(ours, config, 0.01, set(), None)
    for step in range(6):
        if step == 3:
            optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
        set_gradients(step, ours, theirs, scale=scale)
        optimizer.step()
        reference.step()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("name", ["sgd", "adamw", "lamb", "muon", "normalized-muon"])
def test_a_skipped_step_leaves_no_trace_in_the_weights_or_the_moments(name):
    def trained(scales):
        model = small_net()
        optimizer = build_optimizer(model, Config(optimizer=name, weight_decay=0.1), 0.01, {"4.weight", "4.bias"}, None)
        for seed, scale in scales:
            set_gradients(seed, model, scale=scale)
            step_if_finite(optimizer, torch.tensor(np.isfinite(scale)))
        return model.state_dict()

    with_skips = trained([(9, np.nan), (0, 1.0), (9, np.inf), (1, 1.0), (9, np.nan)])
    torch.testing.assert_close(with_skips, trained([(0, 1.0), (1, 1.0)]), rtol=0, atol=0)


def test_a_users_fused_sgd_has_no_uninitialised_momentum_after_a_skipped_first_step(monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda tensor: torch.full_like(tensor, 7))  # what such memory may hold
    weight = nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.SGD([weight], lr=1, momentum=0.5, fused=True)
    for gradient in (np.inf, 1.0, np.inf, 1.0):
        weight.grad = torch.full((2,), gradient)
        step_if_finite(optimizer, weight.grad.isfinite().all())
    assert weight.tolist() == [-(1 + 1.5)] * 2
