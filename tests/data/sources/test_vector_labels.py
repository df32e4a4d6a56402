"""Tags, one-hot classes and several targets are read alike from every place that can hold them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.images import numbered, write_tar
from torch.utils.data import TensorDataset

import dtrain
from dtrain.cli import main
from dtrain.cli.flags import Parser
from dtrain.config import DataConfig
from dtrain.data.index.labels.vectors import LabelReading, read_cells
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runs.dataset import open_dataset

NAMES = ["haze", "road", "water"]
ROWS = [[1, 1, 0], [0, 0, 0], [0, 0, 1], [1, 0, 1]]
TAGS = [["road", "haze"], [], ["water"], ["haze", "water"]]
MULTI = {"task": "multi-label"}


@pytest.fixture(autouse=True)
def images(own_folder):
    for number in range(len(ROWS)):
        Path(f"{number}.png").write_bytes(numbered(number))


def table(header, cells, name="list.csv"):
    Path(name).write_text("\n".join([f"path,{header}", *(f"{n}.png,{cell}" for n, cell in enumerate(cells))]))
    return name


def columns(rows, header="haze,road,water", name="list.csv"):
    return table(header, [",".join(map(str, row)) for row in rows], name)


def all_quoted(name):
    lines = Path(name).read_text().splitlines()
    Path(name).write_text("\n".join('"' + line.replace(",", '","') + '"' for line in lines))
    return name


def records(values, key="labels"):
    Path("list.jsonl").write_text("\n".join(json.dumps({"path": f"{n}.png", key: v}) for n, v in enumerate(values)))
    return "list.jsonl"


def coco():
    document = {
        "images": [{"id": n, "file_name": f"{n}.png"} for n in range(len(TAGS))],
        "categories": [{"id": 7 + n, "name": name} for n, name in enumerate(NAMES)],
        "annotations": [
            {"image_id": n, "category_id": 7 + NAMES.index(tag)} for n, tags in enumerate(TAGS) for tag in tags
        ],
    }
    Path("coco.json").write_text(json.dumps(document))
    return "coco.json"


def shards(labels, field="json"):
    """Two samples in each shard, so that no shard has every tag."""
    for shard in (0, 1):
        members = []
        for n in (2 * shard, 2 * shard + 1):
            text = json.dumps(labels[n]) if field == "json" else labels[n]
            members += [(f"{n}.png", numbered(n)), (f"{n}.{field}", text.encode())]
        write_tar(Path(f"shards/s-{shard}.tar"), members)
    return "shards"


def class_list(names=NAMES):
    Path("classes.txt").write_text("\n".join(names))
    return "classes.txt"


def tensors(rows):
    return TensorDataset(torch.zeros(len(rows), 3, 8, 8, dtype=torch.uint8), torch.tensor(rows))


def pairs(labels):
    return [(np.zeros((8, 8, 3), np.uint8), label) for label in labels]


def opened(data, split=None, **settings):
    """(the task, the labels), once it is checked that reading each sample gives the same labels."""
    if isinstance(data, str):
        dataset = open_dataset(dtrain.Config(data=data, **settings), World())
    else:
        dataset = open_dataset(dtrain.Config(**settings), World(), data)
    source = dataset.splits[split or "all"]
    np.testing.assert_array_equal([source.read(index)[1] for index in range(len(source))], source.labels)
    return dataset.task, source.labels.tolist()


NAMED = {
    "spaces": lambda: (table("tags", map(" ".join, TAGS)), {}),
    "bars": lambda: (table("Finding Labels", map("|".join, TAGS)), {}),
    "commas": lambda: (table("label", [f'"{", ".join(tags)}"' for tags in TAGS]), {}),
    "own separator": lambda: (table("label", map("+".join, TAGS)), {"label_separator": "+"}),
    "pandas lists": lambda: (table("label", [f'"{tags}"' for tags in TAGS]), {}),
    "numpy arrays": lambda: (table("label", [np.array(tags) for tags in TAGS]), {}),
    "json lists": lambda: (records(TAGS), {}),
    "json lists by any key": lambda: (records(TAGS, "seen"), {"label_field": "seen"}),
    "json numbers": lambda: (records([[0, 1], [], [2], [0, 2]]), {"classes": class_list()}),
    "json vectors": lambda: (records(ROWS), {"classes": class_list()}),
    "numbered classes": lambda: (
        table("label", ["1 2", "", "10", "1 10"]),
        {"classes": class_list(["1 haze", "2 road", "10 water"])},
    ),
    "all quoted": lambda: (all_quoted(table("tags", map(" ".join, TAGS))), {}),
    "coco": lambda: (coco(), {}),
    "columns": lambda: (columns(ROWS), {}),
    "named columns": lambda: (columns([[1, *row] for row in ROWS], "male,haze,road,water"), {"label_field": NAMES}),
    "true and false": lambda: (columns(np.array(ROWS, bool)), {}),
    "blanks": lambda: (columns([["1.0" if v else "" for v in row] for row in ROWS]), {"blank_labels": "negative"}),
    "shard lists": lambda: (shards([{"label": tags} for tags in TAGS]), {"classes": class_list()}),
    "shard text": lambda: (shards([" ".join(tags) for tags in TAGS], "cls"), {"classes": class_list()}),
    "shard vectors": lambda: (shards(ROWS), {"classes": class_list()}),
    "shard keys": lambda: (shards([dict(zip(NAMES, row, strict=True)) for row in ROWS]), {"label_field": NAMES}),
    "tensors": lambda: (tensors(ROWS), {"classes": class_list()}),
    "items": lambda: (pairs(np.array(ROWS, bool)), {"classes": class_list()}),
}


@pytest.mark.parametrize("way", NAMED)
def test_every_way_to_write_tags_gives_the_same_labels(way):
    data, settings = NAMED[way]()
    task, labels = opened(data, **MULTI, **settings)
    assert task.class_names == NAMES
    assert labels == ROWS


def test_a_tag_may_hold_spaces():
    expected = ["No Finding", "sea lion"]
    assert opened(table("label", ["No Finding", "sea lion|No Finding"]), **MULTI)[0].class_names == expected
    assert opened(records([["No Finding"], ["sea lion"]]), **MULTI)[0].class_names == expected


def test_class_numbers_are_sorted_as_text_unless_the_head_is_counted():
    assert opened(table("label", ["2 10", "0"]), **MULTI)[0].class_names == ["0", "10", "2"]
    assert opened(table("label", ["2 3", "0"]), **MULTI, num_classes=4)[1] == [[0, 0, 1, 1], [1, 0, 0, 0]]
    assert opened(shards([[0, 1], [], [2], [0, 2]]), **MULTI, num_classes=3)[1] == ROWS


def test_minus_one_is_unknown_and_a_blank_is_what_the_flag_says():
    data = columns([["1.0", "-1.0", ""], ["", "0.0", "1.0"]])
    assert opened(data, **MULTI, blank_labels="unknown", minus_one="unknown")[1] == [[1, -1, -1], [-1, 0, 1]]
    assert opened(data, **MULTI, blank_labels="negative", minus_one="unknown")[1] == [[1, -1, 0], [0, 0, 1]]
    assert opened(table("mass", [1, -1, 0]), **MULTI)[1] == [[1], [-1], [0]]


@pytest.mark.parametrize("write", [columns, tensors])
def test_a_class_without_negatives_is_refused_until_a_flag_says_what_minus_one_is(write):
    signs = (2 * np.array(ROWS) - 1).tolist()
    with pytest.raises(UserError, match=r"no image is a negative of.*--minus-one negative"):
        opened(write(signs), **MULTI)
    assert opened(write(signs), minus_one="negative", **MULTI)[1] == ROWS
    assert opened(write(signs), minus_one="unknown", **MULTI)[1] == signs


def test_a_validation_set_is_matched_by_name(logged):
    val = table("tags", ["water", "road"], "val.csv")
    assert opened(columns(ROWS), "val", val_data=val, **MULTI)[1] == [[0, 0, 1], [0, 1, 0]]
    val = columns([[1, 0], [0, 1]], "water,haze", "val.csv")
    assert opened(columns(ROWS), "val", val_data=val, **MULTI)[1] == [[0, -1, 1], [1, -1, 0]]
    assert "no column for 'road'" in logged()


ONE_HOT = np.eye(3, dtype=int)[[2, 0, 1, 0]].tolist()
TARGETS = [[0.5, 1.0], [2.0, -1.0], [0.0, 0.0], [1e-3, 7.0]]


@pytest.mark.parametrize("write", [columns, shards, tensors, pairs])
def test_one_hot_labels_are_one_class_only_when_the_task_says_so(write):
    assert opened(write(ONE_HOT), task="classification")[1] == [2, 0, 1, 0]
    assert opened(write(ONE_HOT), **MULTI)[1] == ONE_HOT
    for settings in ({}, {"classes": class_list()}):
        with pytest.raises(UserError, match=r"--task.* classification"):
            opened(write(ONE_HOT), **settings)
    with pytest.raises(UserError, match="--task multi-label"):
        opened(write(ROWS), task="classification")


def test_several_floats_are_a_regression():
    for data, settings in [
        (columns(TARGETS, "x,z"), {"label_field": ["x", "z"]}),
        (records(TARGETS), {"task": "regression"}),
        (shards(TARGETS), {}),
        (pairs(TARGETS), {}),
    ]:
        task, labels = opened(data, **settings)
        assert (task.name, task.num_outputs) == ("regression", 2)
        assert labels == TARGETS


@pytest.mark.parametrize(
    ("write", "settings", "message"),
    [
        (lambda: columns([[1, 0, 0], [1, "", 0]]), MULTI, "line 3: column 'road' is blank.*--blank-labels"),
        (lambda: columns([[1, 0, 2]]), MULTI | {"label_field": NAMES}, "line 2: column 'water' holds '2'"),
        (lambda: columns([[1, 0, 57]], "haze,road,age"), MULTI, "--label-field"),
        (lambda: columns(ROWS), {"label_field": NAMES}, "--task multi-label"),
        (lambda: columns([[0.5, ""], [1, 2]], "a,b"), {"label_field": ["a", "b"], "blank_labels": "unknown"}, "blank"),
        (lambda: table("label", ["a|b", "a;c"]), MULTI, "--label-separator"),
        (lambda: table("label", ["a+b", "a"]), {"label_separator": "+"}, "--task multi-label too"),
        (lambda: table("label", ["haze", "Haze road"]), MULTI, "differ only by case"),
        (lambda: table("label", ["haze", "nan"]), MULTI, "missing value"),
        (lambda: table("label", ["", ""]), MULTI, "'label' is empty or -1 in every row"),
        (lambda: table("label", ["haze", "road"]), MULTI | {"num_classes": 5}, "--num-classes"),
        (lambda: records([[1, 0, 0], [1, 0]]), MULTI, "line 2: .* as long as the others"),
        (lambda: table("tags", ["rood"], "v.csv") and columns(ROWS), MULTI | {"val_data": "v.csv"}, "mean.*road"),
        (lambda: shards(TAGS), MULTI, "--classes FILE"),
        (lambda: shards(TAGS), {}, "--task multi-label"),
        (lambda: shards([[1, 0, 0]] * 2 + [[1, 0, 0, 1]] * 2), MULTI, "3 value.* and 4"),
        (lambda: pairs([[0, 1], [2]]), MULTI, "All must be alike"),
        (lambda: tensors([[0, 0.5]]), MULTI, "has the value 0.5"),
        (lambda: pairs([0, 1]), MULTI, "a single label"),
    ],
)
def test_labels_that_cannot_be_meant_are_refused(write, settings, message):
    with pytest.raises(UserError, match=message):
        opened(write(), **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "flags", "task"),
    [
        ([[1, -1, 0], *ROWS[1:]], "--task multi-label --label-field haze road water", "multi-label"),
        (ROWS, "--task multi-label --label-field haze", "multi-label"),
        (ROWS, "--task regression --label-field haze road", "regression"),
        (ONE_HOT, "--task classification", "classification"),
    ],
)
def test_a_pack_keeps_its_labels_and_needs_no_flags(rows, flags, task):
    main.run(["pack", "--workers", "1", *flags.split(), columns(rows), "packed"])
    width = len(flags.split()[3:]) or 3
    expected = [2, 0, 1, 0] if task == "classification" else [row[:width] for row in rows]
    for _ in ("from the table", "from a scan"):
        found, labels = opened("packed")
        assert (found.name, found.class_names) == (task, NAMES[:width])
        assert sorted(labels) == sorted(expected)
        Path("packed/all.index.npy").unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("words", "fields", "run"),
    [
        ("--label-field a RUN", ["a"], "RUN"),
        ("--label-field a b RUN --seed 1", ["a", "b"], "RUN"),
        ("RUN --label-field a b", ["a", "b"], "RUN"),
        ("--label-field a", ["a"], None),
    ],
)
def test_a_run_may_follow_the_label_fields(words, fields, run):
    parser = Parser("eval", "", show_all=True)
    parser.add_positional("RUN", "", required=False)
    parser.add_settings([DataConfig])
    read = parser.read(words.split())
    assert (read["label_field"], read["run"]) == (fields, run)


def test_a_comma_is_part_of_a_label_fields_name():
    assert dtrain.Config(label_field=["a,b"]).label_field == ("a,b",)


@given(st.lists(st.sets(st.text("abcé", min_size=1, max_size=3), max_size=4), min_size=1), st.sampled_from(" |;,"))
def test_tags_come_back_as_they_were_written(tag_sets, separator):
    tags_of_cell = {separator.join(sorted(tags, reverse=True)): tags for tags in tag_sets}
    rows, names, *_ = read_cells(dict.fromkeys(tags_of_cell, "here"), LabelReading("tags"))
    assert [{names[column] for column in np.flatnonzero(row)} for row in rows] == list(tags_of_cell.values())


@given(st.lists(st.text("[]'\", |1-0.e9a\\\0(", max_size=12), min_size=1), st.sampled_from(["tags", "numbers"]))
def test_any_cells_are_read_or_refused(cells, form):
    places = dict.fromkeys(cells, "here")
    try:
        rows = read_cells(places, LabelReading(form)).rows
    except UserError as error:
        assert "here" in str(error)
    else:
        assert len(rows) == len(places)
