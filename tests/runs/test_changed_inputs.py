"""What a run, and the commands after it, make of inputs that have been copied, moved or edited."""

import os
from pathlib import Path

import pytest
from PIL import Image
from support.memory import SETTINGS, add_image, numbers_in_table, write_images

import dtrain
from dtrain.cli import main
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runs.dataset import open_for_training

NUMBERS = range(1, 21)


def train(**settings):
    return dtrain.train(dtrain.Config(**SETTINGS | {"data": "d", "steps": 1} | settings))


def opened(**settings):
    return open_for_training(dtrain.Config(**settings), World())


def repaint(root):
    for path in Path(root).rglob("*.png"):
        Image.new("RGB", (4, 4), (int(path.stem), 0, 200)).save(path)


def write_manifest(path, label_of_ant=1, label_of_bee=2):
    write_images("d", NUMBERS)
    rows = [f"d/ant/{n}.png,{label_of_ant}" if n % 2 else f"d/bee/{n}.png,{label_of_bee}" for n in NUMBERS]
    Path(path).write_text("\n".join(["path,label", *rows]))


def wrongly_labelled(table):
    """The rows whose label is not the name of their image's folder."""
    rows = [line.split(",") for line in Path(table).read_text().splitlines()[1:]]
    assert rows
    return [key for key, label, *_ in rows if label != Path(key).parent.name]


def test_other_validation_images_are_refused_in_the_same_folder():
    write_images("d", NUMBERS)
    write_images("v", range(30, 36))
    train(val_data="v", out="run")
    repaint("v")
    with pytest.raises(UserError, match=r"the content of 6 image\(s\), such as \S*/v/"):
        train(val_data="v", out="run")


@pytest.mark.parametrize("change", [Path.unlink, lambda path: path.write_text("1 bee\n2 ant\n3 cow\n")])
def test_a_run_keeps_its_numbered_class_list(change):
    write_manifest("m.csv")
    Path("names.txt").write_text("1 ant\n2 bee\n3 cow\n")
    train(data="m.csv", classes="names.txt", val_fraction=0.2, out="run")
    change(Path("names.txt"))
    add_image("new/ant", 41)
    add_image("new/bee", 42)
    Path("new.csv").write_text("path,label\nnew/ant/41.png,1\nnew/bee/42.png,2\n")
    main.run(["eval", "run", "--out", "own"])
    main.run(["eval", "run", "--data", "new.csv", "--out", "other"])
    main.run(["replay", "run", "--step", "1", "--out", "batch"])
    assert wrongly_labelled("own/predictions.csv") == []
    assert wrongly_labelled("other/predictions.csv") == []
    assert wrongly_labelled("batch/samples.csv") == []


@pytest.mark.parametrize("title", ["class_name", "Label", "Classes:", "# my classes"])
def test_a_title_above_a_plain_class_list_is_no_class(title):
    write_manifest("m.csv", label_of_ant=0, label_of_bee=1)
    Path("names.txt").write_text(f"{title}\nant\nbee\n")
    with pytest.raises(UserError, match="may be a title"):
        opened(data="m.csv", classes="names.txt")


def test_a_class_may_be_called_label():
    write_manifest("names.csv", label_of_ant="label", label_of_bee="lid")
    write_manifest("numbers.csv", label_of_ant=0, label_of_bee=1)
    Path("names.txt").write_text("label\nlid\n")
    Path("names.json").write_text('["label", "lid"]')
    assert opened(data="names.csv", classes="names.txt").task.class_names == ["label", "lid"]
    assert opened(data="numbers.csv", classes="names.json").task.class_names == ["label", "lid"]


@pytest.mark.parametrize("words", [["--data", "./m.csv"], ["--split", "val"], ["--data", "d"]])
def test_predictions_do_not_replace_the_manifest(words):
    write_manifest("m.csv")
    before = Path("m.csv").read_text()
    train(data="m.csv", val_fraction=0.2, out="run")
    with pytest.raises(UserError, match=r"m\.csv is an input"):
        main.run(["predict", "run", "--out", "m.csv", *words])
    assert Path("m.csv").read_text() == before


def test_eval_scores_the_test_set_that_it_is_given():
    write_images("d", NUMBERS)
    write_images("new", [101, 102])
    train(val_fraction=0.2, out="run")
    main.run(["eval", "run", "--test-data", "new", "--out", "scores"])
    assert numbers_in_table("scores/predictions.csv") == {101, 102}


def test_predict_labels_the_runs_test_folder_that_has_no_labels():
    write_images("d/train", NUMBERS)
    add_image("d/test", 50)
    train(out="run")
    main.run(["predict", "run", "--split", "test", "--out", "predicted.csv"])
    assert numbers_in_table("predicted.csv") == {50}


def test_the_cure_for_a_class_that_the_head_lacks_works():
    write_images("d/train", NUMBERS)
    write_images("d/val", [31, 32])
    train(out="run")
    add_image("d/train/cow", 60)
    with pytest.raises(UserError, match="give --data the folder of one split"):
        main.run(["eval", "run"])
    main.run(["eval", "run", "--data", "d/val", "--out", "scores"])
    assert numbers_in_table("scores/predictions.csv") == {31, 32}


@pytest.mark.parametrize("folders", [["seg_pred", "seg_test", "seg_train"], ["test1", "train"]])
def test_folders_that_are_all_named_like_splits_are_no_classes(folders):
    for number, folder in enumerate(folders):
        add_image(f"d/{folder}", number)
    with pytest.raises(UserError, match="look like splits"):
        opened(data="d")
    Path("names.txt").write_text("\n".join(folders))
    assert opened(data="d", classes="names.txt").task.class_names == folders


def test_classes_may_have_the_words_train_and_test_in_their_names():
    folders = ["bullet train", "cat", "test tube"]
    for number, folder in enumerate(folders):
        add_image(f"d/{folder}", number)
    assert opened(data="d").task.class_names == folders


def test_a_column_of_heic_originals_is_not_stacked():
    write_images("d", [1, 2])
    Path("m.csv").write_text("path,original,label\nd/ant/1.png,a.heic,ant\nd/bee/2.png,b.heic,bee\n")
    images, _ = opened(data="m.csv").splits["train"].read(0)
    assert images == (Path("d/ant/1.png").read_bytes(),)


def test_a_split_column_of_three_numbers_is_not_called_true_or_false():
    write_images("d", [1, 3, 5, 7])
    rows = [f"d/ant/{number}.png,ant,{part}" for number, part in [(1, 0), (3, 0), (5, 1), (7, 2)]]
    Path("m.csv").write_text("\n".join(["path,label,partition", *rows]))
    with pytest.raises(UserError, match="'0' is not train, val or test"):
        opened(data="m.csv", split_field="partition")


@pytest.mark.parametrize("flag", ["--data", "--val-data"])
def test_other_data_called_val_leaves_the_runs_own_results(flag):
    write_images("d/train", NUMBERS)
    write_images("d/val", [31, 32])
    write_images("clinic/val", [41, 42])
    train(out="run")
    main.run(["eval", "run"])
    main.run(["eval", "run", flag, "clinic/val"])
    assert numbers_in_table("run/eval/val/predictions.csv") == {31, 32}
    assert numbers_in_table("run/eval/clinic-val/predictions.csv") == {41, 42}


def test_undivided_data_is_a_loaders_validation_set_only_if_it_is_named_so():
    write_images("d", NUMBERS)
    with pytest.raises(UserError, match="has no val split"):
        dtrain.Loader("d", train=False, split="val")
    with pytest.raises(UserError, match="has no test split"):
        dtrain.subsets("d", 4, split="test")
    assert len(dtrain.Loader("d", 1, train=False, split="val", val_fraction=0.2)) == 4
    os.rename("d", "pets_val")
    assert len(dtrain.Loader("pets_val", 1, train=False, split="val")) == 20


def test_the_labels_minus_1_and_1_get_a_cure_of_their_own():
    write_manifest("m.csv", label_of_ant=-1, label_of_bee=1)
    with pytest.raises(UserError, match="write the labels as names or as numbers from 0"):
        opened(data="m.csv")


def test_the_meaning_of_two_split_columns_is_shown(logged):
    write_images("d", [1, 2, 3, 4])
    rows = ["d/ant/1.png,ant,0,0", "d/bee/2.png,bee,0,0", "d/ant/3.png,ant,1,0", "d/bee/4.png,bee,0,1"]
    Path("m.csv").write_text("\n".join(["path,label,is_valid,is_test", *rows]))
    opened(data="m.csv")
    assert "true in 'is_valid' is val, true in 'is_test' is test, and any other row is train" in logged()
