"""Random access to the images in a Parquet file.

Parquet stores a column in *row groups* of up to hundreds of megabytes, and pyarrow reads one only from its start. To
read one sample with one `pread`, as from a tar file, dtrain goes through each file once and notes where its images are:

- In a local file whose image columns are not compressed, each image's bytes stand in the file as they are. They are
  found, and read in place.
- Any other file is unpacked into the node's cache, as a compressed or remote tar file is. The copy holds the images
  one after another, and then their spans.
"""

import hashlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dtrain.config import DataConfig
from dtrain.data.index.parquet.footer import DAMAGE, byte_span, column_chunks, read_footer, unusable
from dtrain.data.index.parquet.partial_file import PartialFile, SeekableFile
from dtrain.data.index.shards.index import Shard
from dtrain.data.index.shards.tar import Table
from dtrain.data.index.strings import Strings
from dtrain.data.store import transfer
from dtrain.data.store.byte_cache import Writer
from dtrain.runtime.progress import note_progress

_BUFFER_BYTES = 1 << 20  # with a buffer, pyarrow holds one page of a row group in memory and not all of it
_ROWS_AT_ONCE = 16
_LENGTH_BYTES = 4  # in the file, each value follows its length
_PREFIX_BYTES = 64  # so much of an image is searched for, and the rest is then compared
_MOST_UNPACKED_BYTES = 1 << 36  # of one file
_MOST_GROWTH = 2000  # raw scans of an empty background shrink a thousandfold, but nothing real shrinks more


class ParquetImages:
    """The `Container` of Parquet files: it finds their images, or unpacks them.

    Args:
        columns: The paths of the image columns, such as "image.bytes".
        unpacked: The locations of the files that cannot be read in place.
        config: The run's data settings.
    """

    def __init__(self, columns: Sequence[str], unpacked: set[str], config: DataConfig) -> None:
        self._config = config
        self.settings: tuple[Any, ...] = ("parquet", *columns)
        self.copy_settings = self.settings
        self._columns = columns
        self._unpacked = unpacked

    def needs_copy(self, shard: Shard) -> bool:
        return shard.location in self._unpacked

    def keeps_its_size(self, shard: Shard) -> bool:
        return True  # nearly, since images are compressed already

    def copy(self, shard: Shard, writer: Writer, timeout: float) -> None:
        partial = PartialFile(shard, self._config)
        metadata = read_footer(partial, shard.location).metadata
        partial.keep()
        writer.claim(partial.size)
        transfer.retrying(shard.location, lambda: self._unpack(shard, metadata, writer, timeout))

    def scan(self, shard: Shard, descriptor: int, size: int) -> Table:
        if self.needs_copy(shard):
            shape = (shard.count or 0, len(self._columns), 2)
            table_bytes = 8 * int(np.prod(shape))
            spans = np.frombuffer(os.pread(descriptor, table_bytes, size - table_bytes), np.int64).reshape(shape)
        else:
            spans = self._find_in_place(shard, descriptor, size)
        return Table(keys=Strings.of([]), spans=spans, labels=np.zeros(0))  # those come from other columns

    def _unpack(self, shard: Shard, metadata: pq.FileMetaData, writer: Writer, timeout: float) -> None:
        """Convert the file as it arrives, so that it takes one request and no room besides its copy."""
        writer.rewind()
        size = shard.size or 0
        limit = min(_MOST_UNPACKED_BYTES, _MOST_GROWTH * size)
        spans = np.zeros((metadata.num_rows, len(self._columns), 2), np.int64)
        written = 0
        with transfer.reader(shard.location, timeout) as stream:
            file = _ForwardFile(stream, size)
            try:
                for row, column, image in self._images(file, metadata):
                    spans[row, column] = (written, len(image))
                    written += len(image)
                    if written > limit:
                        raise unusable(shard.location, f"its images unpack to more than the limit of {limit:,} bytes")
                    writer.write(image)
            except DAMAGE as error:
                if file.failure:
                    raise file.failure from None
                raise transfer.Mismatch(f"it is damaged ({str(error).strip()[:200]})") from None
            file.skip_to(size)
        if shard.sha256 and file.sha256.hexdigest() != shard.sha256:
            raise transfer.Mismatch("its checksum is not the one listed, so it is damaged or has been replaced")
        writer.write(spans.tobytes())

    def _find_in_place(self, shard: Shard, descriptor: int, size: int) -> np.ndarray:
        file = _LocalFile(descriptor, size)
        metadata = read_footer(file, shard.location).metadata
        spans = np.zeros((metadata.num_rows, len(self._columns), 2), np.int64)
        searches = {}  # by the first row of a row group, and the column
        for first_row, _, column, chunk in self._chunks(metadata):
            searches[first_row, column] = _Search(file, *byte_span(chunk))
        try:
            for row, column, image in self._images(file, metadata):
                if (row, column) in searches:
                    search = searches.pop((row, column))
                if image:
                    spans[row, column] = (search.find(image), len(image))
        except DAMAGE as error:
            raise unusable(shard.location, error) from None
        return spans

    def _chunks(self, metadata: pq.FileMetaData) -> Iterator[tuple[int, int, int, Any]]:
        """Each image column of each row group, in the file's order: its first row, group, column and metadata."""
        first_row = 0
        for group in range(metadata.num_row_groups):
            chunks = column_chunks(metadata, group)
            for path in sorted(self._columns, key=lambda path: byte_span(chunks[path])):
                yield first_row, group, self._columns.index(path), chunks[path]
            first_row += metadata.row_group(group).num_rows

    def _images(self, file: SeekableFile, metadata: pq.FileMetaData) -> Iterator[tuple[int, int, bytes]]:
        """Each image's row, column and bytes, in the file's order. One that is missing has no bytes."""
        reader = pq.ParquetFile(
            file, metadata=metadata, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        for first_row, group, column, chunk in self._chunks(metadata):
            row = first_row
            end = first_row + metadata.row_group(group).num_rows
            for batch in reader.iter_batches(_ROWS_AT_ONCE, [group], [chunk.path_in_schema], use_threads=False):
                values = batch.column(0)
                if pa.types.is_struct(values.type):
                    (values,) = values.flatten()
                if row + len(values) > end:
                    raise pa.ArrowInvalid("a row group has more images than rows")
                for image in values.to_pylist():
                    yield row, column, image or b""
                    row += 1
                note_progress()
            if row < end:
                raise pa.ArrowInvalid("a row group has fewer images than rows")
        pa.default_memory_pool().release_unused()


class _LocalFile(SeekableFile):
    def __init__(self, descriptor: int, size: int) -> None:
        super().__init__(size)
        self._descriptor = descriptor

    def read_at(self, start: int, count: int) -> bytes:
        return os.pread(self._descriptor, count, start)


class _ForwardFile(SeekableFile):
    """A stream as a file in which one can only seek forwards. It keeps the checksum of all that has passed."""

    def __init__(self, stream: Any, size: int) -> None:
        super().__init__(size)
        self._stream = stream
        self._received = 0
        self.sha256 = hashlib.sha256()

    def read_at(self, start: int, count: int) -> bytes:
        if start < self._received:
            raise transfer.Mismatch("its row groups overlap, or are out of order")
        self.skip_to(start)
        return b"".join(self._receive(count))

    def skip_to(self, position: int) -> None:
        for _ in self._receive(position - self._received):
            pass

    def _receive(self, count: int) -> Iterator[bytes]:
        while count > 0:
            data = self._stream.read(min(count, _BUFFER_BYTES))
            if not data:
                raise transfer.Mismatch("it is cut short")
            self.sha256.update(data)
            self._received += len(data)
            count -= len(data)
            note_progress()
            yield data


class _Search:
    """Finds the images of one column of one row group, which are asked for in the order of their rows.

    An image nearly always follows the one before it. But a page's header may come between them, and an image that
    occurs twice may be stored once, in a dictionary.
    """

    def __init__(self, file: _LocalFile, start: int, count: int) -> None:
        self._file = file
        self._start = start
        self._end = start + count
        self._next = start
        self._found: dict[int, int] = {}  # an image's offset, by its hash

    def find(self, image: bytes) -> int:
        """The offset of `image` in the file."""
        key = hash(image)
        if key in self._found and self._is_at(self._found[key], image):
            return self._found[key]
        offset = self._search(image, self._next) or self._search(image, self._start)
        if offset is None:
            raise pa.ArrowInvalid("an image is not where the footer says")
        self._found[key] = offset
        self._next = offset + len(image)
        return offset

    def _search(self, image: bytes, start: int) -> int | None:
        if self._is_at(start + _LENGTH_BYTES, image):
            return start + _LENGTH_BYTES
        needle = len(image).to_bytes(_LENGTH_BYTES, "little") + image[:_PREFIX_BYTES]
        for window_start in range(start, self._end, _BUFFER_BYTES):
            window = self._file.read_at(window_start, _BUFFER_BYTES + len(needle))
            found = window.find(needle)
            while found >= 0:
                offset = window_start + found + _LENGTH_BYTES
                if self._is_at(offset, image):
                    return offset
                found = window.find(needle, found + 1)
        return None

    def _is_at(self, offset: int, image: bytes) -> bool:
        return self._file.read_at(offset, len(image)) == image
