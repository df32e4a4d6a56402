"""A comparison as text, as CSV and as JSON."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from dtrain.commands.compare.rows import Estimate, Row, Spread, plain_setting
from dtrain.runtime.tables import to_csv, to_json

_SUSPECTS_SHOWN = 10
_SPLIT_NAMES = {"val": "Validation", "test": "Test"}
_NOTHING = "-"


@dataclass
class Comparison:
    """`rows` are sorted by the first of the scores `keys`. `suspects` are the rows of `mislabelled.csv`."""

    split: str
    keys: list[str]
    higher_is_better: bool
    rows: list[Row]
    suspects: list[dict[str, Any]] = field(default_factory=list)


def as_json(comparison: Comparison) -> str:
    rows = []
    for row in comparison.rows:
        record = {
            "settings": row.settings,
            "runs": [str(run.folder) for run in row.runs],
            "scores": {key: row.spread(key)._asdict() for key in comparison.keys},
        }
        for name, estimates in _estimates(row).items():
            if estimates:
                record[name] = {key: estimate._asdict() for key, estimate in estimates.items()}
        rows.append(record)
    whole = {"split": comparison.split, "sorted_by": comparison.keys[0], "rows": rows}
    if comparison.rows[0].out_of_fold:
        whole["mislabelled"] = comparison.suspects
    return to_json(whole, indent=1)


def as_csv(comparison: Comparison) -> bytes:
    """A number that does not exist is an empty cell."""
    records = []
    for row in comparison.rows:
        numbers = {}
        for key in comparison.keys:
            numbers[f"{key}_mean"], numbers[f"{key}_std"] = row.spread(key)
        for name, estimates in _estimates(row).items():
            for key, estimate in estimates.items():
                numbers |= zip((f"{key}_{name}", f"{key}_{name}_low", f"{key}_{name}_high"), estimate, strict=True)
        record = {name: plain_setting(value) for name, value in row.settings.items()} | {"runs": len(row.runs)}
        records.append(record | {name: "" if math.isnan(number) else number for name, number in numbers.items()})
    columns = list(dict.fromkeys(name for record in records for name in record))
    return to_csv([columns, *([record.get(name, "") for name in columns] for record in records)])


def as_text(comparison: Comparison) -> str:
    keys, rows = comparison.keys, comparison.rows
    order = "highest" if comparison.higher_is_better else "lowest"
    title = f"{_SPLIT_NAMES[comparison.split]} scores of each run's best weights, the {order} {keys[0]} first"
    if any(len(row.runs) > 1 for row in rows):
        title += ", as mean ± std over seeds and folds"
    names = list(rows[0].settings)
    lines = [[*_setting_cells(row), str(len(row.runs)), *(_spread(row.spread(key)) for key in keys)] for row in rows]
    sections = [_table(title, [*names, "runs", *keys], lines)]

    lines = [[*_setting_cells(row), *map(_estimate, row.out_of_fold.values())] for row in rows if row.out_of_fold]
    if lines:
        sections.append(_table("Scores of the joined folds, with 95% intervals", [*names, *keys], lines))
    lines = [
        [*_setting_cells(row), *(_estimate(estimate, sign="+") for estimate in row.difference.values())]
        for row in rows
        if row.difference
    ]
    if lines:
        sections.append(_table("Paired differences from the first row, with 95% intervals", [*names, *keys], lines))
    if comparison.suspects:
        columns = _columns_shown(list(comparison.suspects[0]))
        lines = [[_cell(suspect[name]) for name in columns] for suspect in comparison.suspects[:_SUSPECTS_SHOWN]]
        sections.append(_table("The samples most likely to be mislabelled", columns, lines))
    return "\n\n".join(sections)


def _columns_shown(columns: list[str]) -> list[str]:
    """Those of `mislabelled.csv`, up to the likeliest class or the predicted tags. A regression shows every value."""
    for last in ("tags", "probability_1"):
        if last in columns:
            return columns[: columns.index(last) + 1]
    return columns


def _estimates(row: Row) -> dict[str, dict[str, Estimate]]:
    return {"out_of_fold": row.out_of_fold, "difference": row.difference}


def _table(title: str, header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """Plain columns, which are never cut to fit a terminal."""
    cells = [[_printable(cell) for cell in line] for line in (header, *lines)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join([f"{title}:", *("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)])


def _printable(text: str) -> str:
    """A file's name may hold a line break, a terminal's control codes, or bytes that are not text."""
    return "".join(character if character.isprintable() else "?" for character in text)


def _setting_cells(row: Row) -> list[str]:
    return [str(plain_setting(value)) for value in row.settings.values()]


def _cell(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _spread(spread: Spread) -> str:
    if math.isnan(spread.mean):
        return _NOTHING
    style = _style(spread.mean)
    if math.isnan(spread.std):
        return f"{spread.mean:{style}}"
    return f"{spread.mean:{style}} ± {spread.std:{style}}"


def _estimate(estimate: Estimate, sign: str = "") -> str:
    if math.isnan(estimate.value):
        return _NOTHING
    style = sign + _style(max(abs(number) for number in estimate if not math.isnan(number)))
    value, low, high = (f"{number:{style}}" for number in estimate)
    return value if math.isnan(estimate.low) else f"{value} ({low} to {high})"


def _style(size: float) -> str:
    """A format that shows about four digits of a number of this size."""
    if 0 < abs(size) < 0.001:
        return ".2e"
    return ".4f" if 0 < abs(size) < 2 else ".2f"
