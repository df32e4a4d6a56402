"""Which columns of a sheet hold the label, the split, the group and the fold.

A flag names a column. Without one, the label is found by a known title or in a plain layout, and is never just the
column that happens to be left: that is how a table that has lost its labels would train on its patients.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from dtrain.config import DataConfig
from dtrain.config.labels import NO_COLUMN, LabelForm
from dtrain.data.doubts import doubt
from dtrain.data.index.categories import MissingGroups
from dtrain.data.index.labels import splits
from dtrain.data.index.labels.sheet import Sheet
from dtrain.data.index.labels.vectors import is_mark
from dtrain.errors import NoSuchField, UserError, abbreviate

# The known titles, as `title_key` spells them.
PATH_TITLES = (
    "path", "file", "filename", "filepath", "image", "img", "imagepath", "imgpath", "imagename", "imageid", "id",
)  # fmt: skip
LABEL_TITLES = (
    "label", "class", "target", "category", "classname", "labelname", "labels", "cls", "classid", "labelid",
    "findinglabels",
)  # fmt: skip
# These say what an image shows, but are often mere notes beside the label. They are it only where nothing else is.
SUBJECT_TITLES = ("tags", "breed", "species", "diagnosis", "disease", "grade", "level", "age", "score")
_MEASURE_TITLES = ("age", "score")  # as whole numbers, these are seldom meant as classes
_GROUP_WORDS = ("patient", "subject", "participant", "group")
GROUP_TITLES = tuple(title for word in _GROUP_WORDS for title in (f"{word}id", f"id{word}", word))
_ROW_NUMBER_TITLES = ("", "index", "idx", "id", "row", "unnamed0")


class NoLabels(NoSuchField):
    """No column is known to hold the label, or it holds none, as in a competition's test set."""


class Columns(NamedTuple):
    """Positions in a sheet.

    Attributes:
        labels: One column, or one for each class or target. Empty if labels are not wanted.
        splits: Empty if the sheet has no splits, or they are not wanted.
        group: The column whose samples stay on one side of a split.
        fold: That of `--fold-field`.
        unused: The filled columns that are left out.
    """

    labels: list[int]
    splits: list[int]
    group: int | None
    fold: int | None
    unused: list[int]


def named_columns(sheet: Sheet, config: DataConfig, labelled: bool, by_split: bool) -> Columns:
    """The columns that flags name. Folds are never found in another way."""
    labels, split_columns, group, fold = [], [], None, None
    if by_split and config.split_field and (config.split_field != NO_COLUMN or NO_COLUMN in sheet.keys):
        split_columns = [sheet.named(config.split_field, "--split-field")]
    if labelled:
        labels = [sheet.named(wanted, "--label-field", NoLabels) for wanted in config.label_field]
        if len(set(labels)) < len(labels):
            raise UserError(f"--label-field names a column of {sheet.name} twice. Name each once.")
        if config.named_group:
            group = sheet.named(config.named_group, "--group-field", MissingGroups)
        if config.fold_field:
            fold = sheet.named(config.fold_field, "--fold-field")
    taken = {*labels, *split_columns, group, fold}
    unused = [column for column, cells in enumerate(sheet.columns) if column not in taken and any(cells)]
    return Columns(labels, split_columns, group, fold, unused)


def choose_columns(
    sheet: Sheet, images: Sequence[int], config: DataConfig, labelled: bool, by_split: bool, not_labels: Collection[str]
) -> Columns:
    """`named_columns`, completed by titles and layout. The arguments are those of `label_rows`."""
    named = named_columns(sheet, config, labelled, by_split)
    labels, split_columns = named.labels, named.splits
    taken = {*images, *labels, *split_columns, named.group, named.fold}
    free = [column for column in range(len(sheet.titles)) if column not in taken]
    eligible = [column for column in free if sheet.titles[column] not in not_labels]
    unused = [column for column in free if sheet.is_filled(column)]

    titled = [] if labels else titled_labels(sheet, eligible, config.label_form)
    unused = [column for column in unused if column not in titled]
    needs_split = by_split and not config.split_field
    last_is_label = labelled and not (labels or titled) and len(unused) == 1  # even if it says "train"
    if needs_split and not last_is_label:
        split_columns = splits.find_split_columns(sheet, unused)

    group = named.group
    titled_groups = sheet.titled(GROUP_TITLES, [column for column in unused if column not in split_columns])
    has_no_other = not (labels or titled) and set(unused) <= {*titled_groups, *split_columns}
    if has_no_other:  # then one whose classes the file names is the label
        titled_groups = [column for column in titled_groups if sheet.titles[column] not in sheet.classes]
    if labelled and titled_groups and config.group_field is None:
        group = _one_of(sheet, titled_groups, "group")

    if labelled and titled:
        labels = [_one_of(sheet, titled, "label")]
    elif labelled and not labels:
        left = [column for column in eligible if column not in (*split_columns, group)]
        labels = _stored_classes(sheet, left) or _plain_labels(sheet, left, unused, config.label_form)
    unused = [column for column in unused if column not in (*labels, *split_columns, group)]
    if needs_split and not split_columns:
        splits.doubt_unread_split(sheet, unused)
    return named._replace(labels=labels, splits=split_columns, group=group, unused=unused)


def titled_labels(sheet: Sheet, among: Sequence[int], form: LabelForm | None) -> list[int]:
    """The columns whose titles call them the label. An empty one counts only if all are, to be reported as empty."""
    titled = sheet.titled(("tags", *LABEL_TITLES) if form == "tags" else LABEL_TITLES, among)
    if "x" not in sheet.keys:  # beside that, `y` is a coordinate
        titled += [column for column in among if sheet.titles[column] in ("y", "Y")]
    with_classes = [column for column in titled if sheet.titles[column] in sheet.classes]
    return with_classes[:1] or [column for column in titled if sheet.is_filled(column)] or titled[:1]


def _one_of(sheet: Sheet, titled: Sequence[int], role: str) -> int:
    """Two columns for a `role` are one reading if they group the rows alike, as `class_id` and `class_name` do."""
    first, *others = titled
    for other in others:
        cells, other_cells = sheet.columns[first], sheet.columns[other]
        if not len(set(zip(cells, other_cells, strict=True))) == len(set(cells)) == len(set(other_cells)):
            raise UserError(
                f"{sheet.name}: the columns {sheet.titles[first]!r} and {sheet.titles[other]!r} could each hold the "
                f"{role}, and they group the rows differently. Name one with --{role}-field."
            )
    return first


def _stored_classes(sheet: Sheet, among: Sequence[int]) -> list[int]:
    """The column whose classes the file itself names, if there is one."""
    columns = [column for column in among if sheet.titles[column] in sheet.classes]
    if len(columns) > 1:
        titles = abbreviate(sheet.titles[column] for column in columns)
        raise UserError(f"{sheet.name} has several columns of classes: {titles}. Choose with --label-field.")
    return columns


def _plain_labels(sheet: Sheet, left: Sequence[int], filled: Collection[int], form: LabelForm | None) -> list[int]:
    """The label in a plain layout: one column without a title or with a subject's, or a column for each class."""
    # A rare tag's column may be all blank.
    left = [
        column
        for column in left
        if sheet.keys[column] not in _ROW_NUMBER_TITLES and (column in filled or form == "tags")
    ]
    if len(left) == 1 and (sheet.keys[left[0]] in SUBJECT_TITLES or sheet.keys[left[0]].isdecimal()):
        title = sheet.titles[left[0]]
        if sheet.keys[left[0]] in _MEASURE_TITLES and form != "numbers" and _holds_whole_numbers(sheet, left[0]):
            doubt(
                f"{sheet.name} has no column called `label`, and {title!r} may be the label or only a note. To predict "
                f"it as a number, give --task regression; or as a class, --label-field {title}."
            )
        return left

    has_a_column_for_each_class = form == "tags" or (form == "class" and len(left) > 1)
    if left and has_a_column_for_each_class and all(is_mark(text) for column in left for text in sheet.values(column)):
        return left
    raise NoLabels(
        f"{sheet.name} has no labels: none of its columns ({abbreviate(sheet.titles, 20)}) has a title such as "
        "`label`. Name the label's column with --label-field. If each class has a column, name them all, and give "
        "--task multi-label, or --task classification if an image has only one."
    )


def _holds_whole_numbers(sheet: Sheet, column: int) -> bool:
    return all(text.removesuffix(".0").isdecimal() for text in sheet.values(column))
