"""Which of a manifest's columns hold the images, the label and the split."""

from typing import NamedTuple

from dtrain.config import DataConfig
from dtrain.config.labels import NO_COLUMN
from dtrain.data import format1
from dtrain.data.index.categories import MissingGroups
from dtrain.data.index.image_files import is_heif_name, is_image_name
from dtrain.data.index.manifest import split_columns
from dtrain.data.index.manifest.head import Head
from dtrain.data.index.manifest.label_columns import remaining_label_columns
from dtrain.data.index.manifest.paths import Finder
from dtrain.data.index.manifest.split_columns import SplitColumn
from dtrain.data.index.manifest.table import LABEL_TITLES, PATH_TITLES
from dtrain.errors import UserError, abbreviate


class Columns(NamedTuple):
    """Positions in a row, from 0.

    Attributes:
        images: One column, or several whose images are stacked as channels.
        labels: One column, or one for each class or target. Empty if labels are not wanted.
        rivals: Other columns whose titles call them the label. They must group the rows as the label does.
        splits: Empty if the manifest has no splits, or they are not wanted.
        group: The column of `--group-field`, if it is wanted.
        fold: Likewise that of `--fold-field`.
        names: Every column's title, or its number from 1 if there is no header.
        description: Which columns were taken and why, and which were left out, for the log.
    """

    images: list[int]
    labels: list[int]
    rivals: list[int]
    splits: list[SplitColumn]
    group: int | None
    fold: int | None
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
    labels: list[int] = []
    rivals: list[int] = []
    label_reason = "--label-field"
    if config.label_field and labelled:
        labels = [head.named_by_user(wanted, "--label-field", config) for wanted in config.label_field]
        if len(set(labels)) < len(labels):
            raise UserError(f"--label-field names a column of {head.manifest} twice. Name each once.")
    elif head.declared_label is not None:
        labels, label_reason = [head.declared_label], "the file names its classes"
    group, fold = _group_and_fold_columns(head, config) if labelled else (None, None)
    named = {*labels, group, fold, *(split.column for split in splits)}
    images, image_reason = _image_columns(head, config, finder, [c for c in head.filled if c not in named])
    unused = [column for column in head.filled if column not in images and column not in named]

    if not labels:
        titled = _titled_label_columns(head, config, unused, labelled)
        labels, rivals = titled[:1], titled[1:]
        label_reason = "by its title"
        unused = [column for column in unused if column not in titled]
    # The last column left is the label, even if it says "train".
    must_be_label = labelled and not labels and len(unused) <= 1
    if by_split and not config.split_field and not must_be_label:
        splits = split_columns.guessed_split_columns(head, config, unused)
        split_reason = "by its cells; `--split-field ignore` leaves it out"
        unused = [column for column in unused if column not in [split.column for split in splits]]
    if not labelled:
        labels, rivals = [], []
    elif not labels:
        labels = remaining_label_columns(head, unused, config.label_form)
        label_reason = "the only column left" if len(labels) == 1 else "all that are left; --label-field chooses"

    taken = {*images, *labels, group, fold, *(split.column for split in splits)}
    left_out = [column for column in head.filled if column not in taken]
    if by_split and not splits and not config.split_field and format1.rules(config).true_or_false_columns_give_splits:
        split_columns.warn_of_ignored_splits(head, left_out)

    parts = [f"the images are in column {head.listed(images)} ({image_reason})"]
    if len(images) > 1:
        parts = [f"stacking the columns {head.listed(images)} as channels ({image_reason}; --image-field chooses)"]
    if labels:
        parts.append(f"the label is in column {head.listed(labels)} ({label_reason})")
    if splits:
        parts.append(f"the split is in column {split_columns.describe(head, splits)} ({split_reason})")
    for role, column in (("group", group), ("fold", fold)):
        if column is not None:
            parts.append(f"the {role} is in column {head.listed([column])} (--{role}-field)")
    description = "; ".join(parts) + "."
    if left_out:
        description += f" Left out: {head.listed(left_out)}."
    return Columns(
        images=images,
        labels=labels,
        rivals=rivals,
        splits=splits,
        group=group,
        fold=fold,
        names=head.names,
        description=description,
    )


def _group_and_fold_columns(head: Head, config: DataConfig) -> tuple[int | None, int | None]:
    """These are never guessed."""
    group = fold = None
    if config.group_field and config.group_field != NO_COLUMN:
        try:
            group = head.named_by_user(config.group_field, "--group-field", config)
        except UserError as error:
            raise MissingGroups(str(error)) from None
    if config.fold_field:
        fold = head.named_by_user(config.fold_field, "--fold-field", config)
    return group, fold


def _image_columns(head: Head, config: DataConfig, finder: Finder, free: list[int]) -> tuple[list[int], str]:
    """The columns of images, and how they were told."""
    if head.embedded:
        return list(head.embedded), "it holds their bytes"
    if config.image_field:
        return [head.named_by_user(wanted, "--image-field", config) for wanted in config.image_field], "--image-field"
    if head.declared_image is not None:
        return [head.declared_image], "as in the hub's image folders"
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
    titles = ("tags", *LABEL_TITLES) if config.label_form == "tags" else LABEL_TITLES
    titled = head.titled(titles, unused)
    has_coordinates = bool(head.titled(["x"], unused))
    likely = [column for column in titled if head.keys[column] != "y" or not has_coordinates]
    if titled and not format1.rules(config).label_columns_are_compared:
        if labelled and likely != titled[:1]:
            format1.warn(
                f"{head.manifest}: of several likely columns, {head.listed(titled[:1])} is taken as the label."
            )
        return titled[:1]
    return likely or head.titled(titles, empty)[:1]  # which is then reported as empty
