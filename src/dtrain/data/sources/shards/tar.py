"""The samples of one tar file, found from its headers. A member's name never becomes a path on disk."""

import json
import math
import os
import posixpath
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dtrain.data.sources.image_files import EXTENSIONS, MAX_FILE_BYTES
from dtrain.data.sources.spelling import nfc
from dtrain.data.sources.strings import Strings
from dtrain.errors import UserError, abbreviate

MAX_MEMBERS = 3_000_000
MAX_NAME_BYTES = 4096
MAX_FIELD_BYTES = 1_000_000  # of a label, or of an extended header
_MAX_NAMES_BYTES = 300_000_000
_MAX_PADDING = 4_000_000
_BLOCK = 512
_ZEROS = bytes(_BLOCK)
_LABEL_FIELDS = ("cls", "cls.txt", "class", "label", "json")
_NOT_SAMPLES = {"readme", "license", "classes", "labels", "meta", "metadata", "info", "_info", "thumbs"}
_JSON_KEYS = ("label", "cls", "class", "class_id", "class_index", "target")

Span = tuple[int, int]  # offset, size


class Fields(NamedTuple):
    images: Sequence[str] = ()  # empty: detect
    label: str | None = None
    labelled: bool = True
    classes: Mapping[str, int] = {}  # for labels that are names


class Table(NamedTuple):
    keys: Strings
    spans: np.ndarray  # int64 [samples, images, 2]
    labels: np.ndarray  # float64


class _Damage(Exception):
    pass


def scan(descriptor: int, name: str, fields: Fields) -> Table:
    """Samples in the order of their first member. A sample's members need not be neighbours."""
    samples: dict[str, dict[str, Span]] = {}
    keys, spans, labels = [], [], []
    try:
        for path, span in _files(descriptor):
            folder, slash, base = path.rpartition("/")
            stem, _, field = base.partition(".")
            if stem and field and not path.startswith("__MACOSX/"):  # no stem: ._resource, .DS_Store
                members = samples.setdefault(folder + slash + stem, {})
                if members.setdefault(field.lower(), span) is not span:
                    raise _Damage(f"it holds {path} twice")
        for key, members in samples.items():
            images, label = _image_spans(key, members, fields.images), _label_field(members, fields.label)
            if not images and key.rpartition("/")[2].lower() in _NOT_SAMPLES:
                continue
            if not images:
                raise _Damage(
                    f"the sample {key} has no image, only {abbreviate(members)}. --image-field names the field"
                )
            if fields.labelled and label is None:
                raise _Damage(
                    f"the sample {key} has no label, only {abbreviate(members)}. --label-field names the field"
                )
            keys.append(key)
            spans.append(images)
            labels.append(_label(descriptor, key, members, label, fields) if label and fields.labelled else 0)
    except _Damage as error:
        raise UserError(f"The shard {name} is unusable: {error}. Replace it, or pack it again.") from None
    shape = (len(keys), max(1, len(fields.images)), 2)
    return Table(Strings.of(keys), np.array(spans, np.int64).reshape(shape), np.array(labels, np.float64))


def _files(descriptor: int) -> Iterator[tuple[str, Span]]:
    """Regular files, and links to those before them."""
    length, at, zeros, count, names_bytes = os.fstat(descriptor).st_size, 0, 0, 0, 0
    extended: dict[bytes, bytes] = {}
    seen: dict[str, Span] = {}
    last = "its start"
    while len(header := os.pread(descriptor, _BLOCK, at)) == _BLOCK:
        at += _BLOCK
        if header == _ZEROS:  # the end, unless another archive was appended
            if (zeros := zeros + _BLOCK) > _MAX_PADDING:
                raise _Damage(f"it is all zeros after {last}")
            continue
        zeros, kind, size = 0, header[156:157], _size(header, last)
        if kind not in b"xgLK" and b"size" in extended:
            size = int(extended[b"size"]) if extended[b"size"].isdigit() and len(extended[b"size"]) < 20 else length
        size = 0 if kind in b"123456" else size
        if at + size > length:
            raise _Damage(f"it is cut short after {last}")
        if (count := count + 1 - (kind in b"xL" and not extended)) > MAX_MEMBERS:
            raise _Damage(f"it has more than {MAX_MEMBERS:,} members, the limit")
        if kind in b"xLK":
            if size > MAX_FIELD_BYTES:
                raise _Damage(f"a header after {last} is over the limit of {MAX_FIELD_BYTES:,} bytes")
            extended |= {b"": b""} | _extension(kind, os.pread(descriptor, size, at))
        elif kind != b"g":
            prefix = header[345:500] if header[257:263] == b"ustar\0" else b""
            last = _name(
                extended.get(b"path") or b"/".join(part.partition(b"\0")[0] for part in (prefix, header[:100]))
            )
            if (names_bytes := names_bytes + len(last)) > _MAX_NAMES_BYTES:
                raise _Damage(f"its members' names are over the limit of {_MAX_NAMES_BYTES:,} bytes")
            if kind == b"S" or b"GNU.sparse.major" in extended or size > MAX_FILE_BYTES:
                raise _Damage(f"{last} is sparse, or over the limit of {MAX_FILE_BYTES:,} bytes")
            if kind in b"0\x007":
                seen[last] = at, size
                yield last, seen[last]
            elif kind in b"12":
                target = _name(extended.get(b"linkpath") or header[157:257])
                target = posixpath.normpath(posixpath.join(posixpath.dirname(last), target)) if kind == b"2" else target
                if target in seen:
                    yield last, seen[target]
                elif last.lower().endswith(EXTENSIONS):
                    raise _Damage(f"{last} is a link to {target}, which is not in it. Write it with tar -h")
            extended = {}
        at += size + -size % _BLOCK
    if not zeros:
        raise _Damage(f"it is cut short after {last}")


def _size(header: bytes, last: str) -> int:
    try:
        # Adler-32's low half is 1 + the sum of the bytes, and several times faster than sum().
        total = sum(zlib.adler32(part) & 0xFFFF for part in (header[:148], header[156:340], header[340:])) - 3 + 8 * 32
        field = header[124:136]
        size = int.from_bytes(field[1:]) if field[0] == 0x80 else int(field.strip(b"\0 ") or b"0", 8)
        if total == int(header[148:156].strip(b"\0 "), 8) and size >= 0:
            return size
    except ValueError:
        pass
    if header.startswith((b"\x1f\x8b", b"\xfd7zXZ", b"BZh")) and last == "its start":
        raise _Damage("it is compressed, but not named .tar.gz, .tar.xz or .tar.bz2")
    raise _Damage(f"it has no valid tar header after {last}")


def _extension(kind: bytes, data: bytes) -> dict[bytes, bytes]:
    """GNU's long names, and PAX's `LENGTH key=value` lines."""
    if kind != b"x":
        return {b"path" if kind == b"L" else b"linkpath": data}
    return dict(re.findall(rb"(?m)^\d+ (path|linkpath|size|GNU\.sparse\.major)=(.*)$", data))


def _name(raw: bytes) -> str:
    raw = raw.partition(b"\0")[0]
    if len(raw) > MAX_NAME_BYTES:
        raise _Damage(f"a member's name is over the limit of {MAX_NAME_BYTES} bytes")
    return raw.decode(errors="surrogateescape").lstrip("/").removeprefix("./")


def _image_spans(key: str, members: dict[str, Span], wanted: Sequence[str]) -> list[Span]:
    if wanted:  # `face` also finds face.jpg and face.png
        names = [[name.lower(), *(f"{name.lower()}.{ending}" for ending in EXTENSIONS)] for name in wanted]
        found = [next((members[field] for field in fields if field in members), None) for fields in names]
        return [span for span in found if span] if all(found) else []
    if plain := next((members[field] for field in EXTENSIONS if field in members), None):
        return [plain]
    images = [field for field in members if field.rpartition(".")[2] in EXTENSIONS]
    if len(images) > 1:
        raise _Damage(f"the sample {key} has several images ({abbreviate(images)}). Choose with --image-field")
    return [members[field] for field in images]


def _label_field(members: dict[str, Span], wanted: str | None) -> str | None:
    candidates = (wanted.lower(), wanted.partition(".")[0].lower(), "json") if wanted else _LABEL_FIELDS
    return next((field for field in candidates if field in members), None)


def _label(descriptor: int, key: str, members: dict[str, Span], field: str, fields: Fields) -> float:
    offset, size = members[field]
    if size > MAX_FIELD_BYTES:
        raise _Damage(f"{key}.{field} is over the limit of {MAX_FIELD_BYTES:,} bytes for a label")
    value: object = os.pread(descriptor, size, offset).decode("utf-8-sig", errors="replace").strip()
    try:
        if field.endswith("json") and isinstance(value := json.loads(str(value)), dict):
            named = (
                [(fields.label or "").removeprefix(f"{field}.")] if fields.label not in (None, field) else _JSON_KEYS
            )
            if (value := next((value[name] for name in named if name in value), None)) is None:
                raise _Damage(f"the sample {key} has no label in its {field}. Name it: --label-field json.KEY")
        if isinstance(value, str) and not value.isdecimal() and nfc(value) in fields.classes:
            return fields.classes[nfc(value)]
        if isinstance(value, str | int | float) and abs(number := float(value)) < 2**53 and math.isfinite(number):
            return number
    except (ValueError, OverflowError, RecursionError):
        pass
    raise _Damage(f"the label of the sample {key} is {value!r:.40}, which is neither a number nor in --classes")
