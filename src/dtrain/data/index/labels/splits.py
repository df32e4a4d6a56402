"""Each row's split: from a column that names it, or from true/false columns such as `is_valid`."""

from collections.abc import Sequence

import numpy as np

from dtrain.data.doubts import doubt
from dtrain.data.index.labels.cells import number_or_truth, title_key
from dtrain.data.index.labels.sheet import Sheet
from dtrain.data.index.spelling import SPLITS, split_name, splits_named_in
from dtrain.errors import UserError

_SPLIT_TITLES = ("split", "partition")
_TITLES_WITH_OTHER_USES = ("set", "subset", "phase", "usage")  # a cell must name a split too
_MOST_PARTS = 4  # that a dataset is divided into
_HELD_OUT_WORDS = ("holdout", "heldout", "eval")
_NO_SPLIT = "If the column does not give the split, give --split-field ignore."


def find_split_columns(sheet: Sheet, among: Sequence[int]) -> list[int]:
    """Those of the filled columns `among` that give the split: one that names it, or some that mark one each."""
    titled = sheet.titled(_TITLES_WITH_OTHER_USES, among)
    naming = [column for column in (*sheet.titled(_SPLIT_TITLES, among), *titled) if _names_a_split(sheet, column)]
    naming = naming or [column for column in among if _names_only_splits(sheet, column)]
    if len(naming) > 1 and len({tuple(map(split_name, sheet.texts(column))) for column in naming}) > 1:
        raise UserError(
            f"{sheet.name}: the columns {sheet.listed(naming)} could each hold the split. Name one with --split-field."
        )
    marking = [column for column in among if sheet.keys[column].startswith("is") and _marked_split(sheet, column)]
    return naming[:1] or marking


def doubt_unread_split(sheet: Sheet, unused: Sequence[int]) -> None:
    """Where no column gives the split, refuse one that may be meant to, since its rows would all be trained on."""
    for column in unused:
        if _may_give_the_split(sheet, column):
            doubt(
                f"{sheet.name}: the column {sheet.titles[column]!r} may give the split, though its cells are not all "
                f"train, val or test. If it does, write them so, or name it with --split-field. {_NO_SPLIT}"
            )


def _may_give_the_split(sheet: Sheet, column: int) -> bool:
    key, values = sheet.keys[column], set(sheet.texts(column))
    if len(values) == 1:
        return key in _SPLIT_TITLES
    if any(word in key for word in _SPLIT_TITLES):
        return key in _SPLIT_TITLES or len(values) <= _MOST_PARTS
    if len(values) > _MOST_PARTS:
        return False
    # Without an "is", a true/false column `train` may as well be a tag.
    has_title = key in ("set", "subset") or _split_in_title(key) or len(splits_named_in(sheet.titles[column])) > 1
    return bool(has_title) or all(splits_named_in(text) or _split_in_title(title_key(text)) for text in values - {""})


def rows_of_splits(sheet: Sheet, columns: Sequence[int]) -> dict[str, np.ndarray]:
    """The numbers of the rows, int64, of each split that has any."""
    if _marked_split(sheet, columns[0]):
        splits = _marked_splits(sheet, columns)
    else:
        splits = _named_splits(sheet, columns[0])
    return {split: np.flatnonzero(splits == split) for split in sorted(set(splits))}


def describe(sheet: Sheet, columns: Sequence[int]) -> str:
    """How the split is read, for the log."""
    marks = [f"true in {sheet.titles[column]!r} is {_marked_split(sheet, column)}" for column in columns]
    if not _marked_split(sheet, columns[0]):
        return sheet.listed(columns)
    rest = _split_of_unmarked_rows(sheet, columns) or "refused"
    return f"{sheet.listed(columns)}, where {', '.join(marks)}, and any other row is {rest}"


def _named_splits(sheet: Sheet, column: int) -> np.ndarray:
    texts = sheet.full_texts(column, _NO_SPLIT)
    split_of_text = {text: split_name(text) for text in dict.fromkeys(texts)}
    for text, split in split_of_text.items():
        if split is None:
            cure = "Rename it. Call a true/false column is_valid or is_train."
            raise sheet.error(texts.index(text), f"the split {text[:80]!r} is not train, val or test. {cure}")
    return np.array([split_of_text[text] for text in texts], object)


def _marked_splits(sheet: Sheet, columns: Sequence[int]) -> np.ndarray:
    splits = np.full(sheet.row_count, "", object)
    for column in columns:
        split = _marked_split(sheet, column)
        for row, text in enumerate(sheet.full_texts(column, _NO_SPLIT)):
            truth = number_or_truth(text)
            if truth not in (0, 1):
                problem = f"the cell {text[:80]!r}, which gives the split, is neither true nor false. Correct it."
                raise sheet.error(row, problem)
            if truth and splits[row] not in ("", split):
                raise sheet.error(row, f"the row is marked as both {splits[row]} and {split}. Keep one.")
            if truth:
                splits[row] = split
    splits[splits == ""] = _split_of_unmarked_rows(sheet, columns)
    if "" in splits:
        raise sheet.error(splits.tolist().index(""), "the row is marked for no split. Mark one.")
    return splits


def _split_of_unmarked_rows(sheet: Sheet, columns: Sequence[int]) -> str:
    """The first of train, val and test that none of `columns` marks, or "" if they mark all three."""
    marked = [_marked_split(sheet, column) for column in columns]
    return next((split for split in SPLITS if split not in marked), "")


def _names_a_split(sheet: Sheet, column: int) -> bool:
    return any(map(split_name, sheet.values(column)))


def _names_only_splits(sheet: Sheet, column: int) -> bool:
    """A stray cell among several splits is a mistake to report. Among many a `train`, it is a `car`."""
    splits = set(map(split_name, sheet.values(column)))
    return (None not in splits or len(splits) > 2) and sheet.mostly(split_name, column)


def _marked_split(sheet: Sheet, column: int) -> str | None:
    """The split that a true/false column with a title such as `is_valid`, `test` or `is_training_image` marks."""
    split = _split_in_title(sheet.keys[column])
    if split and sheet.mostly(lambda text: number_or_truth(text) in (0, 1), column):
        return split
    return None


def _split_in_title(key: str) -> str | None:
    word = key.removeprefix("is")
    for ending in ("set", "split", "image", "img"):
        word = word.removesuffix(ending)
    return "val" if word in _HELD_OUT_WORDS else split_name(word)
