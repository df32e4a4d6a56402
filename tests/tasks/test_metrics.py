"""Asking for metrics, picking the best checkpoint by one, and where they show. All in this process."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk
from support import known_outputs
from support.expected_scores import expected_of_classes, expected_of_values
from support.known_outputs import OF_CLASSES, OF_VALUES, classification, regression, train_on
from support.runs import cue, events, metrics, run, saved, summary, tiny_flags, train
from tensorboard.util.tensor_util import make_ndarray
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC

import dtrain
from dtrain.cli import main
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.tasks.classification import Classification
from dtrain.tasks.metrics import function
from dtrain.tasks.metrics.collection import Metrics
from dtrain.tasks.regression import Regression

pytestmark = pytest.mark.filterwarnings("ignore:y_pred contains classes not in y_true")


def score_in_batches(collection, outputs, labels, cuts):
    collection.reset(len(labels))
    for rows in torch.arange(len(labels)).tensor_split(sorted(cuts)):
        if len(rows):
            collection.update(outputs[rows], labels[rows])
    return collection.compute(World())


def mean_logit(outputs, labels):
    return outputs.mean()


def error_rate(outputs, labels):
    return (outputs.argmax(1) != labels).double().mean()


@settings(max_examples=15)
@given(st.integers(0, 2**16), st.integers(3, 60), st.sampled_from([0.01, 1, 4]), st.sets(st.integers(0, 60)))
def test_scores_of_classes_do_not_depend_on_how_the_batches_fall(seed, count, sharpness, cuts):
    logits, labels = classification(count, seed)
    logits = sharpness * logits
    collection = Metrics(Classification(6), F.cross_entropy, (), OF_CLASSES, {})
    expected = expected_of_classes(logits, labels)
    scores = score_in_batches(collection, logits, labels, cuts)
    assert scores.pop("loss") == pytest.approx(F.cross_entropy(logits.double(), labels).item(), rel=1e-5, abs=1e-6)
    assert scores == pytest.approx({key: expected[key] for key in expected.keys() - {"loss"}}, rel=1e-6, abs=1e-8)


@settings(max_examples=15)
@given(st.integers(0, 2**16), st.integers(2, 60), st.integers(-12, 12), st.sets(st.integers(0, 60)))
def test_scores_of_values_do_not_depend_on_the_batches_or_the_scale(seed, count, exponent, cuts):
    outputs, targets = regression(10.0**exponent, count, seed)
    scores = score_in_batches(Metrics(Regression(1), F.mse_loss, (), OF_VALUES, {}), outputs, targets, cuts)
    assert scores == pytest.approx(expected_of_values(outputs, targets), rel=1e-5, abs=0)


def test_tiny_values_keep_their_digits_in_curves_and_on_the_console(capsys):
    outputs, targets = regression(1e-12, count=28)
    train_on(outputs, targets, metric="rmse")
    expected = expected_of_values(outputs, targets)
    assert metrics()[-1]["train/mae"] == pytest.approx(expected["mae"], rel=1e-6, abs=0)  # its two steps are one epoch
    assert f"rmse {expected['rmse']:.2e}" in capsys.readouterr().out
    main.run(["status", "run"])
    assert f"mae {expected['mae']:.2g}" in capsys.readouterr().out


def test_a_tiny_target_is_not_shown_as_0():
    assert Regression(1).readable_label(1.25e-9) == 1.25e-9


def test_a_torchmetrics_object_ranks_probabilities_even_if_a_batchs_logits_look_like_some():
    logits, labels = classification()
    logits[:20] = logits[:20].sigmoid()
    labels[2:8] = torch.arange(6)
    collection = Metrics(Classification(6), F.cross_entropy, (), [], {"own": MulticlassAUROC(6)})
    expected = sk.roc_auc_score(labels, logits.double().softmax(1), multi_class="ovr")
    assert score_in_batches(collection, logits, labels, [20])["own"] == pytest.approx(expected)


def test_a_score_that_is_not_defined_is_nan_and_says_why(capsys):
    logits, labels = classification()
    assert math.isnan(train_on(logits, torch.zeros_like(labels), metric="auroc", num_classes=6).val["auroc"])
    assert "auroc is not defined on a split with a single class" in capsys.readouterr().out
    assert math.isnan(train_on(logits[:, 0], torch.ones(len(labels)), metric="r2", out="flat").val["r2"])
    assert "r2 is not defined on a split whose targets are all equal" in capsys.readouterr().out


def test_a_function_keeps_its_train_curve_and_cannot_replace_a_built_in_score():
    logits, labels = classification(count=28)
    result = train_on(logits, labels, {"metric": [mean_logit, lambda outputs, labels: {"top1": -1}]})
    assert metrics()[-1]["train/mean_logit"] == pytest.approx(logits.mean().item())  # its two steps are one epoch
    assert result.val["own_top1"] == -1
    assert result.val["top1"] == pytest.approx(100 * sk.accuracy_score(labels, logits.argmax(1)))


def test_past_the_size_limit_a_function_is_averaged_over_batches_with_one_warning(monkeypatch):
    monkeypatch.setattr(function, "MAX_WHOLE_SPLIT_VALUES", 53 * 6 - 1)
    logits, labels = classification()
    own = [mean_logit, lambda outputs, labels: {"seen": len(labels)}]
    result = train_on(logits, labels, {"metric": own}, eval_batch_size=50, val_every=1)
    assert result.val["mean_logit"] == pytest.approx(logits.mean().item())
    assert result.val["seen"] == pytest.approx((50 * 50 + 3 * 3) / 53)
    assert len(re.findall("mean_logit is averaged over batches.*torchmetrics", Path("run/log.txt").read_text())) == 1


def test_a_split_at_the_size_limit_is_still_seen_whole(monkeypatch):
    monkeypatch.setattr(function, "MAX_WHOLE_SPLIT_VALUES", 53 * 6)
    result = train_on(*classification(), {"metric": {"seen": lambda outputs, labels: len(labels)}})
    assert result.val["seen"] == 53


@pytest.mark.parametrize("failure", [ValueError, KeyError, AssertionError, TypeError, None])
def test_a_function_that_fails_on_training_batches_does_not_stop_the_run(failure):
    def picky(outputs, labels):
        if len(labels) != 14:
            return len(labels)
        if failure:
            raise failure("too few")
        return None

    result = train_on(*classification(), {"metric": picky})
    assert result.val["picky"] == 53
    assert "train/picky" not in metrics()[-1]
    assert Path("run/log.txt").read_text().count("picky fails on a single batch") == 1


@pytest.mark.parametrize("failure", [ValueError, KeyError, AssertionError])
def test_a_function_that_needs_the_whole_split_can_pick_the_best(failure):
    def whole_only(outputs, labels):
        if len(labels) not in (53, 2):
            raise failure("not a whole split")
        return {"size": len(labels)}

    assert train_on(*classification(), {"metric": whole_only}, best_by="size", best_mode="max").best["size"] == 53


def test_a_torchmetrics_object_that_fails_on_training_batches_does_not_stop_the_run():
    class Picky(torchmetrics.SumMetric):
        def update(self, outputs, labels):
            super().update(len(labels))

        def compute(self):
            if self.sum_value == 14:
                raise RuntimeError("too few")
            return super().compute()

    assert train_on(*classification(), {"metric": Picky()}).val["Picky"] == 53


@pytest.mark.parametrize(
    ("chosen", "own", "pick"),
    [
        ({"best_by": "f1"}, None, max),
        ({"best_by": "ece"}, None, min),
        ({"best_by": "loss"}, None, min),
        ({"best_by": "loss", "best_mode": "max"}, None, max),
        ({"best_by": "Balanced-Accuracy"}, None, max),
        ({"best_by": "error_rate", "best_mode": "min"}, error_rate, min),
        ({"best_by": "error_rate", "best_mode": "max"}, error_rate, max),
        ({"best_by": "MulticlassAccuracy"}, MulticlassAccuracy(10), max),
    ],
)
def test_best_by_picks_the_checkpoint_in_the_scores_direction(chosen, own, pick):
    train({"metric": own}, steps=8, val_every=2, max_samples=48, **chosen)
    tag = f"val/{summary()['best_by']}"
    assert tag.lower() == f"val/{chosen['best_by']}".lower().replace("-", "_")
    by_step = {report["step"]: report[tag] for report in metrics() if tag in report}
    assert len(set(by_step.values())) > 1
    assert saved(name="best.pt")["step"] == pick(by_step, key=by_step.get)


@pytest.mark.parametrize(
    ("chosen", "own", "message"),
    [
        ({"best_by": "f2"}, None, "--best-by f2 does not exist.*f1"),
        ({"best_by": "rmse"}, None, "--best-by rmse does not exist for this task"),
        ({"best_by": "error_rate"}, error_rate, "--best-mode max or --best-mode min"),
        ({"best_by": "c", "best_mode": "max"}, lambda outputs, labels: {"a": 1, "b": 2}, "Use one of.* a, b"),
        ({"metric": "aurok"}, None, "Did you mean auroc"),
        ({"metric": "r2"}, None, "--metric r2: classification takes"),
        ({}, lambda outputs, labels: "good", "must return a number, or a dict"),
        ({}, lambda outputs: 1, r"must be a function of \(outputs, labels\)"),
        ({}, MulticlassAccuracy(3), "Build it for this task and this number of classes"),
        ({}, MulticlassAccuracy, "must be a function of .* or a torchmetrics object"),
        ({}, [error_rate, lambda outputs, labels: {"error_rate": 1}], "Two metrics report error_rate"),
    ],
)
def test_a_mistake_about_metrics_is_refused_before_training(chosen, own, message):
    with pytest.raises(UserError, match=message):
        train({"metric": own}, **chosen)
    assert not Path("run").exists()


def write_score(name, value):
    Path(f"{name}.py").write_text(f"def {name}(outputs, labels):\n    return {value}\n")
    return f"{name}.py:{name}"


def test_only_the_metric_that_picks_the_best_is_part_of_a_runs_identity(monkeypatch):
    picking = {"steps": 8, "best_by": "judge", "best_mode": "max"}
    cue(monkeypatch, [2, 0, "SIGUSR1"])
    train(metric=[write_score("judge", 1), write_score("other", 1)], **picking)

    with pytest.raises(UserError, match="the metric that --best-by names"):
        train(metric=[write_score("judge", 2), "other.py:other"], **picking)
    with pytest.raises(UserError, match="--best-mode: max -> min"):
        train(metric=write_score("judge", 1), **picking | {"best_mode": "min"})
    with pytest.raises(UserError, match="--best-by: judge -> other"):
        train(metric=["judge.py:judge", "other.py:other"], **picking | {"best_by": "other"})

    reports = []
    result = train({"callbacks": [reports.append]}, metric=["f1", "judge.py:judge", write_score("other", 2)], **picking)
    assert result.steps_now == 5
    assert result.val["other"] == 2
    assert "val/f1" in reports[-1].values


def test_other_metrics_and_callbacks_leave_the_default_folders_name_alone():
    Path("watch.py").write_text("def watch(report):\n    pass\n")
    plain = train(out=None, steps=1)
    assert train(out=None, steps=1, metric=["f1", write_score("other", 1)], callback="watch.py:watch").out == plain.out


def test_the_console_tensorboard_status_and_eval_show_what_was_asked_for(capsys):
    main.run([*tiny_flags(epochs=1, metric=["f1", "average-precision"], best_by="auroc")])
    best = summary()["best"]
    (validation,) = [line for line in capsys.readouterr().out.splitlines() if "step 8  val: " in line]
    board = events("run/tensorboard")
    for key in ("f1", "average_precision", "auroc"):
        assert f"{key} {best[key]:.4f}" in validation
        (point,) = board.Tensors(f"val/{key}")
        assert make_ndarray(point.tensor_proto) == pytest.approx(best[key])
        (point,) = board.Tensors(f"test/{key}")
        assert make_ndarray(point.tensor_proto) == pytest.approx(summary()["test"][key])

    main.run(["status", "run"])
    assert f"auroc {best['auroc']:.2f}" in capsys.readouterr().out
    main.run(["eval", "run"])
    shown = capsys.readouterr().out
    for key in ("f1", "average_precision", "auroc"):
        assert f"{key} {best[key]:.4f}" in shown


def test_eval_measures_what_the_run_did_not(capsys):
    train(steps=4, max_samples=96)
    ((images, labels),) = dtrain.Loader("shapes", 96, train=False, max_samples=96, device="cpu", workers=0)
    expected = expected_of_classes(dtrain.load_model("run").model(images).detach(), labels)
    expected = {key: expected[key] for key in ("count", "loss", "top1", "top5", "f1", "auroc")}
    spellings = [
        "--metric f1 auroc run",
        "run --metric f1 auroc",
        "--metric f1 --metric auroc run",
        "--metric f1,auroc run",
    ]
    for words in spellings:
        capsys.readouterr()
        main.run(["eval", "--json", *words.split()])
        scores = json.loads(capsys.readouterr().out)
        scores = {key: value for key, value in scores.items() if not key.endswith(("_low", "_high"))}
        assert scores == pytest.approx(expected), words


@pytest.mark.parametrize(("classes", "shows_top5"), [(5, False), (6, True)])
def test_the_console_leaves_out_top5_for_five_classes_or_fewer(classes, shows_top5, capsys, monkeypatch):
    monkeypatch.setattr(known_outputs, "CLASSES", known_outputs.CLASSES[:classes])
    result = train_on(torch.eye(classes).repeat(5, 1), torch.arange(classes).repeat(5))
    assert ("top5" in capsys.readouterr().out) == shows_top5
    assert result.val["top5"] == 100


@pytest.mark.processes
def test_torchmetrics_is_imported_only_when_a_metric_needs_it():
    write_score("other", 1)
    Path("script.py").write_text(
        "import sys\n"
        "from dtrain.cli.main import run\n"
        "run([*sys.argv[1:], '--metric', 'other.py:other'])\n"
        "run(['eval', 'run'])\n"
        "print('imported', 'torchmetrics' in sys.modules)\n"
        "run(['eval', 'run', '--metric', 'f1'])\n"
        "print('imported', 'torchmetrics' in sys.modules)\n"
    )
    printed = run(0, *tiny_flags(steps=1), target=["script.py"]).stdout
    assert re.findall(r"imported (\w+)", printed) == ["False", "True"]
