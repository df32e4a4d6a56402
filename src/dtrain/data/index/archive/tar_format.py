"""Listing a tar file's members, and telling a tar of folders from a WebDataset shard."""

import itertools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

from dtrain.data.index.shards.tar_fields import Members, has_label, key_and_field
from dtrain.data.index.table import is_image_name
from dtrain.data.index.tar_members import MAX_MEMBERS, Damage, Span, list_files
from dtrain.data.store.byte_cache import Opened
from dtrain.runtime.logs import track

_THREADS = 8  # each header is a read of its own, which on a network file system is mostly waiting

Files: TypeAlias = list[tuple[str, Span]]


def list_members(tar: Opened, name: str, fields_are_named: bool) -> Files | None:
    """The path and the span of each file. In a tar of tars, such as ImageNet's, `n01.tar` is the folder `n01`.

    It returns None for a shard, as soon as that shows. `fields_are_named` says that the user gave `--label-field` or
    `--image-field`, so that any file beside an image may be its label. Raises `Damage`.
    """
    looked_at, kept = itertools.tee(track(list_files(tar.descriptor, tar.size), None, f"Listing {name}"))
    if _has_labelled_sample(looked_at, tar.descriptor, fields_are_named):
        return None
    files = list(kept)
    if any(is_image_name(path) for path, _ in files):
        return files

    def opened(member: tuple[str, Span]) -> Files:
        path, (offset, size) = member
        if not path.lower().endswith(".tar") or path.rpartition("/")[2].startswith("."):
            return [member]
        try:
            inner = list(list_files(tar.descriptor, offset + size, start=offset))
        except Damage as error:
            raise Damage(f"{path} in it is no whole tar file: {error}") from None
        if _has_labelled_sample(inner, tar.descriptor, fields_are_named=False):
            raise Damage(f"{path} in it is a WebDataset shard, and shards are not read from within an archive")
        return [(f"{path[: -len('.tar')]}/{inner_path}", span) for inner_path, span in inner]

    members: Files = []
    pool = ThreadPoolExecutor(_THREADS)
    try:
        for inner in track(pool.map(opened, files), len(files), f"Indexing {name}"):
            members += inner
            if len(members) > MAX_MEMBERS:
                raise Damage(f"it has more than {MAX_MEMBERS:,} members, the limit")
    finally:
        pool.shutdown(cancel_futures=True)
    return members


def _has_labelled_sample(files: Iterable[tuple[str, Span]], descriptor: int, fields_are_named: bool) -> bool:
    """Whether an image has a label beside it, as `001.jpg` has in `001.cls`. Its boxes in `001.xml` are no label."""
    images: set[str] = set()
    other_fields: dict[str, Members] = {}
    for path, span in files:
        key, field = key_and_field(path)
        if field and is_image_name(path):
            images.add(key)
        elif field:
            other_fields.setdefault(key, {})[field] = span
        has_both = key in images and key in other_fields
        if has_both and (fields_are_named or has_label(descriptor, key, other_fields[key])):
            return True
    return False
