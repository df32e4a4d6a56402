"""A user's own train step, in this process."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import own_steps
from support.own_steps import SETTINGS, new_model, plain_loop, train_with, with_penalty
from support.runs import assert_same_run, cue, metrics, saved, summary, tiny_flags, train
from torch import nn

import dtrain
from dtrain.cli import main
from dtrain.errors import UserError

STEP_FILE = """
import torch.nn.functional as F

def step(model, batch):
    logits = model(batch.images)
    size = logits.square().mean()
    return {"loss": F.cross_entropy(logits, batch.targets) + 0.1 * size, "logits": logits, "size": size}
"""


def assert_weights(expected, folder="run"):
    torch.testing.assert_close(saved(folder)["model"], expected, atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize("micro_batch_size", [None, 4])
def test_a_step_on_features_matches_a_plain_loop(micro_batch_size):
    train_with(with_penalty, micro_batch_size=micro_batch_size)
    weights, history = plain_loop()
    assert_weights(weights)
    penalties = [result["penalty"].item() for result in history]
    assert [report["train/penalty"] for report in metrics()] == pytest.approx(penalties, abs=1e-5)


@pytest.mark.slow
def test_a_compiled_step_matches_a_plain_loop_and_can_read_its_keys():
    def step(model, batch):
        return with_penalty(model, batch) | {"samples_named": len(batch.keys), "at": batch.step}

    with torch.compiler.set_stance(force_backend="aot_eager"):  # it traces as ever, but builds no C++ kernels
        train_with(step, compile=True)
    torch.testing.assert_close(saved()["model"], plain_loop()[0], atol=1e-5, rtol=1e-4)
    assert [report["train/at"] for report in metrics()] == [0, 1, 2, 3, 4, 5]
    assert {report["train/samples_named"] for report in metrics()} == {19}


def test_a_step_without_logits_has_no_train_accuracy_and_is_still_validated():
    result = train_with(lambda model, batch: {"loss": with_penalty(model, batch)["loss"]})
    assert_weights(plain_loop()[0])
    assert "train/top1" not in metrics()[-1]
    assert "top1" in result.val


def test_a_loss_for_each_sample_is_averaged():
    train_with(lambda model, batch: {"loss": F.cross_entropy(model(batch.images), batch.targets, reduction="none")})
    assert_weights(plain_loop(with_side=lambda step: False)[0])


def test_a_scalar_cannot_replace_one_of_dtrains_curves():
    train_with(lambda model, batch: with_penalty(model, batch) | {"lr": -1, "top1": -2, "grad_norm": -3})
    report = metrics()[-1]
    assert report["train/lr"] == 0.1
    assert report["train/top1"] >= 0
    assert report["train/grad_norm"] > 0
    assert [report[f"train/own_{name}"] for name in ("lr", "top1", "grad_norm")] == [-1, -2, -3]


def test_a_step_that_is_not_finite_is_skipped_and_left_out_of_the_curves():
    def step(model, batch):
        result = with_penalty(model, batch) | {"at": batch.step}
        if batch.step == 2:
            result["loss"] = result["loss"] * math.nan
        return result

    train_with(step, log_every=6)
    assert_weights(plain_loop(skipped=[2])[0])
    assert metrics()[-1]["train/at"] == pytest.approx((0 + 1 + 3 + 4 + 5) / 5)


def test_a_batch_has_its_keys_step_labels_and_mixed_targets(photos):
    seen = []

    def step(model, batch):
        seen.append(batch)
        return {"loss": F.cross_entropy(model(batch.images), batch.targets)}

    settings = {"data": photos, "image_size": 16, "batch_size": 12, "mixup": 1, "cutmix": 1, "augment": "resized-crop"}
    train({"train_step": step}, steps=3, micro_batch_size=6, **settings)
    micro_batches = [batch for batch in seen if len(batch.keys) == 6][-6:]  # the others are trials on noise
    assert [batch.step for batch in micro_batches] == [0, 0, 1, 1, 2, 2]

    loader = dtrain.Loader(device="cpu", **settings)
    for number, (images, labels) in zip(range(3), loader, strict=False):
        first, second = micro_batches[2 * number : 2 * number + 2]
        assert [Path(key).parent.name for key in first.keys + second.keys] == [loader.classes[n] for n in labels]
        assert first.keys + second.keys == loader.keys
        assert torch.equal(torch.cat([first.images, second.images]), images)
        assert torch.equal(torch.cat([first.labels, second.labels]), labels)
        own_share, partners = loader.mix.weight[:, None], torch.arange(12) ^ 1
        blend = own_share * F.one_hot(labels, 3) + (1 - own_share) * F.one_hot(labels[partners], 3)
        torch.testing.assert_close(torch.cat([first.targets, second.targets]), blend)


class WithSecondOutput(nn.Module):
    def __init__(self, extra=1):
        super().__init__()
        self.inner = new_model()
        self.extra = extra

    def forward(self, images):
        logits = self.inner(images)
        return (logits, *[2 * logits] * self.extra)


@pytest.mark.parametrize(("extra", "weight"), [(1, 0.4), (2, 0.3)])
def test_only_declared_auxiliary_heads_are_trained_as_a_step_would_by_hand(extra, weight, capsys):
    def by_hand(model, batch):
        logits, *others = model(batch.images)
        auxiliary = sum(F.cross_entropy(other, batch.targets) for other in others)
        return {"loss": F.cross_entropy(logits, batch.targets) + weight * auxiliary}

    model = WithSecondOutput(extra)
    with pytest.raises(UserError, match="aux_logits = True"):
        dtrain.train(dtrain.Config(**SETTINGS), model=model)
    model.aux_logits = True
    dtrain.train(dtrain.Config(**SETTINGS), model=model)
    assert f"trained against the labels too, with the weight {weight}" in capsys.readouterr().out
    dtrain.train(dtrain.Config(**SETTINGS | {"out": "own"}), model=WithSecondOutput(extra), train_step=by_hand)
    assert "Auxiliary" not in capsys.readouterr().out
    assert_weights(saved("own")["model"])


def test_a_step_gets_whatever_the_model_returns_in_training():
    class Named(own_steps.TwoHeads):
        def forward(self, images):
            if self.training:
                return {"features": self.forward_features(images)}
            return super().forward(images)

    def step(model, batch):
        return {"loss": F.cross_entropy(model.head(model(batch.images)["features"]), batch.targets)}

    model = Named()
    model.load_state_dict(new_model().state_dict())
    dtrain.train(dtrain.Config(**SETTINGS), model=model, train_step=step)
    assert_weights(plain_loop(with_side=lambda step: False)[0])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda result: None, "must return a dict"),
        (lambda result: result["loss"], "must return a dict"),
        (lambda result: (result["loss"], result["logits"]), "must return a dict"),
        (lambda result: {"total": result["loss"]}, "must return a dict"),
        (lambda result: {"loss": result["loss"].item()}, "no gradient"),
        (lambda result: {"loss": result["loss"].detach()}, "no gradient"),
        (lambda result: {"loss": result["loss"].detach().requires_grad_()}, "no gradient"),
        (lambda result: result | {"logits": result["logits"].tolist()}, "list as 'logits'"),
        (lambda result: result | {"logits": result["logits"][:, :3]}, r"logits shaped \[8, 3\]"),
        (lambda result: result | {"logits": result["logits"].T}, r"logits shaped \[10, 8\]"),
        (lambda result: result | {"logits": result["logits"].flatten()}, r"logits shaped \[80\]"),
        (lambda result: result | {"features": result["logits"]}, "'features', which is not a single number"),
        (lambda result: result | {"note": "fine"}, "'note', which is not a single number"),
    ],
)
def test_a_bad_result_is_refused_before_training(spoil, message):
    with pytest.raises(UserError, match=message):
        train_with(lambda model, batch: spoil(with_penalty(model, batch)))
    assert not Path("run").exists()


def test_a_step_with_other_arguments_is_refused():
    with pytest.raises(UserError, match=r"must be a function of \(model, batch\)"):
        train_with(lambda model, images, labels: None)


def test_a_step_from_a_file_equals_the_same_from_python_and_resumes_exactly(monkeypatch):
    Path("mine.py").write_text(STEP_FILE)
    defined = {}
    exec(STEP_FILE, defined)
    train({"train_step": defined["step"]}, out="from-python")

    cue(monkeypatch, [9, 0, "SIGUSR1"])
    assert train(train_step="mine.py:step").status == "interrupted"
    Path("mine.py").write_text(STEP_FILE.replace("0.1", "0.2"))
    with pytest.raises(UserError, match="the code of --train-step"):
        train(train_step="mine.py:step")
    Path("mine.py").write_text(STEP_FILE)
    main.run(tiny_flags(train_step="mine.py:step"))
    assert_same_run("run", "from-python")


def test_evaluation_needs_neither_the_step_nor_the_callback():
    Path("mine.py").write_text(STEP_FILE + "\ndef watch(report):\n    pass\n")
    train(train_step="mine.py:step", callback="mine.py:watch", steps=2)
    Path("mine.py").unlink()
    assert main.run(["eval", "run"]) == 0


@pytest.mark.processes
def test_a_submitted_job_runs_copies_of_its_step_schedule_callback_and_metrics():
    files = {
        "steps/mine.py": STEP_FILE,
        "rates/mine.py": "def half(step, total_steps):\n    return 0.5\n",
        "watch/mine.py": "def watch(report):\n    (report.out / 'watched-by.txt').write_text(__file__)\n",
        "first/score.py": "def one(outputs, labels):\n    from near import ONE\n    return ONE\n",
        "first/near.py": "ONE = 1\n",
        "second/score.py": "def two(outputs, labels):\n    return 2\n",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    words = tiny_flags(
        steps=2,
        train_step="steps/mine.py:step",
        schedule="rates/mine.py:half",
        callback="watch/mine.py:watch",
        metric=["first/score.py:one", "second/score.py:two"],
    )
    assert main.run(["submit", "--local", "--wait", "--tasks-per-node", "1", *words]) == 0
    assert (summary()["val"]["one"], summary()["val"]["two"]) == (1, 2)
    assert metrics()[-1]["train/size"] > 0
    assert metrics()[-1]["train/lr"] == 0.05
    assert "snapshot" in Path("run/watched-by.txt").read_text()
    stored = dtrain.Config(recipe="run/config.toml")
    for reference in (stored.train_step, stored.schedule, *stored.callback, *stored.metric):
        assert Path(reference).is_relative_to(Path("run").absolute())
