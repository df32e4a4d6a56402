"""Cells as labels: class names, class numbers, float targets, or vectors. Cells with two readings are refused.

`read_labels` sees all the cells of some data, and finds its classes. `shard_labels` sees one shard's, so it has to be
told the classes. Both take a list of cells for each column of the label, and work on the distinct labels only.
"""

import re
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dtrain.config import DataConfig
from dtrain.config.labels import LabelForm
from dtrain.data.doubts import doubt
from dtrain.data.index.class_list import class_list_of
from dtrain.data.index.labels import vectors
from dtrain.data.index.labels.cells import NESTED, Cell, as_text, plain_number, refuse_misspelt, title_key
from dtrain.data.index.labels.vectors import LabelReading, Vectors
from dtrain.data.index.spelling import nfc, numeral
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import log
from dtrain.runtime.selected_rows import select_rows

# A number as a spreadsheet may show it: `1,234.5`, `$12`, `(3)`, `45%`. The escapes are a minus, a euro and a pound.
_FORMATTED_NUMBER = re.compile(r"[-+\u2212'($\u20ac\u00a3\s]*\d[\d.,'\s]*[%)\u20ac$-]?")
_EXACT_FLOAT_LIMIT = 2**53  # from here on, two whole numbers can be the same float64

Place = Callable[[int], str]  # says where a row stands, such as "list.csv, line 7"


class Labels(NamedTuple):
    """The labels of some rows. See `Source` for all but the last two attributes.

    Attributes:
        are_names: Whether `classes` are just the names that occur, so that some of the rows may have fewer.
        stored_tags: All the tags that the file names, whether or not they occur.
    """

    labels: np.ndarray
    classes: Sequence[str] | None = None
    label_form: LabelForm | None = None
    lists_tags: bool = False
    are_names: bool = False
    stored_tags: Sequence[str] | None = None

    def take(self, rows: np.ndarray) -> "Labels":
        """The labels that these rows would have in a file of their own, but read by the whole file's rule."""
        if not (self.are_names and self.classes):
            return self._replace(labels=select_rows(self.labels, rows))
        used, labels = np.unique(self.labels[rows], return_inverse=True)
        return self._replace(labels=labels.astype(np.int64), classes=[self.classes[number] for number in used])


def read_labels(
    columns: Sequence[Sequence[Cell]], titles: Sequence[str], config: DataConfig, name: str, place: Place
) -> Labels:
    """The labels of all the rows of the table `name`. `place` says where a row stands in it, such as "line 7"."""
    reading = LabelReading.of(config)
    first_rows, which = _distinct(columns, reading)
    places = {label: f"{name}, {place(row)}" for label, row in first_rows.items()}
    listed = class_list_of(config)
    found = _read_vectors(places, titles, reading, set(listed.names) if listed else (), one_column_of_marks=True)
    if found is None:
        texts = {as_text(label): where for label, where in places.items()}
        labels = _read_single_labels(texts, config)
        if labels.are_names and not (config.label_form or listed):
            _doubt_combined_tags(texts, is_titled_tags=title_key(titles[0]) == "tags")
        return labels.take(which)

    log.info(f"{name}: the labels are read as {found.how}.")
    vectors.check_size(len(which), found.rows.shape[1], name)
    if not found.rows.size:
        raise UserError(f"{name}: no image has a tag. Name the column of tags with --label-field.")
    form = reading.form
    if form is None and len(titles) > 1 and not vectors.are_marks(found.rows).all():  # a list may be of tags
        form = "numbers"
    if form in ("class", None):
        return Labels(vectors.as_classes(found.rows, form, list(places.values()).__getitem__)[which], found.names)
    return Labels(select_rows(found.rows, which), found.names, form, found.lists_tags)


def shard_labels(
    columns: Sequence[Sequence[Cell]],
    titles: Sequence[str],
    reading: LabelReading,
    classes: Mapping[str, int],
    place: Place,
) -> np.ndarray:
    """The labels of one shard: float64 [N]; or for vectors float64 [N, K], and for tags int8 [N, K].

    Args:
        columns: For each field of the label, every sample's cell.
        titles: The names of those fields, if there are several.
        reading: What the user has said of how to read labels.
        classes: The number of each class, for labels that are names. Listed tags come out in its order.
        place: Says where a sample stands, such as "001 in train-0.tar".
    """
    first_rows, which = _distinct(columns, reading)
    places = {label: place(row) for label, row in first_rows.items()}
    found = _read_vectors(places, titles, reading, classes, one_column_of_marks=False) if places else None
    if found is None:
        numbers = [_number_in_shard(as_text(label), classes, where) for label, where in places.items()]
        return np.array(numbers, np.float64)[which]
    if found.lists_tags:
        return _by_class_list(found, classes, list(places.values()))[which]
    return found.rows[which]


def _distinct(columns: Sequence[Sequence[Cell]], reading: LabelReading) -> tuple[dict[Cell, int], np.ndarray]:
    """Each distinct label with its first row; and for each row, int64, which of those it has."""
    cells = columns[0] if len(columns) == 1 else zip(*(map(as_text, column) for column in columns), strict=True)
    first_rows: dict[Cell, int] = {}
    rows = array("q")
    for row, cell in enumerate(cells):
        if isinstance(cell, tuple) and len(cell) == 1 and reading.form != "tags":
            (cell,) = cell
        rows.append(first_rows.setdefault(nfc(cell) if isinstance(cell, str) else cell, row))
    return first_rows, np.searchsorted(list(first_rows.values()), rows).astype(np.int64, copy=False)


def _read_vectors(
    places: Mapping[Cell, str],
    titles: Sequence[str],
    reading: LabelReading,
    classes: Collection[str],
    one_column_of_marks: bool,
) -> Vectors | None:
    """None if each label is one class or one number. `one_column_of_marks` lets 1 and 0 mark the tag in the title."""
    if NESTED in places:
        raise UserError(
            f"{places[NESTED]}: the label is no flat list, text or number. Name another with --label-field."
        )
    if len(titles) > 1:
        return vectors.read_columns(places, titles, reading)
    if reading.form == "tags":
        are_marks = any(places) and all(isinstance(label, str) and vectors.is_mark(label) for label in places)
        if one_column_of_marks and are_marks and not reading.separator:
            return vectors.read_columns({(as_text(label),): where for label, where in places.items()}, titles, reading)
        return vectors.read_cells(places, reading, classes)

    labels = [vectors.as_list(label) if reading.form == "numbers" else label for label in places]
    return vectors.read_cells(places, reading) if any(isinstance(label, tuple) for label in labels) else None


def _read_single_labels(places: Mapping[str, str], config: DataConfig) -> Labels:
    """The distinct labels in `places` as numbers if all are, and otherwise as names."""
    listed = set(_listed_names(config, places))
    are_listed = places.keys() <= listed
    if not are_listed and all(_exact_number(text) is not None for text in places):
        numbers = np.array([float(text) for text in places])
        return Labels(numbers if (numbers % 1).any() else numbers.astype(np.int64))
    refuse_misspelt(places, listed)
    if not are_listed:
        _refuse_unless_names(places, must_be_numbers=config.label_form == "numbers")
    number_of = {text: number for number, text in enumerate(sorted(places))}
    return Labels(np.array([number_of[text] for text in places], np.int64), list(number_of), are_names=True)


def _doubt_combined_tags(places: Mapping[str, str], is_titled_tags: bool) -> None:
    combined = vectors.combined_tags(places.keys(), is_titled_tags)
    if combined:
        doubt(
            f"{places[combined[0]]}: the label {combined[0][:80]!r} may be several tags, or the name of one class. "
            "Give --task multi-label for tags, or --task classification."
        )


def _listed_names(config: DataConfig, texts: Collection[str]) -> Sequence[str]:
    """The names in `--classes`, unless `texts` are whole numbers, which class_numbers.py matches to the classes."""
    listed = class_list_of(config)
    if listed is None:
        return ()
    numerals = [numeral(name) for name in listed.names if numeral(name) is not None]
    is_each_number_one_name = len(set(numerals)) == len(numerals)  # not so with the classes 1 and 01
    if is_each_number_one_name and all(numeral(text) is not None for text in texts):
        return ()
    return listed.as_spelled_in(texts).names


def _refuse_unless_names(places: Mapping[str, str], must_be_numbers: bool) -> None:
    """Refuse numbers among names, and labels that all look like numbers in another notation."""
    numbers = [text for text in places if plain_number(text) is not None]
    words = [text for text in places if _exact_number(text) is None]
    if must_be_numbers or numbers or all(map(_FORMATTED_NUMBER.fullmatch, words)):
        odd = numbers[0] if 0 < len(numbers) < len(words) else words[0]
        raise UserError(
            f"{places[odd]}: the label {odd[:80]!r} is unlike the others, or is not a plain number. Write numbers as "
            "1234.5. If these are class names, list them in --classes FILE; if they are tags, give --task multi-label."
        )


def _exact_number(text: str) -> float | None:
    number = plain_number(text)
    return number if number is not None and abs(number) < _EXACT_FLOAT_LIMIT else None


def _number_in_shard(text: str, classes: Mapping[str, int], where: str) -> float:
    """A class name's number, or the number that `text` is. Digits are always a number, never a name."""
    if text in classes and not text.isdecimal():
        return classes[text]
    number = {"True": 1.0, "False": 0.0}.get(text, _exact_number(text))  # JSON's true and false
    if number is None:
        raise UserError(
            f"{where}: the label {text[:40]!r} is neither a number nor in --classes. Correct it, or list the classes. "
            "--task multi-label reads several tags."
        )
    return number


def _by_class_list(found: Vectors, classes: Mapping[str, int], places: Sequence[str]) -> np.ndarray:
    """`found.rows`, which have a column for each of one shard's tags, with a column for each class instead."""
    tags = found.names or []
    if not classes:
        raise UserError(
            f"{places[0]}: the samples list their tags, such as {abbreviate(map(repr, tags), 3)}. List every tag in "
            "--classes FILE; or, if they are class numbers, give --num-classes."
        )
    column_of_name = {name: column for column, name in enumerate(classes)}
    column_of_number = {number: column_of_name[name] for name, number in classes.items()}
    rows = np.zeros((len(found.rows), len(classes)), np.int8)
    for tag, has_it in zip(tags, found.rows.T, strict=True):
        number = numeral(tag)
        column = column_of_name.get(tag) if number is None else column_of_number.get(number)
        if column is None:
            raise UserError(
                f"{places[has_it.argmax()]} has the tag {tag[:80]!r}, which is not among the classes "
                f"{abbreviate(classes)}. Correct --classes or --label-separator."
            )
        rows[:, column] |= has_it
    return rows
