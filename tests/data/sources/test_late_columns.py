"""A column that is first filled far down a manifest."""

import json
from pathlib import Path

import pytest
from support.memory import add_image

import dtrain
from dtrain.errors import UserError


def write_manifest(name, column, value):
    rows = [{"path": f"d/{number}.png", "label": "ab"[number % 2]} for number in range(128)]
    for number, row in enumerate(rows):
        add_image("d", number)
        if number >= 110:
            row[column] = value
    if name.endswith(".csv"):
        lines = [f"path,label,{column}", *(f"{row['path']},{row['label']},{row.get(column, '')}" for row in rows)]
    else:
        lines = list(map(json.dumps, rows))
    Path(name).write_text("\n".join(lines))


@pytest.mark.parametrize("name", ["m.csv", "m.jsonl"])
@pytest.mark.parametrize(("column", "value"), [("is_valid", "1"), ("split", "val")])
def test_rows_that_it_holds_out_are_not_trained_on_without_a_word(name, column, value):
    write_manifest(name, column, value)
    with pytest.raises(UserError, match=r"line 11\d: .* not in the first rows.*--split-field ignore"):
        dtrain.Loader(name, 128, workers=0)
    assert len(dtrain.Loader(name, 128, workers=0, split_field="ignore")) == 1


@pytest.mark.parametrize("name", ["m.csv", "m.jsonl"])
def test_any_other_is_named_once(name, logged):
    write_manifest(name, "note", "blurred")
    dtrain.Loader(name, 128, workers=0)
    assert logged().count("'note' is filled here") == 1
