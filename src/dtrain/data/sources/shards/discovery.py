"""From what the user typed to a list of shards for each split, with whatever an index says of them."""

import glob
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dtrain.data.sources.base import WHOLE
from dtrain.data.sources.folder import split_folders
from dtrain.data.sources.folder_index import is_folder, visible
from dtrain.data.sources.image_files import is_image_name
from dtrain.data.sources.shards import index, locations, transfer
from dtrain.data.sources.shards.index import Index, Shard
from dtrain.data.sources.spelling import split_name
from dtrain.errors import UserError

_INDEX_TEXT = re.compile(
    rf'"shardlist"|"shard_lengths"|"{index.KIND}"|^[^\n]*{locations.TAR}("\s*:|\s*$)'.encode(), re.MULTILINE
)


def names_shards(text: str) -> bool:
    first = os.path.expanduser(locations.parts_of(text)[0])
    if os.path.isdir(first):
        return _holds_shards(Path(first)) or any(map(_holds_shards, list(split_folders(Path(first)).values())[:1]))
    if locations.is_remote(first) or locations.is_tar(first) or re.search(locations.TAR + "[,}]", first):
        return True
    if os.path.isfile(first) and first.lower().endswith((".json", ".txt")):
        with open(first, "rb") as file:
            return os.path.basename(first) == "_info.json" or bool(
                _INDEX_TEXT.search(file.read(4096).replace(b"\0", b""))
            )
    return False


def _holds_shards(folder: Path) -> bool:
    """A folder of images with the archive that they came from is still a folder of images."""
    entries = visible(folder)
    if (folder / index.UNFINISHED).exists() or any(e.name == "index.json" and names_shards(e.path) for e in entries):
        return True
    if not any(locations.is_tar(entry.name) for entry in entries):
        return False
    below = (name for entry in entries if is_folder(entry) for _, _, names in os.walk(entry) for name in names)
    return not any(map(is_image_name, below))


def discover(text: str, timeout: float) -> list[Index]:
    """Usually one index; several where each split has a folder of its own."""
    parts = [part if locations.is_remote(part) else os.path.expanduser(part) for part in locations.parts_of(text)]
    only = parts[0] if len(parts) == 1 else ""
    if locations.name_of(only).lower().endswith((".json", ".txt")):
        return [_grouped(_read(only, timeout))]
    is_url_of_folder = "://" in only and not only.startswith("pipe:") and not re.search(rf"{locations.TAR}|[{{*]", only)
    if not (os.path.isdir(only) or is_url_of_folder):
        return [_grouped(_with_counts([name for part in parts for name in _expand(part)], timeout))]
    if found := _index_in(only, timeout, strict=True):
        return [_grouped(found)]
    if names := _tars_in(only):
        return [_grouped(Index({WHOLE: [Shard(name) for name in names]}))]
    below = (
        split_folders(Path(only)).items()
        if os.path.isdir(only)
        else ((w, locations.inside(only, w)) for w in ("train", "val", "test"))
    )
    each = [(split, _with_counts(names, timeout)) for split, folder in below if (names := _tars_in(str(folder)))]
    if not each:
        raise UserError(
            f"{only} has no index and no .tar files. Name the shards, as in {only.rstrip('/')}/train-{{000..099}}.tar."
        )
    return [
        replace(one, splits={split: one.splits[WHOLE]}, tables={split: one.tables[WHOLE]} if one.tables else {})
        for split, one in each
    ]


def _tars_in(folder: str) -> list[str]:
    pattern = locations.inside(folder if locations.is_remote(folder) else glob.escape(folder), "*")
    with suppress(transfer.Missing):
        return [name for name in transfer.matching(pattern) if locations.is_tar(name)]
    return []


def _expand(part: str) -> list[str]:
    names = []
    for name in locations.expand_braces(part):
        wild = (
            "*" in name.partition("?")[0]
            if locations.is_remote(name)
            else glob.has_magic(name) and not os.path.exists(name)
        )
        if not wild or name.startswith("pipe:"):
            names.append(name)
        elif not (found := transfer.matching(name)):
            raise UserError(f"No file matches {name}. Check the pattern.")
        else:
            names += found
    if part.startswith("pipe:"):
        return names
    # Only what was typed as a command is one: not a file's name, nor what braces spell.
    return [f"./{name}" if name.startswith("pipe:") else name for name in names]


def _read(location: str, timeout: float) -> Index:
    _refuse_unfinished(locations.parent(location))
    return index.parse(transfer.read_whole(location, index.MAX_BYTES, timeout), location)


def _refuse_unfinished(folder: str) -> None:
    if os.path.exists(os.path.join(folder, index.UNFINISHED)):
        raise UserError(f"{folder} is only partly packed. Run the same `dtrain pack` again to finish it.")


def _index_in(folder: str, timeout: float, strict: bool = False) -> Index | None:
    """S3 denies what it lacks, so a denial is an error only where no shard's own name could say more."""
    _refuse_unfinished(folder)
    others = (
        sorted(map(os.path.basename, glob.glob(f"{glob.escape(folder)}/*.json")))[:20] if os.path.isdir(folder) else []
    )
    denial = None
    for name in (*index.NAMES, *(name for name in others if names_shards(f"{folder}/{name}"))):
        try:
            return _read(locations.inside(folder, name), timeout)
        except transfer.Denied as error:
            denial = error
            if "HTTP 401" in str(error):
                break
        except (transfer.Missing, index.NotAnIndex):
            pass
    if denial and strict:
        raise denial
    return None


def _with_counts(names: list[str], timeout: float) -> Index:
    """The shards named, with what the index beside them knows."""
    folders = dict.fromkeys(locations.parent(name) for name in names if not name.startswith("pipe:"))
    indexes = [found for folder in list(folders)[:16] if (found := _index_in(folder, timeout))]

    def plain(location: str) -> str:
        return os.path.normpath(location.partition("?")[0] if location.startswith("http") else location)

    known = {plain(shard.location): shard for one in indexes for shards in one.splits.values() for shard in shards}
    shards = [replace(known.get(plain(name), Shard(name)), location=name) for name in names]
    first = indexes[0] if indexes else Index({})
    if any(one.classes and one.classes != first.classes for one in indexes):
        raise UserError(
            f"The shards in {', '.join(folders)} were packed with different class lists. Pack them together."
        )
    listed = [plain(name) for name in names]
    tables = [t for split, t in first.tables.items() if [plain(s.location) for s in first.splits[split]] == listed]
    return replace(first, splits={WHOLE: shards}, tables={WHOLE: tables[0]} if tables else {})


def _grouped(found: Index) -> Index:
    """Shards called train-* and val-* are two splits, even under one pattern."""
    if list(found.splits) != [WHOLE]:
        return found
    groups: dict[str | None, list[Shard]] = {}
    for shard in found.splits[WHOLE]:
        words = re.findall("[A-Za-z]+", locations.name_of(shard.location))
        groups.setdefault(next(filter(None, map(split_name, reversed(words))), None), []).append(shard)
    if len(groups) < 2:
        return found
    if None in groups:
        raise UserError(
            f"{groups[None][0].location} is named for no split, but its neighbours are. Give --data and "
            "--val-data a pattern each."
        )
    return replace(found, splits={str(split): shards for split, shards in groups.items()}, tables={})
