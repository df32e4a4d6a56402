"""Random access to the images in a Parquet file.

Parquet stores a column in *row groups* of up to hundreds of megabytes, and pyarrow reads one only from its start. So
that a sample takes one `pread`, as from a tar file, each file is unpacked once into the byte cache. The copy holds the
images one after another, and then each one's offset and size.
"""

import os
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import pyarrow as pa

from dtrain.data.index.parquet.footer import FileView, read_footer, reading
from dtrain.data.store.byte_cache import Opened, Writer
from dtrain.data.store.shard import Shard, ShardFormat, ShardTable
from dtrain.runtime.logs import track

_BUFFER_BYTES = 1 << 20  # with a buffer, pyarrow holds one page of a row group in memory and not all of it
_ROWS_AT_ONCE = 16


def parquet_format(columns: Mapping[str, str]) -> ShardFormat:
    """The format of counted files whose images are in `columns`, such as `{"image": "image.bytes"}`."""
    return ShardFormat(
        index=partial(_index_copy, len(columns)),
        unpack=partial(_unpack, columns),
        settings=("parquet", *columns.values()),
        images=tuple(columns),
        has_labels=False,  # those come from the other columns
    )


def _index_copy(images_per_row: int, shard: Shard, copy: Opened) -> ShardTable:
    spans = np.zeros((shard.count or 0, images_per_row, 2), np.int64)
    os.preadv(copy.descriptor, [spans.reshape(-1).view(np.uint8).data], copy.size - spans.nbytes)
    return ShardTable.of(shard, spans, keys=[], labels=np.zeros(len(spans), np.int8))


def _unpack(columns: Mapping[str, str], shard: Shard, packed: Opened, writer: Writer) -> None:
    expected = (shard.count or 0) * len(columns)
    writer.claim(packed.size)
    spans = []
    written = 0
    for image in track(_images(columns, shard, packed), expected, f"Unpacking {shard.name}"):
        spans.append((written, len(image)))
        written += len(image)
        writer.write(image)
    writer.write(np.array(spans, np.int64).tobytes())


def _images(columns: Mapping[str, str], shard: Shard, packed: Opened) -> Iterator[bytes]:
    """The images, row by row. One that is missing has no bytes."""
    view = FileView(packed.size, lambda start, count: os.pread(packed.descriptor, count, start))
    with reading(shard.location):
        file = read_footer(view, shard.location, buffer_size=_BUFFER_BYTES)
        count = 0
        for group in range(file.num_row_groups):
            for batch in file.iter_batches(_ROWS_AT_ONCE, [group], list(columns.values()), use_threads=False):
                count += len(batch)
                for row in zip(*(_bytes_in(batch.column(title)) for title in columns), strict=True):
                    yield from (image or b"" for image in row)
        if count != shard.count:
            raise ValueError("it has more or fewer images than rows")
    pa.default_memory_pool().release_unused()


def _bytes_in(values: pa.Array) -> list[bytes | None]:
    if pa.types.is_struct(values.type):  # of which only the bytes were read
        (values,) = values.flatten()
    return values.to_pylist()
