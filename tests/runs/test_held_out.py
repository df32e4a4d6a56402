"""From the commands' side: a held-out sample is never one that was trained on."""

import copy
import json
import os
import shutil
from pathlib import Path

import pytest
from support.memory import SETTINGS, add_image, numbers_in_table, numbers_seen, write_images
from support.runs import flags, run, summary
from torch import nn

import dtrain
from dtrain.cli import main
from dtrain.errors import UserError
from dtrain.runs import parents

ALL = set(range(1, 21))
TOO_FEW = "so too few are left for a held-out score"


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


def test_eval_and_predict_take_the_runs_own_split_wherever_the_data_lies(held_out, capsys):
    main.run(["eval", "run", "--json"])
    header, *rows = (line.split(",") for line in Path("run/eval/val/predictions.csv").read_text().splitlines())
    assert numbers_in_table("run/eval/val/predictions.csv") == held_out
    assert header[:4] == ["key", "label", "class_1", "probability_1"]
    assert [label for _, label, *_ in rows] == [key.split("/")[0] for key, *_ in rows]
    correct = sum(label == guess for _, label, guess, *_ in rows)
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["top1"] == 100 * correct / 4
    assert predicted("--split", "val") == predicted("--split", "val", "--seed", "0") == held_out
    assert predicted("--split", "train") == ALL - held_out
    assert evaluated("--max-samples", "2") < held_out

    os.rename("d", "moved")
    assert evaluated("--data", "moved") == held_out
    assert predicted("--data", "moved", "--split", "val") == held_out
    assert predicted("--data", "moved") == ALL


def test_a_drawn_split_is_found_again_in_data_that_has_grown_or_been_packed(held_out):
    main.run(["pack", "d", "packed", "--workers", "1"])
    main.run(["eval", "run", "--data", "packed", "--out", "of-pack"])
    assert len(Path("of-pack/predictions.csv").read_text().splitlines()) == 1 + len(held_out)
    add_image("d/ant", 99)
    assert evaluated() == held_out
    assert predicted("--split", "train") == ALL - held_out
    with pytest.raises(UserError, match=f"16 of the 21 .*{TOO_FEW}.*--split val scores"):
        evaluated("--data", "d")
    assert predicted("--data", "d", "--split", "val") == held_out

    for number in held_out:
        next(Path("d").glob(f"*/{number}.png")).unlink()
    with pytest.raises(UserError, match=r"only 0 of the 4 samples of the run's validation set.*--val-data"):
        evaluated()
    write_images("new", [101, 102])
    assert evaluated("--val-data", "new") == {101, 102}


def test_flags_cannot_score_training_images_or_a_split_that_does_not_exist(held_out):
    for words in (["--seed", "1"], ["--val-fraction", "0.5"], ["--data", "d", "--val-fraction", "0.5"]):
        with pytest.raises(UserError, match=TOO_FEW):
            evaluated(*words)
    for command in (evaluated, predicted):
        for words in ([], ["--data", "d"]):
            with pytest.raises(UserError, match="no test split"):
                command("--split", "test", *words)


def test_with_given_splits_eval_leaves_out_what_was_trained_on_and_predict_drops_nothing(capsys):
    write_images("d/train", range(1, 18))
    write_images("d/val", range(17, 21))
    assert train().val["count"] == 4
    assert numbers_seen("run") == evaluated("--split", "train") == set(range(1, 17))
    assert predicted("--split", "train") == set(range(1, 18))
    for step in range(1, 5):
        main.run(["replay", "run", "--step", str(step)])
    replayed = [numbers_in_table(path) for path in Path("run/replay").glob("*/samples.csv")]
    assert set().union(*replayed) == set(range(1, 17))

    os.rename("d/train/ant/3.png", "d/val/ant/3.png")
    capsys.readouterr()
    assert evaluated("--json") == {17, 18, 19, 20}
    shown = capsys.readouterr()
    assert "Left out of the score: 1 of 5 samples" in shown.err
    assert json.loads(shown.out)["left_out"] == 1
    with pytest.raises(UserError, match=f"{TOO_FEW}.*--split train"):
        evaluated("--data", "d/train")

    os.rename("d", "moved")
    write_images("moved/test", [31, 32])
    assert predicted("--data", "moved", "--split", "val") == {3, 17, 18, 19, 20}
    assert predicted("--data", "moved/val", "--split", "val") == {3, 17, 18, 19, 20}
    assert predicted("--data", "moved", "--split", "test") == {31, 32}
    add_image("other/ant", 201)
    os.rename("other/ant/201.png", "other/ant/1.png")  # the name of a training image
    assert evaluated("--data", "other") == {1}


@pytest.mark.parametrize("setting", ["pretrained", "resume_from", "teacher"])
def test_a_child_does_not_score_what_its_parent_was_trained_on(held_out, setting):
    child = {setting: "run", "out": "child", "val_fraction": 0.2, "epochs": 3}
    main.run(["pack", "d", "packed", "--workers", "1"])
    with pytest.raises(UserError, match=TOO_FEW):
        train(**child | {"data": "packed", "val_fraction": 0.5})
    assert not Path("child").exists()
    assert train(**child).val["count"] == 4
    assert train(**child | {"data": "packed", "out": "of-pack"}).val["count"] == 4
    train(**child | {"seed": 1, "out": "reseeded"})
    main.run(["eval", "reseeded", "--out", "scores"])
    assert numbers_in_table("scores/predictions.csv") == held_out


def test_a_child_draws_whole_groups_that_its_parent_never_saw():
    write_images("d", ALL)
    rows = [f"d/{'ant' if n % 2 else 'bee'}/{n}.png,{n % 2},p{(n - 1) // 2}" for n in sorted(ALL)]
    Path("m.csv").write_text("\n".join(["path,label,patient", *rows]))
    train(data="m.csv", val_fraction=0.2)
    train(data="m.csv", val_fraction=0.2, seed=1, pretrained="run", out="child")
    main.run(["eval", "child", "--out", "scores"])
    assert numbers_in_table("scores/predictions.csv") == ALL - numbers_seen("run")


def test_a_model_that_holds_a_runs_weights_is_not_scored_on_what_that_run_trained_on():
    def fold(number, model):
        return dtrain.train(dtrain.Config(**SETTINGS, data="d", folds=2, fold=number, out=f"fold{number}"), model=model)

    write_images("d", ALL)
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 4), nn.Linear(4, 2))
    untrained = copy.deepcopy(model.state_dict())
    fold(0, model)
    with_new_head = nn.Sequential(*copy.deepcopy(model)[:2], nn.Linear(4, 2))
    for trained in (model, with_new_head):
        with pytest.raises(UserError, match=f"weights of fold0.*{TOO_FEW}.*new model"):
            fold(1, trained)
    model.load_state_dict(untrained)
    assert fold(1, model).val["count"] == 10

    parents._handed_out.clear()  # as in another process
    shutil.rmtree("fold1")
    with pytest.raises(UserError, match=TOO_FEW):
        fold(1, dtrain.load_model("fold0", model=model).model)


def test_a_few_images_of_the_test_set_are_left_out_of_the_validation_set(logged):
    for split, numbers in {"train": ALL, "val": [31, 32, 33], "test": [33, 34, 35]}.items():
        write_images(f"d/{split}", numbers)
    result = train()
    assert (result.val["count"], result.test["count"]) == (2, 3)
    assert "Best: by the highest val/top1" in logged()


def test_a_validation_set_that_is_mostly_the_test_set_does_not_pick_the_weights(logged):
    for split, numbers in {"train": ALL, "val": [31, 33, 34], "test": [33, 34, 35]}.items():
        write_images(f"d/{split}", numbers)
    result = train()
    assert result.best["step"] == result.step
    assert "the validation set shares images with the test set" in logged()


def test_an_export_is_checked_by_its_runs_folder_or_by_the_cache(monkeypatch, logged):
    write_images("d", ALL)
    train()
    main.run(["export", "run", "--out", "model.safetensors"])
    child = {"pretrained": "model.safetensors", "val_fraction": 0.2, "out": "child", "epochs": 1}
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("DTRAIN_TABLES", os.path.abspath("another-machine"))
        with pytest.raises(UserError, match=TOO_FEW):
            train(**child)
        shutil.rmtree("run")
        train(**child | {"out": "unchecked"})
        assert "copies were not looked for among what --pretrained" in logged()
    with pytest.raises(UserError, match=TOO_FEW):
        train(**child)


def test_an_image_whose_damage_ended_the_run_may_be_replaced():
    write_images("d/train", range(1, 9))
    write_images("d/val", [11, 12])
    image = Path("d/val/ant/11.png")
    sound = image.read_bytes()
    image.write_bytes(sound[:45])  # its header is whole
    with pytest.raises(UserError, match=r"Cannot read the image .*11\.png"):
        train(checkpoint_every=1)
    image.write_bytes(sound)
    result = train(checkpoint_every=1)
    assert result.status == "finished"
    assert result.steps_now < result.step


@pytest.mark.processes
def test_two_ranks_settle_the_split_that_one_does(held_out):
    write_images("more", [min(ALL - held_out), *range(30, 50)])
    for path in list(Path("more").glob("*/3?.png")):
        shutil.copy(path, path.with_stem(f"0{path.stem}"))
    settings = {"data": "more", "pretrained": "run", "folds": 2, "fold": 0, "epochs": 3}
    alone = train(**settings, out="alone")
    run(2, *flags(**SETTINGS | settings, out="ranks"))
    run(2, "eval", "ranks", "--out", "scores")
    scored = numbers_in_table("scores/predictions.csv")
    assert summary("ranks")["val"]["count"] == alone.val["count"]
    assert scored.isdisjoint(numbers_seen("ranks") | numbers_seen("alone"))
