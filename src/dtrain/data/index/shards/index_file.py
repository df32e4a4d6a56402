"""Index files: dtrain's, timm's `_info.json`, wids's, `sizes.json`, and a plain list of shards."""

import json
import re
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from dtrain.config import Config
from dtrain.config.labels import LabelForm
from dtrain.config.text_files import decode_text
from dtrain.config.values import checked, convert
from dtrain.data.index.shards import patterns
from dtrain.data.index.spelling import nfc, split_name
from dtrain.data.sources.base import WHOLE
from dtrain.data.store import locations
from dtrain.data.store.shard import Shard
from dtrain.errors import UserError

# What marks dtrain's own index, and the newest format of it that can be read.
KIND = "dtrain-shards"
FORMAT = 2  # which added labels that are vectors. Other shards are still written as format 1.

NAMES = ("index.json", "_info.json", "shardindex.json", "sizes.json")  # looked for beside the shards, in this order
EXTENSIONS = (".json", ".txt")
UNFINISHED = ".packing"  # this is in a folder until `dtrain pack` has finished it
CARRIED_SETTINGS = ("mean", "std", "flip", "channels", "pixel_range")  # that dtrain's index may give defaults for

MAX_BYTES = 64_000_000
MAX_SAMPLES_PER_SHARD = 3_000_000
_MAX_SHARD_BYTES = 2**50
_MAX_LABEL_WIDTH = 1_000_000
_SHA256 = re.compile("[0-9a-f]{64}")  # as `sha256sum` prints it


class SideFile(NamedTuple):
    """A file beside dtrain's index, and its checksum if the index has it."""

    location: str
    sha256: str | None


@dataclass(frozen=True)
class PackedSplit:
    """The files in which `dtrain pack` wrote the columns of one split's samples.

    Attributes:
        count: The split's samples.
        table: A `.npy` file with each sample's label.
        facts: A `.npy` file with each sample's `FACTS`.
        fields: A JSON file with each sample's group and fold, if it has any.
    """

    count: int
    table: SideFile | None
    facts: SideFile | None
    fields: SideFile | None


@dataclass(frozen=True, kw_only=True)
class PackedShard(Shard):
    """A shard that dtrain's own index lists. Its samples are the rows of `split` from `first_row` on."""

    split: PackedSplit
    first_row: int


@dataclass(frozen=True)
class Index:
    """A dataset's shards. Only dtrain's own index has more than `splits`.

    Attributes:
        splits: Each split's shards, in order. Data without splits has the one key `WHOLE`.
        classes: The name of each class number.
        label_form: What the labels are, if they are vectors. `classes` then names their values, if it is given.
        label_width: The values of each such vector.
        image_field: The fields that hold a sample's images, where there are several.
        settings: Defaults that suit the dataset.
        group_field: The field that holds the groups, if the data was packed with any.
    """

    splits: dict[str, list[Shard]]
    classes: list[str] | None = None
    label_form: LabelForm | None = None
    label_width: int = 1
    image_field: tuple[str, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    group_field: str | None = None


class NotAnIndex(UserError):
    """The file is of another kind, rather than damaged. A search for an index goes on to the next file."""


def parse(data: bytes, location: str) -> Index:
    """Read an index of any kind. `data` is the file at `location`, which its shards' names are relative to."""
    text = decode_text(data, location)
    try:
        if not locations.name_of(location).lower().endswith(".json"):
            return _from_lines(text, location)
        if not text.lstrip().startswith("{"):
            raise NotAnIndex(f"{locations.shown(location)} is not an index of shards: it holds no JSON object.")
        return _from_json(json.loads(text), location)
    except UserError:
        raise
    except RecursionError:
        raise UserError(
            f"The index {locations.shown(location)} nests too deeply. Write it again, or delete it."
        ) from None
    # The readers below take the document's shape on trust, so these are what a wrong shape raises.
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise UserError(
            f"The index {locations.shown(location)} is damaged: {why}. Write it again, or delete it."
        ) from None


def _from_lines(text: str, location: str) -> Index:
    """A shard or a brace pattern on each line, with `#` for comments."""
    lines = [line.strip() for line in text.split("\n") if line.strip() and not line.startswith("#")]
    (names,) = _expand_groups([lines])
    return Index({WHOLE: [_shard(location, name) for name in names]})


def _from_json(document: dict[str, Any], location: str) -> Index:
    if document.get("kind") == KIND:
        return _from_dtrain(document, location)
    if "shardlist" in document:
        return _from_wids(document, location)
    if isinstance(document.get("splits"), dict):
        return _from_timm(document, location)
    if document and all(locations.is_tar(key) for key in document):
        return _from_sizes(document, location)
    raise NotAnIndex(
        f"{locations.shown(location)} is no index that dtrain knows. Name the shards with a pattern instead."
    )


def _from_dtrain(document: dict[str, Any], location: str) -> Index:
    """What `dtrain pack` writes."""
    if document["format"] > FORMAT:
        raise UserError(f"{locations.shown(location)} has format {document['format']}, not {FORMAT}. Upgrade dtrain.")
    splits = {split: _packed_shards(entry, location) for split, entry in document["splits"].items()}
    classes = [nfc(name) for name in document.get("classes") or ()]
    settings = {name: value for name, value in document.get("settings", {}).items() if name in CARRIED_SETTINGS}
    vectors = document.get("vectors", {})
    _check_whole_number("the width of a label", vectors.get("width"), most=_MAX_LABEL_WIDTH)
    return Index(
        splits=splits,
        label_form=convert(LabelForm, vectors["form"]) if vectors else None,
        label_width=vectors.get("width") or 1,
        classes=classes or None,
        image_field=tuple(nfc(name) for name in document.get("image_field", ())),
        settings=checked(settings, Config, location),
        group_field=nfc(document.get("group_field", "")) or None,
    )


def _packed_shards(entry: dict[str, Any], location: str) -> list[Shard]:
    def side_file(kind: str) -> SideFile | None:
        if kind not in entry:
            return None
        return SideFile(locations.beside(location, entry[kind]), entry.get("sha256", {}).get(kind))

    shards = [
        _shard(location, shard["name"], count=shard["count"], size=shard["size"], sha256=shard.get("sha256"))
        for shard in entry["shards"]
    ]
    starts = [0, *accumulate(shard["count"] for shard in entry["shards"])]
    split = PackedSplit(starts[-1], side_file("table"), side_file("facts"), side_file("fields"))
    return [PackedShard(**vars(shard), split=split, first_row=row) for shard, row in zip(shards, starts, strict=False)]


def _from_wids(document: dict[str, Any], location: str) -> Index:
    """`{"base": "data", "shardlist": [{"url": "s-0.tar", "nsamples": 100, "filesize": 10240}]}`"""
    base = f"{document['base'].rstrip('/')}/" if document.get("base") else ""
    entries = document["shardlist"]
    locations.check_amount(len(entries), len(base) * len(entries))
    shards = []
    for entry in entries:
        name = entry["url"] if locations.is_remote(entry["url"]) else base + entry["url"]
        shards.append(_shard(location, name, count=entry["nsamples"], size=entry.get("filesize")))
    return Index({WHOLE: shards})


def _from_timm(document: dict[str, Any], location: str) -> Index:
    """`{"splits": {"train": {"filenames": "s-{0..1}.tar", "shard_lengths": [100, 80]}}}`; or a list of filenames."""
    entries = document["splits"]
    filenames = [entry["filenames"] for entry in entries.values()]
    names_by_split = _expand_groups([[given] if isinstance(given, str) else given for given in filenames])
    splits = {}
    for (word, entry), names in zip(entries.items(), names_by_split, strict=True):
        counts = entry.get("shard_lengths") or [None] * len(names)
        if len(counts) != len(names):
            raise ValueError(f"{word} has {len(names)} files but {len(counts)} lengths")
        shards = [_shard(location, name, count=count) for name, count in zip(names, counts, strict=True)]
        splits[split_name(word) or word] = shards
    return Index(splits)


def _from_sizes(document: dict[str, Any], location: str) -> Index:
    """`{"s-0.tar": 100, "s-1.tar": 80}`"""
    return Index({WHOLE: [_shard(location, name, count=count) for name, count in sorted(document.items())]})


def _expand_groups(groups: list[list[str]]) -> list[list[str]]:
    """Each group of brace patterns as a group of names. The limits are for all groups together."""
    expanded = []
    total_count = 0
    total_length = 0
    for group in groups:
        group_names = []
        for pattern in group:
            if not isinstance(pattern, str):
                raise ValueError(f"{pattern!r:.30} is no file name")
            names = patterns.expand_braces(pattern)
            total_count += len(names)
            total_length += sum(len(name) for name in names)
            locations.check_amount(total_count, total_length)
            group_names += names
        expanded.append(group_names)
    return expanded


def _shard(index_location: str, name: str, count: Any = None, size: Any = None, sha256: Any = None) -> Shard:
    """A shard from an index's unchecked values."""
    _check_whole_number(f"the count of {name}", count, most=MAX_SAMPLES_PER_SHARD)
    _check_whole_number(f"the size of {name}", size, most=_MAX_SHARD_BYTES)
    if sha256 is not None and not _SHA256.fullmatch(sha256):
        raise ValueError(f"the checksum of {name} is no SHA-256")
    return Shard(locations.beside(index_location, name), count=count, size=size, sha256=sha256)


def _check_whole_number(what: str, number: Any, most: int) -> None:
    if number is None:
        return
    if type(number) is not int or not 0 <= number <= most:  # `isinstance` would let true and false pass
        raise ValueError(f"{what} is {number!r:.30}, not a whole number from 0 to {most:,}")
