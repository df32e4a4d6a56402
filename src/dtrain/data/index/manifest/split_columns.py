"""Which columns of a manifest give a row's split: one that names it, or true/false ones such as `is_valid`."""

from collections.abc import Sequence
from typing import NamedTuple

from dtrain.config import DataConfig
from dtrain.config.labels import NO_COLUMN
from dtrain.data import format1
from dtrain.data.index.manifest.head import Head
from dtrain.data.index.spelling import SPLITS, split_name
from dtrain.errors import UserError
from dtrain.runtime.logs import log

_SPLIT_TITLES = ("split", "set", "subset", "partition", "phase", "usage")
_TITLES_OF_NOTHING_ELSE = ("split", "partition")
_HELD_OUT_WORDS = ("holdout", "heldout", "eval")
_TRUE = ("true", "1", "1.0", "yes", "y", "t")
_FALSE = ("false", "0", "0.0", "no", "n", "f")


class SplitColumn(NamedTuple):
    """A column that says which split a row is in.

    Attributes:
        column: Its position in a row.
        if_true: For a true/false column, the split of the rows where it is true. None if its cells name splits.
    """

    column: int
    if_true: str | None = None


def truth(cell: str) -> bool | None:
    """What a true/false cell says, or None if it is no such cell."""
    word = cell.casefold()
    if word in _TRUE or word in _FALSE:
        return word in _TRUE
    return None


def split_of_row(cells: list[str], columns: Sequence[SplitColumn]) -> str:
    """The row's split. Where all true/false columns are false, that is train; but val if one of them is for train."""
    marked = []
    for column, if_true in columns:
        cell = cells[column]
        if if_true is None:
            split = split_name(cell)
            if split is None:
                raise UserError(f"the split {cell[:80]!r} is not train, val or test. Rename it.")
            return split
        if truth(cell) is None:
            raise UserError(f"the cell {cell[:80]!r}, which gives the split, is neither true nor false. Correct it.")
        if truth(cell):
            marked.append(if_true)
    if len(set(marked)) > 1:
        raise UserError(f"the row is marked as both {marked[0]} and {marked[1]}. Keep one.")
    if marked:
        return marked[0]
    return _split_of_unmarked_rows(columns)


def _split_of_unmarked_rows(columns: Sequence[SplitColumn]) -> str:
    taken = {column.if_true for column in columns}
    for split in ("train", "val", "test"):
        if split not in taken:
            return split
    raise UserError("the row is marked for no split. Mark one.")


def describe(head: Head, columns: Sequence[SplitColumn]) -> str:
    """How the split is read, for the log."""
    if not columns or columns[0].if_true is None:
        return head.listed(column for column, _ in columns)
    if len(columns) == 1:
        column, if_true = columns[0]
        return f"{head.listed([column])}, where true is {if_true} and false is {_split_of_unmarked_rows(columns)}"
    marks = ", ".join(f"true in {head.listed([column])} is {if_true}" for column, if_true in columns)
    if {column.if_true for column in columns} == set(SPLITS):
        return marks
    return f"{marks}, and any other row is {_split_of_unmarked_rows(columns)}"


def named_split_columns(head: Head, config: DataConfig) -> list[SplitColumn]:
    """What `--split-field` names."""
    if not config.split_field or (config.split_field == NO_COLUMN and NO_COLUMN not in head.keys):
        return []
    column = head.named_by_user(config.split_field, "--split-field", config)
    if not _is_true_or_false(head, column):
        return [SplitColumn(column)]
    if_true = _split_in_title(head.keys[column])
    if if_true is None and any(cell and truth(cell) is None for cell in head.cells[column]):  # such as 0, 1 and 2
        return [SplitColumn(column)]
    if if_true is None:
        raise UserError(
            f"--split-field {config.split_field}: this column of {head.manifest} is true or false, and true could mean "
            "training or validation. Call it is_valid or is_train."
        )
    return [SplitColumn(column, if_true)]


def guessed_split_columns(head: Head, config: DataConfig, unused: list[int]) -> list[SplitColumn]:
    """Those of `unused` that give the split. A title such as `set` or `phase` is not enough: the cells must agree."""
    titled = [column for column in head.titled(_SPLIT_TITLES, unused) if any(map(split_name, head.cells[column]))]
    naming = titled or [column for column in unused if _names_splits(head, column)]
    if len({tuple(map(split_name, head.cells[column])) for column in naming}) > 1:
        problem = f"{head.manifest}: the columns {head.listed(naming)} could each hold the split."
        format1.refuse_unless_stored(config, problem, cure="Name one with --split-field.")
    if naming:
        return [SplitColumn(naming[0])]

    # Without its "is", a column `train` or `valid` may as well be a class or a check.
    marks = [column for column in _marking_columns(head, unused) if head.keys[column].startswith("is")]
    if marks and not format1.rules(config).true_or_false_columns_give_splits:
        format1.warn(f"{head.manifest}: the column {head.listed(marks)} is ignored, so all rows are one set.")
        return []
    return [SplitColumn(column, _split_in_title(head.keys[column])) for column in marks]


def warn_of_ignored_splits(head: Head, left_out: list[int]) -> None:
    """Say so if a column that is left out may have been meant to hold rows out."""
    for column in _marking_columns(head, left_out):
        log.warning(
            f"{head.manifest}: the column {head.names[column]!r} is not taken for the split. "
            f"If it is one, give --split-field {head.names[column]}."
        )
    for column in head.titled(_TITLES_OF_NOTHING_ELSE, left_out):
        log.warning(
            f"{head.manifest}: the column {head.names[column]!r} is not taken for the split, as its cells, such as "
            f"{head.cells[column][0][:80]!r}, are not train, val or test. If it is the split, rename them."
        )


def may_give_the_split(key: str) -> bool:
    """Whether a column with this title, as `column_key` spells it, is likely to hold rows out."""
    return key in _TITLES_OF_NOTHING_ELSE or (key.startswith("is") and _split_in_title(key) is not None)


def _names_splits(head: Head, column: int) -> bool:
    """A stray cell among several splits is a mistake to report. Among many a `train`, it is a `car`."""
    splits = set(map(split_name, head.cells[column]))
    return head.mostly(split_name, column) and (None not in splits or len(splits) > 2)


def _marking_columns(head: Head, among: list[int]) -> list[int]:
    return [column for column in among if _split_in_title(head.keys[column]) and _is_true_or_false(head, column)]


def _is_true_or_false(head: Head, column: int) -> bool:
    return head.mostly(lambda cell: truth(cell) is not None, column)


def _split_in_title(key: str) -> str | None:
    """The split that a title such as `is_valid`, `test` or `is_training_image` speaks of."""
    word = key.removeprefix("is")
    for ending in ("set", "split", "image", "img"):
        word = word.removesuffix(ending)
    if word in _HELD_OUT_WORDS:
        return "val"
    return split_name(word)
