"""Index files: dtrain's, timm's `_info.json`, wids's, `sizes.json`, and a plain list of shards."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from dtrain.config import Config
from dtrain.config.text_files import decode_text
from dtrain.config.values import checked
from dtrain.data.sources.base import WHOLE
from dtrain.data.sources.shards import locations
from dtrain.data.sources.spelling import nfc, split_name
from dtrain.errors import UserError

FORMAT = 1
KIND = "dtrain-shards"
NAMES = ("index.json", "_info.json", "shardindex.json", "sizes.json")
UNFINISHED = ".packing"
MAX_BYTES = 64_000_000
MAX_SAMPLES_PER_SHARD = 3_000_000
CARRIED_SETTINGS = ("mean", "std", "flip", "channels")


@dataclass(frozen=True)
class Shard:
    location: str
    count: int | None = None
    size: int | None = None
    sha256: str | None = None
    version: str = ""


@dataclass(frozen=True)
class Index:
    splits: dict[str, list[Shard]]
    classes: list[str] | None = None
    image_field: tuple[str, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, str] = field(default_factory=dict)  # split -> where its labels and offsets are


class NotAnIndex(UserError):
    pass


def parse(data: bytes, location: str) -> Index:
    text = decode_text(data, location)
    try:
        if not locations.name_of(location).lower().endswith(".json"):
            names = [line.strip() for line in text.split("\n") if line.strip() and not line.startswith("#")]
            return Index({WHOLE: [_shard(location, name) for name in _expanded([names])[0]]})
        if not text.lstrip().startswith("{"):
            raise NotAnIndex(f"{location} is not an index of shards: it holds no JSON object.")
        return _from_json(json.loads(text), location)
    except UserError:
        raise
    except RecursionError:
        raise UserError(f"The index {location} nests too deeply. Write it again, or delete it.") from None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise UserError(f"The index {location} is damaged: {why}. Write it again, or delete it.") from None


def _from_json(table: dict[str, Any], location: str) -> Index:
    if table.get("kind") == KIND:
        return _dtrain(table, location)
    if "shardlist" in table:
        base = f"{table['base'].rstrip('/')}/" if table.get("base") else ""
        locations.check_amount(len(table["shardlist"]), len(base) * len(table["shardlist"]))
        listed = [
            (e["url"] if locations.is_remote(e["url"]) else base + e["url"], e["nsamples"], e.get("filesize"))
            for e in table["shardlist"]
        ]
        return Index({WHOLE: [_shard(location, *entry) for entry in listed]})
    if isinstance(table.get("splits"), dict):
        splits, given = {}, [entry["filenames"] for entry in table["splits"].values()]
        expanded = _expanded([[names] if isinstance(names, str) else names for names in given])
        for (word, entry), names in zip(table["splits"].items(), expanded, strict=True):
            counts = entry.get("shard_lengths") or [None] * len(names)
            if len(counts) != len(names):
                raise ValueError(f"{word} has {len(names)} files but {len(counts)} lengths")
            splits[split_name(word) or word] = [_shard(location, *pair) for pair in zip(names, counts, strict=True)]
        return Index(splits)
    if table and all(map(locations.is_tar, table)):
        return Index({WHOLE: [_shard(location, name, count) for name, count in sorted(table.items())]})
    raise NotAnIndex(f"{location} is no index that dtrain knows. Name the shards with a pattern instead.")


def _dtrain(table: dict[str, Any], location: str) -> Index:
    if table["format"] > FORMAT:
        raise UserError(f"{location} has format {table['format']}, and this dtrain reads {FORMAT}. Upgrade dtrain.")
    splits = {
        split: [_shard(location, e["name"], e["count"], e["size"], e.get("sha256")) for e in entry["shards"]]
        for split, entry in table["splits"].items()
    }
    tables = {split: locations.beside(location, e["table"]) for split, e in table["splits"].items() if "table" in e}
    classes = [nfc(name) for name in table["classes"]] if table.get("classes") else None
    carried = {name: value for name, value in table.get("settings", {}).items() if name in CARRIED_SETTINGS}
    return Index(
        splits, classes, tuple(map(nfc, table.get("image_field", ()))), checked(carried, Config, location), tables
    )


def _expanded(groups: list[list[str]]) -> list[list[str]]:
    """Each group of patterns as names. The limits are for all groups together."""
    expanded: list[list[str]] = [[] for _ in groups]
    count = length = 0
    for names, patterns in zip(expanded, groups, strict=True):
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise ValueError(f"{pattern!r:.30} is no file name")
            names += (more := locations.expand_braces(pattern))
            count, length = count + len(more), length + sum(map(len, more))
            locations.check_amount(count, length)
    return expanded


def _shard(index: str, name: str, count: Any = None, size: Any = None, sha256: Any = None) -> Shard:
    for what, number, most in (("count", count, MAX_SAMPLES_PER_SHARD), ("size", size, 2**50)):
        if number is not None and (type(number) is not int or not 0 <= number <= most):
            raise ValueError(f"the {what} of {name} is {number!r:.30}, not a whole number from 0 to {most:,}")
    if sha256 is not None and not re.fullmatch("[0-9a-f]{64}", sha256):
        raise ValueError(f"the checksum of {name} is no SHA-256")
    return Shard(locations.beside(index, name), count, size, sha256)
