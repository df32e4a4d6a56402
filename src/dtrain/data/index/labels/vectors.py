"""Labels of several values, as manifests and shards write them, turned into rows of an array.

With the tags haze, road and water, these all give the row [1, 1, 0]:

    haze road       haze|road       ["haze", "road"]        one cell that lists the tags
    [1, 1, 0]                                               one cell that holds the vector
    1,1,0                                                   a column for each tag

Every function takes *places*: each distinct label, with where it first stands, such as "list.csv, line 7". It
returns a row for each of them, in their order.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dtrain.config import DataConfig
from dtrain.config.labels import UNKNOWN, LabelForm
from dtrain.data.index.labels.cells import Cell, clean, number_or_truth, refuse_misspelt
from dtrain.data.index.spelling import nfc
from dtrain.errors import UserError, abbreviate

MOST_VALUES = 4_000_000_000  # samples times classes
_MOST_TAGS = 100  # in one label
_QUOTED_ITEM = re.compile(r"""'[^']*'|"[^"]*"|[^\s,]+""")  # or a number beside such items
_SEPARATORS = "|;,"  # besides spaces
_BLANKS = {"", "nan", "na", "n/a", "#n/a", "null", "none"}


class LabelReading(NamedTuple):
    """What the user has said of how to read labels.

    Attributes:
        form: What a label must be, or None if no `--task` says.
        separator: `--label-separator`.
        blank: `--blank-labels`.
    """

    form: LabelForm | None = None
    separator: str | None = None
    blank: str | None = None

    @classmethod
    def of(cls, config: DataConfig) -> "LabelReading":
        return cls(config.label_form, config.label_separator, config.blank_labels)


class Vectors(NamedTuple):
    """Labels as an array.

    Attributes:
        rows: int8 [labels, K] of tags, or float64 [labels, K] of numbers.
        names: What each of the K values is called, or None.
        how: How the cells were read, for the log.
        lists_tags: Whether the cells listed their tags, so that a tag which none of them lists is absent from all.
    """

    rows: np.ndarray
    names: list[str] | None
    how: str
    lists_tags: bool = False


def is_mark(cell: str) -> bool:
    """Whether `cell` could stand in a column for one tag: it is 1, 0, -1, true, false or blank."""
    return cell.casefold() in _BLANKS or number_or_truth(cell) in (1, 0, UNKNOWN)


def are_marks(values: np.ndarray) -> np.ndarray:
    """For each value, whether it is 1, 0 or -1."""
    return (values == 1) | (values == 0) | (values == UNKNOWN)


def read_columns(places: Mapping[Cell, str], titles: Sequence[str], reading: LabelReading) -> Vectors:
    """Labels that have a cell for each of `titles`."""
    values: dict[str, float] = {}  # most tables have a handful of distinct cells
    rows = np.empty((len(places), len(titles)), np.int8 if reading.form == "tags" else np.float64)
    for row, (cells, place) in zip(rows, places.items(), strict=True):
        for title, cell in zip(titles, cells, strict=True):
            if cell not in values:
                values[cell] = _value_of(cell, f"{place}: column {title!r}", reading)
        row[:] = [values[cell] for cell in cells]
    return Vectors(rows, list(titles), how=f"a column for each of {abbreviate(map(repr, titles), 20)}")


def read_cells(places: Mapping[Cell, str], reading: LabelReading, classes: Collection[str] = ()) -> Vectors:
    """Labels that each stand in one cell. A cell that is one of `classes` is one tag, though it has spaces."""
    labels = [as_list(label) for label in places]
    if reading.form != "tags" or _are_vectors(labels, len(classes)):
        return _read_vectors(labels, list(places.values()), reading)

    separator = reading.separator or _guess_separator(labels, list(places.values()))
    tag_lists = [_split(label, separator, classes) for label in labels]
    first_places: dict[str, str] = {}
    for tags, place in zip(tag_lists, places.values(), strict=True):
        for tag in tags:
            first_places.setdefault(tag, place)
    refuse_misspelt(first_places, classes)
    names = sorted(first_places)
    check_size(len(places), len(names), next(iter(places.values())))
    column_of = {name: column for column, name in enumerate(names)}
    rows = np.zeros((len(places), len(names)), np.int8)
    for row, tags in zip(rows, tag_lists, strict=True):
        row[[column_of[tag] for tag in tags]] = 1

    how = "lists of tags"
    if any(isinstance(label, str) and label for label in labels):
        how = f"tags, separated by {'spaces' if separator.isspace() else repr(separator)} (--label-separator chooses)"
    return Vectors(rows, names, how, lists_tags=True)


def as_list(label: Cell) -> Cell:
    """Text such as `['haze', 'road']`, which pandas writes for a list, as its items. Other text stays as it is."""
    if isinstance(label, tuple) or not (label.startswith("[") and label.endswith("]")):
        return label
    inside = label[1:-1]
    if "'" in inside or '"' in inside:  # NumPy prints an array without commas
        return tuple(map(clean, _QUOTED_ITEM.findall(inside)))
    return tuple(item.strip() for item in inside.split("," if "," in inside else None))


def combined_tags(names: Collection[str], is_titled_tags: bool) -> list[str]:
    """Those of the distinct labels `names` that may list several tags, such as "Mass|Nodule" or "haze road".

    No ordinary name holds a bar or a semicolon. Many hold a space or a comma, so there the other names must show it.
    """
    separators = r"[|;,\s]" if is_titled_tags else r"[|;]"
    plain = [name for name in names if re.search(separators, name) or isinstance(as_list(name), tuple)]
    by_separator = (_recombined(names, separator) for separator in (",", "+", "/", "&", None))
    return plain or next(filter(None, by_separator), [])


def _recombined(names: Collection[str], separator: str | None) -> list[str]:
    """The names that are another name with one more part, or whose parts come first in one name and last in another.

    Parts that are words must all recur, which "sea" does not in "sea lion" beside "lion".
    """
    parts_of = {name: [part.strip() for part in name.split(separator, _MOST_TAGS)] for name in names}
    tag_sets = {frozenset(parts) for parts in parts_of.values()}
    uses = Counter(part for parts in parts_of.values() for part in set(parts))
    several = {name: parts for name, parts in parts_of.items() if len(set(parts)) > 1}
    if separator is None:
        several = {name: parts for name, parts in several.items() if all(uses[part] > 1 for part in parts)}
    at_both_ends = {parts[0] for parts in several.values()} & {parts[-1] for parts in several.values()}
    found = [
        name
        for name, parts in several.items()
        if at_both_ends.intersection(parts) or any(frozenset(parts) - {part} in tag_sets for part in parts)
    ]
    if len(found) >= len(names) / 5:
        return found
    # A few names do so by chance, as "tiger cat" does beside "tiger" and "Persian cat". Then all parts must be labels.
    is_small_vocabulary = len(uses) <= len(names)
    return [name for name in found if is_small_vocabulary and all(part in names for part in several[name])]


def wants_one_class(form: LabelForm | None, classes: Sequence[str] | None, config: DataConfig) -> bool:
    """Whether a source's labels are to be classes. Without `--task`, they are if anything names or counts classes."""
    if form:
        return form == "class"
    return bool(classes or config.classes or config.num_classes)


def as_classes(rows: np.ndarray, form: LabelForm | None, place_of: Callable[[int], str]) -> np.ndarray:
    """One-hot vectors, [N, K], as class numbers, int64 [N].

    They could be tags as well, so the `form` must be "class". `place_of` says where a row stands.
    """
    is_one_hot = ((rows == 1).sum(1) == 1) & ((rows != 0).sum(1) == 1)
    if form == "class" and is_one_hot.all():
        return rows.argmax(1).astype(np.int64)
    row = int(is_one_hot.argmin())
    problem = f"{place_of(row)}: the label is the vector [{abbreviate((f'{value:g}' for value in rows[row]), 20)}]"
    raise UserError(
        f"{problem}. Give --task multi-label for tags, --task regression for targets, or --task classification if "
        "every label has a single 1."
    )


def check_size(samples: int, classes: int, place: str) -> None:
    """Refuse labels that would not fit in memory as an array."""
    if samples * classes > MOST_VALUES:
        raise UserError(
            f"{place}: {samples:,} labels of {classes:,} classes are over the limit of {MOST_VALUES:,} values. "
            "Check that --label-field and --label-separator are right, or leave out the rarest tags."
        )


def _value_of(cell: str, where: str, reading: LabelReading) -> float:
    if cell.casefold() in _BLANKS:
        if reading.blank and reading.form in ("tags", "class"):
            return UNKNOWN if reading.blank == "unknown" else 0
        raise UserError(
            f"{where} is blank. Fill it in; or, with --task multi-label, give --blank-labels negative or "
            "--blank-labels unknown."
        )
    number = number_or_truth(cell)
    if reading.form == "tags" and number not in (1, 0, UNKNOWN):
        raise UserError(f"{where} holds {cell[:80]!r}. A tag is 1 if present, 0 if absent, and -1 if unknown.")
    if number is None:
        raise UserError(f"{where} holds {cell[:80]!r}, which is no number. If it is a tag, give --task multi-label.")
    return number


def _are_vectors(labels: Sequence[Cell], known_classes: int) -> bool:
    """Whether `labels` are lists such as [1, 0, 0, -1], and not lists of class numbers such as [0] and [0, 3]."""
    if not all(isinstance(label, tuple) and all(map(is_mark, label)) for label in labels):
        return False
    longest = max(map(len, labels))
    if longest > 2:  # only two class numbers are marks too
        return True
    return all(len(label) == (known_classes or 2) for label in labels)


def _read_vectors(labels: Sequence[Cell], places: Sequence[str], reading: LabelReading) -> Vectors:
    width = len(labels[0])
    rows = []
    for label, place in zip(labels, places, strict=True):
        if isinstance(label, str) or len(label) != width or not label:
            raise UserError(
                f"{place}: the label {label!r:.80} is not a list of numbers, as long as the others. Correct it; or, if "
                "it lists tags, give --task multi-label."
            )
        rows.append([_value_of(cell, f"{place}: a value of the label", reading) for cell in label])
    return Vectors(np.array(rows, np.int8 if reading.form == "tags" else np.float64), None, f"vectors of {width}")


def _guess_separator(labels: Sequence[Cell], places: Sequence[str]) -> str:
    """The one of `|`, `;` and `,` that the cells hold, or else a space."""
    found: dict[str, str] = {}
    for label, place in zip(labels, places, strict=True):
        for separator in _SEPARATORS:
            if isinstance(label, str) and separator in label:
                found.setdefault(separator, place)
    if len(found) > 1:
        first, second, *_ = found
        raise UserError(
            f"{found[second]}: the tags could be separated by {first!r} or by {second!r}. "
            f"Choose, as in --label-separator {first!r}."
        )
    return next(iter(found), " ")


def _split(label: Cell, separator: str, classes: Collection[str]) -> list[str]:
    tags: Sequence[str] = label
    if isinstance(label, str):
        tags = [label] if label in classes else label.split(None if separator == " " else separator)
    return [nfc(tag.strip()) for tag in tags if tag.strip()]
