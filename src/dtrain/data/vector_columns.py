"""Matching the values of vector labels to the head's outputs.

As a class is, each value is matched to an output by its name. A validation set may so have its columns in another
order, or lack a tag. Vectors whose values have no names are taken as they are.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np

from dtrain.config import DataConfig
from dtrain.config.labels import UNKNOWN, LabelForm
from dtrain.data.class_numbers import check_count_from_0
from dtrain.data.doubts import doubt
from dtrain.data.index.class_list import ClassList, class_list_of
from dtrain.data.index.spelling import numeral
from dtrain.data.sources.base import Sample, Source
from dtrain.data.sources.view import View
from dtrain.errors import UserError, abbreviate, did_you_mean
from dtrain.runtime.logs import log
from dtrain.runtime.seeding import digest
from dtrain.runtime.selected_rows import in_pieces, select_rows


def all_tags(train: Source, config: DataConfig) -> Sequence[str] | None:
    """The outputs for listed tags, if more is known than those that occur: the stored names, or `--num-classes`."""
    if config.num_classes and _lists_numbers(train):
        return [str(number) for number in range(config.num_classes)]
    return train.wrapped_classes


def _lists_numbers(source: Source) -> bool:
    return source.lists_tags and all(numeral(name) is not None for name in source.classes or ())


def in_order_of(outputs: Sequence[str], source: Source, form: LabelForm, config: DataConfig) -> Source:
    """`source`, whose labels are vectors, with a value for each of `outputs`. That is empty if they have no names."""
    if source.classes is None or not outputs or list(source.classes) == list(outputs):
        return source
    (width,) = source.label_shape()
    if width != len(source.classes):
        raise UserError(f"{source.name} has {len(source.classes)} classes, but {width} values in a label. Correct one.")
    places = _places(source, outputs, class_list_of(config) or ClassList(outputs))
    missing = abbreviate(repr(outputs[place]) for place in sorted(set(range(len(outputs))) - set(places)))
    if missing and form != "tags":
        raise UserError(f"{source.name} has no column for {missing}. Name every target with --label-field.")
    if missing and not source.lists_tags:
        log.info(f"{source.name} has no column for {missing}, so those tags are left out of its loss and its scores.")
    how = (np.array(places, np.int64), len(outputs), 0 if source.lists_tags else UNKNOWN)
    view = _Changed(source, partial(_reordered, *how), (len(outputs),), how)
    view.classes = outputs
    return view


def with_minus_one_read(source: Source, config: DataConfig) -> Source:
    """`source`, whose labels are tags, with -1 as `--minus-one` says."""
    if config.minus_one != "negative":
        return source
    if config.blank_labels == "unknown":
        raise UserError("--minus-one negative leaves no value for --blank-labels unknown. Write 0 for -1 in the data.")
    return _Changed(source, _as_absent, source.label_shape(), ("without unknowns",))


def doubt_tags(train: Source, config: DataConfig) -> None:
    """Refuse tags that are numbers which may count from 1, and a class whose negatives may be written as -1."""
    listed = class_list_of(config)
    if listed and listed.numbers is None and _lists_numbers(train):
        check_count_from_0([int(name) for name in train.classes or ()], train.name, listed.names, config)
    if config.minus_one or train.lists_tags or not train.labels_at_hand or not train.label_shape():
        return
    has_unknown = has_negative = np.zeros(train.label_shape(), bool)
    for labels in in_pieces(train.labels):
        has_unknown = has_unknown | (labels == UNKNOWN).any(0)
        has_negative = has_negative | (labels == 0).any(0)
    numbers = np.flatnonzero(has_unknown & ~has_negative).tolist()
    if numbers:
        names = abbreviate(repr(train.classes[number] if train.classes else number) for number in numbers)
        doubt(
            f"In {train.name}, no image is a negative of {names} if -1 means unknown. If it means absent, give "
            "--minus-one negative; otherwise --minus-one unknown."
        )


def _places(source: Source, outputs: Sequence[str], listed: ClassList) -> list[int]:
    """The output of each of the source's values. A tag that is a bare number may stand for a class of `listed`."""
    place_of_name = {name: place for place, name in enumerate(outputs)}
    names = list(source.classes or ())
    if _lists_numbers(source):
        name_of_number = {number: name for name, number in listed.label_of_each_name().items() if name in place_of_name}
        names = [name_of_number.get(int(name), name) for name in names]

    unknown = [name for name in names if name not in place_of_name]
    if unknown:
        cure = "Name the right columns with --label-field."
        if source.lists_tags:
            cure = "Correct them, or --label-separator; or train with every tag listed in --classes FILE."
        raise UserError(
            f"{source.name} has labels that the model has no output for: {abbreviate(map(repr, unknown))}."
            f"{did_you_mean(unknown[0], outputs)} The outputs are {abbreviate(outputs)}. {cure}"
        )
    if len(set(names)) < len(names):
        raise UserError(f"{source.name} writes one tag in two ways, as in 7 and 07. Spell them alike.")
    return [place_of_name[name] for name in names]


def _as_absent(labels: np.ndarray) -> np.ndarray:
    return np.where(labels == UNKNOWN, 0, labels)


def _reordered(places: np.ndarray, width: int, filler: int, labels: np.ndarray) -> np.ndarray:
    """`labels` with their values at `places`, and with `filler` in the other places."""
    result = np.full((*labels.shape[:-1], width), filler, labels.dtype)
    result[..., places] = labels
    return result


class _Changed(View):
    """`base` with `change` applied to its labels, which then have this `shape`. `how` goes into the fingerprint."""

    def __init__(self, base: Source, change: Callable[..., np.ndarray], shape: tuple[int, ...], how: tuple) -> None:
        super().__init__(base)
        self._change = change
        self._shape = shape
        self._how = how

    @cached_property
    def labels(self) -> np.ndarray:
        return select_rows(self._base.labels, np.arange(len(self)), self._change)

    def label_shape(self) -> tuple[int, ...]:
        return self._shape

    def read(self, index: int) -> Sample:
        images, label = self._base.read(index)
        return images, self._change(label)

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._base.fingerprint, *self._how)
