"""Each row's split: from a column that names it, or from true/false columns such as `is_valid`."""

from collections.abc import Sequence

import numpy as np

from dtrain.data.index.labels.cells import number_or_truth
from dtrain.data.index.labels.sheet import Sheet
from dtrain.data.index.spelling import SPLITS, split_name
from dtrain.errors import UserError

_SPLIT_TITLES = ("split", "partition")
_TITLES_WITH_OTHER_USES = ("set", "subset", "phase", "usage")  # a cell must name a split too
_HELD_OUT_WORDS = ("holdout", "heldout", "eval")
_NO_SPLIT = "If the column does not give the split, give --split-field ignore."


def find_split_columns(sheet: Sheet, among: Sequence[int]) -> list[int]:
    """Those of the filled columns `among` that give the split: one that names it, or some that mark one each."""
    titled = sheet.titled(_TITLES_WITH_OTHER_USES, among)
    naming = [column for column in (*sheet.titled(_SPLIT_TITLES, among), *titled) if _names_a_split(sheet, column)]
    naming = naming or [column for column in among if _names_only_splits(sheet, column)]
    if len({tuple(map(split_name, sheet.texts(column))) for column in naming}) > 1:
        raise UserError(
            f"{sheet.name}: the columns {sheet.listed(naming)} could each hold the split. Name one with --split-field."
        )
    marking = [column for column in among if sheet.keys[column].startswith("is") and _marked_split(sheet, column)]
    return naming[:1] or marking


def refuse_unread_split(sheet: Sheet, unused: Sequence[int]) -> None:
    """Where no column gives the split, refuse one that may be meant to, since its rows would all be trained on."""
    for column in unused:
        title, values = sheet.titles[column], sheet.values(column)
        if sheet.keys[column] in _SPLIT_TITLES:
            raise UserError(
                f"{sheet.name}: the column {title!r} has cells such as {next(iter(values))[:80]!r}, which are not "
                f"train, val or test. Rename them. {_NO_SPLIT}"
            )
        if len(values) > 1 and _marked_split(sheet, column):  # without an "is", `train` may as well be a tag
            raise UserError(
                f"{sheet.name}: the column {title!r} may give the split: --split-field {title}. {_NO_SPLIT}"
            )


def rows_of_splits(sheet: Sheet, columns: Sequence[int]) -> dict[str, np.ndarray]:
    """The numbers of the rows, int64, of each split that has any."""
    if _marked_split(sheet, columns[0]):
        splits = _marked_splits(sheet, columns)
    else:
        splits = _named_splits(sheet, columns[0])
    return {split: np.flatnonzero(splits == split) for split in sorted(set(splits))}


def describe(sheet: Sheet, columns: Sequence[int]) -> str:
    """How the split is read, for the log."""
    marks = [split for column in columns if (split := _marked_split(sheet, column))]
    if not marks:
        return sheet.listed(columns)
    return f"{sheet.listed(columns)}, where true is {', '.join(marks)}"


def _named_splits(sheet: Sheet, column: int) -> np.ndarray:
    texts = sheet.full_texts(column, _NO_SPLIT)
    split_of_text = {text: split_name(text) for text in dict.fromkeys(texts)}
    if all(number_or_truth(text) in (0, 1) for text in split_of_text):
        raise UserError(
            f"The column {sheet.titles[column]!r} of {sheet.name} is true or false, and true could mean training or "
            "validation. Call it is_valid or is_train."
        )
    for text, split in split_of_text.items():
        if split is None:
            raise sheet.error(texts.index(text), f"the split {text[:80]!r} is not train, val or test. Rename it.")
    return np.array([split_of_text[text] for text in texts], object)


def _marked_splits(sheet: Sheet, columns: Sequence[int]) -> np.ndarray:
    """A row that no column marks is in the first of train, val and test that has no column."""
    splits = np.full(sheet.row_count, "", object)
    unmarked = list(SPLITS)
    for column in columns:
        split = _marked_split(sheet, column)
        unmarked = [other for other in unmarked if other != split]
        for row, text in enumerate(sheet.full_texts(column, _NO_SPLIT)):
            truth = number_or_truth(text)
            if truth not in (0, 1):
                problem = f"the cell {text[:80]!r}, which gives the split, is neither true nor false. Correct it."
                raise sheet.error(row, problem)
            if truth and splits[row] not in ("", split):
                raise sheet.error(row, f"the row is marked as both {splits[row]} and {split}. Keep one.")
            if truth:
                splits[row] = split
    if unmarked:
        splits[splits == ""] = unmarked[0]
    elif "" in splits:
        raise sheet.error(splits.tolist().index(""), "the row is marked for no split. Mark one.")
    return splits


def _names_a_split(sheet: Sheet, column: int) -> bool:
    return any(map(split_name, sheet.values(column)))


def _names_only_splits(sheet: Sheet, column: int) -> bool:
    """A stray cell among several splits is a mistake to report. Among many a `train`, it is a `car`."""
    splits = set(map(split_name, sheet.values(column)))
    return (None not in splits or len(splits) > 2) and sheet.mostly(split_name, column)


def _marked_split(sheet: Sheet, column: int) -> str | None:
    """The split that a true/false column with a title such as `is_valid`, `test` or `is_training_image` marks."""
    word = sheet.keys[column].removeprefix("is")
    for ending in ("set", "split", "image", "img"):
        word = word.removesuffix(ending)
    split = "val" if word in _HELD_OUT_WORDS else split_name(word)
    if split and sheet.mostly(lambda text: number_or_truth(text) in (0, 1), column):
        return split
    return None
