import importlib.util
import os
import sys
import unicodedata
from pathlib import Path

import pytest
from support.file_times import until_ctime_differs
from support.images import numbered, write_folder
from support.runs import train

from dtrain import Config
from dtrain.cli.main import run
from dtrain.data.index.folder import listing
from dtrain.data.store import table_cache
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runs.dataset import open_dataset


def make(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(numbered(0))


def opened(data="d", **settings):
    dataset = open_dataset(Config(data=data, **settings), World())
    return dataset.task.class_names, {
        name: {s.key(n): s.read(n)[1] for n in range(len(s))} for name, s in dataset.splits.items()
    }


def test_clutter_is_neither_class_nor_sample():
    make("d/2/a.JPG", "d/10/deep/er/b.Png", "d/10/._b.png", "d/10/notes.txt", "d/10/.cache/c.jpg", "d/logo.png")
    make("d/.ipynb_checkpoints/a.jpg", "d/__MACOSX/2/a.jpg", "d/annotations/a.xml", "d/source.tar")
    assert opened() == (["10", "2"], {"all": {"10/deep/er/b.Png": 0, "2/a.JPG": 1}})


def test_links_are_followed_and_loops_are_not():
    make("d/train/a/1.jpg", "d/val/a/2.jpg", "elsewhere/3.jpg")
    links = {
        "b": "../../elsewhere",
        "a/self": "self",
        "a/here": ".",
        "a/up": "../..",
        "a/b": "../b",
        "root": ".",
        "a/4.jpg": "1.jpg",
    }
    for link, target in links.items():
        os.symlink(target, f"d/train/{link}")
    assert opened() == (["a", "b"], {"train": {"a/1.jpg": 0, "a/4.jpg": 0, "b/3.jpg": 1}, "val": {"a/2.jpg": 0}})


def test_validation_follows_the_training_classes_in_any_script_and_unicode_form():
    apart = unicodedata.normalize("NFD", "\u00e9t\u00e9")
    make(
        "d/Train/a/1.jpg",
        "d/Train/\u00e9t\u00e9/1.jpg",
        "d/Train/\u732b/1.jpg",
        f"d/valid/{apart}/1.jpg",
        "d/valid/\u732b/1.jpg",
    )
    expected = {f"{apart}/1.jpg": 1, "\u732b/1.jpg": 2}
    assert (
        opened()[1]["val"] == opened("d/valid")[1]["all"] == opened("d/Train", val_data="d/valid")[1]["val"] == expected
    )


def test_a_class_may_be_called_train():
    make("d/car/1.jpg", "d/train/1.jpg")
    assert opened()[0] == ["car", "train"]


def test_a_class_list_fixes_the_numbers_however_it_was_saved():
    make("d/a/1.jpg", "d/b/1.jpg")
    Path("classes.txt").write_text(' b \r\n"unused"\r\n\r\na\r\n', "utf-16")
    assert opened(classes="classes.txt") == (["b", "unused", "a"], {"all": {"a/1.jpg": 2, "b/1.jpg": 0}})


def test_imagenets_flat_validation_folder_takes_kaggles_labels():
    root = "k/ILSVRC/Data/CLS-LOC"
    make(*(f"{root}/{p}.JPEG" for p in ("train/n01/a", "train/n02/a", "train/n03/a", "val/v_1", "val/v_2", "test/t_1")))
    Path("k/LOC_val_solution.csv").write_text(
        "ImageId,PredictionString\nv_2,n01 1 2 3 4 n01 5 6 7 8 \nv_1,n03 1 2 3 4\n"
    )
    assert opened(root)[1].keys() == {"train", "val"}
    assert opened(root)[1]["val"] == {"v_1.JPEG": 2, "v_2.JPEG": 0}


def test_tiny_imagenet_takes_its_annotations():
    make("d/train/n01/images/a.JPEG", "d/train/n02/images/a.JPEG", "d/val/images/val_0.JPEG", "d/test/images/t.JPEG")
    Path("d/val/val_annotations.txt").write_text("val_0.JPEG\tn02\t0\t32\t44\t62\n")
    assert opened()[1] == {"train": {"n01/images/a.JPEG": 0, "n02/images/a.JPEG": 1}, "val": {"images/val_0.JPEG": 1}}


@pytest.mark.parametrize(
    ("paths", "settings", "message"),
    [
        ([], {}, "no such folder"),
        (["d/notes.txt"], {}, "holds no images"),
        (["d/1.jpg"], {}, "no folder per class"),
        (["d/train/cat/1.jpg", "d/val/cats/1.jpg"], {}, "not in the training set: 'cats'. Did you mean cat"),
        (["d/train/a/1.jpg", "d/val/a/1.jpg", "d/validation/a/1.jpg"], {}, "two folders for one split"),
        (["d/a/1.jpg", "d/b/1.jpg"], {"num_classes": 1}, "b/1.jpg has the label 1, but the head has 1"),
    ],
)
def test_a_bad_folder_is_explained(paths, settings, message):
    make(*paths)
    with pytest.raises(UserError, match=message):
        opened(**settings)


def test_folders_that_differ_by_case_are_refused_unless_both_are_listed():
    make("d/Cat/1.jpg", "d/cat/1.jpg")
    with pytest.raises(UserError, match=r"'Cat' and 'cat' differ only by case.*--classes"):
        opened()
    Path("classes.txt").write_text("cat\nCat\n")
    assert opened(classes="classes.txt")[1] == {"all": {"Cat/1.jpg": 1, "cat/1.jpg": 0}}


def test_a_kept_listing_is_used_until_a_folder_changes_even_if_its_date_is_set_back(monkeypatch):
    monkeypatch.setattr(listing, "_WORTH_KEEPING", 1)
    monkeypatch.setattr(table_cache, "_CLOCK_TICK_NS", 0)
    make("d/a/1.jpg")
    os.utime("d/a", (1, 1))
    first = opened()
    with monkeypatch.context() as patch:
        patch.setattr(listing, "scan", None)
        assert opened() == first
    make("d/a/2.jpg")
    until_ctime_differs("d/a", lambda: os.utime("d/a", (1, 1)))
    assert len(opened()[1]["all"]) == 2


def said(capsys):
    return "".join(capsys.readouterr())


def test_all_that_is_left_out_is_named(capsys):
    make("d/train/a/1.jpg", "d/train/b/1.jpg", "d/val/a/1.jpg", "d/cover.png", "d/README", "d/docs/a.md")
    make("d/train/loose.jpg", "d/train/a/1.xml", "d/train/b/1.XML", "d/train/a/.ipynb_checkpoints/1.jpg")
    opened()
    text = said(capsys)
    for name in ("cover.png", "README", "docs", "loose.jpg", "2 .xml", "a/.ipynb_checkpoints"):
        assert name in text


@pytest.mark.parametrize("sibling", ["seg_pred/seg_pred/2.jpg", "test1/2.jpg", "samples/2.jpg"])
def test_a_folder_beside_the_training_split_is_named(sibling, capsys):
    make("d/train/a/1.jpg", "d/train/b/1.jpg", f"d/{sibling}")
    assert opened()[1] == {"train": {"a/1.jpg": 0, "b/1.jpg": 1}}
    assert f"d: left out what is in no split's folder: {sibling.partition('/')[0]}." in said(capsys)


def test_a_folder_with_the_training_sets_classes_is_refused_until_flags_name_the_sets():
    make("d/train/a/1.jpg", "d/train/b/1.jpg", "d/eval/b/2.jpg")
    with pytest.raises(UserError, match=r"d/eval has the classes of d/train.*--val-data"):
        opened()
    assert opened("d/train", val_data="d/eval")[1]["val"] == {"b/2.jpg": 1}


def test_a_folder_that_a_flag_names_is_read_and_not_called_left_out(capsys):
    make("d/train/a/1.jpg", "d/train/b/1.jpg", "d/june/b/2.jpg")
    assert opened(val_data="d/june")[1]["val"] == {"b/2.jpg": 1}
    assert "left out" not in said(capsys)


@pytest.mark.parametrize("ferry", ["ferry/1.jpg", "ferry/day/1.jpg"])
def test_train_as_a_split_or_a_class_is_refused_and_both_cures_work(ferry):
    make(f"d/{ferry}", "d/train/day/1.jpg", "d/train/night/1.jpg", ferry.replace("ferry", "d/train"))
    with pytest.raises(UserError, match=r"leaves out ferry; or it may be a class.*--data d/train\..*--classes"):
        opened()
    assert opened("d/train")[0] == ["day", "night"]
    Path("classes.txt").write_text("ferry\ntrain\n")
    assert opened(classes="classes.txt")[1]["all"].items() >= {(ferry, 0), ("train/night/1.jpg", 1)}


@pytest.mark.parametrize("wrapper", ["images", "archive/images"])
def test_a_folder_above_the_classes_is_refused_with_the_right_one(wrapper):
    make(f"d/{wrapper}/soup/1.jpg", f"d/{wrapper}/tart/1.jpg")
    with pytest.raises(UserError, match=rf"one class.*holds them: d/{wrapper}\."):
        opened()
    assert opened(f"d/{wrapper}")[0] == ["soup", "tart"]


def test_a_validation_set_of_one_class_may_have_subfolders():
    make("d/a/1.jpg", "d/b/1.jpg", "v/b/day/1.jpg", "v/b/night/1.jpg")
    assert opened(val_data="v")[1]["val"] == {"b/day/1.jpg": 1, "b/night/1.jpg": 1}


def test_dtrains_own_output_is_never_data(capsys):
    write_folder(Path("d"), 4)
    before = opened()
    settings = {"data": "d", "val_fraction": 0.25, "batch_size": 4, "steps": 2, "image_size": 16, "out": "d/runs/a"}
    train(**settings, cache_dir="d/cache")
    run(["eval", "d/runs/a"])
    run(["eval", "d/runs/a", "--out", "d/ant"])
    run(["replay", "d/runs/a", "--step", "1"])
    run(["replay", "d/runs/a", "--step", "1", "--out", "d"])
    run(["pack", "d", "d/packed"])
    assert list(Path("d/runs").rglob("*.png"))
    assert opened() == before
    assert "of dtrain's own output" in said(capsys)
    assert train(**settings).steps_now == 0


def test_heic_photos_that_cannot_be_decoded_are_left_out_only_by_a_flag(monkeypatch, capsys):
    make("d/a/1.jpg", "d/b/1.jpg", "d/b/2.HEIC", "only/a/1.heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)  # so that importing it fails
    with pytest.raises(UserError, match=r"pip install pillow-heif.*--max-bad-samples 1"):
        opened()
    assert list(opened(max_bad_samples=1)[1]["all"]) == ["a/1.jpg", "b/1.jpg"]
    assert "1 .heic" in said(capsys)
    with pytest.raises(UserError, match="pip install pillow-heif"):
        opened("only")


def test_heic_photos_are_samples_with_pillow_heif(need):
    need(importlib.util.find_spec("pillow_heif"), "needs pillow-heif")
    make("d/a/1.jpg", "d/b/1.jpg", "d/b/2.HEIC")
    assert list(opened()[1]["all"]) == ["a/1.jpg", "b/1.jpg", "b/2.HEIC"]
