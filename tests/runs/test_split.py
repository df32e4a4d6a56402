"""The stored split, without a model. An image's number is in its name and decides its bytes."""

import io
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.memory import add_image, write_images

from dtrain import Config
from dtrain.commands.announce import describe_data
from dtrain.config.recipes import stored
from dtrain.data.index.categories import Categories
from dtrain.data.loading.reading import Place
from dtrain.data.sampling.folds import keep_copies_together
from dtrain.data.sources.base import Source
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.models.weights import Weights
from dtrain.runs import split
from dtrain.runs.dataset import Dataset, Part, open_for_training
from dtrain.runs.split_record import Ranges
from dtrain.tasks import task_named

SAME = ([], [], [])


def opened(data="d", **settings):
    return open_for_training(Config(data=data, **settings), World())


def new_run(data="d", parent=None, **settings):
    ancestors = {"--pretrained parent": parent} if parent else {}
    return split.for_new_run(opened(data, **settings), Config(data=data, **settings), World(), ancestors)


def as_parent(record, data="d", **settings):
    header = {"split": record, "config": stored(Config(data=data, **settings)), "class_list": ["ant", "bee"]}
    return Weights("parent", header=header)


def without_digests(dataset):
    return {"fingerprints": {name: source.fingerprint for name, source in dataset.splits.items()}}


def numbers(dataset, name):
    source = dataset.splits[name]
    return sorted(int(Path(source.key(row)).stem.split()[0]) for row in range(len(source)))


def differences(record, data="d", read=True, **settings):
    return split.differences(opened(data, **settings), record, World(), Path(), read)


def copy_images(folder, wanted):
    for path in list(Path(folder).glob("*/*.png")):
        if int(path.stem) in wanted:
            shutil.copy(path, path.with_stem(f"{path.stem} copy"))


def saved_and_loaded(record):
    file = io.BytesIO()
    torch.save(record, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True), file.tell()


some_numbers = st.sets(st.integers(0, 40) | st.integers(2**64 - 5, 2**64 - 1))


@given(some_numbers, some_numbers)
def test_ranges_behave_as_sets(first, second):
    ours, theirs = (Ranges.of(np.array(list(members) * 2, np.uint64)) for members in (first, second))
    asked = [*range(42), *range(2**64 - 6, 2**64)]
    union = Ranges.from_stored((ours | theirs).stored())
    assert union.contains(np.array(asked, np.uint64)).tolist() == [number in first | second for number in asked]
    assert union.count() == len(first | second)
    assert ours.overlaps(theirs) == bool(first & second)
    small = sorted(number for number in first if number < 100)
    assert Ranges.of(np.array(small)).rows().tolist() == small


@given(st.lists(st.tuples(st.integers(0, 25), st.integers(0, 12), st.integers(0, 2)), min_size=1), st.booleans())
def test_copies_and_groups_end_in_one_part_and_nothing_else_moves(samples, has_groups):
    images, patients, strata = (np.array(column) for column in zip(*samples, strict=True))
    before = patients % 3 if has_groups else np.arange(len(images)) % 3
    originals = np.array([images.tolist().index(image) for image in images])
    groups = Categories.of("patient", list(map(str, patients))) if has_groups else None
    after = keep_copies_together(before, strata, originals, groups)
    assert (after == after[originals]).all()
    if has_groups:
        assert len(set(zip(patients, after, strict=True))) == len(set(patients))
    else:
        assert (after == before)[np.bincount(images)[images] == 1].all()
    if (before == before[originals]).all():
        assert (after == before).all()


def test_without_copies_a_run_has_the_split_that_a_loader_draws():
    write_images("d", range(20))
    assert numbers(new_run(val_fraction=0.3), "val") == numbers(opened(val_fraction=0.3), "val")


def test_a_drawn_split_keeps_copies_on_one_side_and_about_its_size():
    write_images("d", range(60))
    copy_images("d", range(60))
    run = new_run(val_fraction=0.25)
    assert set(numbers(run, "train")).isdisjoint(numbers(run, "val"))
    assert len(run.splits["train"]) + len(run.splits["val"]) == 120
    assert abs(len(run.splits["val"]) - 30) <= 4
    held_out = [numbers(new_run(folds=3, fold=fold), "val") for fold in range(3)]
    assert sorted(number for fold in held_out for number in set(fold)) == list(range(60))


def test_given_splits_lose_their_shared_images_from_training_and_say_how_many():
    write_images("d/train", range(12))
    write_images("d/val", range(10, 14))
    write_images("d/test", [0, 21])
    for folder in ("train", "val"):
        Path("d", folder, "ant/99.png").write_bytes(b"unreadable, and so a copy of nothing")
    run = new_run()
    assert numbers(run, "train") == [*range(1, 10), 99]
    assert numbers(run, "val") == [10, 11, 12, 13, 99]
    assert "  left out of train: 3 that are copies of held-out images" in describe_data(run, Config())


def test_subsets_read_only_their_own_images_and_share_none(monkeypatch):
    write_images("d", range(20))
    copy_images("d", range(20))
    dataset, read = opened(val_fraction=0.5, max_samples=8), set()
    whole = dataset.given["train"]
    monkeypatch.setattr(whole, "read", lambda row, real=whole.read: read.add(row) or real(row))
    run = split.for_new_run(dataset, Config(val_fraction=0.5, max_samples=8), World(), {})
    assert len(read) == 16
    assert len(run.splits["train"]) < 8
    assert set(numbers(run, "train")).isdisjoint(numbers(run, "val"))


def test_a_class_that_would_lose_all_its_training_images_is_refused():
    write_images("d/train", [1, 2, 4])
    write_images("d/val", [1, 6])
    with pytest.raises(UserError, match="every training image of 'ant' is also in the validation set"):
        new_run()


def test_what_ancestors_trained_on_leaves_the_score_up_to_half():
    write_images("first", range(4))
    write_images("second", range(4, 8))
    parent = as_parent(new_run("second", as_parent(new_run("first").record, "first")).record, "second")
    write_images("d/train", range(20, 24))
    write_images("d/val", [3, 4, 30, 31])
    run = new_run(parent=parent)
    assert numbers(run, "val") == [30, 31]
    assert "  left out of val: 2 that --pretrained parent has trained on" in describe_data(run, Config())
    write_images("d/val", [5])
    with pytest.raises(UserError, match=r"parent has trained on 3 of the 5 samples of the validation set.*--val-data"):
        new_run(parent=parent)


def test_the_same_data_may_move_and_be_renamed_but_not_be_edited_or_relabelled():
    write_images("d", range(10, 30))
    record, _ = saved_and_loaded(new_run(val_fraction=0.2).record)
    os.rename("d", "moved")
    os.rename("moved/ant/29.png", "moved/ant/290.png")
    assert differences(record, "moved", val_fraction=0.2) == SAME

    add_image("other", 99)
    os.replace("other/99.png", "moved/ant/11.png")
    (found,) = differences(record, "moved", val_fraction=0.2).samples
    assert found.startswith("the content of 1 image(s), such as")
    assert found.endswith("ant/11.png")
    assert differences(record, "moved", read=False, val_fraction=0.2) == SAME
    os.rename("moved/ant/290.png", "moved/bee/290.png")
    assert differences(record, "moved", read=False, val_fraction=0.2).samples == ["the training set's files or labels"]


def test_only_a_sample_that_was_found_unreadable_may_be_replaced():
    write_images("d/train", range(10, 16))
    write_images("d/val", [11, 20])  # so that a place in the training set is not one in the data
    Path("d/train/bee/10.png").write_bytes(b"")
    run = new_run()
    write_images("new", [40, 41])
    os.replace("new/bee/40.png", "d/train/bee/10.png")
    assert differences(run.record) == SAME
    os.replace("new/ant/41.png", "d/train/ant/13.png")
    assert differences(run.record).samples
    assert run.splits["train"].key(0) == "ant/13.png"
    split.note_unreadable(Path(), run.record, Place("train", 0))
    assert differences(run.record) == SAME


def test_a_continued_run_keeps_its_split_though_a_repair_would_change_the_draw():
    write_images("d", range(20))
    copy_images("d", range(20))
    for path in Path("d").glob("ant/* copy.png"):
        path.write_bytes(b"")
    first = new_run(val_fraction=0.5)
    for path in Path("d").glob("ant/* copy.png"):
        shutil.copy(path.with_stem(path.stem.split()[0]), path)
    assert numbers(new_run(val_fraction=0.5), "val") != numbers(first, "val")
    again = split.take_up(opened(val_fraction=0.5), saved_and_loaded(first.record)[0], World())
    assert [numbers(again, name) for name in ("train", "val")] == [numbers(first, name) for name in ("train", "val")]


def test_a_record_without_digests_keeps_its_draw_and_then_gets_them():
    write_images("d", range(20))
    copy_images("d", range(20))
    before = opened(val_fraction=0.5)
    assert differences(without_digests(before), val_fraction=0.5) == SAME
    assert differences(without_digests(before), val_fraction=0.5, seed=1).samples
    continued = split.take_up(opened(val_fraction=0.5), without_digests(before), World())
    assert numbers(continued, "train") == numbers(before, "train")
    assert numbers(continued, "val") == [n for n in numbers(before, "val") if n not in numbers(before, "train")]
    shutil.copy("d/ant/1.png", "d/ant/3.png")
    assert differences(continued.record, val_fraction=0.5).samples


def test_a_parent_without_digests_is_checked_wherever_its_data_can_be_found():
    write_images("d", range(20))
    before = opened(val_fraction=0.2)
    parent = as_parent(without_digests(before), val_fraction=0.2)
    assert numbers(new_run(parent=parent, val_fraction=0.2), "val") == numbers(before, "val")
    write_images("sorted/train", range(30, 34))
    write_images("sorted/val", [numbers(before, "train")[0], 40, 41])
    assert numbers(new_run("sorted", parent), "val") == [40, 41]

    os.rename("d", "moved")
    assert numbers(new_run("moved", parent, val_fraction=0.2, seed=1), "val") == numbers(before, "val")
    with pytest.raises(UserError, match="parent has trained on"):
        new_run("moved", parent, val_fraction=0.5, seed=1)
    assert any("copies were not looked for" in line for line in describe_data(new_run("sorted", parent), Config()))
    write_images("d", range(21))
    with pytest.raises(UserError, match="has changed since --pretrained parent was trained on it"):
        new_run(parent=parent, val_fraction=0.2)


class Remote(Source):
    """Data that is not read ahead of training."""

    labels_at_hand = False

    def __init__(self, name, count):
        self.name, self.count = name, count

    def __len__(self):
        return self.count

    @property
    def fingerprint(self):
        return self.name


def test_samples_without_digests_cost_nothing_each_and_still_intersect():
    given = {"train": Remote("a", 10**12), "val": Remote("b", 10**10)}  # an array for either would not fit
    parts = {name: Part(name, None) for name in given}
    dataset = Dataset(given, task_named("regression")(1), None, given, parts)
    record, size = saved_and_loaded(split.for_new_run(dataset, Config(), World(), {}).record)
    assert size < 20_000
    assert split.differences(dataset, record, World(), Path()) == SAME
    continued = split.take_up(dataset, record, World())
    assert any("copies were not looked for" in line for line in describe_data(continued, Config()))

    given = {"train": given["train"], "val": Remote("a", 100)}
    with pytest.raises(UserError, match="has trained on 100 of the 100 samples"):
        split.for_new_run(replace(dataset, splits=given, given=given), Config(), World(), {"x": as_parent(record)})
