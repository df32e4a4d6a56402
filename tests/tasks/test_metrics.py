"""Asking for metrics, picking the best checkpoint by one, and where they show. All in this process."""

import json
import math
import re
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk
from support import known_outputs
from support.expected_scores import expected_of_classes, expected_of_tags, expected_of_values
from support.known_outputs import OF_CLASSES, OF_VALUES, classification, regression, train_on
from support.runs import cue, events, metrics, run, saved, summary, tiny_flags, train
from tensorboard.util.tensor_util import make_ndarray
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC
from torchmetrics.functional.classification import multiclass_auroc, multilabel_auroc

import dtrain
from dtrain.cli import main
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.tasks.classification import Classification
from dtrain.tasks.metrics.collection import Metrics
from dtrain.tasks.multi_label import MultiLabel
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
    labels[1] = labels[0]  # the first two are the test set
    assert math.isnan(train_on(logits, labels, metric="auroc", num_classes=6).test["auroc"])
    assert "auroc is not defined on a split with a single class" in capsys.readouterr().out
    assert math.isnan(train_on(logits[:, 0], torch.ones(len(labels)), metric="r2", out="flat").val["r2"])
    assert "r2 is not defined on a split whose targets are all equal" in capsys.readouterr().out


def test_a_function_keeps_its_train_curve_and_cannot_replace_a_built_in_score():
    logits, labels = classification(count=28)
    result = train_on(logits, labels, {"metric": [mean_logit, lambda outputs, labels: {"top1": -1}]})
    assert metrics()[-1]["train/mean_logit"] == pytest.approx(logits.mean().item())  # its two steps are one epoch
    assert result.val["own_top1"] == -1
    assert result.val["top1"] == pytest.approx(100 * sk.accuracy_score(labels, logits.argmax(1)))


def test_only_a_mean_over_samples_gets_a_train_curve():
    def both(outputs, labels):
        hits = (outputs.argmax(1) == labels).double()
        return {"hits": hits.mean(), "worst": min(hits[labels == label].mean() for label in labels.unique())}

    own = {"both": both, "micro": MulticlassAccuracy(6, average="micro"), "macro": MulticlassAccuracy(6)}
    collection = Metrics(Classification(6), F.cross_entropy, (), ["f1"], own)
    assert collection.of_batch(*classification()).keys() == {"top1", "top5", "hits", "micro"}


def test_a_mean_that_fails_on_a_training_batch_does_not_stop_the_run(logged):
    def picky(outputs, labels):
        assert len(labels) != 14
        return labels.double().mean()

    logits, labels = classification()
    assert train_on(logits, labels, {"metric": picky}).val["picky"] == pytest.approx(labels.double().mean())
    assert "train/picky" not in metrics()[-1]
    assert logged().count("picky fails on a single batch") == 1


@pytest.mark.parametrize(("names", "bytes_an_output"), [(["f1", "balanced-accuracy", "ece"], 0.5), (["auroc"], 5)])
def test_the_memory_of_a_score_at_21_000_classes(names, bytes_an_output):
    logits, labels = torch.randn(500, 21_000), torch.arange(500) % 50
    collection = Metrics(Classification(21_000), F.cross_entropy, (), names, {})
    with torch.profiler.profile(profile_memory=True) as profile:  # it sees torch's arrays, and tracemalloc NumPy's
        tracemalloc.start()
        scores = score_in_batches(collection, logits, labels, range(0, 500, 10))
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    changes = sorted((event.time_range.start, event.self_cpu_memory_usage) for event in profile.events())
    assert peak + np.cumsum([change for _, change in changes]).max() < bytes_an_output * logits.numel() + 4e6
    if "auroc" in names:
        chances = logits.double().softmax(1)
        expected = np.mean([sk.roc_auc_score(labels == number, chances[:, number]) for number in range(50)])
        assert scores["auroc"] == pytest.approx(100 * expected)


def test_tags_are_scored_rightly_in_several_pieces(monkeypatch):
    monkeypatch.setattr("dtrain.runtime.selected_rows._VALUES_AT_ONCE", 40)
    logits, labels = known_outputs.tags()
    collection = Metrics(MultiLabel(6), F.mse_loss, (), known_outputs.OF_TAGS, {})
    scores, expected = score_in_batches(collection, logits, labels.float(), [7]), expected_of_tags(logits, labels)
    assert scores | {"loss": 0} == pytest.approx(expected | {"loss": 0})


@pytest.mark.parametrize("metric", [error_rate, "auroc", MulticlassAUROC(6)])
def test_a_score_that_would_not_fit_is_refused_before_training_with_its_memory(metric, monkeypatch):
    monkeypatch.setattr("dtrain.runtime.resources.free_memory", lambda: 1000)
    with pytest.raises(
        UserError, match=r"53 samples of 6 outputs needs [\d.]+[kK]B of memory for \w+, and 1[kK]B is free"
    ):
        train_on(*classification(), {"metric": metric})
    assert not Path("run").exists()


def test_counted_scores_need_no_memory_and_an_evaluation_that_would_not_fit_is_refused(monkeypatch, capsys):
    train(steps=1)
    main.run(["eval", "run", "--json", "--metric", "f1", "ece"])
    with_outputs = json.loads(capsys.readouterr().out.splitlines()[-1])
    tables = {path: path.read_bytes() for path in Path("run/eval/val").glob("*.csv")}
    monkeypatch.setattr("dtrain.commands.evaluate._MOST_OUTPUTS_ALWAYS_KEPT", 0)
    monkeypatch.setattr("dtrain.runtime.resources.free_memory", lambda: 1000)
    main.run(["eval", "run", "--json", "--metric", "f1", "ece"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == with_outputs
    assert {path: path.read_bytes() for path in tables} == tables
    assert "outputs" not in np.load("run/eval/val/samples.npz")
    with pytest.raises(UserError, match="of memory for auroc"):
        main.run(["eval", "run", "--metric", "auroc"])
    assert "Evaluating" not in capsys.readouterr().out


def test_a_score_that_is_not_defined_on_the_validation_set_cannot_pick_the_best():
    logits, labels = classification()
    collection = Metrics(Classification(6), F.cross_entropy, (), ["auroc"], {})
    with pytest.raises(UserError, match="auroc is not defined on a validation set with a single class"):
        collection.check_can_pick(collection.best_by("auroc", None), np.zeros(9, np.int64))
    with pytest.raises(UserError, match="r2 is not defined on a validation set whose targets are all equal"):
        train_on(logits[:, 0], torch.ones(len(labels)), best_by="r2")


def own_score(task, metric, outputs, labels):
    collection = Metrics(task, lambda outputs, labels: outputs.mean(), (), [], {"own": metric})
    collection.refuse_doubts()
    return score_in_batches(collection, outputs, labels, [9])["own"]


class Hits(torchmetrics.MeanMetric):
    def update(self, target, logits):
        super().update((logits.argmax(1) == target).double())


@pytest.mark.parametrize(
    ("metric", "key"),
    [
        (sk.accuracy_score, "top1"),
        (partial(sk.recall_score, average="macro", labels=[0, 1, 2, 4, 5]), "recall"),
        (lambda y_true, y_pred: (y_true == y_pred).mean(), "top1"),
        (lambda y_true, y_pred: (y_true == y_pred.argmax(1)).float().mean(), "top1"),
        (lambda y_true, y_pred: (y_true == y_pred.argmax(1)).mean(), "top1"),
        (lambda y_pred, y_true: sk.accuracy_score(y_true, y_pred), "top1"),
        (lambda y_true, y_score: -np.log(y_score[np.arange(len(y_true)), y_true]).mean() / 100, "loss"),
        (lambda probs, labels: F.nll_loss(probs.log(), labels) / 100, "loss"),
        (lambda labels, logits: F.cross_entropy(logits, labels) / 100, "loss"),
        (lambda preds, target: F.cross_entropy(preds, target) / 100, "loss"),
        (lambda preds, target: (preds.argmax(-1) == target).double().mean(), "top1"),
        (lambda preds, target: (preds == target).double().mean(), "top1"),
        (lambda guesses, labels: (guesses == labels).double().mean(), "top1"),
        (lambda a, b: (b.argmax(1) == a).double().mean(), "top1"),
        (Hits(), "top1"),
    ],
)
def test_a_metric_gets_the_arguments_that_its_signature_names(metric, key):
    logits, labels = classification()
    score = own_score(Classification(6), metric, logits, labels)
    assert 100 * score == pytest.approx(expected_of_classes(logits, labels)[key], rel=1e-5)


def test_scikit_learns_and_torchmetrics_functions_get_what_they_take_in_every_task():
    logits, labels = classification()
    logits, labels = logits[:, :2].sigmoid(), labels % 2  # such logits look like probabilities
    expected = sk.roc_auc_score(labels, logits[:, 1] - logits[:, 0])
    for metric in (sk.roc_auc_score, partial(multiclass_auroc, num_classes=2)):
        assert own_score(Classification(2), metric, logits, labels) == pytest.approx(expected)

    hits = own_score(Classification(2), lambda y_true, y_pred: (y_true == y_pred).mean(), logits, labels)
    assert hits == pytest.approx(sk.accuracy_score(labels, logits.argmax(1)))
    expected = sk.cohen_kappa_score(labels, logits.argmax(1))
    assert own_score(Classification(2), sk.cohen_kappa_score, logits, labels) == pytest.approx(expected)

    outputs, targets = regression(1)
    assert own_score(Regression(1), sk.r2_score, outputs, targets) == pytest.approx(sk.r2_score(targets, outputs))

    logits, labels = (tensor[:, 1:3] for tensor in known_outputs.tags())
    labels = labels.clamp(min=0).float()
    expected = sk.f1_score(labels, logits > 0, average="macro")
    assert own_score(MultiLabel(2), partial(sk.f1_score, average="macro"), logits, labels) == pytest.approx(expected)
    misses = own_score(MultiLabel(2), lambda preds, target: (preds != target).double().mean(), logits, labels)
    assert misses == pytest.approx(sk.hamming_loss(labels, logits > 0))
    score = own_score(MultiLabel(2), partial(multilabel_auroc, num_labels=2), logits, labels)
    assert score == pytest.approx(sk.roc_auc_score(labels, logits))


@pytest.mark.parametrize(
    ("task", "metric", "message"),
    [
        (Regression(1), lambda a, b: (a - b).mean(), r"of \(outputs, labels\) or of \(labels, outputs\)"),
        (Classification(2), lambda y_true, y_pred: sk.roc_auc_score(y_true, y_pred), "different scores"),
        (MultiLabel(3), lambda preds, target: (preds > 0.25).eq(target).double().mean(), "different scores"),
        (Classification(3), sk.f1_score, "average"),
        (Classification(3), sk.confusion_matrix, "gives 9 values"),
        (Classification(3), MulticlassAccuracy(3, average=None), "gives 3 values"),
    ],
)
def test_a_metric_whose_meaning_is_unclear_is_refused(task, metric, message):
    with pytest.raises(UserError, match=message):
        Metrics(task, F.mse_loss, (), [], {"own": metric}).refuse_doubts()


@pytest.mark.parametrize("failure", [ValueError, KeyError, AssertionError])
def test_a_function_that_needs_the_whole_split_can_pick_the_best(failure):
    def whole_only(outputs, labels):
        if len(labels) not in (53, 2):
            raise failure("not a whole split")
        return {"size": len(labels)}

    assert train_on(*classification(), {"metric": whole_only}, best_by="size", best_mode="max").best["size"] == 53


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
    train({"metric": own}, steps=8, val_every=2, max_samples=96, **chosen)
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
        ({"metric": "aurok"}, None, "--metric aurok: classification takes .*auroc"),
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
def test_no_built_in_score_imports_torchmetrics():
    write_score("other", 1)
    Path("script.py").write_text(
        "import sys\n"
        "from dtrain.cli.main import run\n"
        "run([*sys.argv[1:], '--metric', 'other.py:other'])\n"
        "run(['eval', 'run', '--metric', 'f1'])\n"
        "print('imported', 'torchmetrics' in sys.modules)\n"
    )
    printed = run(0, *tiny_flags(steps=1), target=["script.py"]).stdout
    assert re.findall(r"imported (\w+)", printed) == ["False"]
