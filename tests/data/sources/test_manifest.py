import json
import random
from pathlib import Path

import pytest

from dtrain import Config
from dtrain.data.index.manifest import open_manifest
from dtrain.errors import UserError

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
    found = {}
    for split, table in open_manifest(Path(name), Config(**settings)).items():
        labels = [table.classes[label] if table.classes else label for label in table.labels.tolist()]
        found[split] = list(zip(table.keys[0], labels, strict=True))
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
def test_every_ordinary_form_gives_the_clean_files_dataset(form):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert read(SAME[form], "m.json" if "json" in form else "m.txt", encoding) == ROWS


def test_labels_may_be_numbers_or_floats():
    assert [label for _, label in read("i/b.png 10\ni/a 1.jpg 2\n")] == [10, 2]
    assert [label for _, label in read("path,target\ni/b.png,1.5\ni/a 1.jpg,2e1\n")] == [1.5, 20]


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
        (CLEAN.replace("dog", "Cat"), r"'cat' \(m.csv, line 2\) and 'Cat' \(m.csv, line 3\) differ only by case"),
        (CLEAN.replace("dog", "c at"), "differ only by case or spacing"),
        (CLEAN.replace("dog", "cat."), "stray marks"),
        (CLEAN.replace("dog", "\x1b[32mcat"), "line 3.*control character"),
        (CLEAN.replace("dog", ""), "line 3: column 'label' is empty.* marks one tag with 1 and 0"),
        ('[{"path": "i/b.png", "label": ["a", "b"]}]', "entry 1: .*--task multi-label"),
        ('[{"path": "i/b.png", "label": {"a": 1}}]', "entry 1: the label is no flat list"),
        (CLEAN.replace("dog", "#N/A"), "line 3.*missing value"),
        (CLEAN.replace("dog", "dog, big"), "line 3: 3 cells"),
        (CLEAN.replace("dog", '"dog'), "line 3: a quote"),
        (CLEAN.replace("b.png", "c.png"), "line 3: there is no file 'i/c.png'"),
        (CLEAN + "i/b.png,dog\n", "line 5.*second time"),
        (CLEAN + "Total,3\n", "line 5: there is no file 'Total'"),
        ("path;target\ni/b.png;1,5\ni/a 1.jpg;2,25\n", "line 2.*'1,5'.*plain number"),
        ("path,label\ni/b.png,1\ni/a 1.jpg,two\n", "line 3.*'two'"),
        ("path,a,b\ni/b.png,1,2\n", "--label-field"),
        ("path,label,split\ni/b.png,a,train\ni/a 1.jpg,a,holdout\n", "line 3: the split 'holdout'"),
        ('{"i/b.png": 1, "i/b.png": 2}', "twice"),
        ('[{"path": "i/b.png", "label": 1},]', "not valid JSON.*line 1"),
        ("[" * 100_000, "not valid JSON.*recursion"),
        ("a" * 2_000_000, "the limit"),
        ("", "lists no images"),
    ],
    ids=range(22),
)
def test_what_is_unclear_is_refused_with_its_line(text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_a_legacy_code_page_is_not_guessed():
    with pytest.raises(UserError, match=r"line 4.*Save it as UTF-8"):
        read(CLEAN, encoding="cp1252")


@pytest.mark.parametrize(("start", "newline"), [("", "\r"), ("\xef\xbb\xbf", "\n"), ("", "\r\n")])
def test_the_line_that_is_not_utf_8_is_the_one_named(start, newline):
    with pytest.raises(UserError, match="line 3: this is not UTF-8"):
        read(start + newline.join(["path,label", "i/b.png,a", "\xe9.jpg,b"]), encoding="latin-1")


def with_columns(**columns):
    """The clean file, with more columns."""
    rows = zip(*([title, *cells] for title, cells in columns.items()), strict=True)
    return "".join(f"{line},{','.join(map(str, row))}\n" for line, row in zip(CLEAN.splitlines(), rows, strict=True))


@pytest.mark.parametrize(
    ("title", "cells", "settings"),
    [
        ("is_valid", [False, False, True], {}),
        ("is_training_image", [1, 1, 0], {}),
        ("Valid", ["no", "no", "yes"], {"split_field": "valid"}),
        ("train", ["TRUE", "TRUE", "FALSE"], {"split_field": "3"}),
    ],
)
def test_a_true_or_false_column_gives_the_split(title, cells, settings, logged):
    assert read(with_columns(**{title: cells}), **settings) == {"train": ROWS[:2], "val": ROWS[2:]}
    assert f"the split is in column {title!r}, where true in" in logged()


def test_several_true_or_false_columns_give_three_splits():
    text = with_columns(is_val=[0, 1, 0], is_test=[0, 0, 1])
    Path("c.txt").write_text("cat\ndog\n")
    assert read(text, classes="c.txt") == {"train": ROWS[:1], "val": ROWS[1:2], "test": ROWS[2:]}
    assert read(text, split_field="ignore") == ROWS


def test_a_true_or_false_column_of_unknown_sense_is_refused():
    with pytest.raises(UserError, match="Call a true/false column is_valid or is_train"):
        read(with_columns(flag=[0, 0, 1]), split_field="flag")


def test_a_column_is_the_split_only_if_its_cells_name_splits(logged):
    assert read(with_columns(phase=["solid", "gas", "gas"], seen=["train", "train", "bus"], invalid=[0, 0, 1])) == ROWS
    assert "Left out: 'phase', 'seen', 'invalid'" in logged()
    assert read("i/b.png,train\n") == [("i/b.png", "train")]


@pytest.mark.parametrize(
    "column",
    [
        {"partition": [0, 0, 1]},
        {"valid": [0, 0, 1]},
        {"Data Split": ["A", "A", "B"]},
        {"subset": [0, 1, 2]},
        {"is_valid": ["", "", "x"]},
        {"train_test": [1, 1, 0]},
        {"mode": ["train", "train", "holdout"]},
    ],
)
def test_a_column_that_may_hold_rows_out_is_not_passed_over(column):
    with pytest.raises(UserError, match="--split-field ignore"):
        read(with_columns(**column))
    assert read(with_columns(**column), split_field="ignore") == ROWS


@pytest.mark.parametrize("name", ["m.csv", "m.jsonl"])
@pytest.mark.parametrize(("title", "value"), [("is_valid", "1"), ("split", "val"), ("note", "blurred")])
def test_a_column_that_is_first_filled_far_down_counts(name, title, value, logged):
    rows = [{"path": f"{n}.png", "label": "a"} | ({title: value} if n > 110 else {}) for n in range(128)]
    lines = list(map(json.dumps, rows))
    if name == "m.csv":
        lines = [f"path,label,{title}", *(",".join(row.values()) for row in rows)]
    text = "\n".join(lines)
    if title != "note":
        with pytest.raises(UserError, match=r"line [12]: .* is empty.*--split-field ignore"):
            read(text, name, max_bad_samples=128)
    assert len(read(text, name, max_bad_samples=128, split_field=None if title == "note" else "ignore")) == 128
    assert f"Left out: {title.replace('_', '') if name == 'm.jsonl' else title!r}" in logged()


@pytest.mark.parametrize("title", ["patient", "patient_id", "site", "fold", "weight"])
def test_the_column_that_happens_to_be_left_is_not_the_label(title):
    text = CLEAN.replace("label", title)
    as_json = json.dumps([{"path": path, title: label} for path, label in ROWS])
    with_split = with_columns(split=["train", "train", "val"]).replace("label", title)
    for written in (text, as_json, with_split):
        with pytest.raises(UserError, match=r"has no labels.*--label-field"):
            read(written)
    assert read(text, label_field=title) == read(as_json, label_field=title) == ROWS


def test_a_subjects_title_is_the_label_only_where_it_stands_alone():
    assert read(with_columns(age=[1, 2, 3])) == ROWS
    assert read(with_columns(index=[1, 2, 3]).replace("label", "diagnosis")) == ROWS
    with pytest.raises(UserError, match="--label-field"):
        read(with_columns(site=[1, 2, 3]).replace("label", "breed"))


def test_a_table_that_has_lost_its_label_does_not_train_on_an_age():
    text = "path,age\ni/b.png,30\ni/a 1.jpg,41\n"
    with pytest.raises(UserError, match=r"'age' may be the label or only a note.*--task regression"):
        read(text)
    assert read(text, label_form="numbers") == read(text, label_field="age") == [("i/b.png", 30), ("i/a 1.jpg", 41)]


@pytest.mark.parametrize("brackets", ["Spacing[x,y,z]", "Size(a,y,b)", "Info[id,label,class]"])
def test_a_title_within_brackets_is_not_the_labels(brackets):
    text = with_columns(**dict.fromkeys(brackets.split(","), (1, 2, 3)))
    assert read(text.replace("path,label", "path,Finding Labels")) == ROWS
    with pytest.raises(UserError, match="has no labels"):
        read(text.replace("path,label", "path,note"))


@pytest.mark.parametrize("seed", range(20))
def test_a_table_comes_back_as_it_was_written(seed):
    rng = random.Random(seed)
    columns = {
        "File Name": [f"{n}.jpg" for n in range(150)],
        "Class": rng.choices(["cat", "sea lion", "target", "train"], k=150),
        "split": rng.choices(["train", "val", "test"], k=150),
        "patient": [str(rng.randrange(9)) for _ in range(150)],
    }
    titles, separator = rng.sample(list(columns), 4), rng.choice(",;\t|")
    rows = [titles, *zip(*(columns[title] for title in titles), strict=True)]
    text = rng.choice(["", "Pets\n\n"]) + "".join(separator.join(row) + rng.choice(["\n", "\n\n"]) for row in rows)
    expected = {}
    for path, label, split, _ in zip(*columns.values(), strict=True):
        expected.setdefault(split, []).append((path, label))
    assert read(text, max_bad_samples=150) == expected


def test_two_likely_label_columns_are_refused_unless_they_agree():
    assert read(with_columns(class_id=[0, 1, 0])) == ROWS
    text = with_columns(class_id=[0, 1, 2])
    with pytest.raises(UserError, match=r"'label' and 'class_id'.*--label-field"):
        read(text)
    assert read(text, label_field="label") == ROWS


def test_a_coordinate_is_not_the_label():
    with pytest.raises(UserError, match="--label-field"):
        read(with_columns(x=[1, 2, 3], y=[4, 5, 6]).replace("label", "species"))


def test_a_column_for_each_class_is_refused_without_advice_to_name_only_one():
    with pytest.raises(UserError, match="If each class has a column, name them all"):
        read("path,cat,dog\ni/a 1.jpg,1,0\ni/b.png,0,1\n")


@pytest.mark.parametrize("settings", [{}, {"image_field": "scan_code"}, {"image_field": "1", "label_field": "2"}])
def test_ids_are_found_under_any_title(settings):
    assert read(SAME["ids"].replace("id,label", "scan_code,grade"), **settings) == ROWS


def test_a_named_column_is_found_whatever_the_other_rows_and_columns_look_like():
    assert read(CLEAN.replace("path,label", "path,source\nleft.jpg,kind"), label_field="kind") == ROWS
    assert read(with_columns(Label=[1, 2, 3]), label_field="label") == ROWS


@pytest.mark.parametrize("header", ["path,label\n", "photo,breed\n", ""])
def test_leading_rows_are_read_or_refused(header):
    rows = CLEAN.partition("\n")[2]
    assert read(header + rows.replace("a 1.jpg", "a 1").replace("b.png", "b")) == ROWS
    with pytest.raises(UserError, match="there is no file 'gone'"):
        read(header + "gone,cat\n" + rows)


def test_skipped_titles_and_the_columns_taken_are_named(logged):
    read(SAME["titles"])
    assert "line 1 ('My pets 2026'), line 2 ('Exported today')" in logged()
    assert "the images are in column 'path'; the label is in column 'label'" in logged()


def test_a_leading_slash_starts_from_the_root():
    assert read(CLEAN.replace("i/", "/i/"), "lists/m.csv", data_root=".") == ROWS


COCO = {
    "images": [{"id": number, "file_name": path} for number, (path, _) in enumerate(ROWS)],
    "annotations": [{"image_id": number, "category_id": category} for number, category in enumerate([7, 3, 7])],
    "categories": [{"id": 3, "name": "dog"}, {"id": 7, "name": "cat"}],
}


@pytest.mark.parametrize(
    "document",
    [
        {"cat": ["i/a 1", "i/\u00e9.jpg"], "dog": ["i/b"]},
        {"path": [path for path, _ in ROWS], "label": [label for _, label in ROWS]},
        {"path": dict(enumerate(dict(ROWS))), "label": dict(enumerate(dict(ROWS).values()))},
        [{"path": path, "labels": [label]} for path, label in ROWS],
        COCO,
    ],
)
def test_json_may_be_keyed_by_class_or_by_column_or_laid_out_as_coco(document):
    assert sorted(read(json.dumps(document), "m.json")) == ROWS


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (COCO | {"annotations": [*COCO["annotations"], {"image_id": 0, "category_id": 3}]}, "--task multi-label"),
        (COCO | {"annotations": [{"caption": "a"}]}, "layout that dtrain does not read"),
        ({"old": RECORDS, "new": RECORDS}, r"several lists \(old, new\)"),
    ],
)
def test_other_json_layouts_are_refused_for_what_they_are(document, message):
    with pytest.raises(UserError, match=message):
        read(json.dumps(document), "m.json")


def test_a_list_of_paths_in_json_is_stacked_as_channels():
    Path("m.json").write_text(json.dumps([{"images": ["i/b.png", "i/a 1.jpg"], "label": "cat"}]))
    table = open_manifest(Path("m.json"), Config())["all"]
    assert [list(column) for column in table.keys] == [["i/b.png"], ["i/a 1.jpg"]]
