"""Which of a manifest's columns hold the images, the label and the split."""

from typing import NamedTuple

from dtrain.config import DataConfig
from dtrain.data.sources.image_files import is_image_name
from dtrain.data.sources.manifest.tables import PATH_NAMES, column_key
from dtrain.data.sources.spelling import split_name
from dtrain.errors import UserError, abbreviate

_LABEL_NAMES = (
    "label", "class", "target", "category", "classname", "labelname", "labels", "cls", "classid", "labelid", "y",
)  # fmt: skip
_SPLIT_NAMES = ("split", "set", "subset", "partition", "phase", "usage")
_INDEX_NAMES = ("", "index", "idx", "id", "row", "unnamed0")


class Columns(NamedTuple):
    images: list[int]
    label: int | None
    split: int | None
    names: list[str]


def find_columns(
    header: list[str] | None, rows: list[list[str]], config: DataConfig, labelled: bool, name: str
) -> Columns:
    """`rows` are the first few. Where more than one reading is possible, the user has to choose."""
    names = header or [str(n) for n in range(1, len(rows[0]) + 1)]
    keys = [column_key(title) for title in names]
    values = [[row[n] for row in rows if n < len(row) and row[n]] for n in range(len(names))]

    def chosen(wanted: str, flag: str) -> int:
        if column_key(wanted) in keys:
            return keys.index(column_key(wanted))
        if wanted.isdecimal() and len(wanted) < 6 and 1 <= int(wanted) <= len(names):
            return int(wanted) - 1
        raise UserError(f"{flag} {wanted}: {name} has no such column, only {abbreviate(names, 20)}.")

    def by_name(candidates: tuple[str, ...], among: list[int]) -> list[int]:
        for key in candidates:
            if len(found := [n for n in among if keys[n] == key]) > 1:
                raise UserError(f"{name} has two columns called {names[found[0]]!r}. Remove one.")
            if found:
                return found
        return []

    rest = [n for n in range(len(names)) if values[n]]
    images = [chosen(wanted, "--image-field") for wanted in config.image_field]
    images = (
        images
        or [n for n in rest if 2 * sum(map(is_image_name, values[n])) > len(values[n])]
        or by_name(PATH_NAMES, rest)
    )
    if not images:
        raise UserError(
            f"{name} has no column of image files among {abbreviate(names, 20)}. Name it with --image-field."
        )
    rest = [n for n in rest if n not in images]
    label = (
        [chosen(config.label_field, "--label-field")]
        if config.label_field
        else by_name(_LABEL_NAMES, list(range(len(names))))
    )
    rest = [n for n in rest if n not in label]
    split = [chosen(config.split_field, "--split-field")] if config.split_field else by_name(_SPLIT_NAMES, rest)
    if not split and len(rest + label) > 1:
        split = [n for n in rest if 2 * sum(map(bool, map(split_name, values[n]))) > len(values[n])][:1]
    label = label or [n for n in rest if n not in split and keys[n] not in _INDEX_NAMES]
    if labelled and len(label) != 1:
        raise UserError(
            f"{name}: cannot tell which column holds the label among {abbreviate(names, 20)}. Name it with --label-field."
        )
    return Columns(images, label[0] if labelled else None, split[0] if split else None, names)
