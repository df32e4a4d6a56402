"""`dtrain compare`: its table, its paired differences, and its out-of-fold predictions."""

import csv
import io
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics as sk
from support.hub_models import save_timm
from support.memory import SETTINGS, add_image, write_images
from support.runs import flags, train

import dtrain
from dtrain.cli import main
from dtrain.commands.compare.pooling import Pool, paired_differences
from dtrain.commands.compare.report import Comparison, as_text
from dtrain.commands.compare.rows import make_rows
from dtrain.commands.compare.stored_runs import read_runs
from dtrain.config.recipes import to_toml
from dtrain.errors import UserError
from dtrain.runs.run_files import write_summary
from dtrain.tasks import task_named
from dtrain.tasks.scored_samples import ScoredSamples


@pytest.fixture
def compare(capsys):
    """Run the command, and return what it printed: parsed with `--json`, and otherwise as text."""

    def run(*words):
        capsys.readouterr()
        assert main.run(["compare", *words]) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in words else printed

    return run


def record(name, top1, status="finished", loss=1.0, **settings):
    """A run whose checkpoints have been deleted."""
    folder = Path("runs", name)
    folder.mkdir(parents=True)
    (folder / "config.toml").write_text(to_toml(dtrain.Config(**{"best_by": "top1"} | settings)))
    best = None if top1 is None else {"count": 9, "loss": loss, "top1": top1, "step": 4}
    write_summary(folder, {"status": status, "best": best, "test": {"count": 9, "top1": 1.0}})


def test_rows_are_the_settings_that_differ_with_mean_and_std_over_seeds_and_folds(compare, logged):
    scores = {0.1: [70, 72, 75, 71], 0.2: [80, 90, 85, 81]}
    for lr, values in scores.items():
        for number, top1 in enumerate(values):
            record(f"{lr}-{number}", top1, loss=lr, lr=lr, seed=number // 2, folds=2, fold=number % 2, workers=number)
    record("0.1-0.old-1", 0, lr=0.1)
    record("half", 0, status="interrupted", lr=0.3)

    rows = compare("--json")["rows"]
    assert [row["settings"] for row in rows] == [{"lr": 0.2}, {"lr": 0.1}]
    for row in rows:
        values = scores[row["settings"]["lr"]]
        assert row["scores"]["top1"] == pytest.approx({"mean": np.mean(values), "std": np.std(values, ddof=1)})
    assert "left out: half" in logged()
    assert compare().splitlines()[2].split()[:5] == ["0.2", "4", "84.00", "±", "4.55"]
    by_loss = list(csv.DictReader(io.StringIO(compare("--csv", "--metric", "loss", "runs"))))
    assert by_loss[0] == {"lr": "0.1", "runs": "4", "loss_mean": "0.1", "loss_std": "0.0"}
    assert compare("--json", "--each-run")["rows"][0]["settings"] == {"run": "0.2-1", "lr": 0.2, "seed": 0, "fold": 1}
    assert compare("--json", "--split=test")["rows"][0]["scores"] == {"top1": {"mean": 1, "std": 0}}


def test_a_recipe_is_one_column_in_place_of_its_values(compare):
    save_timm("model")
    for recipe, size in (("probe", 12), (None, 24)):  # pretrained weights imply finetune
        train(recipe=recipe, batch_size=size, model="model", epochs=1, workers=0, out=f"runs/{size}")
    rows = compare("--json", "--no-paired")["rows"]
    expected = [{"recipe": "finetune", "batch_size": 24}, {"recipe": "probe", "batch_size": 12}]
    assert sorted((row["settings"] for row in rows), key=str) == expected


def test_a_diverged_run_leaves_its_row_without_a_score_and_text_stays_text(compare, logged):
    record("a", 99, group_field="=SUM(1)\x1b", seed=0)
    record("b", None, group_field="=SUM(1)\x1b", seed=1)
    record("c", 50, folds=2, fold=0)
    assert [row["scores"]["top1"]["mean"] for row in compare("--json")["rows"]] == [50, None]
    assert "no finite top1 for b" in logged()
    assert ",'=SUM(1)" in compare("--csv")
    assert "=SUM(1)? " in compare()


@pytest.mark.parametrize(
    ("task", "losses", "is_one_function"),
    [
        ("regression", ["mse", "l1"], False),
        ("classification", ["cross-entropy", "focal.py:loss"], False),
        ("classification", ["cross-entropy", "bce"], True),
    ],
)
def test_losses_of_different_functions_are_not_set_against_each_other(compare, task, losses, is_one_function):
    for number, loss in enumerate(losses):
        record(str(number), 50, task=task)
        config = Path("runs", str(number), "config.toml")
        config.write_text(f'loss = "{loss}"\n{config.read_text()}')
    first, _ = compare("--no-paired", "--json")["rows"]
    assert ("loss" in first["scores"]) == is_one_function
    if not is_one_function:
        with pytest.raises(UserError, match="report different losses"):
            compare("--no-paired", "--metric", "loss")


def test_a_row_that_lacks_a_fold_is_not_set_against_whole_ones(compare):
    for lr, fold in [(0.1, 0), (0.1, 1), (0.2, 0)]:
        record(f"{lr}/{fold}", 50, lr=lr, folds=2, fold=fold)
    with pytest.raises(UserError, match=r"do not have the same folds.*--each-run"):
        compare()
    with pytest.raises(UserError, match=r"lacks fold\(s\) 1"):
        compare("runs/0.2", "--out-of-fold")
    assert len(compare("--each-run", "--json")["rows"]) == len(compare("--split=test", "--json")["rows"]) + 1 == 3


def test_runs_with_the_same_seed_are_never_averaged(compare):
    for seed in (0, 1):
        record(f"old/{seed}", 60, seed=seed)
        record(f"new/{seed}", 70, seed=seed)
        record(f"bf16/{seed}", 80, seed=seed, precision="bf16")
    rows = compare("--json")["rows"]
    assert [(row["settings"]["run"], len(row["runs"])) for row in rows] == [("bf16", 2), ("new", 2), ("old", 2)]
    assert rows[0]["settings"]["precision"] == "bf16"


def test_a_setting_that_follows_from_another_gets_no_column(compare):
    for size in (16, 24, 32):
        record(f"{size}", size, image_size=size, eval_image_size=size, derived=["eval_image_size"])
    assert compare("--json")["rows"][0]["settings"] == {"image_size": 32}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere"], "There are no runs in nowhere"),
        (["--metric", "auroq"], "Did you mean auroc"),
        (["--out-of-fold"], "has no folds"),
        (["--paired"], "needs two rows"),
        (["--csv", "--json"], "not both"),
    ],
)
def test_what_cannot_be_compared_is_refused(compare, words, message):
    record("a", 50)
    with pytest.raises(UserError, match=message):
        compare(*words)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Two folds at two learning rates. An image's class is its red, but the label of 5.png is wrong."""
    root = tmp_path_factory.mktemp("study")
    lines = ["path,label,patient"]
    for number in [*range(0, 120, 5), *range(135, 255, 5)]:
        add_image(root, number)
        lines.append(f"{number}.png,{'red' if number > 127 or number == 5 else 'dark'},p{number // 10}")
    (root / "all.csv").write_text("\n".join(lines))
    settings = SETTINGS | {"data": root / "all.csv", "group_field": "patient", "normalize": True, "batch_size": 8}
    assert main.run(["sweep", "lr=0,0.3", "fold=0,1", *flags(**settings, folds=2, out=root / "runs")]) == 0
    return root / "runs"


def test_joined_folds_score_as_scikit_learn_does_and_name_the_wrong_label(study, compare):
    shutil.copytree(study, "runs")
    result = compare("--out-of-fold", "--paired", "--json", "--metric", "top1", "f1")
    best, worst = result["rows"]
    with open("runs/compare/out_of_fold.csv") as file:
        rows = list(csv.DictReader(file))
    assert len({row["key"] for row in rows}) == len(rows) == 48
    labels, guesses = [row["label"] for row in rows], [row["class_1"] for row in rows]
    assert best["out_of_fold"]["f1"]["value"] == pytest.approx(100 * sk.f1_score(labels, guesses, average="macro"))
    assert best["out_of_fold"]["top1"]["value"] == pytest.approx(100 * sk.accuracy_score(labels, guesses))
    gap = worst["out_of_fold"]["f1"]["value"] - best["out_of_fold"]["f1"]["value"]
    assert worst["difference"]["f1"]["value"] == pytest.approx(gap)
    assert worst["difference"]["f1"]["low"] < gap < worst["difference"]["f1"]["high"]
    assert result["mislabelled"][0]["key"] == "5.png"
    assert Path("runs/compare/mislabelled.csv").read_text().splitlines()[1].startswith("5.png,p0,red,")


def test_a_split_too_large_to_keep_gives_the_same_comparison(study, compare, monkeypatch):
    def comparisons():
        shutil.rmtree("runs", ignore_errors=True)
        shutil.copytree(study, "runs")
        counted = compare("--paired", "--json", "--metric", "f1", "ece")
        has_outputs = "outputs" in np.load("runs/lr=0,fold=0/eval/compare/val.npz")
        return counted, compare("--out-of-fold", "--json", "--metric", "auroc"), has_outputs

    *expected, _ = comparisons()
    monkeypatch.setattr("dtrain.commands.evaluate._MOST_OUTPUTS_ALWAYS_KEPT", 0)
    assert comparisons() == (*expected, False)


def test_two_runs_are_paired_by_an_evaluation_of_their_own_weights_and_settings(study, compare, logged):
    shutil.copytree(study, "runs")
    a, b = "runs/lr=0,fold=0", "runs/lr=0.3,fold=0"
    main.run(["eval", a, "--metric", "top1"])
    main.run(["eval", b, "--mean", "0.9", "0.1", "0.1"])
    best, worst = compare(a, b, "--json")["rows"]
    gap = worst["scores"]["top1"]["mean"] - best["scores"]["top1"]["mean"]
    assert worst["difference"]["top1"]["value"] == pytest.approx(gap)
    assert [Path(run, "eval/compare").exists() for run in (a, b)] == [False, True]

    shutil.copy(f"{b}/eval/compare/val.npz", f"{a}/eval/val/samples.npz")  # now it is of other weights
    assert compare(a, b, "--json")["rows"][1]["difference"]["top1"]["value"] == pytest.approx(gap)
    assert logged().count("Evaluating") == 4
    assert "Paired" not in compare(a, "runs/lr=0.3,fold=1")
    assert "were not scored on the same samples" in logged()


@pytest.mark.parametrize(("split", "val_fraction"), [("val", 0), ("test", 0.25)])
def test_the_cure_for_data_that_has_moved_gives_the_paired_difference(compare, logged, split, val_fraction):
    write_images("data/train", range(16))
    write_images("data/test", range(100, 106))
    for lr in (0.1, 0.2):
        dtrain.train(dtrain.Config(**SETTINGS, data="data", val_fraction=val_fraction, lr=lr, out=f"runs/{lr}"))
    Path("data").rename("moved")
    for _ in range(2):
        with pytest.raises(UserError, match="has only moved") as refusal:
            compare("--paired", "--split", split)
        (cure,) = re.findall("`dtrain (eval .*)`", str(refusal.value))
        assert main.run(shlex.split(cure.replace("NEW_PLACE", "moved"))) == 0
    assert "Paired differences" in compare("--paired", "--split", split)
    assert ("The test set is also the validation set" in logged()) == (val_fraction == 0)


def test_seeds_make_one_row_only_if_their_images_labels_and_code_were_the_same(compare):
    def train(seed):
        settings = SETTINGS | {"model": "net.py:Remembering", "epochs": 1, "val_fraction": 0.25}
        dtrain.train(dtrain.Config(**settings, data="d", seed=seed, out=f"runs/{seed}"))

    shutil.copy(SETTINGS["model"].rpartition(":")[0], "net.py")
    write_images("d", range(8))
    train(0)
    train(1)
    add_image("new", 99)
    Path("new/99.png").replace("d/ant/1.png")
    train(2)
    Path("d/ant/7.png").rename("d/bee/7.png")
    train(3)
    Path("net.py").write_text(Path("net.py").read_text().replace("self.head(colours)", "2 * self.head(colours)"))
    train(4)
    assert sorted(row["settings"]["run"] for row in compare("--json")["rows"]) == ["0 1", "2", "3", "4"]
    with pytest.raises(UserError, match="no longer those that it was scored on"):
        compare("runs/0", "runs/1", "--paired")


def with_losses(losses, keys, groups=None):
    labels = np.zeros(len(keys), np.float32)
    return ScoredSamples(task_named("regression")(1), keys.astype(str), groups, labels, None, {"loss": losses})


def test_a_paired_interval_is_students_whatever_the_order_and_seeds_do_not_narrow_it():
    random = np.random.default_rng(0)
    keys, ours = np.arange(40), random.normal(size=40)
    theirs, order = ours + random.normal(0.1, 0.2, 40), random.permutation(40)
    three_seeds = Pool([with_losses(ours, keys)] * 3, "a")
    found = paired_differences(three_seeds, Pool([with_losses(theirs[order], keys[order])], "b"), ["loss"])["loss"]
    low, high = stats.ttest_rel(ours, theirs).confidence_interval()
    assert found == pytest.approx(((ours - theirs).mean(), low, high), abs=0.04 * (high - low))


@pytest.mark.slow
def test_paired_intervals_cover_a_known_difference_about_95_times_in_100(monkeypatch):
    monkeypatch.setattr("dtrain.tasks.resampling._MOST_RESAMPLES", 100)
    random = np.random.default_rng(0)
    truth = 100 * (stats.norm.cdf(1.2) - stats.norm.cdf(0.9))
    covered = []
    for _ in range(400):
        groups = np.repeat(np.arange(60), random.integers(1, 10, 60))
        shared = 0.6 * random.normal(size=60)[groups] + 0.6 * random.normal(size=len(groups))
        pools = []
        for skill in (1.2, 0.9):  # each margin is normal with a deviation of 1, and positive if the model is right
            margins = skill + shared + 0.14**0.5 * (random.normal(size=60)[groups] + random.normal(size=len(groups)))
            pools.append(Pool([with_losses(100.0 * (margins > 0), np.arange(len(groups)), groups)], "a"))
        _, low, high = paired_differences(*pools, ["loss"])["loss"]
        covered.append(low <= truth <= high)
    assert np.mean(covered) == pytest.approx(0.95, abs=0.03)


@pytest.mark.parametrize(
    ("task", "outputs", "labels", "expected"),
    [
        ("classification", np.log([[0.7, 0.2, 0.1], [0.7, 0.2, 0.1]]), [0, 2], [-0.5, 0.6]),
        ("multi-label", np.log([[9, 1 / 4], [9, 1 / 4], [9, 1 / 4]]), [[0, 1], [-1, 1], [1, 0]], [0.8, 0.6, -0.6]),
        ("regression", [[1, 0], [7, 0]], [[0, 100], [0, 100]], [1, 1.4]),
    ],
)
def test_a_labels_doubt_is_as_worked_out_by_hand(task, outputs, labels, expected):
    outputs = torch.tensor(outputs, dtype=torch.float32)
    doubts = task_named(task)(outputs.shape[1]).label_doubts(outputs, np.array(labels))
    assert doubts == pytest.approx(expected, abs=1e-6)


def test_a_doubt_about_tags_names_its_class():
    outputs = torch.tensor([[9, 1 / 4]] * 3).log()  # the probabilities 0.9 and 0.2
    task = task_named("multi-label")(2, ["haze", "road"])
    assert task.doubted_classes(outputs, np.array([[0, 1], [-1, 1], [1, 0]])) == ["haze", "road", ""]


@pytest.mark.parametrize(
    ("task", "shown"),
    [
        ("classification", ["class_1", "probability_1"]),
        ("multi-label", ["tags"]),
        ("regression", ["value_0", "value_1", "value_2"]),
    ],
)
def test_the_printed_suspects_favour_no_class_or_target_for_being_the_first(task, shown):
    record("a", 50)
    task = task_named(task)(3)
    (prediction,) = task.predictions(torch.ones(1, 3), top=3)
    suspect = {"key": "a.png", "doubt": 0.5} | task.prediction_row(prediction)
    text = as_text(Comparison("val", ["top1"], True, make_rows(read_runs(["runs"], "val"), False), [suspect]))
    assert text.splitlines()[-2].split() == ["key", "doubt", *shown]
