"""A Parquet file's footer: its columns, its counts, where each part lies, and the hub's names of the classes."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dtrain.config.redaction import redact
from dtrain.data.index.parquet.partial_file import SeekableFile
from dtrain.data.index.shards.index import MAX_SAMPLES_PER_SHARD
from dtrain.data.index.spelling import nfc
from dtrain.errors import UserError

DAMAGE = (pa.ArrowException, OSError, ValueError, KeyError)  # what reading a damaged file raises
MAX_ROWS = 10 * MAX_SAMPLES_PER_SHARD
_LFS_POINTER = b"version https://git-lfs"
_MOST_POINTER_BYTES = 1024
# The encodings that leave a value's bytes as they are. RLE and BIT_PACKED only mark the missing values.
_VERBATIM_ENCODINGS = {"PLAIN", "PLAIN_DICTIONARY", "RLE_DICTIONARY", "RLE", "BIT_PACKED"}


def unusable(location: str, why: object) -> UserError:
    """The error for a file that is cut or damaged."""
    reason = " ".join(str(why).split())[:200].rstrip(".")
    return UserError(redact(f"The Parquet file {location} is unusable: {reason}. Download it or write it again."))


def read_footer(file: SeekableFile, location: str) -> pq.ParquetFile:
    """Read the footer of `file`, which messages call `location`."""
    if 0 < file.size < _MOST_POINTER_BYTES and file.read_at(0, file.size).startswith(_LFS_POINTER):
        raise UserError(redact(f"{location} is only a Git LFS pointer. Run `git lfs pull`, or use `hf download`."))
    try:
        opened = pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)
        metadata = opened.metadata
        _check_chunks(metadata, file.size)
        groups = range(metadata.num_row_groups)
        counts = [metadata.row_group(group).num_rows for group in groups]
        paths = {opened.schema.column(number).path for number in range(metadata.num_columns)}
        is_whole = all(column_chunks(metadata, group).keys() == paths for group in groups)
        class_names(opened.schema_arrow)  # the schema is parsed on first use
    except DAMAGE as error:
        raise file.failure or unusable(location, f"it is cut short, or its footer is damaged ({error})") from None
    if sum(counts) != metadata.num_rows or min(counts, default=0) < 0 or not is_whole:
        raise unusable(location, "its footer contradicts itself")
    if metadata.num_rows > MAX_ROWS:
        raise UserError(redact(f"{location} has more than {MAX_ROWS:,} rows, the limit. Divide it into several files."))
    return opened


class _Unread(SeekableFile):
    """A file of the right size that stops a reader at its first read."""

    def read_at(self, start: int, count: int) -> bytes:
        raise EOFError


def _check_chunks(metadata: pq.FileMetaData, size: int) -> None:
    """Raise if the footer's entry for some column of some row group is damaged.

    Asking `metadata` for such an entry aborts the process, because pyarrow lets a C++ exception escape there. Its
    reader looks at the same entries before it reads a byte, and raises in Python.
    """
    reader = pq.ParquetFile(_Unread(size), metadata=metadata, buffer_size=1, pre_buffer=False)
    for group in range(metadata.num_row_groups):
        with suppress(EOFError):
            next(reader.iter_batches(1, [group], use_threads=False), None)


def column_chunks(metadata: pq.FileMetaData, group: int) -> dict[str, Any]:
    """What the footer says of each column of one row group, by the column's path, such as "image.bytes"."""
    row_group = metadata.row_group(group)
    chunks = [row_group.column(number) for number in range(row_group.num_columns)]
    return {chunk.path_in_schema: chunk for chunk in chunks}


def chunks_of(metadata: pq.FileMetaData, columns: Iterable[str], groups: Iterable[int]) -> list[Any]:
    """The chunks that hold `columns`, with whatever is nested in them, in the row groups `groups`."""
    prefixes = tuple(f"{column}." for column in columns)
    return [
        chunk
        for group in groups
        for path, chunk in column_chunks(metadata, group).items()
        if f"{path}.".startswith(prefixes)
    ]


def byte_span(chunk: Any) -> tuple[int, int]:
    """Where a column's chunk starts in the file, and its bytes."""
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return start, chunk.total_compressed_size


def is_verbatim(chunk: Any) -> bool:
    """Whether each of the chunk's values stands in the file as it is."""
    return chunk.compression == "UNCOMPRESSED" and set(chunk.encodings) <= _VERBATIM_ENCODINGS


def class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The names of the classes of each column for which the `datasets` library has stored them.

    It stores `{"info": {"features": {"label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}}}`. For a list of
    labels, that description is inside a list, or under the key "feature".
    """
    names = {}
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):  # there is no such metadata
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        for column, feature in features.items():
            if isinstance(feature, list) and len(feature) == 1:
                feature = feature[0]
            with suppress(KeyError, TypeError, AttributeError):  # it is another kind of column
                feature = feature.get("feature", feature)
                if feature["_type"] == "ClassLabel" and len(set(feature["names"])) == len(feature["names"]):
                    names[column] = [nfc(str(name)) for name in feature["names"]]
    return names
