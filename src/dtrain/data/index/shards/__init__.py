"""WebDataset shards: ordinary tar files, on a disk or remote, read by random access.

This module tells shards and their indexes from image folders and manifests.

- discovery.py lists the shards of each split, with the help of index_file.py and patterns.py.
- tar.py makes the table of one shard, and packed.py reads the columns that come with a pack.
- splits.py puts those together for `store/sharded_source.py`, which fetches and reads shards of any format.
"""

import os
import re
from pathlib import Path

from dtrain.data.index.folder.layout import split_folders
from dtrain.data.index.folder.listing import holds_images, is_folder, visible
from dtrain.data.index.formats import Request
from dtrain.data.index.shards import index_file, patterns
from dtrain.data.sources.base import Source
from dtrain.data.store import locations

_SNIFFED_BYTES = 4096
# What an index has and a manifest lacks: a key of wids's, timm's or dtrain's format, or a shard's name, either as a
# key (`"s-000.tar": 100`) or at the end of a line.
_INDEX_TEXT = re.compile(
    rf'"shardlist"|"shard_lengths"|"{index_file.KIND}"|^[^\n]*{locations.TAR}("\s*:|\s*$)'.encode(), re.MULTILINE
)
# A shard's name among alternatives: `{a.tar,b.tar}`.
_TAR_IN_BRACES = re.compile(locations.TAR + "[,}]")


def index(request: Request) -> dict[str, Source]:
    """Every rank must call this. It returns a source for each split, or {} if the text names no shards."""
    if not names_shards(request.text):
        return {}
    from dtrain.data.index.shards.splits import open_splits  # not needed for a manifest, which is asked about too

    return open_splits(request)


def names_shards(text: str) -> bool:
    """Whether `text` names shards, a folder of them or an index of them. Whatever is remote is taken to."""
    first = os.path.expanduser(patterns.parts_of(text)[0])
    if os.path.isdir(first):
        return _holds_shards(Path(first)) or _first_split_holds_shards(Path(first))
    if locations.is_remote(first) or locations.is_tar(first) or _TAR_IN_BRACES.search(first):
        return True
    return _is_index_file(first)


def _is_index_file(path: str) -> bool:
    if not os.path.isfile(path) or not path.lower().endswith(index_file.EXTENSIONS):
        return False
    with open(path, "rb") as file:
        start = file.read(_SNIFFED_BYTES).replace(b"\0", b"")  # without its NULs, UTF-16 reads as ASCII
    return os.path.basename(path) == "_info.json" or bool(_INDEX_TEXT.search(start))


def _first_split_holds_shards(root: Path) -> bool:
    folders = list(split_folders(root).values())
    return bool(folders) and _holds_shards(folders[0])


def _holds_shards(folder: Path) -> bool:
    entries = visible(folder)
    if (folder / index_file.UNFINISHED).exists():
        return True
    if any(entry.name == "index.json" and names_shards(str(folder / entry.name)) for entry in entries):
        return True
    if not any(locations.is_tar(entry.name) for entry in entries):
        return False
    # A folder of images that also holds the archive that they came from is still a folder of images.
    return not any(holds_images(folder / entry.name) for entry in entries if is_folder(entry))
