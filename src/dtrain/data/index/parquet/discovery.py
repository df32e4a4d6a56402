"""From what the user typed to the Parquet files of each split. This module does not need pyarrow.

A repository on the Hugging Face hub keeps each of its *configs*, which are variants of the dataset, in a folder:

    data/train-00000-of-00294.parquet                   the only config
    plain_text/test-00000-of-00001-1a2b3c4d.parquet     a named one; older names end in a hash
    default/train/0000.parquet                          as the hub converts other formats
"""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from dtrain.config.redaction import is_command
from dtrain.data.doubts import doubt
from dtrain.data.index.folder.listing import is_folder, visible
from dtrain.data.index.shards import patterns
from dtrain.data.index.spelling import SPLITS, split_name
from dtrain.data.index.table import is_image_name
from dtrain.data.sources.base import WHOLE
from dtrain.data.store import locations, transfer
from dtrain.data.store.shard import Shard
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import log

_MOST_FOLDER_LEVELS = 3  # CONFIG/SPLIT/FILE
_MOST_PICTURES = 3  # that a repository may have for its page
_HELD_OUT = re.compile(r"^e?val|h[oe]ld.?out", re.IGNORECASE)  # `eval`, `validation_seen`, `holdout`
# The hub's name for a file: `train-00003-of-00294.parquet`.
_NUMBERED = re.compile(r"(?P<split>.+?)-(?P<number>\d{5})-of-(?P<count>\d{5})(-\w+)?\.parquet", re.IGNORECASE)
# The end of a file's name, also among alternatives: `{a.parquet,b.parquet}`.
_EXTENSION = re.compile(r"\.parquet($|[,}?])", re.IGNORECASE)
_WORD = re.compile("[A-Za-z]+")


def names_parquet(text: str) -> bool:
    """Whether `text` names Parquet files, or a folder on a disk in which they are the only data."""
    first = os.path.expanduser(patterns.parts_of(text)[0])
    if os.path.isdir(first):
        return bool(_files_in_folder(Path(first)))
    return not is_command(first) and bool(_EXTENSION.search(first))


def _files_on_hub(text: str, timeout: float) -> list[Shard]:
    """The Parquet files in the hub's folder `text`. There are none if it also has tar shards, which take priority."""
    try:
        listed = transfer.hub_files(text, timeout)
    except transfer.Missing:
        return []
    if any(locations.is_tar(file.location) for file in listed):
        return []
    return [Shard(file.location, size=file.size, sha256=file.sha256) for file in listed if _is_parquet(file.location)]


def discover(text: str, timeout: float) -> dict[str, list[Shard]]:
    """The files of each split that `text` names: a file, a pattern, a list of those, or a folder."""
    parts = [part if locations.is_remote(part) else os.path.expanduser(part) for part in patterns.parts_of(text)]
    if len(parts) == 1 and os.path.isdir(parts[0]):
        return _by_split([Shard(name) for name in _files_in_folder(Path(parts[0]))], folder=parts[0])
    if len(parts) == 1 and transfer.is_hub_folder(parts[0]):
        files = _files_on_hub(parts[0], timeout)
        return _by_split(files, folder=parts[0]) if files else {}
    return _by_split([Shard(name) for part in parts for name in patterns.expand(part, timeout)], folder=None)


def _by_split(files: list[Shard], folder: str | None) -> dict[str, list[Shard]]:
    """Group files by the split that their names give. `folder` is given if they are all that it holds."""
    if folder is not None:
        _refuse_several_configs(files, folder)
    groups: dict[str | None, list[Shard]] = defaultdict(list)
    for file in files:
        groups[_split_word(file.location, folder)].append(file)
    if folder is not None:
        for group in groups.values():
            _refuse_missing_files(group)
    if len(groups) == 1 and (folder is None or not split_name(next(iter(groups)) or "")):
        return {WHOLE: files}

    splits = {split: group for word, group in groups.items() if (split := split_name(word or ""))}
    others = [str(word) for word in groups if not split_name(word or "")]
    if None in groups or not splits or len(splits) + len(others) < len(groups):
        examples = abbreviate(locations.name_of(group[0].location) for group in groups.values())
        raise UserError(
            f"The names of the Parquet files ({examples}) do not divide them into train, val and test. Give --data and "
            "--val-data a pattern each."
        )
    held_out = [word for word in others if _HELD_OUT.search(word)]
    if held_out and "val" not in splits:
        doubt(
            f"The Parquet files' split {held_out[0]!r} may be the validation set, or be meant to be left out. Give "
            "--data a pattern for the training files, and --val-data one for those that you validate on."
        )
    if others:
        log.info(f"Left out, as neither train, val nor test: the splits {abbreviate(others)}. A pattern names one.")
    return {split: splits[split] for split in SPLITS if split in splits}


def _is_parquet(location: str) -> bool:
    name = locations.name_of(location)
    return name.lower().endswith(".parquet") and not name.startswith(".")


def _files_in_folder(root: Path) -> list[str]:
    """The Parquet files below `root`, unless it holds images or tar shards, which they would then only describe."""
    found = []
    pictures = []
    for path in _walk(root, _MOST_FOLDER_LEVELS):
        if is_image_name(path):
            pictures.append(path)
            if len(pictures) > _MOST_PICTURES:
                return []
        if path.endswith("/") or locations.is_tar(path):
            return []
        if _is_parquet(path):
            found.append(path)
    is_repository = all(_NUMBERED.fullmatch(os.path.basename(path)) for path in found)  # it may have assets/logo.png
    if not is_repository and any(os.path.dirname(path) != str(root) for path in pictures):
        return []
    return sorted(found)


def _walk(folder: Path, levels: int) -> Iterator[str]:
    """The files down to so many levels, and the folders below those, which end in a slash."""
    for entry in visible(folder):
        path = os.path.join(folder, entry.name)
        if not is_folder(entry):
            yield path
        elif levels > 1:
            yield from _walk(Path(path), levels - 1)
        else:
            yield f"{path}/"


def _folder_split(name: str) -> str:
    """The hub writes `partial-train` for the start of a large dataset, and pandas and Spark write `split=train`."""
    return name.removeprefix("partial-").removeprefix("split=")


def _folders_below(location: str, folder: str) -> list[str]:
    if locations.is_remote(folder):
        return location.removeprefix(folder.rstrip("/") + "/").split("/")[:-1]
    return list(Path(location).relative_to(folder).parts[:-1])


def _split_word(location: str, folder: str | None) -> str | None:
    """What the file's split is called, such as "validation" or "extra"; or None if its name does not say."""
    name = locations.name_of(location)
    numbered = _NUMBERED.fullmatch(name)
    if numbered and split_name(numbered["split"]):
        return numbered["split"]
    parent = _folder_split(posixpath.basename(locations.split_query(locations.parent(location))[0]))
    is_below_folder = folder is None or bool(_folders_below(location, folder))
    if numbered:
        return parent if split_name(parent) and is_below_folder else numbered["split"]
    words = [word for word in _WORD.findall(name) if split_name(word)]
    if len(set(map(split_name, words))) > 1:
        return "_".join(words)  # `train_val.parquet` is a split of its own, and would leak as the validation set
    if words:
        return words[-1]
    is_converted = folder is not None and name.partition(".")[0].isdecimal() and is_below_folder
    return parent if is_converted or (split_name(parent) and is_below_folder) else None


def _refuse_several_configs(files: list[Shard], folder: str) -> None:
    configs = set()
    for file in files:
        folders = _folders_below(file.location, folder)
        if folders and _folder_split(folders[-1]) == _split_word(file.location, folder):
            folders.pop()
        configs.add("/".join(folders))
    if len(configs) > 1:
        names = sorted(config for config in configs if config)
        raise UserError(
            f"{folder} holds several configs: {abbreviate(names, 20)}. Choose one by its folder, as in "
            f"{folder.rstrip('/')}/{names[0]}. If they are the partitions of one table, write it without."
        )


def _refuse_missing_files(files: list[Shard]) -> None:
    """A name such as `train-00003-of-00294` says how many files there are, so a broken download shows."""
    names = [name for file in files if (name := _NUMBERED.fullmatch(locations.name_of(file.location)))]
    counts = {int(name["count"]) for name in names}
    if names and (counts != {len(files)} or len({name["number"] for name in names}) < len(names)):
        raise UserError(
            f"{files[0].location} is one of {max(counts):,} files, but some are missing or of another version. "
            "Download them again into an empty folder; or name those that you want with a pattern."
        )
