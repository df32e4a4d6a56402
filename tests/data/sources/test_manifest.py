import json
from pathlib import Path

import pytest

from dtrain import Config
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runs.dataset import open_dataset

ROWS = [("i/a 1.jpg", "cat"), ("i/b.png", "dog"), ("i/\u00e9.jpg", "cat")]
CLEAN = "path,label\n" + "".join(f"{path},{label}\n" for path, label in ROWS)
RECORDS = [{"file_name": path, "class": label, "boxes": [[1, 2]]} for path, label in ROWS]


@pytest.fixture(autouse=True)
def images(own_folder):
    Path("i").mkdir()
    for path, _ in ROWS:
        Path(path).touch()


def read(text, name="m.csv", encoding="utf-8", **settings):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode(encoding))
    dataset = open_dataset(Config(data=name, **settings), World())
    label = dataset.class_list.__getitem__ if dataset.class_list else lambda number: number
    found = {split: [(s.key(n), label(s.labels[n])) for n in range(len(s))] for split, s in dataset.splits.items()}
    return found.get("all", found)


SAME = {
    "clean": CLEAN,
    "no header": CLEAN.partition("\n")[2],
    "semicolons": CLEAN.replace(",", ";"),
    "excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "spaces": CLEAN.partition("\n")[2].replace(",", "  "),
    "spaces, header": CLEAN.replace(",", " "),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n,\n\n"),
    "titles": "My pets, 2026\nExported today,\n\n" + CLEAN,
    "title, no header": "My pets\n" + CLEAN.partition("\n")[2],
    "upper case": CLEAN.replace("path,label", "PATH,Label").replace("i/b.png", "I/B.PNG"),
    "stray spaces": CLEAN.replace(",", " , ").replace("\n", "\u00a0\n"),
    "backslashes": CLEAN.replace("i/", ".\\i\\"),
    "decomposed": CLEAN.replace("\u00e9", "e\u0301"),
    "quoted": "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN.splitlines()),
    "pandas index": ",path,label\n" + "".join(f"{n},{path},{label}\n" for n, (path, label) in enumerate(ROWS)),
    "label first": "breed,photo\n" + "".join(f"{label},{path}\n" for path, label in ROWS),
    "ids": CLEAN.replace("path", "id").replace(".jpg", "").replace(".png", ""),
    "json lines": "\n\n".join(map(json.dumps, RECORDS)),
    "json list": json.dumps(RECORDS, indent=2),
    "json pairs": json.dumps(ROWS),
    "json by path": json.dumps(dict(ROWS)),
    "json objects by path": json.dumps({path: {"Label": label} for path, label in ROWS}),
    "json wrapped": json.dumps({"version": 2, "data": RECORDS}),
}


@pytest.mark.parametrize("form", SAME)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_ordinary_form_gives_the_clean_files_dataset(form, encoding):
    assert read(SAME[form], "m.json" if "json" in form else "m.txt", encoding) == ROWS


def test_labels_may_be_numbers_or_floats():
    assert [label for _, label in read("i/b.png 10\ni/a 1.jpg 2\n")] == [10, 2]
    assert [label for _, label in read("path,age\ni/b.png,1.5\ni/a 1.jpg,2e1\n")] == [1.5, 20]
    Path("c.txt").write_text("cat\ndog\n")
    assert [label for _, label in read("i/b.png,1\ni/a 1.jpg,0\n", classes="c.txt")] == ["dog", "cat"]


def test_splits_roots_and_named_columns():
    text = (
        "part,mask,photo,kind,note\nTrain,b.png,a 1.jpg,cat,x\ntrain,b.png,b.png,dog,y\nvalid,b.png,\u00e9.jpg,dog,z\n"
    )
    found = read(text, "lists/m.csv", data_root="i", image_field="photo", label_field="Kind")
    assert found == {"train": [("a 1.jpg", "cat"), ("b.png", "dog")], "val": [("\u00e9.jpg", "dog")]}
    assert read(json.dumps({"train": ROWS[:2], "test": ROWS[2:]}), "m.json") == {"train": ROWS[:2], "test": ROWS[2:]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("dog", "Cat"), r"'cat' \(line 2\) and 'Cat' \(line 3\) differ only by case"),
        (CLEAN.replace("dog", "c at"), "differ only by case or spacing"),
        (CLEAN.replace("dog", ""), "line 3: column 'label' is empty"),
        (CLEAN.replace("dog", "#N/A"), "line 3.*missing value"),
        (CLEAN.replace("dog", "dog, big"), "line 3: 3 cells"),
        (CLEAN.replace("dog", '"dog'), "line 3: a quote"),
        (CLEAN.replace("b.png", "c.png"), "line 3: there is no file 'i/c.png'"),
        (CLEAN + "i/b.png,dog\n", "line 5.*second time"),
        (CLEAN + "Total,3\n", "line 5: there is no file 'Total'"),
        ("path;age\ni/b.png;1,5\ni/a 1.jpg;2,25\n", "line 2.*'1,5'.*plain number"),
        ("path,label\ni/b.png,1\ni/a 1.jpg,two\n", "line 3.*'two'"),
        ("path,a,b\ni/b.png,1,2\n", "--label-field"),
        ("path,label,split\ni/b.png,a,train\ni/a 1.jpg,a,holdout\n", "line 3: the split 'holdout'"),
        ('{"i/b.png": 1, "i/b.png": 2}', "twice"),
        ('[{"path": "i/b.png", "label": 1},]', "not valid JSON.*line 1"),
        ("[" * 100_000, "nests too deeply"),
        ("a" * 2_000_000, "the limit"),
        ("", "lists no images"),
    ],
    ids=range(18),
)
def test_what_is_unclear_is_refused_with_its_line(text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_a_legacy_code_page_is_not_guessed():
    with pytest.raises(UserError, match=r"line 4.*Save it as UTF-8"):
        read(CLEAN, encoding="cp1252")
