"""Finding the label among a manifest's columns when neither `--label-field` nor a title names it."""

import shlex

from dtrain.config.labels import LabelForm
from dtrain.data.index.manifest.head import Head
from dtrain.data.index.manifest.split_columns import truth
from dtrain.data.index.vector_labels import is_mark
from dtrain.errors import UserError, abbreviate

_ROW_NUMBER_TITLES = ("", "index", "idx", "id", "row", "unnamed0")
_MOST_COLUMNS_IN_A_CURE = 50


def remaining_label_columns(head: Head, unused: list[int], form: LabelForm | None) -> list[int]:
    """The columns of `unused` that do not just number the rows: one, or under `--task` one for each class."""
    if form == "tags":  # a rare tag's column may be blank in all of the first rows
        unused = sorted({*unused, *(column for column in head.all if column not in head.filled)})
    candidates = [column for column in unused if head.keys[column] not in _ROW_NUMBER_TITLES]
    if len(candidates) == 1:
        return candidates

    marked = [column for column in candidates if all(map(is_mark, head.cells[column]))]
    if len(marked) > 1:
        is_one_hot = all(_ones_in(row, marked) == 1 for row in head.rows)
        if marked == candidates and (form == "tags" or (form == "class" and is_one_hot)):
            return marked
        if is_one_hot or marked == candidates or form == "tags":
            others = [column for column in candidates if column not in marked]
            advice = _advice_on_marked_columns(head, marked, is_one_hot and form != "tags")
            raise UserError(f"{head.manifest}: {advice}{_why_left_out(head, others)}")
    raise UserError(
        f"{head.manifest}: cannot tell which column holds the label among {abbreviate(head.names, 20)}. "
        "Name it with --label-field, which also takes several."
    )


def _ones_in(row: list[str], columns: list[int]) -> int:
    return len([column for column in columns if column < len(row) and truth(row[column])])


def _advice_on_marked_columns(head: Head, columns: list[int], is_one_hot: bool) -> str:
    """Naming only one such column with `--label-field` would train its class against all the others."""
    names = shlex.join(head.names[column] for column in columns[:_MOST_COLUMNS_IN_A_CURE])
    fields = f"--label-field {names}" + (" and so on" if len(columns) > _MOST_COLUMNS_IN_A_CURE else "")
    if is_one_hot:
        return (
            f"the columns {head.listed(columns)} are one-hot, a column for each class. To read them as one class, "
            f"give --task classification {fields}. If an image can have several, the task is multi-label."
        )
    return f"the columns {head.listed(columns)} look multi-label. If each is a tag, give --task multi-label {fields}."


def _why_left_out(head: Head, columns: list[int]) -> str:
    """One of `columns` may be a class too, with a mistyped cell."""
    reasons = []
    for column in columns:
        odd = next(cell for cell in head.cells[column] if not is_mark(cell))
        reasons.append(f"{head.names[column]!r} (it holds {odd[:40]!r})")
    return f" That leaves out {abbreviate(reasons, 20)}." if reasons else ""
