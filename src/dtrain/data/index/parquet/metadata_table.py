"""An image folder's `metadata.parquet` as a sheet of cells."""

from dtrain.data.index.any_path import AnyPath, read_bytes
from dtrain.data.index.labels.sheet import Sheet
from dtrain.data.index.manifest import MAX_BYTES
from dtrain.data.index.parquet import cells
from dtrain.data.index.parquet.footer import DAMAGE, FileView, class_names, read_footer, unusable


def read_metadata_table(path: AnyPath) -> Sheet:
    """The columns of text and numbers, with the names of the classes where the file stores them."""
    data = read_bytes(path, MAX_BYTES, "manifest")
    file = read_footer(FileView(len(data), lambda start, count: data[start : start + count]), str(path))
    titles = [field.name for field in cells.data_fields(file.schema_arrow) if cells.has_cells(field.type)]
    try:
        table = file.read(titles, use_threads=False)
        table.validate(full=True)
        columns = [cells.cells_of(table[title]) for title in titles]
    except DAMAGE as error:
        raise unusable(str(path), error) from None
    classes = {title: names for title, names in class_names(file.schema_arrow).items() if title in titles}
    return Sheet(str(path), titles, columns, table.num_rows, "row {}".format, classes)
