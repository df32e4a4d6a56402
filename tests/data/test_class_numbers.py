"""One rule turns a label into a class, whatever the source."""

import itertools
import json
import random
import struct
from pathlib import Path

import numpy as np
import pytest
from support.images import numbered, write_folder, write_tar
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from dtrain import Config
from dtrain.commands.pack import PackConfig, pack
from dtrain.data.index.class_list import read_class_list
from dtrain.data.transforms.decode import decode
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runs.dataset import open_dataset, open_for_training

WORDS = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen", "ibis", "jay", "kiwi", "lark"]
NAMINGS = {
    "words": WORDS,
    "from 0": [str(number) for number in range(12)],
    "from 1": [str(number) for number in range(1, 13)],
    "gaps": [str(number) for number in (2, 3, 5, 7, 10, 11, 20, 21, 30, 100, 101, 250)],
}
USER_CODE = """
import json
from pathlib import Path

class Pairs(list):
    pass

def _load():
    return json.loads(Path(__file__).with_name("rows.json").read_text())

def bare():
    return [(row["path"], row["number"]) for row in _load()]

def named():
    classes = list(dict.fromkeys(row["name"] for row in sorted(_load(), key=lambda row: row["number"])))
    pairs = Pairs((row["path"], classes.index(row["name"])) for row in _load())
    pairs.classes = classes
    return pairs
"""


def write_beton(path, samples):
    """An FFCV file of (image number, label) pairs, each image one raw pixel that spells its number."""
    fields = struct.pack("<B16s1024x", 2, b"image") + struct.pack("<B16s1024x", 1, b"label")
    start = 24 + len(fields) + 24 * len(samples)
    records, pixels, allocations = b"", b"", b""
    for row, (number, label) in enumerate(samples):
        records += struct.pack("<BHHQ3xq", 1, 1, 1, start + 3 * row, label)
        pixels += bytes([number, 0, 7])
        allocations += struct.pack("<3Q", row, start + 3 * row, 3)
    header = struct.pack("<HHIQQ", 2, 2, 4096, len(samples), start + len(pixels))
    path.write_bytes(header + fields + records + pixels + allocations)


def write_every_form(root, name_of_image):
    """One labelled set in every source form. Where a form holds only numbers, a word is its place in WORDS."""
    rows = []
    for image, name in name_of_image.items():
        path = root / "folder" / name / f"{image}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(numbered(image))
        number = WORDS.index(name) if name in WORDS else int(name)
        rows.append({"path": str(path), "image": image, "name": name, "number": number})
    (root / "names.csv").write_text("path,label\n" + "".join(f"{row['path']},{row['name']}\n" for row in rows))
    (root / "numbers.json").write_text(json.dumps({row["path"]: row["number"] for row in rows}))
    for field in ("name", "number"):
        members = [(f"{row['image']}.png", numbered(row["image"])) for row in rows]
        members += [(f"{row['image']}.cls", str(row[field]).encode()) for row in rows]
        write_tar(root / f"{field}s.tar", members)
    write_beton(root / "set.beton", [(row["image"], row["number"]) for row in rows])
    (root / "rows.json").write_text(json.dumps(rows))
    (root / f"{root.name}.py").write_text(USER_CODE)
    pack(Config(data=str(root / "folder")), PackConfig(workers=1), str(root / "packed"))
    files = ["folder", "names.csv", "numbers.json", "names.tar", "numbers.tar", "set.beton", "packed"]
    return [str(root / file) for file in (*files, f"{root.name}.py:bare", f"{root.name}.py:named")]


def class_of_each_image(dataset, split):
    source = dataset.splits[split]
    found = {}
    for index in range(len(source)):
        (image,), label = source.read(index)
        assert label == source.labels[index]
        found[int(np.asarray(decode(image, 3))[0, 0, 0])] = dataset.task.class_names[int(label)]
    return found


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.parametrize("naming", NAMINGS)
def test_every_source_form_gives_each_image_the_same_class(tmp_path, naming):
    names, rng = NAMINGS[naming], random.Random(naming)
    train_truth = dict(enumerate(rng.sample(names, len(names))))
    val_truth = dict(enumerate(rng.sample(names, 8), start=100))  # some classes are absent
    train_forms = write_every_form(tmp_path / "first", train_truth)
    val_forms = write_every_form(tmp_path / "second", val_truth)
    Path("classes.txt").write_text("\n".join(names))

    # What a form gives the rule is names or bare numbers, so each is paired with one form of either kind.
    pairs = [*itertools.product(train_forms, val_forms[1:3]), *itertools.product(train_forms[1:3], val_forms)]
    for (train, val), classes in itertools.product(dict.fromkeys(pairs), [None, "classes.txt"]):
        try:
            dataset = open_dataset(Config(data=train, val_data=val, classes=classes), World())
        except UserError:
            # Nothing says which number a word has; or numbers without files' names may be places in the order of text.
            may_be_places = naming.startswith("from") and not val.endswith(
                ("folder", ".csv", ".json", "packed", "named")
            )
            may_be_places |= naming.startswith("from") and train.endswith("named")
            assert classes is None and (naming == "words" or may_be_places), (train, val)
            continue
        expected_train, expected_val = train_truth, val_truth
        if naming == "words" and dataset.class_list is None:
            expected_train = {image: str(WORDS.index(name)) for image, name in train_truth.items()}
            expected_val = {image: str(WORDS.index(name)) for image, name in val_truth.items()}
        assert class_of_each_image(dataset, "train") == expected_train, (train, val, classes)
        assert class_of_each_image(dataset, "val") == expected_val, (train, val, classes)

        head = dataset.task.class_names
        under_head = open_dataset(Config(data=val, classes=classes, num_classes=len(head)), World(), head_classes=head)
        assert class_of_each_image(under_head, "all") == expected_val, (train, val, classes)


def manifest(labels, name="m.csv"):
    for row in range(len(labels)):
        Path(f"{row}.png").touch()
    Path(name).write_text("path,label\n" + "".join(f"{row}.png,{label}\n" for row, label in enumerate(labels)))
    return name


def names_read(split="all", head=None, **settings):
    dataset = open_dataset(Config(**settings), World(), head_classes=head)
    return [dataset.task.class_names[label] for label in dataset.splits[split].labels]


@pytest.mark.parametrize(
    "text",
    [
        "1 cat\n2 sea lion\n3 dog\n",
        "3,dog\n1,cat\n2,sea lion\n",
        "id;name\n1;cat\n2;sea lion\n3;dog\n",
        "1. cat\n2. sea lion\n3. dog\n",
        'names:\n  1: cat\n  2: "sea lion"\n  3: dog\n',
        "cat\t1\nsea lion\t2\ndog\t3\n",
        "1.0,cat\n2.0,sea lion\n3.0,dog\n",
        "cat 1\nsea lion 2\ndog 3\n",
        '{"1": "cat", "3": "dog", "2": "sea lion"}',
        '{\n "dog": 3,\n "cat": 1,\n "sea lion": 2\n}',
        '{"1": ["cat", "a"], "2": ["sea lion", "b"], "3": ["dog", "b"]}',
        '{"model_type": "vit", "id2label": {"1": "cat", "2": "sea lion", "3": "dog"}}',
    ],
)
def test_a_numbered_class_list_names_each_label_by_its_number(text):
    Path("c.txt").write_text(text)
    assert names_read(data=manifest([3, 1, 2]), classes="c.txt") == ["dog", "cat", "sea lion"]
    assert read_class_list("c.txt").names == ["cat", "sea lion", "dog"]


@pytest.mark.parametrize(
    "names", [["grade 0", "grade 1"], ["Boeing 737", "Airbus 320"], ["001.ak47", "002.flag"], ["[", "]"], ["{", "a"]]
)
def test_names_with_digits_or_brackets_are_plain_names(names):
    Path("c.txt").write_text("\n".join(names))
    assert names_read(data=manifest([0, 1]), classes="c.txt") == names


def test_a_json_list_is_counted_from_0():
    Path("c.json").write_text('["1 euro", "2 cents"]')
    assert names_read(data=manifest([1, 0]), classes="c.json") == ["2 cents", "1 euro"]


@pytest.mark.parametrize(("name", "text"), [("c.json", '// pets\n["cat", "dog"]'), ("c.txt", "```text\ncat\ndog\n```")])
def test_a_comment_or_a_code_fence_is_no_class(name, text):
    Path(name).write_text(text)
    with pytest.raises(UserError, match=r"not valid JSON|may be a title"):
        names_read(data=manifest([0, 1]), classes=name)


def test_lines_that_are_the_folders_names_stay_whole():
    write_folder(Path("d"), 1, classes=["1 euro", "2 cents"], size=(8, 8))
    Path("c.txt").write_text("1 euro\n2 cents\n")
    assert names_read(data="d", classes="c.txt") == ["1 euro", "2 cents"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"n01": "tench"}', "layout"),
        ("{0: 'cat'}", "not valid JSON"),
        ('{"cat": 0, "dog": 0}', "number 0 to several"),
        ("0,cat\n1,dog\nTotal\n", "lack a number or a name: 'Total'"),
        ("id,name,remarks\n0,cat,checked\n1,dog,\n", "Keep only the number and the name"),
        ("0,cat\n1,cat\n", "more than once"),
    ],
)
def test_an_unclear_class_list_is_refused(text, message):
    Path("c.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        read_class_list("c.txt")


@pytest.mark.parametrize("num_classes", [None, 3])
def test_labels_from_1_are_refused_under_a_plain_list_and_the_cure_names_them_rightly(num_classes):
    Path("c.txt").write_text("cat\ndog\n")
    with pytest.raises(UserError, match=r"run from 1 to 2.*`1 cat`"):
        names_read(data=manifest([1, 2]), classes="c.txt", num_classes=num_classes)
    Path("c.txt").write_text("1 cat\n2 dog\n")
    assert names_read(data="m.csv", classes="c.txt") == ["cat", "dog"]
    assert names_read(data="m.csv", classes="c.txt", head=["dog", "eel", "cat"]) == ["cat", "dog"]


def test_labels_that_are_places_among_numbered_folders_are_refused_and_the_cure_names_them_rightly():
    folders = sorted(NAMINGS["from 1"])
    write_folder(Path("d"), 1, classes=folders, size=(8, 8))
    with pytest.raises(UserError, match=r"name no class.*`0,NAME`"):
        names_read("val", data="d", val_data=manifest(range(12)))
    Path("c.txt").write_text("".join(f"{place},{name}\n" for place, name in enumerate(folders)))
    assert names_read("val", data="d", val_data="m.csv", classes="c.txt") == folders


def test_a_subset_of_an_image_folder_keeps_that_folders_numbering():
    folder = ImageFolder(write_folder(Path("d"), 1, classes=NAMINGS["from 0"], size=(8, 8)))
    dataset = open_dataset(Config(), World(), {"train": folder, "val": Subset(folder, [2, 4])})
    assert [dataset.class_list[label] for label in dataset.splits["val"].labels] == ["10", "2"]


def test_a_shard_may_hold_both_words_and_numbers_as_names():
    labels = ["other", "1", "2"]
    images = [(f"{row}.png", numbered(row)) for row in range(3)]
    write_tar(Path("s.tar"), images + [(f"{row}.cls", label.encode()) for row, label in enumerate(labels)])
    Path("c.txt").write_text("1\n2\nother\n")
    assert names_read(data="s.tar", classes="c.txt") == labels


@pytest.mark.parametrize(
    "names",
    [
        ["haze", "road", "haze road", "clear"],
        ["Mass", "Nodule", "Mass|Nodule"],
        ["cat dog", "bird cat", "bird dog"],
        ["cat", "dog", "cat;bird", "dog;fish"],
        ["cat", "dog", '"cat,bird"', '"dog, fish"'],
        ["cat", "dog", "cat+dog"],
        ["['cat']", "['dog']"],
        ["clear primary", "clear primary road", "haze primary", "haze road", "cloudy"],
    ],
)
def test_labels_that_may_be_several_tags_are_refused_until_the_task_says(names):
    with pytest.raises(UserError, match="--task multi-label for tags, or --task classification"):
        names_read(data=manifest(names))
    assert names_read(data="m.csv", task="classification") == [name.strip('"') for name in names]


@pytest.mark.parametrize(
    "names",
    [
        ["sea lion", "lion"],
        ["hot dog", "not hot dog"],
        ["grade 1", "grade 2"],
        ["fresh apple", "fresh pear", "rotten apple", "rotten pear"],
        ['"Pepper, bell spot"', '"Pepper, bell healthy"', "Tomato healthy"],
        ["T-shirt/top", "Shirt", "Coat"],
        ["Pear", "Pear Red", "Grape Red", "Grape White", "Onion Red", "Onion White", "Lime", "Kiwi"],
    ],
)
def test_names_of_several_words_are_classes(names):
    assert names_read(data=manifest(names)) == [name.strip('"') for name in names]


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["a", "a"], "has one class"), (["train", "val"], "like splits"), (["seg_train", "seg_test"], "like splits")],
)
def test_classes_that_cannot_be_meant_stop_only_a_new_training_run(labels, message):
    with pytest.raises(UserError, match=message):
        open_for_training(Config(data=manifest(labels), num_classes=2), World())
    assert open_for_training(Config(data="m.csv"), World(), may_be_stored=True).class_list == sorted(set(labels))
    Path("c.txt").write_text("\n".join(set(labels)))
    open_for_training(Config(data="m.csv", classes="c.txt"), World())


def test_labels_that_may_count_from_1_are_refused_and_either_cure_names_them_rightly():
    Path("c.txt").write_text("cat\ndog\neel\n")
    with pytest.raises(UserError, match=r"may count from 1.*`1 cat`.*`0 cat`"):
        names_read(data=manifest([1, 2]), classes="c.txt")
    with pytest.raises(UserError, match="may count from 1"):
        names_read(data=manifest(["1 2", 2], "tags.csv"), classes="c.txt", task="multi-label")
    for first, expected in ((1, ["cat", "dog"]), (0, ["dog", "eel"])):
        Path("c.txt").write_text(f"{first} cat\n{first + 1} dog\n{first + 2} eel\n")
        assert names_read(data="m.csv", classes="c.txt") == expected


def test_numbers_beside_numbered_folders_are_names_unless_they_may_be_an_image_folders_places():
    folder = ImageFolder(write_folder(Path("d"), 1, classes=NAMINGS["from 0"], size=(8, 8)))
    assert names_read("val", data="d", val_data=manifest([2, 10])) == ["2", "10"]
    Path("places.csv").write_text("".join(f"{path},{place}\n" for path, place in folder.samples))
    write_beton(Path("set.beton"), [(0, 2), (1, 10)])
    for places in ("places.csv", "set.beton"):
        with pytest.raises(UserError, match=r"the label 2 may be the class named '2'; or a place.*'10'"):
            names_read("val", data="d", val_data=places)


def test_whole_number_targets_are_not_stratified():
    settings = {"data": manifest([*range(38), 0, 1]), "task": "regression", "val_fraction": 0.25}
    assert len(open_dataset(Config(**settings), World()).splits["val"]) == 10


@pytest.mark.parametrize("seed", range(4))
def test_class_labels_held_as_floats_are_stratified(seed):
    pairs = [(numbered(0), float(row % 10)) for row in range(40)]
    dataset = open_dataset(Config(num_classes=10, val_fraction=0.25, seed=seed), World(), pairs)
    assert sorted(dataset.splits["val"].labels) == list(range(10))
