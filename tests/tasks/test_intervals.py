"""The 95% intervals of `dtrain eval`: their scores equal scikit-learn's, and they cover a known truth."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics as sk
from support.memory import SETTINGS, add_image
from support.runs import run

import dtrain
from dtrain.cli import main
from dtrain.errors import UserError
from dtrain.tasks import task_named
from dtrain.tasks.resampling import Bootstrap, difference, mean_of
from dtrain.tasks.scored_samples import ScoredSamples

MACRO = {
    "precision": lambda true, scores, named, w: sk.precision_score(true, named, sample_weight=w, zero_division=0),
    "recall": lambda true, scores, named, w: sk.recall_score(true, named, sample_weight=w),
    "f1": lambda true, scores, named, w: sk.f1_score(true, named, sample_weight=w),
    "auroc": lambda true, scores, named, w: sk.roc_auc_score(true, scores, sample_weight=w),
    "average_precision": lambda true, scores, named, w: sk.average_precision_score(true, scores, sample_weight=w),
}


def scored(task, outputs, labels, groups=None, **scores):
    task = task_named(task)(outputs.shape[1])
    return ScoredSamples(task, np.arange(len(labels)).astype(str), groups, labels, outputs.astype(np.float32), scores)


@pytest.mark.parametrize("task", ["classification", "multi-label"])
def test_weighted_macro_averages_equal_scikit_learns_with_ties_unknowns_and_an_absent_class(task):
    random = np.random.default_rng(0)
    outputs, weights = random.integers(-1, 2, (90, 4)).astype(float), random.integers(0, 4, 90)
    if task == "classification":
        labels = random.integers(0, 3, 90)
        table, named = np.eye(4)[labels], np.eye(4)[outputs.argmax(1)]
        scores = torch.from_numpy(outputs).softmax(1).numpy()
    else:
        labels = table = random.integers(-1, 2, (90, 4)) * [1, 1, 1, 0]
        scores, named = outputs, outputs > 0
    for key, score in MACRO.items():
        columns = [(table[:, n], scores[:, n], named[:, n], weights) for n in range(3)]
        expected = np.mean([score(*(array[column[0] >= 0] for array in column)) for column in columns])
        ours = scored(task, outputs, labels).statistic(key).of_weights(weights[:, None].astype(np.float32))
        assert ours == pytest.approx([100 * expected]), key


def test_weighted_regression_scores_equal_scikit_learns():
    random = np.random.default_rng(0)
    labels, weights = random.normal(5, 2, (50, 2)), random.integers(0, 4, 50)
    outputs = labels + random.normal(size=(50, 2))
    for key, score in {"rmse": sk.root_mean_squared_error, "r2": sk.r2_score}.items():
        ours = scored("regression", outputs, labels).statistic(key).of_weights(weights[:, None].astype(np.float32))
        assert ours == pytest.approx([score(labels, outputs, sample_weight=weights)], rel=1e-5)


@pytest.mark.parametrize("count", [2, 5, 30])
def test_the_interval_of_a_plain_mean_is_students(count):
    values = np.random.default_rng(count).normal(size=count)
    low, high = stats.t.interval(0.95, count - 1, values.mean(), stats.sem(values))
    assert Bootstrap(count).interval(mean_of(values)) == pytest.approx((low, high), abs=0.04 * (high - low))


def test_a_perfect_score_has_a_width_and_a_single_group_has_no_interval():
    perfect = mean_of(np.full(40, 100.0), 0, 100)
    assert Bootstrap(40).interval(perfect) == pytest.approx((91.2, 100), abs=0.6)  # Wilson's, for 40 of 40
    assert all(map(math.isnan, Bootstrap(40, np.zeros(40)).interval(perfect)))


def test_more_images_of_the_same_patients_do_not_narrow_the_interval_of_a_perfect_macro_average():
    def interval(images_each):
        labels = np.repeat(np.arange(40) < 4, images_each).astype(np.int64)
        samples = scored("classification", np.eye(2)[labels], labels, np.repeat(np.arange(40), images_each))
        return samples.bootstrap().interval(samples.statistic("balanced_accuracy"))

    assert interval(10) == pytest.approx(interval(1))


def test_a_paired_difference_is_far_surer_than_either_score():
    values = np.random.default_rng(0).normal(size=(2, 100))
    low, high = Bootstrap(100).interval(difference(mean_of(values[0] + 0.1 + values[1] / 100), mean_of(values[0])))
    assert 0.09 < low < high < 0.11


def patients(random, count):
    """A model's outputs for patients with 1 to 9 images each, which are alike. Three patients in ten are ill."""
    groups = np.repeat(np.arange(count), random.integers(1, 10, count))
    labels = (random.random(count) < 0.3).astype(np.int64)[groups]
    logits = 2 * labels - 1 + 0.8 * random.normal(size=count)[groups] + 0.6 * random.normal(size=len(groups))
    margins = logits * (2 * labels - 1)
    outputs = np.stack([np.zeros_like(logits), logits], 1)
    return scored("classification", outputs, labels, groups, top1=100.0 * (margins > 0), loss=np.logaddexp(0, -margins))


@pytest.mark.slow
def test_the_intervals_cover_a_known_truth_about_95_times_in_100(monkeypatch):
    monkeypatch.setattr("dtrain.tasks.resampling._MOST_RESAMPLES", 100)
    truths = {  # the margin is normal, with a mean and a deviation of 1
        "top1": 100 * stats.norm.cdf(1),
        "balanced_accuracy": 100 * stats.norm.cdf(1),
        "auroc": 100 * stats.norm.cdf(math.sqrt(2)),
        "loss": stats.norm(1).expect(lambda margin: np.logaddexp(0, -margin)),
    }
    random = np.random.default_rng(0)
    covered = {key: [] for key in [*truths, "without groups"]}
    for _ in range(200):
        samples = patients(random, 60)
        for key, truth in truths.items():
            low, high = samples.bootstrap().interval(samples.statistic(key))
            covered[key].append(low <= truth <= high)
        low, high = Bootstrap(len(samples.keys)).interval(samples.statistic("top1"))
        covered["without groups"].append(low <= truths["top1"] <= high)
    coverage = {key: float(np.mean(hits)) for key, hits in covered.items()}
    assert coverage.pop("without groups") < 0.88
    # 200 trials give a coverage to within about 0.04. AUROC's is only about 0.925, with so few ill patients.
    assert coverage.pop("auroc") == pytest.approx(0.925, abs=0.04)
    assert coverage == pytest.approx(dict.fromkeys(coverage, 0.95), abs=0.04)


@pytest.fixture
def with_patients():
    """The colours say nothing of the labels, so the model cannot beat the commonest class."""
    lines = ["path,label,patient"]
    for number in range(60):
        add_image("d", number)
        lines.append(f"{number}.png,{'ill' if number % 5 == 2 else 'well'},p{number // 5}")
    Path("d/all.csv").write_text("\n".join(lines))
    Path("own.py").write_text(
        "def hits(outputs, labels):\n    return 100.0 * (outputs.argmax(1) == labels).float().mean()"
    )
    settings = {"data": "d/all.csv", "out": "run", "group_field": "patient", "folds": 2, "fold": 0, "lr": 0.01}
    return lambda **more: dtrain.train(dtrain.Config(**SETTINGS | settings | more))


def test_a_run_warns_if_it_does_no_better_than_the_commonest_class(with_patients, logged):
    Path("d/by_red.csv").write_text("path,label\n" + "".join(f"{n}.png,{int(n % 37 > 18)}\n" for n in range(60)))
    with_patients(data="d/by_red.csv", group_field=None, lr=1, epochs=4, out="learns")
    assert "does no better" not in logged()
    with_patients()
    assert "does no better than always naming 'well', the commonest class, which gives top1 80.00" in logged()


def test_eval_gives_intervals_scores_by_class_curves_and_every_samples_outputs(with_patients, capsys, logged):
    with_patients()
    main.run(["eval", "run", "--json", "--metric", "f1", "auroc", "ece", "own.py:hits"])
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert result["groups"] == 6
    assert "95% intervals, from resampling the 6 groups" in logged()
    for key in ("loss", "top1", "f1", "auroc", "ece", "hits"):
        assert result[f"{key}_low"] - 1e-3 <= result[key] <= result[f"{key}_high"] + 1e-3

    folder = Path("run/eval/val")
    samples = ScoredSamples.load(folder / "samples.npz")
    assert samples.groups.tolist() == [f"p{int(Path(key).stem) // 5}" for key in samples.keys]
    for key in ("loss", "top1", "f1", "auroc", "ece"):
        assert samples.bootstrap().estimate(samples.statistic(key)) == pytest.approx(result[key], rel=1e-5)
    expected = sk.precision_recall_fscore_support(samples.labels, samples.outputs.argmax(1), zero_division=0)
    with open(folder / "per_class.csv") as file:
        table = [[float(row[name]) for name in ("precision", "recall", "f1")] for row in csv.DictReader(file)]
    np.testing.assert_allclose(table, 100 * np.array(expected[:3]).T, atol=1e-3)
    assert {"roc.png", "precision_recall.png"} <= {path.name for path in folder.iterdir()}
    (folder / "samples.npz").write_bytes(b"PK\x03\x04 cut")
    with pytest.raises(UserError, match="Cannot read"):
        ScoredSamples.load(folder / "samples.npz")


@pytest.mark.processes
def test_the_intervals_are_the_same_on_three_ranks(with_patients, capsys):
    with_patients()
    main.run(["eval", "run", "--json"])
    alone = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert json.loads(run(3, "eval", "run", "--json").stdout) == pytest.approx(alone, rel=1e-4)
