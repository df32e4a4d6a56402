"""A shard, which is one of many large files that hold a split's images, and what its format must provide."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dtrain.config.redaction import redact
from dtrain.data.index.table import Strings, Table, places_in_one_file
from dtrain.data.store import locations
from dtrain.data.store.byte_cache import Opened, Writer


@dataclass(frozen=True)
class Shard:
    """One file, and what is known of it without opening it. What is not known is None or empty.

    Attributes:
        location: A path, a URL or a `pipe:` command.
        count: The number of samples in it.
        size: Its bytes, as stored.
        sha256: Its checksum, as stored.
        version: Changes when the file is replaced: its mtime and ctime, or its ETag. `measure_shards` finds it.
        cache_key: Stands for its contents in the names of cache entries. `measure_shards` gives it.
    """

    location: str
    count: int | None = None
    size: int | None = None
    sha256: str | None = None
    version: str = ""
    cache_key: str = ""

    @property
    def name(self) -> str:
        """The location without its credentials, for messages."""
        return redact(self.location)

    @property
    def is_remote(self) -> bool:
        return locations.is_remote(self.location)


@dataclass(kw_only=True)
class ShardTable(Table):
    """The samples of one shard.

    Attributes:
        fields: Which of a sample's fields are read, for the lines that open a run.
        checksum: That of the copy in the byte cache which the offsets refer to; empty for a shard read in place.
    """

    fields: str = ""
    checksum: bytes = b""

    @classmethod
    def of(cls, shard: Shard, spans: np.ndarray, **columns: Any) -> "ShardTable":
        """`spans` is int64 [samples, images of a sample, 2]: each image's offset and size."""
        places = places_in_one_file(spans[..., 0], spans[..., 1])
        return cls(name=shard.name, containers=Strings.of([shard.name]), places=places, **columns)


@dataclass(frozen=True, kw_only=True)
class ShardFormat:
    """How one kind of shard is read.

    Attributes:
        index: The indexer. It gets the shard and its open file, which is the copy if there is one.
        settings: All that decides what `index` finds.
        images: The fields or columns that hold a sample's images. It may be empty if a sample has only one.
        has_labels: Whether `index` reads labels.
        unpack: For a format whose images cannot be read by their offsets. It gets the shard and its open file, and
            writes a copy in which they can.
        relabel: Applied to a table's labels once it is loaded, with a function that says where a row is. It is for
            settings that should not cause the shards to be indexed again.
    """

    index: Callable[[Shard, Opened], ShardTable]
    settings: tuple[Any, ...]
    images: tuple[str, ...]
    has_labels: bool
    unpack: Callable[[Shard, Opened, Writer], None] | None = None
    relabel: Callable[[np.ndarray, Callable[[int], str]], np.ndarray] | None = None
