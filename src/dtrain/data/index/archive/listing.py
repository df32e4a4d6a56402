"""An archive's members. A tar's long list is kept in the table cache, since its headers lie all over the file."""

from array import array

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.index.archive import tar_format, zip_format
from dtrain.data.index.archive.file import ArchiveFile
from dtrain.data.index.archive.members import Member, unusable
from dtrain.data.index.archive.path import ArchivePath
from dtrain.data.index.table import Strings
from dtrain.data.index.tar_members import Damage
from dtrain.data.store.table_cache import TableCache

_WORTH_KEEPING = 10_000  # members


def list_archive(file: ArchiveFile, config: DataConfig) -> ArchivePath:
    """The top of the archive. Raises `tar_format.IsShard` for a WebDataset shard."""
    fields_are_named = bool(config.label_field or config.image_field)
    cache, entry = TableCache(config.cache_dir), ("archive", file.stamp, fields_are_named)
    kept = cache.load(entry)
    if kept:
        return ArchivePath.root(file, Strings(kept["names"]), kept["members"])
    names, members = _scan(file, fields_are_named)
    if len(members) >= _WORTH_KEEPING and not file.is_zip:
        cache.save(entry, {"names": Strings.of(names).text, "members": members})
    return ArchivePath.root(file, names, members)


def _scan(file: ArchiveFile, fields_are_named: bool) -> tuple[list[str], np.ndarray]:
    """Each member's path, and its `Member` as a row of int64."""
    if file.is_zip:
        found = zip_format.list_members(file.open().descriptor, file.size, str(file.path))
    else:
        found = tar_format.list_members(file, fields_are_named)
    names = []
    numbers = array("q")
    try:
        for name, member in found:
            names.append(name)
            numbers.extend(member)
    except Damage as error:
        file.discard_copy()
        raise unusable(file.path, error) from None
    return names, np.array(numbers, np.int64).reshape(len(names), len(Member._fields))
