"""A Parquet file's footer: its columns, its counts, and the hub's names of the classes."""

import io
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dtrain.config.redaction import redact
from dtrain.data.index.spelling import nfc
from dtrain.errors import UserError

DAMAGE = (pa.ArrowException, OSError, ValueError, KeyError)  # what reading a damaged file raises
MAX_ROWS = 30_000_000


class FileView(io.RawIOBase):
    """A file of `size` bytes that pyarrow can read, given a function `read_at(start, count)`.

    Attributes:
        failure: What `read_at` last raised. It tells a failed transfer from a damaged file, as pyarrow reports both.
    """

    def __init__(self, size: int, read_at: Callable[[int, int], bytes]) -> None:
        self.size = size
        self.read_at = read_at
        self.failure: Exception | None = None
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}[whence]
        return self._position

    def read(self, count: int = -1, /) -> bytes:
        left = self.size - self._position
        if count < 0 or count > left:
            count = left
        if count <= 0:
            return b""
        try:
            data = self.read_at(self._position, count)
        except Exception as error:
            self.failure = error
            raise
        self._position += len(data)
        return data


def unusable(location: str, why: object) -> UserError:
    """The error for a file that is cut or damaged."""
    reason = " ".join(str(why).split())[:200].rstrip(".")
    return UserError(redact(f"The Parquet file {location} is unusable: {reason}. Download it or write it again."))


def read_footer(file: FileView, location: str) -> pq.ParquetFile:
    """Read the footer of `file`, which messages call `location`."""
    try:
        opened = pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)
        metadata = opened.metadata
        _check_chunks(metadata, file.size)
        groups = range(metadata.num_row_groups)
        counts = [metadata.row_group(group).num_rows for group in groups]
        paths = {opened.schema.column(number).path for number in range(metadata.num_columns)}
        is_whole = all(_column_chunks(metadata, group).keys() == paths for group in groups)
        class_names(opened.schema_arrow)  # the schema is parsed on first use
    except DAMAGE as error:
        raise file.failure or unusable(location, f"it is cut short, or its footer is damaged ({error})") from None
    if sum(counts) != metadata.num_rows or min(counts, default=0) < 0 or not is_whole:
        raise unusable(location, "its footer contradicts itself")
    if metadata.num_rows > MAX_ROWS:
        raise UserError(redact(f"{location} has more than {MAX_ROWS:,} rows, the limit. Divide it into several files."))
    return opened


def _refuse_to_read(start: int, count: int) -> bytes:
    raise EOFError


def _check_chunks(metadata: pq.FileMetaData, size: int) -> None:
    """Raise if the footer's entry for some column of some row group is damaged.

    Asking `metadata` for such an entry aborts the process, because pyarrow lets a C++ exception escape there. Its
    reader looks at the same entries before it reads a byte, and raises in Python.
    """
    reader = pq.ParquetFile(FileView(size, _refuse_to_read), metadata=metadata, buffer_size=1, pre_buffer=False)
    for group in range(metadata.num_row_groups):
        with suppress(EOFError):
            next(reader.iter_batches(1, [group], use_threads=False), None)


def _column_chunks(metadata: pq.FileMetaData, group: int) -> dict[str, Any]:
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
        for path, chunk in _column_chunks(metadata, group).items()
        if f"{path}.".startswith(prefixes)
    ]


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
