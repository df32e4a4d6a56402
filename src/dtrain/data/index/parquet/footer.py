"""A Parquet file's footer: its columns, its counts, and the hub's names of the classes."""

import io
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dtrain.config.redaction import redact
from dtrain.data.index.spelling import nfc
from dtrain.errors import UserError

MAX_ROWS = 30_000_000


class FileView(io.RawIOBase):
    """A file of `size` bytes that pyarrow can read, given a function `read_at(start, count)`."""

    def __init__(self, size: int, read_at: Callable[[int, int], bytes]) -> None:
        self.size = size
        self._read_at = read_at
        self._position = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}[whence]
        return self._position

    def read(self, count: int = -1, /) -> bytes:
        count = min(count, self.size - self._position)
        data = self._read_at(self._position, count) if count > 0 else b""
        self._position += len(data)
        return data


@contextmanager
def reading(location: str) -> Iterator[None]:
    """Turn what pyarrow raises on a damaged file into a refusal of `location`."""
    try:
        yield
    except UserError:  # such as a failed transfer
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        reason = " ".join(str(error).split())[:200].rstrip(".")
        message = f"The Parquet file {location} is unusable: it is cut short or damaged ({reason}). Download it again."
        raise UserError(redact(message)) from None


def read_footer(file: FileView, location: str, **options: Any) -> pq.ParquetFile:
    """Open `file`, which messages call `location`, within `reading`. `options` go to `pq.ParquetFile`."""
    opened = pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True, **options)
    if opened.metadata.num_rows > MAX_ROWS:
        raise UserError(redact(f"{location} has more than {MAX_ROWS:,} rows, the limit. Divide it into several files."))
    # Asking the metadata for a column's damaged entry aborts the process, because pyarrow lets a C++ exception escape
    # there. Its reader looks at the same entries before it reads a byte, and raises in Python.
    unreadable = FileView(file.size, _refuse_to_read)
    reader = pq.ParquetFile(unreadable, metadata=opened.metadata, buffer_size=1, pre_buffer=False)
    for group in range(opened.num_row_groups):
        with suppress(EOFError):
            next(reader.iter_batches(1, [group], use_threads=False), None)
    counts = [opened.metadata.row_group(group).num_rows for group in range(opened.num_row_groups)]
    if sum(counts) != opened.metadata.num_rows or min(counts, default=0) < 0:
        raise ValueError("its footer contradicts itself")
    return opened


def _refuse_to_read(start: int, count: int) -> bytes:
    raise EOFError


def chunks_of(metadata: pq.FileMetaData, columns: Iterable[str], groups: Iterable[int]) -> list[Any]:
    """The chunks that hold `columns`, with whatever is nested in them, in the row groups `groups`."""
    prefixes = tuple(f"{column}." for column in columns)
    numbers = [n for n in range(metadata.num_columns) if f"{metadata.schema.column(n).path}.".startswith(prefixes)]
    return [metadata.row_group(group).column(number) for group in groups for number in numbers]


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
