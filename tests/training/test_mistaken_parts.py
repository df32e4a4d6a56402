"""Mistakes that people make with the keywords of `dtrain.train` and `dtrain.Loader`."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics as sk
from support import nets
from support.runs import train
from torch import nn
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassCalibrationError, MulticlassConfusionMatrix, MulticlassRecall

import dtrain
from dtrain.errors import UserError


class Printer:
    def __call__(self, report):
        print(report.step)


def plain_step(model, batch):
    return {"loss": F.cross_entropy(model(batch.images), batch.targets)}


def step_with_backward(model, batch):
    output = plain_step(model, batch)
    output["loss"].backward(retain_graph=True)
    return output


def optimizer_of_another_model():
    return torch.optim.SGD(nets.plain(10).parameters(), lr=0.1)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"model": nets.Tiny}, "model= got Tiny, which is no torch.nn.Module"),
        ({"model": nets.plain}, "model= got plain, which is no torch.nn.Module"),
        ({"loss": nn.CrossEntropyLoss}, "loss= got CrossEntropyLoss, which is no torch.nn.Module"),
        ({"schedule": torch.optim.lr_scheduler.StepLR}, r"function of \(step, total_steps\)"),
        ({"model": nets.plain(10), "optimizer": optimizer_of_another_model()}, "none of the model's parameters"),
        ({"train_step": step_with_backward}, r"calls backward\(\)"),
        ({"callbacks": [Printer]}, r"Printer must be a function of \(report\)"),
        ({"callbacks": object()}, r"object must be a function of \(report\)"),
        ({"metric": {"score": "f1"}}, "cannot rename a built-in metric"),
        ({"metric": "accuracy"}, "It always has loss, top1"),
        ({"metric": sk.f1_score}, "f1_score fails on made-up .*average"),
        ({"metric": MulticlassConfusionMatrix(10)}, "gives 100 values"),
    ],
)
def test_a_mistaken_part_is_refused_before_training(parts, message):
    with pytest.raises(UserError, match=message):
        train(parts)
    assert not Path("run").exists()


@pytest.mark.parametrize("first", [{"epochs": 3}, nets.plain(10)])
def test_the_first_argument_must_be_a_config(first):
    with pytest.raises(UserError, match=r"must be a dtrain\.Config"):
        dtrain.train(first)


def test_best_by_accuracy_is_pointed_to_top1():
    with pytest.raises(UserError, match="Use one of loss, top1"):
        train(best_by="accuracy")


def test_best_by_takes_the_tag_that_a_run_prints(logged):
    train(best_by="val/f1", steps=1)
    assert "Best: by the highest val/f1" in logged()


@pytest.mark.parametrize(("key", "direction"), [("my_recall", "highest"), ("my_gap", "lowest")])
def test_best_by_follows_the_member_of_a_collection(logged, key, direction):
    members = {"recall": MulticlassRecall(10), "gap": MulticlassCalibrationError(10)}
    train({"metric": MetricCollection(members, prefix="my_")}, best_by=key, steps=1)
    assert f"Best: by the {direction} val/{key}" in logged()


@pytest.mark.parametrize("setting", [{"label_smoothing": 0.1}, {"loss": "bce"}, {"balance_loss": True}])
def test_a_setting_that_a_train_step_makes_void_is_refused(setting):
    with pytest.raises(UserError, match=f"--{next(iter(setting)).replace('_', '-')} would have no effect"):
        train({"train_step": plain_step}, **setting)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"train": "val"}, "pass split='val'"),
        ({"drop_last": True}, "training takes whole batches only"),
        ({"dtype": torch.int64}, "torch.uint8 for the bytes"),
    ],
)
def test_a_mistaken_keyword_of_the_loader_is_refused(keywords, message):
    with pytest.raises(UserError, match=message):
        dtrain.Loader("shapes", **keywords)


def test_a_loader_refuses_a_held_out_split_of_a_dataset_that_has_none():
    dataset = torch.utils.data.TensorDataset(torch.rand(8, 3, 8, 8), torch.arange(8) % 2)
    with pytest.raises(UserError, match="has no val split"):
        dtrain.Loader(dataset, 4, train=False, split="val")
    for keywords, count in (({}, 8), ({"split": "val", "val_fraction": 0.25}, 2)):
        assert sum(len(labels) for _, labels in dtrain.Loader(dataset, 4, False, workers=0, **keywords)) == count


def test_a_loader_refuses_a_whole_checkpoint_as_its_state():
    loader = dtrain.Loader("shapes")
    with pytest.raises(UserError, match="not a loader's state"):
        loader.load_state_dict({"loader": loader.state_dict()})
