"""A changed experiment is a new run, and an unchanged one continues."""

import functools
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
from support.memory import SETTINGS, write_images
from support.runs import run, saved
from torch.nn.functional import cross_entropy
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

import dtrain
from dtrain.cli import main
from dtrain.errors import UserError

STOP = {"time_budget": 0.001}  # after one step


@pytest.fixture(autouse=True)
def images(own_folder):
    write_images("d", range(1, 17))


def train(parts=None, **settings):
    return dtrain.train(dtrain.Config(**SETTINGS | {"data": "d"} | settings), **parts or {})


def make_focal(gamma):
    def focal(outputs, targets):
        losses = cross_entropy(outputs, targets, reduction="none")
        return (1 - (-losses).exp()) ** gamma * losses

    return focal


def scaled(outputs, targets, scale):
    return scale * cross_entropy(outputs, targets)


def make_step(scale):
    return lambda model, batch: {"loss": scale * cross_entropy(model(batch.images), batch.targets)}


PARTS = {
    "a closure": lambda value: {"loss": make_focal(value)},
    "a partial": lambda value: {"loss": functools.partial(scaled, scale=value)},
    "a tensor": lambda value: {"loss": torch.nn.CrossEntropyLoss(torch.tensor([1.0, value]))},
    "an attribute": lambda value: {"loss": torch.nn.CrossEntropyLoss(label_smoothing=value / 10)},
    "a step": lambda value: {"train_step": make_step(value)},
    "a schedule": lambda value: {"schedule": lambda step, total: 1 / value},
    "a fold": lambda value: {"data": Subset(ImageFolder("d"), range(value, value + 8))},
}


@pytest.mark.parametrize("kind", PARTS)
def test_an_object_continues_its_run_only_with_the_same_values(kind):
    first = train(PARTS[kind](2), **STOP)
    continued = train(PARTS[kind](2))
    other = train(PARTS[kind](5))
    assert continued.out == first.out
    assert continued.steps_now == continued.step - 1
    assert other.out != first.out
    assert other.steps_now == other.step


def test_a_named_folder_says_which_captured_value_differs():
    train({"loss": make_focal(0)}, out="run")
    with pytest.raises(UserError, match=r"loss\S*gamma, as passed in from Python"):
        train({"loss": make_focal(5)}, out="run")


def test_what_cannot_be_compared_is_named_and_does_not_make_a_new_run(capsys):
    def make_loss():
        lock = threading.Lock()
        return lambda outputs, targets: lock and cross_entropy(outputs, targets)

    first = train({"loss": make_loss()}, **STOP)
    assert "leaves them out: loss.lock" in capsys.readouterr().out
    assert train({"loss": make_loss()}).out == first.out


@pytest.mark.processes
def test_what_differs_between_ranks_is_named_and_the_run_continues_on_other_ranks():
    Path("script.py").write_text(
        "import os, sys, torch, dtrain\n"
        "def make_loss(rank): return lambda o, t: torch.nn.functional.cross_entropy(o, t) + 0 * rank\n"
        f"config = dtrain.Config(**{SETTINGS!r}, data='d', time_budget=sys.argv[1])\n"
        "dtrain.train(config, loss=make_loss(int(os.environ.get('RANK', 0))))\n"
    )
    assert "leaves them out: loss.rank" in run(2, "0.001", target=["script.py"]).stdout
    assert "Resuming at step 1" in run(0, "none", target=["script.py"]).stdout


def test_shards_packed_again_with_corrected_labels_are_a_new_run():
    def pack_and_train(labels):
        rows = [f"d/{'ant' if number % 2 else 'bee'}/{number}.png,{labels[number % 2]}" for number in range(1, 17)]
        Path("labels.csv").write_text("\n".join(["path,label", *rows]))
        shutil.rmtree("shards", ignore_errors=True)
        main.run(["pack", "labels.csv", "shards", "--workers", "1"])
        return train(data="shards")

    first = pack_and_train("01")
    assert pack_and_train("01").steps_now == 0
    assert pack_and_train("10").out != first.out


@pytest.mark.parametrize("setting", ["pretrained", "resume_from"])
def test_an_unfinished_child_continues_after_its_parent_has_moved_on_and_a_finished_one_starts_anew(setting):
    child = {setting: "parent", "epochs": 4, "lr": 0.01}
    train(out="parent", **STOP)
    began = train(**child, **STOP)
    train(out="parent")
    continued = train(**child)
    assert continued.out == began.out
    assert continued.steps_now == 16 - began.step
    anew = train(**child)
    assert anew.out != began.out
    assert train(**child).steps_now == 0


@pytest.mark.parametrize("out", [None, "child"])
def test_a_child_of_another_experiment_in_the_same_place_does_not_continue(out):
    train(out="parent")
    began = train(pretrained="parent", out=out, **STOP)
    train(out="parent", lr=0.5, fresh=True)
    if out:
        with pytest.raises(UserError, match="the pretrained weights"):
            train(pretrained="parent", out=out)
    else:
        assert train(pretrained="parent").out != began.out


@pytest.mark.parametrize("out", [None, "child"])
@pytest.mark.parametrize("setting", ["pretrained", "resume_from"])
def test_a_child_outlives_the_relative_checkpoint_that_it_came_from(setting, out):
    train(out="parent", keep_every=2)
    child = {setting: "parent/checkpoints/milestone-00000002.pt", "lr": 0.01}
    train(**child, out="unbroken")
    began = train(**child, out=out, **STOP)
    os.remove(child[setting])
    continued = train(**child, out=out)
    assert continued.out == began.out
    torch.testing.assert_close(saved(continued.out)["model"], saved("unbroken")["model"], rtol=0, atol=0)
    assert train(**child, out=out).steps_now == 0
    with pytest.raises(UserError, match=r"milestone|weights"):
        train(**child, out=out, fresh=True)
    assert saved(continued.out)["step"] == 8


def test_a_finished_child_can_be_extended_after_its_parent_has_moved_on():
    train(out="parent", **STOP)
    train(pretrained="parent", out="child")
    train(out="parent")
    assert train(pretrained="parent", out="child", epochs=3).steps_now == 4
