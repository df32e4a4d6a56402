"""An image folder's `metadata.parquet` as a manifest's table."""

from dtrain.data.index.archive.path import AnyPath, read_bytes
from dtrain.data.index.manifest import MAX_BYTES
from dtrain.data.index.manifest.table import Table
from dtrain.data.index.parquet import cells
from dtrain.data.index.parquet.footer import DAMAGE, class_names, read_footer, unusable
from dtrain.data.index.parquet.partial_file import SeekableFile


class _InMemory(SeekableFile):
    def __init__(self, data: bytes) -> None:
        super().__init__(len(data))
        self._data = data

    def read_at(self, start: int, count: int) -> bytes:
        return self._data[start : start + count]


def read_metadata_table(path: AnyPath) -> Table:
    """The columns of text and numbers. Where the file stores the names of classes, they replace the numbers."""
    file = read_footer(_InMemory(read_bytes(path, MAX_BYTES, "manifest")), str(path))
    titles = [field.name for field in cells.data_fields(file.schema_arrow) if cells.has_cells(field.type)]
    classes = class_names(file.schema_arrow)
    try:
        table = file.read(titles, use_threads=False)
        table.validate(full=True)
        columns = [cells.cells_of(table[title], classes.get(title)) for title in titles]
    except DAMAGE as error:
        raise unusable(str(path), error) from None
    except IndexError:
        raise unusable(str(path), "a label is beyond the classes that it names") from None
    rows = ((f"row {number}", list(row)) for number, row in enumerate(zip(*columns, strict=True)))
    return Table(header=titles, rows=rows)
