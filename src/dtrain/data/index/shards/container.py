"""`Container`: what differs between the kinds of file that hold a shard. The other kind is in parquet/images.py."""

from typing import Any, Protocol

from dtrain.config.redaction import redact
from dtrain.data.index.shards import tar
from dtrain.data.index.shards.index import Shard
from dtrain.data.store import locations
from dtrain.data.store.byte_cache import Writer
from dtrain.data.store.download import download


class Container(Protocol):
    """A kind of file whose images can be read by their offsets, in place or in a copy.

    Attributes:
        settings: All that decides what `scan` finds in a file.
        copy_settings: All that decides what `copy` makes of a file.
    """

    settings: tuple[Any, ...]
    copy_settings: tuple[Any, ...]

    def needs_copy(self, shard: Shard) -> bool:
        """Whether the shard is read from a copy in the node's cache."""

    def keeps_its_size(self, shard: Shard) -> bool:
        """Whether the copy is about as large as the shard."""

    def copy(self, shard: Shard, writer: Writer, timeout: float) -> None:
        """Write the shard's copy. `timeout` is the seconds to wait for a silent server."""

    def scan(self, shard: Shard, descriptor: int, size: int) -> tar.Table:
        """Find the samples in the first `size` bytes of an open file: the shard's copy, if it needs one."""


class Tars:
    """The `Container` of WebDataset shards. `fields` says which members of a sample are its images and its label."""

    copy_settings: tuple[Any, ...] = ()

    def __init__(self, fields: tar.Fields) -> None:
        self.settings: tuple[Any, ...] = tuple(fields)
        self._fields = fields

    def needs_copy(self, shard: Shard) -> bool:
        return locations.is_remote(shard.location) or locations.is_compressed(shard.location)

    def keeps_its_size(self, shard: Shard) -> bool:
        return not locations.is_compressed(shard.location)

    def copy(self, shard: Shard, writer: Writer, timeout: float) -> None:
        download(shard, writer, timeout)

    def scan(self, shard: Shard, descriptor: int, size: int) -> tar.Table:
        return tar.scan(descriptor, redact(shard.location), self._fields, size)
