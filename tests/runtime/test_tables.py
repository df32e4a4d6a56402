import math

from dtrain.runtime.tables import to_csv, to_json


def test_json_has_null_for_what_is_not_finite_at_any_depth():
    assert to_json([{"a": math.nan, "b": [1.5, -math.inf]}]) == '[{"a": null, "b": [1.5, null]}]'


def test_csv_keeps_a_formula_as_text_and_a_negative_number_as_a_number():
    assert to_csv([["=1+1", " @a", -2, "cat"]]) == b"'=1+1,' @a,-2,cat\r\n"
