"""The rules for labels on cells alone, whatever format those came from."""

import random

import numpy as np
import pytest

from dtrain import Config
from dtrain.data.index.labels.cells import cell_of
from dtrain.data.index.labels.columns import NoLabels
from dtrain.data.index.labels.rows import label_rows
from dtrain.data.index.labels.sheet import Sheet
from dtrain.data.index.labels.values import shard_labels
from dtrain.data.index.labels.vectors import LabelReading
from dtrain.errors import UserError


def splits_of(classes=None, not_labels=(), settings=None, **columns):
    cells = [[], *([cell_of(value) for value in values] for values in columns.values())]
    sheet = Sheet("sheet", ["image", *columns], cells, len(cells[1]), "row {}".format, classes or {})
    return label_rows(sheet, [0], Config(**settings or {}), not_labels=not_labels).splits


def test_each_split_has_the_classes_that_it_would_have_in_a_file_of_its_own():
    splits = splits_of(label=["eel", "cat", "eel", "dog"], split=["train", "train", "val", "train"])
    assert (splits["train"].read.labels.tolist(), splits["train"].read.classes) == ([2, 0, 1], ["cat", "dog", "eel"])
    assert (splits["val"].rows.tolist(), splits["val"].read.labels.tolist(), splits["val"].read.classes) == (
        [2],
        [0],
        ["eel"],
    )


def test_one_float_in_any_split_makes_all_labels_floats():
    assert splits_of(label=[1, 2.0], split=["train", "val"])["train"].read.labels.dtype == np.int64
    assert splits_of(label=[1, 2.5], split=["train", "val"])["train"].read.labels.dtype == np.float64


def test_stored_classes_keep_their_order_and_rows_without_a_label_are_left_out():
    split = splits_of({"kind": ["dog", "cat"]}, kind=[1, -1, None, 0], patient=[1, 2, 3, 4])["all"]
    assert (split.rows.tolist(), split.read.labels.tolist(), split.read.classes) == ([0, 3], [1, 0], ["dog", "cat"])
    tags = splits_of({"kind": ["dog", "cat"]}, kind=[None, [-1], [], [0, 1]])["all"]
    assert (tags.rows.tolist(), tags.read.labels.tolist(), tags.read.label_form) == (
        [0, 2, 3],
        [[0, 0], [0, 0], [1, 1]],
        "tags",
    )


def test_a_column_that_the_training_set_leaves_out_does_not_stand_in_for_its_label():
    assert splits_of(grade=[30, 40])["all"].read.labels.tolist() == [30, 40]
    with pytest.raises(NoLabels):
        splits_of(grade=[30, 40], not_labels=["grade"])


def test_lists_of_class_numbers_are_not_taken_for_targets():
    for labels in ([[2, 3], [0, 1]], [[2, 3], [0, 1, 4]], [[2, 3], [0]]):
        with pytest.raises(UserError, match="--task multi-label"):
            splits_of(label=labels)


@pytest.mark.parametrize("form", [None, "numbers", "tags"])
def test_shards_read_one_at_a_time_give_the_labels_of_one_table(form):
    rng, names = random.Random(0), ["cat", "dog", "sea lion"]
    draw = {
        None: lambda: rng.choice(names),
        "numbers": lambda: [rng.random(), rng.randint(-1, 1)],
        "tags": lambda: rng.sample(names, rng.randint(0, 3)),
    }[form]
    values = [draw() for _ in range(60)]
    numbers = {name: number for number, name in enumerate(names)}
    shards = [list(map(cell_of, values[start : start + 3])) for start in range(0, 60, 3)]
    by_shard = np.concatenate([shard_labels([cells], (), LabelReading(form), numbers, str) for cells in shards])
    expected = values
    if form is None:
        expected = [numbers[name] for name in values]
    elif form == "tags":
        expected = [[name in tags for name in names] for tags in values]
    assert (
        by_shard.tolist()
        == splits_of(label=values, settings={"label_form": form})["all"].read.labels.tolist()
        == expected
    )


@pytest.mark.parametrize("title", ["patient", "Patient ID", "subject_id", "ParticipantId", "GROUP", "id-patient"])
def test_a_column_with_a_groups_title_is_the_group(title):
    columns = {"label": ["a", "b"], title: ["p1", "p2"], "site": ["x", "y"]}
    assert splits_of(**columns)["all"].groups.names == ["p1", "p2"]
    assert splits_of(**columns, settings={"group_field": "site"})["all"].groups.names == ["x", "y"]
    assert splits_of(**columns, settings={"group_field": "ignore"})["all"].groups is None


def test_no_other_column_is_the_group_nor_one_that_has_another_role():
    assert splits_of(label=["a", "b"], patient_age=[1, 2], lesion_id=[1, 2], user=[1, 2])["all"].groups is None
    assert splits_of(group=["a", "b"], settings={"label_field": "group"})["all"].groups is None
    assert splits_of({"group": ["a", "b"]}, group=[0, 1])["all"].read.classes == ["a", "b"]
    assert splits_of(label=["a", "b"], group=["train", "val"])["val"].groups is None


def test_two_columns_of_groups_are_refused_unless_they_agree():
    assert splits_of(label=[0, 1], patient=["Ann", "Bo"], patient_id=[1, 2])["all"].groups.field == "patient_id"
    with pytest.raises(UserError, match=r"could each hold the group.*--group-field"):
        splits_of(label=[0, 1], patient=[1, 2], group=["control", "control"])
