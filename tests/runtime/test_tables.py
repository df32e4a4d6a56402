import math

import pytest

from dtrain.runtime.tables import to_csv, to_json


def test_json_has_null_for_what_is_not_finite_at_any_depth():
    assert to_json([{"a": math.nan, "b": [1.5, -math.inf]}]) == '[{"a": null, "b": [1.5, null]}]'


def test_csv_keeps_a_formula_as_text_and_a_negative_number_as_a_number():
    assert to_csv([["=1+1", " @a", -2, "cat"]]) == b"'=1+1,' @a,-2,cat\r\n"


@pytest.mark.parametrize("name", ["-1", "+1", "-0.5", "-.5", "-1e-3", "-", "++", "-1/7.png", "+1/scans/a_b-2.jpg"])
def test_csv_leaves_a_name_alone_that_only_starts_as_a_formula_does(name):
    assert to_csv([[name]]).decode() == f"{name}\r\n"


@pytest.mark.parametrize("text", ["-1+1", "-A1", "+SUM(1)", "-1/A1", "-1/SUM(1).png", "-2+3+cmd|x!A0", "=1", "\t-1"])
def test_csv_guards_a_formula_that_starts_as_a_number_does(text):
    assert to_csv([[text]]).decode() == f"'{text}\r\n"
