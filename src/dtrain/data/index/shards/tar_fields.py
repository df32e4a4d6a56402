"""Finding a sample's images and its label among its members in a tar file."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from dtrain.data.index.image_files import EXTENSIONS
from dtrain.data.index.shards.tar_headers import MAX_FIELD_BYTES, Damage, Span
from dtrain.data.index.spelling import nfc
from dtrain.data.index.vector_labels import LabelReading
from dtrain.errors import abbreviate

# Where a label is looked for if the user has not said, in this order.
_LABEL_FIELDS = ("cls", "cls.txt", "class", "label", "json")
_JSON_KEYS = ("label", "cls", "class", "class_id", "class_index", "target")
_EXACT_FLOAT_LIMIT = 2**53  # from here on, two whole numbers can be the same float64

Members = dict[str, Span]  # one sample's, by their field in lower case


class Fields(NamedTuple):
    """What to read of each sample.

    Attributes:
        images: The fields that hold its images. If there are none, its one image is found by its extension.
        label: The field that holds its label, or `json.KEY` for a key in one. If None, the usual ones are tried.
            Several give a value each.
        labelled: False if no label is read.
        classes: The number of each class, for labels that are names.
        reading: How labels of several values are read.
    """

    images: Sequence[str] = ()
    label: tuple[str, ...] = ()
    labelled: bool = True
    classes: Mapping[str, int] = {}
    reading: LabelReading = LabelReading()


def image_spans(key: str, members: Members, wanted: Sequence[str]) -> list[Span]:
    """Where the sample's images are: one for each of the fields `wanted`, or its only image. [] if one is missing."""
    if wanted:
        return _named_images(members, wanted)
    for extension in EXTENSIONS:
        if extension in members:
            return [members[extension]]
    image_fields = [field for field in members if field.rpartition(".")[2] in EXTENSIONS]  # such as `left.jpg`
    if len(image_fields) > 1:
        raise Damage(f"the sample {key} has several images ({abbreviate(image_fields)}). Choose with --image-field")
    return [members[field] for field in image_fields]


def _named_images(members: Members, wanted: Sequence[str]) -> list[Span]:
    """The name `face` finds the field `face`, or else `face.jpg`, `face.png` and so on."""
    spans = []
    for name in wanted:
        name = name.lower()
        field = _first_present([name, *(f"{name}.{extension}" for extension in EXTENSIONS)], members)
        if field is None:
            return []
        spans.append(members[field])
    return spans


def label_value(descriptor: int, key: str, members: Members, wanted: str | None, may_be_null: bool = False) -> Any:
    """The sample's label as the tar file `descriptor` holds it: text, or a JSON value."""
    field = _label_field(members, wanted)
    if field is None:
        raise Damage(f"the sample {key} has no label, only {abbreviate(members)}. --label-field names the field")
    offset, size = members[field]
    if size > MAX_FIELD_BYTES:
        raise Damage(f"{key}.{field} is over the limit of {MAX_FIELD_BYTES:,} bytes for a label")
    text = os.pread(descriptor, size, offset).decode("utf-8-sig", errors="replace").strip()
    if not field.endswith("json"):
        return text
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        raise Damage(f"the label of the sample {key} is {text!r:.40}, which is not valid JSON") from None
    if isinstance(value, dict):
        return _label_in_object(value, key, field, wanted, may_be_null)
    return value


def single_label(value: Any, key: str, classes: Mapping[str, int]) -> float:
    """What `label_value` returned for the sample `key`, as a class number or a float target."""
    number = None
    with suppress(ValueError, OverflowError):  # it is no number
        number = _as_number(value, classes)
    if number is None and isinstance(value, list):
        raise Damage(
            f"the labels look multi-label: that of the sample {key} is {value!r:.40}. --task multi-label reads those"
        )
    if number is None:
        raise Damage(
            f"the label of the sample {key} is {value!r:.40}, which is neither a number nor in --classes "
            "(--task multi-label reads several tags)"
        )
    return number


def label_origin(descriptor: int, members: Members, wanted: str | None) -> str | None:
    """Where `label_value` finds this sample's label, as `--label-field` would name it: `cls`, or `json.target`."""
    field = _label_field(members, wanted)
    if field is None or not field.endswith("json"):
        return field
    if wanted is not None and wanted != field:
        return wanted
    offset, size = members[field]
    document = json.loads(os.pread(descriptor, size, offset).decode("utf-8-sig", errors="replace"))
    if isinstance(document, dict):
        return f"{field}.{_first_present(_JSON_KEYS, document)}"
    return field


def _label_field(members: Members, wanted: str | None) -> str | None:
    """`--label-field a.b` may mean the field `a.b`, a key in the field `a`, or a key in the field `json`."""
    if not wanted:
        return _first_present(_LABEL_FIELDS, members)
    return _first_present([wanted.lower(), wanted.partition(".")[0].lower(), "json"], members)


def _label_in_object(document: dict[str, Any], key: str, field: str, wanted: str | None, may_be_null: bool) -> Any:
    names: Sequence[str] = _JSON_KEYS
    if wanted is not None and wanted != field:
        names = [wanted.removeprefix(f"{field}.")]
    name = _first_present(names, document)
    if name is None or (document[name] is None and not may_be_null):
        raise Damage(f"the sample {key} has no label in its {field}. Name it: --label-field json.KEY")
    return document[name]


def _as_number(value: Any, classes: Mapping[str, int]) -> float | None:
    """A class name's number, or the number that `value` is. Digits are always a number, never a name."""
    if isinstance(value, str) and not value.isdecimal() and nfc(value) in classes:
        return classes[nfc(value)]
    if not isinstance(value, str | int | float):
        return None
    number = float(value)
    return number if abs(number) < _EXACT_FLOAT_LIMIT else None  # NaN and infinity fail the comparison too


def _first_present(candidates: Sequence[str], mapping: Mapping[str, Any]) -> str | None:
    for candidate in candidates:
        if candidate in mapping:
            return candidate
    return None
