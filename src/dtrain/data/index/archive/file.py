"""An archive as an open file with a list of members."""

import lzma
import os
import weakref
import zlib
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.index.archive import tar_format, zip_format
from dtrain.data.index.archive.limits import check_growth
from dtrain.data.index.table import Strings
from dtrain.data.index.tar_members import BLOCK, Damage
from dtrain.data.store.byte_cache import ByteCache, Opened, Writer
from dtrain.data.store.compression import decompressor_for, is_plain_tar
from dtrain.data.store.table_cache import TableCache
from dtrain.errors import UserError
from dtrain.runtime.logs import log, track
from dtrain.runtime.seeding import digest

_CHUNK_BYTES = 1 << 20
_WORTH_KEEPING = 10_000  # members


class ArchiveFile:
    """A zip or a tar file. A compressed tar has no random access, so it is read from a plain copy in the node's cache.

    Attributes:
        path: The archive, as the user named it.
        is_zip: Whether it is a zip file, by its first bytes or else by its name.
        decompress: What opens it, if it is a compressed tar file.
    """

    def __init__(self, path: Path, config: DataConfig) -> None:
        self.path = path
        self._absolute_path = path.absolute()
        self._cache = (config.cache_dir, config.cache_size)
        self._fields_are_named = bool(config.label_field or config.image_field)
        self._opened: Opened | None = None
        with self._open_in_place() as file:
            status = os.fstat(file.fileno())
            start = file.read(BLOCK)
        self.decompress = decompressor_for(start)
        is_tar = self.decompress is not None or is_plain_tar(start)
        self.is_zip = not is_tar and (start.startswith(zip_format.MAGIC) or path.suffix.lower() == ".zip")
        self._version = (status.st_size, status.st_mtime_ns)
        self._name = digest("archive", path.resolve())[:16]
        self._stamp = f"{self._name}-{digest(*self._version, status.st_ctime_ns)[:16]}"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": None}  # another rank opens it for itself

    def list_members(self) -> tuple[Strings, np.ndarray] | None:
        """The members' paths, and int64 rows that start with the offset and the size of their bytes. None for a shard.

        A tar's long list is kept in the table cache, since its headers lie all over the file.
        """
        cache, entry = TableCache(self._cache[0]), ("archive", self._stamp, self._fields_are_named)
        kept = cache.load(entry)
        if kept:
            return None if "is_shard" in kept else (Strings(kept["names"]), kept["members"])
        list_tar = partial(tar_format.list_members, fields_are_named=self._fields_are_named)
        try:
            found = (zip_format.list_members if self.is_zip else list_tar)(self.open(), str(self.path))
        except Damage as error:
            raise self.unusable(error) from None
        if found is None and self.decompress:  # a shard gets a copy of its own, so this one is made only once
            ByteCache(*self._cache).remove(self._stamp)
            cache.save(entry, {"is_shard": np.array(True)})
        if found is None:
            return None
        names, members = Strings.of(name for name, _ in found), np.array([member for _, member in found], np.int64)
        if len(members) >= _WORTH_KEEPING and not self.is_zip:
            cache.save(entry, {"names": names.text, "members": members})
        return names, members

    def open(self) -> Opened:
        """The archive or its copy. It stays open as long as this object lives, even if the cache evicts the copy."""
        if self._opened is None:
            if self.decompress:
                self._opened = ByteCache(*self._cache).open(self._stamp, self._write_copy, replaces=self._name)
            else:
                with self._open_in_place() as file:
                    self._opened = Opened(os.dup(file.fileno()), self._version[0])
            weakref.finalize(self, os.close, self._opened.descriptor)
        return self._opened

    def open_copy(self, _path: str) -> int:
        return os.dup(self.open().descriptor)

    def unusable(self, problem: object) -> UserError:
        return UserError(
            f"The archive {self.path} is unusable: {problem}. Replace it; or if it is sound, unpack it and give the "
            "folder."
        )

    def _open_in_place(self) -> BinaryIO:
        try:
            return self._absolute_path.open("rb")
        except OSError as error:
            raise UserError(f"Cannot open {self.path}: {error.strerror}. Check the path and its permissions.") from None

    def _write_copy(self, writer: Writer) -> None:
        assert self.decompress
        log.info(f"{self.path} is compressed, so it is read from a plain copy in the cache.")
        written = 0
        with self._open_in_place() as file, self.decompress(file) as stream:
            for chunk in track(iter(partial(self._next_chunk, stream), b""), None, f"Unpacking {self.path}, in MB"):
                written += len(chunk)
                try:
                    check_growth(self._version[0], written)
                except Damage as error:
                    raise self.unusable(error) from None
                writer.write(chunk)
            status = os.fstat(file.fileno())
        if (status.st_size, status.st_mtime_ns) != self._version:
            raise UserError(f"The archive {self.path} has changed since dtrain listed it. Run the same command again.")

    def _next_chunk(self, stream: BinaryIO) -> bytes:
        try:
            return stream.read(_CHUNK_BYTES)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise self.unusable(f"it is cut short or damaged ({error})") from None
