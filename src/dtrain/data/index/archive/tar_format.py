"""Listing a tar file's members, and telling a tar of folders from a WebDataset shard."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeAlias

from dtrain.data.index.archive.file import ArchiveFile
from dtrain.data.index.archive.members import Member
from dtrain.data.index.folder import imagenet
from dtrain.data.index.shards.tar_fields import Members, has_label
from dtrain.data.index.table import is_image_name
from dtrain.data.index.tar_members import MAX_MEMBERS, Damage, Span, list_files
from dtrain.errors import UserError
from dtrain.runtime.logs import track

_MEMBERS_SNIFFED = 100
_CHUNKS_SNIFFED = 4  # of a compressed tar, a megabyte each
_THREADS = 8  # each header is a read of its own, which on a network file system is mostly waiting

Files: TypeAlias = list[tuple[str, Span]]


class IsShard(Exception):
    """The tar file is for the code in shards/ to read, or to refuse."""


def list_members(file: ArchiveFile, fields_are_named: bool) -> Iterator[tuple[str, Member]]:
    """The path and the place of each file. In a tar of tars, such as ImageNet's, `n01.tar` is the folder `n01`.

    Args:
        file: The tar file.
        fields_are_named: Whether the user gave `--label-field` or `--image-field`.

    Raises:
        IsShard: Its images have their labels beside them; or it is damaged before anything shows what it is.
        Damage: It is cut, damaged or past a limit.
    """
    if _starts_like_shard(file, fields_are_named):
        raise IsShard
    descriptor, size, _ = file.open()
    files: Files = []
    try:
        for found in track(list_files(descriptor, size), None, f"Listing {file.path}"):
            files.append(found)
    except Damage:
        if not any(_suggests_folders(path) for path, _ in files):
            raise IsShard from None
        raise
    if _has_labelled_sample(files, descriptor, fields_are_named):
        raise IsShard
    if not any(is_image_name(path) for path, _ in files):
        files = _with_inner_tars_opened(files, descriptor, f"Indexing {file.path}")
    for path, (offset, length) in files:
        yield path, Member(offset, size=length, packed_size=length)


def _starts_like_shard(file: ArchiveFile, fields_are_named: bool) -> bool:
    """Nearly every shard shows what it is in its first two members, which spares it a second listing."""
    with suppress(Damage, UserError, OSError):  # a full listing will tell
        if not file.is_compressed:
            return _has_labelled_start(file.open().descriptor, fields_are_named)
        with tempfile.TemporaryFile() as start:
            start.writelines(itertools.islice(file.decompressed(), _CHUNKS_SNIFFED))
            start.flush()
            return _has_labelled_start(start.fileno(), fields_are_named)
    return False


def _has_labelled_start(descriptor: int, fields_are_named: bool) -> bool:
    first_files = itertools.islice(list_files(descriptor), _MEMBERS_SNIFFED)
    return _has_labelled_sample(first_files, descriptor, fields_are_named)


def _has_labelled_sample(files: Iterable[tuple[str, Span]], descriptor: int, fields_are_named: bool) -> bool:
    """Whether an image has a label beside it, as `001.jpg` has in `001.cls`. Its boxes in `001.xml` are no label."""
    images: set[str] = set()
    other_fields: dict[str, Members] = {}
    for path, span in files:
        folder, slash, name = path.rpartition("/")
        stem, _, field = name.partition(".")
        if not stem or not field:
            continue
        key = folder + slash + stem
        if is_image_name(name):
            images.add(key)
        else:
            other_fields.setdefault(key, {})[field.lower()] = span
        has_both = key in images and key in other_fields
        if has_both and (fields_are_named or has_label(descriptor, key, other_fields[key])):
            return True
    return False


def _suggests_folders(path: str) -> bool:
    return _is_inner_tar(path) or ("/" in path and is_image_name(path)) or imagenet.is_validation_image(path)


def _is_inner_tar(path: str) -> bool:
    return path.lower().endswith(".tar") and not path.rpartition("/")[2].startswith(".")


def _with_inner_tars_opened(outer: Files, descriptor: int, activity: str) -> Files:
    """Only one level is opened: a tar within those stays a file."""

    def list_inner(tar: tuple[str, Span]) -> Files:
        path, (offset, size) = tar
        try:
            inner = list(list_files(descriptor, offset + size, start=offset))
        except Damage as error:
            raise Damage(f"{path} in it is no whole tar file: {error}") from None
        if _has_labelled_sample(inner, descriptor, fields_are_named=False):
            raise Damage(f"{path} in it is a WebDataset shard, and shards are not read from within an archive")
        return [(f"{path[: -len('.tar')]}/{name}", span) for name, span in inner]

    tars = [(path, span) for path, span in outer if _is_inner_tar(path)]
    files = [(path, span) for path, span in outer if not _is_inner_tar(path)]
    pool = ThreadPoolExecutor(_THREADS)
    try:
        for inner in track(pool.map(list_inner, tars), len(tars), activity):
            files += inner
            if len(files) > MAX_MEMBERS:
                raise Damage(f"it has more than {MAX_MEMBERS:,} members, the limit")
    finally:
        pool.shutdown(cancel_futures=True)
    return files
