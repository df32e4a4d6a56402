"""From what the user typed to a list of shards for each split, with whatever an index says of them."""

import glob
import os
import re
from dataclasses import replace
from pathlib import Path

from dtrain.config.redaction import is_command
from dtrain.data.index.folder.layout import split_folders
from dtrain.data.index.shards import index_file, names_shards, patterns
from dtrain.data.index.shards.index_file import Index
from dtrain.data.index.spelling import SPLITS, split_name
from dtrain.data.sources.base import WHOLE
from dtrain.data.store import locations, transfer
from dtrain.data.store.shard import Shard
from dtrain.errors import UserError

# The limits on the search for an index that the user did not name.
_MOST_FOLDERS_SEARCHED = 16
_MOST_JSON_FILES_TRIED = 20

# What shows that a URL names files and not a folder: `.tar`, a brace or a wildcard.
_NAMES_FILES = re.compile(rf"{locations.TAR}|[{{*]")
# The words of a shard's name: `imagenet`, `k`, `train` and `tar` in `imagenet1k-train-0001.tar`.
_WORD = re.compile("[A-Za-z]+")


def discover(text: str, timeout: float) -> list[Index]:
    """List the shards that `text` names.

    Args:
        text: An index file, a folder, or a list of patterns.
        timeout: The seconds to wait for a silent server.

    Returns:
        One index; or one for each split, where each split has a folder of its own.
    """
    parts = [part if locations.is_remote(part) else os.path.expanduser(part) for part in patterns.parts_of(text)]
    if len(parts) == 1:
        if locations.name_of(parts[0]).lower().endswith(index_file.EXTENSIONS):
            return [_split_by_shard_names(_read_index(parts[0], timeout))]
        if _is_folder(parts[0]):
            return _discover_in_folder(parts[0], timeout)
    names = [name for part in parts for name in patterns.expand(part, timeout)]
    return [_split_by_shard_names(_index_of_shards(names, timeout))]


def _is_folder(location: str) -> bool:
    is_url = "://" in location and not is_command(location)
    return os.path.isdir(location) or (is_url and not _NAMES_FILES.search(location))


def _discover_in_folder(folder: str, timeout: float) -> list[Index]:
    """The folder's index; or else its tar files; or else those in its splits' folders."""
    found = _find_index(folder, timeout, raise_if_denied=True)
    if found:
        return [_split_by_shard_names(found)]
    names = _tars_in(folder, timeout)
    if names:
        return [_split_by_shard_names(Index({WHOLE: [Shard(name) for name in names]}))]

    indexes = []
    for split, split_folder in _possible_split_folders(folder).items():
        names = _tars_in(split_folder, timeout)
        if names:
            indexes.append(_index_of_shards(names, timeout, split))
    if not indexes:
        raise UserError(
            f"{locations.shown(folder)} has no index and no .tar files. "
            f"Name the shards, as in {folder.rstrip('/')}/train-{{000..099}}.tar."
        )
    return indexes


def _possible_split_folders(folder: str) -> dict[str, str]:
    if os.path.isdir(folder):
        return {split: str(path) for split, path in split_folders(Path(folder)).items()}
    return {split: locations.inside(folder, split) for split in SPLITS}


def _tars_in(folder: str, timeout: float) -> list[str]:
    if not locations.is_remote(folder):
        folder = glob.escape(folder)
    try:
        names = transfer.matching(locations.inside(folder, "*"), timeout)
    except transfer.Missing:
        return []
    return [name for name in names if locations.is_tar(name)]


def _read_index(location: str, timeout: float) -> Index:
    _refuse_unfinished(locations.parent(location))
    return index_file.parse(transfer.read_whole(location, index_file.MAX_BYTES, timeout), location)


def _refuse_unfinished(folder: str) -> None:
    if os.path.exists(os.path.join(folder, index_file.UNFINISHED)):
        raise UserError(
            f"{locations.shown(folder)} is only partly packed. Run the same `dtrain pack` again to finish it."
        )


def _find_index(folder: str, timeout: float, raise_if_denied: bool = False) -> Index | None:
    """The first index in `folder`, or None.

    S3 answers "denied" for a file that it lacks, so a denial may only mean that there is no index. Give
    `raise_if_denied` where there is no shard's name to try instead.
    """
    _refuse_unfinished(folder)
    denial = None
    for name in (*index_file.NAMES, *_local_indexes(folder)):
        try:
            return _read_index(locations.inside(folder, name), timeout)
        except transfer.Denied as error:
            denial = error
            if "HTTP 401" in str(error):  # the credentials are wrong, whichever file is asked for
                break
        except (transfer.Missing, index_file.NotAnIndex):
            pass
    if denial and raise_if_denied:
        raise denial
    return None


def _local_indexes(folder: str) -> list[str]:
    """The names of the JSON files in a local folder that look like indexes. wids gives its index any name."""
    if not os.path.isdir(folder):
        return []
    names = sorted(os.path.basename(path) for path in glob.glob(f"{glob.escape(folder)}/*.json"))
    return [name for name in names[:_MOST_JSON_FILES_TRIED] if names_shards(f"{folder}/{name}")]


def _index_of_shards(names: list[str], timeout: float, split: str = WHOLE) -> Index:
    """An index of exactly the shards `names`, as `split`, with what the indexes beside them know, such as counts."""
    folders = list(dict.fromkeys(locations.parent(name) for name in names if not is_command(name)))
    searched = [_find_index(folder, timeout) for folder in folders[:_MOST_FOLDERS_SEARCHED]]
    indexes = [found for found in searched if found]
    first = indexes[0] if indexes else Index({})
    if any(other.classes and other.classes != first.classes for other in indexes):
        raise UserError(
            f"The shards in {', '.join(folders)} were packed with different class lists. Pack them together."
        )

    known = {}
    for found in indexes:
        for listed in found.splits.values():
            known.update({_comparable(shard.location): shard for shard in listed})
    shards = [replace(known.get(_comparable(name), Shard(name)), location=name) for name in names]
    return replace(first, splits={split: shards})


def _comparable(location: str) -> str:
    path, _ = locations.split_query(location)
    return os.path.normpath(path)


def _split_by_shard_names(found: Index) -> Index:
    """Shards called train-* and val-* are two splits, even under one pattern."""
    if list(found.splits) != [WHOLE]:
        return found
    groups: dict[str | None, list[Shard]] = {}
    for shard in found.splits[WHOLE]:
        named = [split for word in _WORD.findall(locations.name_of(shard.location)) if (split := split_name(word))]
        groups.setdefault(named[-1] if named else None, []).append(shard)
    if len(groups) < 2:
        return found
    if None in groups:
        raise UserError(
            f"{locations.shown(groups[None][0].location)} is named for no split, but its neighbours are. Give "
            "--data and --val-data a pattern each."
        )
    return replace(found, splits={str(split): shards for split, shards in groups.items()})
