"""Which of a manifest's columns hold the images, the label and the split."""

from typing import NamedTuple

from dtrain.config import DataConfig
from dtrain.data import format1
from dtrain.data.sources.image_files import is_heif_name, is_image_name
from dtrain.data.sources.manifest import split_columns
from dtrain.data.sources.manifest.head import Head
from dtrain.data.sources.manifest.paths import Finder
from dtrain.data.sources.manifest.split_columns import SplitColumn, truth
from dtrain.data.sources.manifest.table import LABEL_TITLES, PATH_TITLES
from dtrain.errors import UserError, abbreviate

_ROW_NUMBER_TITLES = ("", "index", "idx", "id", "row", "unnamed0")


class Columns(NamedTuple):
    """Positions in a row, from 0.

    Attributes:
        images: One column, or several whose images are stacked as channels.
        label: None if labels are not wanted.
        rivals: Other columns whose titles call them the label. They must group the rows as `label` does.
        splits: Empty if the manifest has no splits, or they are not wanted.
        names: Every column's title, or its number from 1 if there is no header.
        description: Which columns were taken and why, and which were left out, for the log.
    """

    images: list[int]
    label: int | None
    rivals: list[int]
    splits: list[SplitColumn]
    names: list[str]
    description: str


def find_columns(head: Head, config: DataConfig, finder: Finder, *, labelled: bool, by_split: bool) -> Columns:
    """Take the columns that the user named, and work out the others from their titles and cells.

    Args:
        head: The manifest's first rows.
        config: Holds `--image-field`, `--label-field` and `--split-field`.
        finder: Finds the files that cells name.
        labelled: Whether a label is needed. If several columns could hold it, the user has to choose.
        by_split: Whether the splits are needed.
    """
    splits = split_columns.named_split_columns(head, config) if by_split else []
    split_reason = "--split-field"
    labels = []
    label_reason = "--label-field"
    if config.label_field and labelled:
        labels = [head.named_by_user(config.label_field, "--label-field", config)]
    named = {*labels, *(split.column for split in splits)}
    images, image_reason = _image_columns(head, config, finder, [c for c in head.filled if c not in named])
    unused = [column for column in head.filled if column not in images and column not in named]

    if not labels:
        labels = _titled_label_columns(head, config, unused, labelled)
        label_reason = "by its title"
        unused = [column for column in unused if column not in labels]
    # The last column left is the label, even if it says "train".
    must_be_label = labelled and not labels and len(unused) <= 1
    if by_split and not config.split_field and not must_be_label:
        splits = split_columns.guessed_split_columns(head, config, unused)
        split_reason = "by its cells; `--split-field ignore` leaves it out"
        unused = [column for column in unused if column not in [split.column for split in splits]]
    if not labelled:
        labels = []
    elif not labels:
        labels = [_only_label_candidate(head, unused)]
        label_reason = "the only column left"

    taken = {*images, *labels[:1], *(split.column for split in splits)}
    left_out = [column for column in head.filled if column not in taken]
    if by_split and not splits and not config.split_field and not format1.applies(config):
        split_columns.warn_of_ignored_splits(head, left_out)

    parts = [f"the images are in column {head.listed(images)} ({image_reason})"]
    if len(images) > 1:
        parts = [f"stacking the columns {head.listed(images)} as channels ({image_reason}; --image-field chooses)"]
    if labels:
        parts.append(f"the label is in column {head.listed(labels[:1])} ({label_reason})")
    if splits:
        parts.append(f"the split is in column {split_columns.describe(head, splits)} ({split_reason})")
    description = "; ".join(parts) + "."
    if left_out:
        description += f" Left out: {head.listed(left_out)}."
    return Columns(
        images=images,
        label=labels[0] if labels else None,
        rivals=labels[1:],
        splits=splits,
        names=head.names,
        description=description,
    )


def _image_columns(head: Head, config: DataConfig, finder: Finder, free: list[int]) -> tuple[list[int], str]:
    """The columns of images, and how they were told."""
    if config.image_field:
        return [head.named_by_user(wanted, "--image-field", config) for wanted in config.image_field], "--image-field"
    with_image_names = [column for column in free if head.mostly(is_image_name, column)]
    if with_image_names:
        # Beside converted images, a column of HEIC photos names their originals, and is no further channel.
        converted = [column for column in with_image_names if not head.mostly(is_heif_name, column)]
        return converted or with_image_names, "by the file names"
    titled = head.titled(PATH_TITLES, free)  # ids without extensions
    if len(titled) > 1 and head.keys[titled[0]] == head.keys[titled[1]]:
        raise UserError(f"{head.manifest} has two columns called {head.names[titled[0]]!r}. Remove one.")
    if titled:
        return titled[:1], "by its title"
    with_ids = [column for column in free if head.mostly(finder.finds_image, column)]
    if len(with_ids) == 1:
        return with_ids, "its cells name files"
    raise UserError(
        f"{head.manifest}: cannot tell which column holds the image files among {abbreviate(head.names, 20)}. "
        "Name it with --image-field."
    )


def _titled_label_columns(head: Head, config: DataConfig, unused: list[int], labelled: bool) -> list[int]:
    """The columns whose titles call them the label, the likeliest first."""
    empty = [column for column in head.all if column not in head.filled]
    titled = head.titled(LABEL_TITLES, unused)
    has_coordinates = bool(head.titled(["x"], unused))
    likely = [column for column in titled if head.keys[column] != "y" or not has_coordinates]
    if format1.applies(config) and titled:
        if labelled and likely != titled[:1]:
            format1.warn(
                f"{head.manifest}: of several likely columns, {head.listed(titled[:1])} is taken as the label."
            )
        return titled[:1]
    return likely or head.titled(LABEL_TITLES, empty)[:1]  # which is then reported as empty


def _only_label_candidate(head: Head, unused: list[int]) -> int:
    """The one column of `unused` that does not just number the rows."""
    candidates = [column for column in unused if head.keys[column] not in _ROW_NUMBER_TITLES]
    if len(candidates) == 1:
        return candidates[0]
    _refuse_a_column_for_each_class(head, candidates)
    raise UserError(
        f"{head.manifest}: cannot tell which column holds the label among {abbreviate(head.names, 20)}. "
        "Name it with --label-field."
    )


def _refuse_a_column_for_each_class(head: Head, candidates: list[int]) -> None:
    """Naming one such column with `--label-field` would train its class against all the others."""
    binary = [column for column in candidates if all(truth(cell) is not None for cell in head.cells[column])]
    if len(binary) < 2:
        return
    marks_by_row = [[column for column in binary if column < len(row) and truth(row[column])] for row in head.rows]
    if all(len(marks) == 1 for marks in marks_by_row):
        raise UserError(
            f"{head.manifest}: the columns {head.listed(binary)} are one-hot, a column for each class. Add a column "
            "called label that holds each row's class. In pandas: table['label'] = table[columns].idxmax(axis=1)."
        )
    if len(binary) == len(candidates):
        raise UserError(
            f"{head.manifest}: the columns {head.listed(binary)} look multi-label, and an image can have one class. "
            "Add a column called label that holds it."
        )
