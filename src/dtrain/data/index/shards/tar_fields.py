"""Finding a sample's images, its label and its group among its members in a tar file."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from dtrain.data.index.labels.cells import title_key
from dtrain.data.index.labels.columns import GROUP_TITLES
from dtrain.data.index.table import EXTENSIONS
from dtrain.data.index.tar_members import MAX_FIELD_BYTES, Damage, Span
from dtrain.errors import abbreviate

PACKED_FIELD = "meta.json"  # the member in which `dtrain pack` keeps a sample's group and fold
# Where a label is looked for if the user has not said, in this order.
_LABEL_FIELDS = ("cls", "cls.txt", "class", "label", "json")
_JSON_KEYS = ("label", "cls", "class", "class_id", "class_index", "target")

Members = dict[str, Span]  # one sample's, by their field in lower case


def key_and_field(path: str) -> tuple[str, str]:
    """`dogs/001.JPG` gives ("dogs/001", "jpg"). The field is "" for what is of no sample, such as `._001.jpg`."""
    folder, slash, name = path.rpartition("/")
    stem, _, field = name.partition(".")
    return folder + slash + stem, field.lower() if stem and not path.startswith("__MACOSX/") else ""


def image_fields(key: str, members: Members, wanted: Sequence[str]) -> list[str]:
    """The fields of the sample's images: one for each name `wanted`, or that of its only image. [] if one is missing.

    The name `face` finds the field `face`, or else `face.jpg`, `face.png` and so on.
    """
    if wanted:
        names = [name.lower() for name in wanted]
        found = [_first_present([name, *(f"{name}.{ending}" for ending in EXTENSIONS)], members) for name in names]
        return [field for field in found if field] if all(found) else []
    plain = _first_present(EXTENSIONS, members)
    if plain:
        return [plain]
    fields = [field for field in members if field.rpartition(".")[2] in EXTENSIONS]  # such as `left.jpg`
    if len(fields) > 1:
        raise Damage(f"the sample {key} has several images ({abbreviate(fields)}). Choose with --image-field")
    return fields


def find_label(descriptor: int, key: str, members: Members, wanted: str | None) -> tuple[Any, str]:
    """The sample's label, as text or a JSON value; and where it is, as `--label-field` would say: `json.target`.

    `--label-field a.b` may mean the field `a.b`, a key in the field `a`, or a key in the field `json`.
    """
    candidates = (wanted.lower(), wanted.partition(".")[0].lower(), "json") if wanted else _LABEL_FIELDS
    field = _first_present(candidates, members)
    if field is None:
        raise Damage(f"the sample {key} has no label, only {abbreviate(members)}. --label-field names the field")
    if members[field][1] > MAX_FIELD_BYTES:
        raise Damage(f"{key}.{field} is over the limit of {MAX_FIELD_BYTES:,} bytes for a label")
    text = _content(descriptor, members[field])
    if not field.endswith("json"):
        return text, field
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        raise Damage(f"the label of the sample {key} is {text!r:.40}, which is not valid JSON") from None
    if not isinstance(value, dict):
        return value, field
    name = _first_present([wanted.removeprefix(f"{field}.")] if wanted and wanted != field else _JSON_KEYS, value)
    if name is None:
        raise Damage(f"the sample {key} has no label in its {field}. Name it: --label-field json.KEY")
    return value[name], f"{field}.{name}"


def has_label(descriptor: int, key: str, members: Members, wanted: str | None = None) -> bool:
    """Whether the field `wanted`, or else one of the usual ones, holds a label. Boxes in `001.xml` are none."""
    try:
        find_label(descriptor, key, members, wanted)
    except Damage:
        return False
    return True


def find_text(descriptor: int, members: Members, wanted: str) -> str:
    """The sample's group or fold, or "" if it has none.

    `patient` is the field `patient` or `patient.txt`, or a key in a JSON field. `json.patient` names both.
    """
    plain = _first_present([wanted.lower(), f"{wanted.lower()}.txt"], members)
    if plain:
        return _content(descriptor, members[plain])
    before, _, after = wanted.rpartition(".")
    for field, name in ((before.lower(), after), ("json", wanted), (PACKED_FIELD, wanted)):
        if field in members:
            with suppress(ValueError, AttributeError, RecursionError):  # it is no JSON object
                value = json.loads(_content(descriptor, members[field])).get(name)
                if isinstance(value, str | int | float):
                    return str(value).strip()
    return ""


def titled_groups(descriptor: int, members: Members) -> list[str]:
    """The sample's fields, and keys in its field `json`, that have a group's title, as `find_text` takes them."""
    names = [field.removesuffix(".txt") for field in members]
    if "json" in members:
        with suppress(ValueError, AttributeError, RecursionError):  # it is no JSON object
            names += json.loads(_content(descriptor, members["json"])).keys()
    return [name for name in names if title_key(name) in GROUP_TITLES and find_text(descriptor, members, name)]


def _content(descriptor: int, span: Span) -> str:
    offset, size = span
    return os.pread(descriptor, min(size, MAX_FIELD_BYTES), offset).decode("utf-8-sig", errors="replace").strip()


def _first_present(candidates: Sequence[str], mapping: Mapping[str, Any]) -> str | None:
    return next((candidate for candidate in candidates if candidate in mapping), None)
