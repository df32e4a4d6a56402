"""Calling `dtrain.train` again in one process, with the same objects, as in a notebook."""

import signal
import threading

import pytest
import torch
import torch.nn.functional as F
from support import nets
from support.runs import assert_same_run, metrics, train

from dtrain.errors import UserError


def seeded_model():
    torch.manual_seed(0)
    return nets.plain(num_classes=10)


def interrupt(report):
    if report.step == 3:
        signal.raise_signal(signal.SIGINT)


def crash(report):
    if report.step == 12:
        raise ZeroDivisionError


def model_and_optimizer():
    model = seeded_model()
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01)}


def recording_step(losses, options):
    def step(model, batch):
        loss = options["weight"] * F.cross_entropy(model(batch.images), batch.targets)
        losses.append(loss.item())
        return {"loss": loss}

    return step


def test_the_same_optimizer_continues_an_interrupted_run_exactly():
    train(model_and_optimizer(), out="unbroken")
    parts = model_and_optimizer()
    assert train(parts | {"callbacks": [interrupt]}).status == "interrupted"
    train(parts)
    assert_same_run("run", "unbroken")


def test_a_second_run_with_the_same_optimizer_has_the_same_peak_rate():
    parts = model_and_optimizer()
    train(parts, steps=4, out="first")
    train(parts, steps=2, log_every=1)
    assert metrics()[0]["train/lr"] == 0.01


def test_a_step_that_fills_a_list_continues_its_run_after_each_stop():
    train({"train_step": recording_step([], {"weight": 1})}, out="unbroken")
    parts = {"train_step": recording_step([], {"weight": 1})}
    assert train(parts | {"callbacks": [interrupt]}).status == "interrupted"
    with pytest.raises(ZeroDivisionError):
        train(parts | {"callbacks": [crash]})
    train(parts)
    assert_same_run("run", "unbroken")
    assert train(parts).steps_now == 0


def test_a_value_that_the_user_changes_between_calls_makes_another_run():
    options = {"weight": 1}
    parts = {"train_step": recording_step([], options)}
    train(parts, steps=2)
    options["weight"] = 2
    with pytest.raises(UserError, match="the loss on a fixed batch"):
        train(parts, steps=2)


def test_a_hook_that_keeps_the_latest_features_does_not_make_another_run():
    model, latest = seeded_model(), {}
    model[3].register_forward_hook(lambda module, inputs, output: latest.update(features=output))
    train({"model": model}, steps=2)
    assert train({"model": model}, steps=2).steps_now == 0


def test_a_frozen_backbone_is_trained_again_by_the_next_call():
    model = seeded_model()
    first_layer = next(model.parameters())
    initial = first_layer.detach().clone()
    train({"model": model}, freeze_backbone=True, steps=2, out="head")
    assert torch.equal(first_layer, initial)
    assert train({"model": model}, freeze_backbone=True, steps=2, out="head").steps_now == 0
    train({"model": model}, steps=2)
    assert not torch.equal(first_layer, initial)


def test_freezing_a_layer_by_hand_makes_another_run():
    train({"model": seeded_model()}, steps=2)
    model = seeded_model()
    next(model.parameters()).requires_grad_(False)
    with pytest.raises(UserError, match="frozen parameters"):
        train({"model": model}, steps=2)


def test_no_thread_of_a_run_outlives_it():
    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError) as caught:  # its traceback keeps the run's objects alive, as a notebook does
        train({"callbacks": [crash]}, workers=2)
    for thread in set(threading.enumerate()) - before:
        thread.join(timeout=30)
        assert not thread.is_alive(), (thread.name, caught.type)
