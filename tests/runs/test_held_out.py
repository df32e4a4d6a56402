"""A held-out sample is never one that was trained on."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.memory import SETTINGS, add_image, numbers_in_table, numbers_seen, write_images

import dtrain
from dtrain.cli import main
from dtrain.errors import UserError

ALL = set(range(1, 21))


def train(**settings):
    return dtrain.train(dtrain.Config(**SETTINGS | {"data": "d", "out": "run"} | settings))


def evaluated(*words):
    main.run(["eval", "run", "--out", "scores", *words])
    return numbers_in_table("scores/predictions.csv")


def predicted(*words):
    main.run(["predict", "run", "--out", "predicted.csv", *words])
    return numbers_in_table("predicted.csv")


@pytest.fixture
def held_out():
    """A run with --val-fraction, and the images that it never saw."""
    write_images("d", ALL)
    train(val_fraction=0.2)
    assert len(ALL - numbers_seen("run")) == 4
    return ALL - numbers_seen("run")


@pytest.fixture
def with_folders():
    write_images("d/train", range(1, 17))
    write_images("d/val", range(17, 21))
    train()


def test_eval_and_predict_take_the_runs_own_validation_set(held_out):
    assert evaluated() == held_out
    assert predicted("--split", "val") == held_out
    assert predicted("--split", "train") == ALL - held_out


def test_eval_writes_each_samples_label_and_prediction(held_out, capsys):
    main.run(["eval", "run", "--json"])
    header, *rows = (line.split(",") for line in Path("run/eval/val/predictions.csv").read_text().splitlines())
    assert header[:4] == ["key", "label", "class_1", "probability_1"]
    assert [label for _, label, *_ in rows] == [key.split("/")[0] for key, *_ in rows]
    correct = sum(label == guess for _, label, guess, *_ in rows)
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["top1"] == 100 * correct / 4


def test_moved_data_gives_the_same_validation_set(held_out):
    os.rename("d", "moved")
    assert evaluated("--data", "moved", "--split", "val") == held_out
    assert evaluated("--data", "moved") == held_out
    assert predicted("--data", "moved", "--split", "val") == held_out
    assert predicted("--data", "moved") == ALL


@pytest.mark.parametrize("words", [[], ["--split", "val"], ["--data", "d"], ["--data", "copy"]])
def test_changed_data_is_not_split_again(held_out, words):
    add_image("d/ant", 99)
    shutil.copytree("d", "copy")
    with pytest.raises(UserError, match="trained on"):
        evaluated(*words)


@pytest.mark.parametrize(
    "words", [["--seed", "1"], ["--val-fraction", "0.5"], ["--data", "d", "--val-fraction", "0.5"]]
)
def test_flags_cannot_draw_another_validation_set(held_out, words):
    with pytest.raises(UserError, match="--val-fraction would now hold out other samples"):
        evaluated(*words)


def test_the_cures_for_changed_data_work(held_out):
    add_image("d/ant", 99)
    write_images("new", [101, 102])
    assert evaluated("--val-data", "new") == {101, 102}
    assert evaluated("--data", "d", "--split", "train") == ALL | {99}
    os.remove("d/ant/99.png")
    assert evaluated() == held_out


def test_fewer_samples_come_from_the_runs_own_validation_set(held_out):
    assert evaluated("--max-samples", "2") < held_out


@pytest.mark.parametrize("command", [evaluated, predicted])
@pytest.mark.parametrize("words", [[], ["--data", "d"]])
def test_a_split_that_does_not_exist_is_refused(held_out, command, words):
    with pytest.raises(UserError, match="no test split"):
        command("--split", "test", *words)


def test_predict_takes_one_split_of_a_folder(with_folders):
    os.rename("d", "moved")
    write_images("moved/test", [31, 32])
    assert predicted("--data", "moved", "--split", "val") == {17, 18, 19, 20}
    assert predicted("--data", "moved", "--split", "test") == {31, 32}
    assert predicted("--data", "moved/val", "--split", "val") == {17, 18, 19, 20}


@pytest.mark.parametrize("words", [[], ["--data", "copy"]])
def test_an_image_moved_into_the_validation_folder_is_not_scored_as_held_out(with_folders, words):
    os.rename("d/train/ant/3.png", "d/val/ant/3.png")
    shutil.copytree("d", "copy")
    with pytest.raises(UserError, match=r"not the one that the run held out.*--val-data"):
        evaluated(*words)


def test_a_validation_folder_is_scored_though_the_training_set_has_grown(with_folders):
    add_image("d/train/ant", 99)
    assert evaluated() == {17, 18, 19, 20}


@pytest.mark.parametrize("words", [[], ["--data", "copy"], ["--val-data", "copy"]])
def test_scoring_training_images_says_so(words, capsys):
    write_images("d", ALL)
    train()
    shutil.copytree("d", "copy")
    capsys.readouterr()
    main.run(["eval", "run", "--json", *words])
    shown = capsys.readouterr()
    assert "no held-out score" in shown.err
    assert json.loads(shown.out)["trained_on"] is True


def test_other_images_of_the_same_names_are_not_taken_for_training_images(with_folders, capsys):
    add_image("other/ant", 201)
    os.rename("other/ant/201.png", "other/ant/1.png")
    assert evaluated("--data", "other") == {1}
    assert "held-out" not in capsys.readouterr().err


@pytest.mark.parametrize("setting", ["pretrained", "resume_from"])
def test_a_child_may_not_hold_out_what_its_parent_was_trained_on(held_out, setting):
    child = {setting: "run", "out": "child", "val_fraction": 0.2, "epochs": 3}
    with pytest.raises(UserError, match="hold out samples that it has seen"):
        train(seed=1, **child)
    shutil.copytree("d", "grown")
    add_image("grown/ant", 99)
    with pytest.raises(UserError, match="hold out samples that it has seen"):
        train(data="grown", **child)
    assert not Path("child").exists()
    assert train(**child).val["count"] == 4


def test_a_grandchild_may_not_either(held_out):
    write_images("other", range(101, 121))
    train(data="other", pretrained="run", out="child", val_fraction=0.2)
    with pytest.raises(UserError, match="hold out samples that it has seen"):
        train(pretrained="child", out="grandchild", val_fraction=0.2, seed=1)


def test_a_child_is_warned_of_a_validation_folder_that_took_in_training_images(with_folders, capsys):
    os.rename("d/train/ant/3.png", "d/val/ant/3.png")
    train(pretrained="run", out="child")
    assert "scores are not held-out ones" in capsys.readouterr().out


def test_both_cures_work_for_a_teacher_that_was_trained_on_the_fold():
    write_images("d", range(16))
    write_images("new", range(100, 104))
    train(folds=2, fold=0, out="teacher")
    with pytest.raises(UserError, match="Or leave out --folds and --fold, and give --val-data"):
        train(teacher="teacher", folds=2, fold=1, out="other-fold")
    assert train(teacher="teacher", folds=2, fold=0, out="same-fold").status == "finished"
    assert train(teacher="teacher", val_data="new", out="new-images").status == "finished"


@pytest.mark.parametrize("setting", ["teacher", "pretrained", "resume_from"])
def test_a_fold_of_a_packed_copy_of_the_parents_data_is_warned_of(setting, logged):
    write_images("d", ALL)
    main.run(["pack", "d", "packed"])
    train(folds=2, fold=0)
    train(**{setting: "run"}, folds=2, fold=0, epochs=3, out="same-copy")
    train(**{setting: "run"}, data="packed", epochs=3, out="unsplit")
    assert "cannot be matched" not in logged()
    train(**{setting: "run"}, data="packed", folds=2, fold=1, epochs=3, out="child")
    assert logged().count("If one is a packed or re-encoded copy of the other, --fold may hold out") == 1


def test_a_packed_copy_of_a_grandparents_data_is_warned_of_too(held_out, logged):
    main.run(["pack", "d", "packed"])
    write_images("other", range(101, 121))
    os.rename("other/ant", "other/wasp")
    train(data="other", pretrained="run", out="child")
    train(data="packed", pretrained="child", out="grandchild", val_fraction=0.2)
    assert f"child was trained on {Path('d').absolute()}, which cannot be matched" in logged()


def test_data_of_other_classes_is_not_taken_for_a_copy(held_out, logged):
    write_images("other", range(101, 121))
    os.rename("other/ant", "other/wasp")
    train(data="other", pretrained="run", out="child", val_fraction=0.2)
    assert "cannot be matched" not in logged()


def test_a_regression_is_warned_of_only_a_parent_that_is_one_too(held_out, logged):
    for name, numbers in (("first", range(101, 121)), ("second", range(201, 221))):
        write_images(name, numbers)
        rows = [f"{path},{path.stem}.5\n" for path in sorted(Path(name).glob("*/*.png"))]
        Path(f"{name}.csv").write_text("path,age\n" + "".join(rows))
    settings = {"task": "regression", "val_fraction": 0.2}
    train(data="first.csv", pretrained="run", out="child", **settings)
    assert "cannot be matched" not in logged()
    train(data="second.csv", pretrained="child", out="grandchild", **settings)
    assert "cannot be matched" in logged()


@pytest.mark.parametrize("setting", ["teacher", "pretrained"])
def test_a_split_that_an_export_may_have_seen_is_warned_of(setting, logged):
    write_images("d", ALL)
    settings = {"model": "resnet9", "model_args": "width=2", "image_size": 16, "steps": 1, "folds": 2}
    train(**settings, fold=0)
    main.run(["export", "run", "--format", "safetensors", "--out", "model.safetensors"])
    train(**settings | {setting: "model.safetensors", "folds": None}, out="unsplit")
    assert "is an export" not in logged()
    train(**settings | {setting: "model.safetensors"}, fold=1, out="child")
    assert logged().count("is an export, which does not say what it was trained on") == 1
