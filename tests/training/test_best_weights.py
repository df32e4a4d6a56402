"""Which weights a run ends with, and what its `test` score is of."""

import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.images import write_folder
from support.runs import assert_same_run, metrics, saved, summary, tiny_flags, train

import dtrain
from dtrain.cli import main
from dtrain.errors import UserError

# The highest loss is the first, so that the best weights are not the last.
EARLY_BEST = {"steps": 6, "val_every": 2, "log_every": 2, "best_by": "loss", "best_mode": "max", "schedule": "constant"}


def interrupt_at(step):
    return {"callbacks": [lambda report: report.step == step and signal.raise_signal(signal.SIGINT)]}


@pytest.fixture
def only_test():
    write_folder(Path("d/train"), 8, size=(16, 16))
    write_folder(Path("d/test"), 4, size=(16, 16), seed=1)
    return EARLY_BEST | {"data": "d", "best_mode": "min"}  # this data is noise, so its loss rises


@pytest.mark.parametrize("more", [{}, {"val_data": "d/test"}])
def test_the_test_set_never_picks_the_weights(only_test, more):
    train(interrupt_at(4), **only_test, **more)
    result = train(**only_test, **more)
    losses = [line["val/loss"] for line in metrics() if "val/loss" in line]
    assert len(losses) == 3 and min(losses) < losses[-1] == pytest.approx(result.test["loss"])
    assert result.best == result.val | {"step": 6}
    for model in (result.model, dtrain.load_model("run").model):
        torch.testing.assert_close(model.state_dict(), saved()["model"], rtol=0, atol=0)


def test_patience_needs_a_validation_set_even_on_continuing(only_test):
    for _ in ("new", "stored"):
        with pytest.raises(UserError, match="--val-data or --val-fraction"):
            train(**only_test, patience=1)
        train(interrupt_at(2), **only_test)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    result = train(out=tmp_path_factory.mktemp("unbroken"), **EARLY_BEST)
    assert result.best["step"] == 2
    return result.out


def test_a_lost_best_is_written_again_if_the_last_checkpoint_has_its_weights(unbroken):
    with pytest.raises(ZeroDivisionError):
        train({"callbacks": [lambda report: 1 / (4 - report.step)]}, **EARLY_BEST)
    Path("run/checkpoints/best.pt").unlink()
    train(**EARLY_BEST)
    assert_same_run("run", unbroken)


def test_otherwise_the_last_weights_become_the_best_and_the_summary_says_so(logged):
    train(interrupt_at(4), **EARLY_BEST)
    Path("run/checkpoints/best.pt").write_bytes(b"damaged")
    result = train(**EARLY_BEST)
    assert "The last weights take its place" in logged()
    assert summary()["best"] == result.val | {"step": 6} and saved(name="best.pt")["step"] == 6
    images, labels = next(iter(dtrain.Loader("shapes", 192, False, split="test", max_samples=192, device="cpu")))
    assert result.test["loss"] == pytest.approx(F.cross_entropy(result.model(images), labels).item(), rel=1e-5)


def test_a_finished_run_does_not_pass_its_last_weights_for_its_lost_best():
    train(**EARLY_BEST)
    Path("run/checkpoints/best.pt").unlink()
    for use in (lambda: train(**EARLY_BEST), lambda: dtrain.load_model("run")):
        with pytest.raises(UserError, match=r"best\.pt.* is missing"):
            use()
    assert summary()["status"] == "finished"
    dtrain.load_model("run/checkpoints/last.pt")


def test_a_run_whose_validation_is_never_finite_has_failed(only_test):
    Path("net.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Sequential):\n"
        "    def __init__(self, num_classes):\n"
        "        super().__init__(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, num_classes))\n"
        "    def forward(self, images):\n"
        "        return super().forward(images) * (1 if self.training else float('nan'))\n"
    )
    for settings in ({"out": "val"}, {"out": "test", "data": "d"}):
        for _ in ("first", "again"):
            with pytest.raises(UserError, match="no weights whose val/loss is finite"):  # which is exit status 2
                main.run(tiny_flags(model="net.py:Net", steps=2, **settings))
        found = summary(settings["out"])
        assert (found["status"], found["test"]) == ("failed", None) and "finite" in found["error"]
