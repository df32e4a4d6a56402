import os
import time
import unicodedata
from pathlib import Path

import pytest
from support.images import numbered

from dtrain import Config
from dtrain.data.sources.folder import listing_cache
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


def test_classes_that_differ_by_case_are_pointed_out(capsys):
    make("d/Cat/1.jpg", "d/cat/1.jpg")
    opened()
    assert "'Cat' and 'cat' differ only by case" in "".join(capsys.readouterr())


def test_a_kept_listing_is_used_until_a_folder_changes(monkeypatch):
    monkeypatch.setattr(listing_cache, "_WORTH_KEEPING", 1)
    make("d/a/1.jpg")
    past = (time.time() - 60,) * 2
    for folder in ("d", "d/a"):
        os.utime(folder, past)
    opened()
    make("d/a/2.jpg")
    os.utime("d/a", past)
    assert len(opened()[1]["all"]) == 1
    os.utime("d/a")
    assert len(opened()[1]["all"]) == 2
