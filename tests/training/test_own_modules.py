"""A loss or a train step with parameters and state of its own."""

import json
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import own_losses
from support.own_losses import Calibrated, CalibratedStep
from support.own_steps import SETTINGS, new_model
from support.runs import assert_same_run, flags, run, saved, summary
from torch import nn

import dtrain
from dtrain.cli import main
from dtrain.errors import UserError


def train(parts, **settings):
    return dtrain.train(dtrain.Config(**SETTINGS | settings), **{"model": new_model()} | parts)


def interrupt(report):
    if report.step == 3:
        signal.raise_signal(signal.SIGINT)


def assert_like_a_plain_loop(prefix, momentum=0.0):
    model, loss = new_model(), Calibrated(momentum=momentum)
    groups = [{"params": [*model.parameters(), loss.mixing]}, {"params": [loss.scale], "weight_decay": 0}]
    optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9, weight_decay=1e-4)
    loader = dtrain.Loader("shapes", 19, augment="padded-crop", max_samples=192, device="cpu")
    for _, (images, labels) in zip(range(SETTINGS["steps"]), loader, strict=False):
        optimizer.zero_grad()
        loss(model(images), labels).mean().backward()
        optimizer.step()
    learnt = ["scale", "mixing", "centre"] if momentum else ["scale", "mixing"]
    expected = {prefix + name: loss.state_dict()[name] for name in learnt}
    torch.testing.assert_close(saved()["own_modules"], expected, atol=2e-6, rtol=1e-4)
    torch.testing.assert_close(saved()["model"], model.state_dict(), atol=2e-6, rtol=1e-4)


def test_a_loss_learns_as_in_a_plain_loop_whatever_is_saved_or_validated_meanwhile():
    train({"loss": Calibrated(momentum=0.5)}, checkpoint_every=1, val_every=2)
    assert_like_a_plain_loop("loss.", momentum=0.5)


@pytest.mark.parametrize("optimizer", ["lamb", "muon", lambda model, lr: torch.optim.Adam(model.parameters(), lr)])
def test_any_optimizer_trains_a_steps_parameters_even_through_a_method(optimizer):
    step = CalibratedStep()
    train({"train_step": step.forward, "optimizer": optimizer}, steps=2)
    assert step.loss.scale != 1 and not torch.equal(step.loss.mixing, torch.eye(10))


@pytest.mark.parametrize("is_the_same_object", [False, True])
def test_a_loss_resumes_exactly(is_the_same_object):
    train({"loss": Calibrated(momentum=0.5)}, out="unbroken", val_every=2)
    loss = Calibrated(momentum=0.5)
    assert train({"loss": loss, "callbacks": [interrupt]}, val_every=2).status == "interrupted"
    with pytest.raises(UserError, match="the values of --loss"):
        train({"loss": Calibrated(first_weight=3, momentum=0.5)}, val_every=2)
    train({"loss": loss if is_the_same_object else Calibrated(momentum=0.5)}, val_every=2)
    assert_same_run("run", "unbroken")
    torch.testing.assert_close(saved()["own_modules"], saved("unbroken")["own_modules"], rtol=0, atol=0)


@pytest.mark.processes
@pytest.mark.parametrize(("setting", "name"), [("loss", "Calibrated"), ("train_step", "CalibratedStep")])
def test_two_ranks_average_and_restore_a_parts_parameters(setting, name):
    Path("net.py").write_text("from support.own_steps import new_model\nnet = lambda num_classes: new_model()\n")
    words = flags(**SETTINGS, model="net.py:net", **{setting: f"{own_losses.__file__}:{name}"})
    run(2, *words, "--steps", 3)
    run(2, *words)
    assert [start["step"] for start in summary()["starts"]] == [0, 3]
    assert_like_a_plain_loop("loss." if setting == "loss" else "train_step.loss.")


def test_eval_and_a_branch_take_what_the_loss_has_learnt(capsys):
    settings = SETTINGS | {"model": "resnet9", "model_args": ["width=2"], "loss": f"{own_losses.__file__}:Calibrated"}
    result = dtrain.train(dtrain.Config(**settings, keep_every=3))
    capsys.readouterr()
    assert main.run(["eval", "run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(result.best["loss"], rel=1e-5)
    dtrain.train(dtrain.Config(**settings | {"out": "branch"}, resume_from="run/checkpoints/milestone-00000003.pt"))
    torch.testing.assert_close(saved("branch")["own_modules"], saved()["own_modules"], rtol=0, atol=0)


def test_parameters_that_would_not_be_trained_are_refused():
    loss, model = Calibrated(), new_model()
    with pytest.raises(UserError, match=r"let --loss or --train-step be an nn\.Module"):
        train({"loss": lambda outputs, targets: loss(outputs, targets)})
    with pytest.raises(UserError, match="optimizer= does not hold"):
        train({"model": model, "loss": loss, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)})
    assert not Path("run").exists()
    loss.requires_grad_(False)
    assert train({"loss": lambda outputs, targets: loss(outputs, targets)}, steps=1).status == "finished"


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)
        self.calls, self.queue = 0, []

    def forward(self, model, batch):
        logits = model(batch.images)
        self.calls += 1
        self.queue.append(logits.detach().mean(0))
        noise = torch.randn(logits.shape, generator=self.generator) / self.calls + sum(self.queue)
        return {"loss": F.cross_entropy(logits + noise, batch.targets)}


def in_a_closure():
    step = Noisy()
    return lambda model, batch: step(model, batch)


@pytest.mark.parametrize("make_step", [Noisy, in_a_closure])
def test_saving_leaves_no_trace_in_a_step_with_state(make_step):
    train({"train_step": make_step()}, out="rarely")
    train({"train_step": make_step()}, checkpoint_every=1)
    assert_same_run("run", "rarely")
