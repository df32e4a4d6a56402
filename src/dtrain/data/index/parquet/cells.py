"""Which of a Parquet file's columns are read, and their values as the cells that the rules for labels take."""

import re

import pyarrow as pa
import pyarrow.parquet as pq

from dtrain.config import DataConfig
from dtrain.data.index.any_path import AnyPath, read_bytes
from dtrain.data.index.labels.cells import Cell, cell_of, title_key
from dtrain.data.index.labels.columns import PATH_TITLES
from dtrain.data.index.labels.sheet import Sheet
from dtrain.data.index.manifest import MAX_BYTES
from dtrain.data.index.parquet.footer import FileView, chunks_of, class_names, read_footer, reading
from dtrain.errors import UserError, abbreviate

MOST_BYTES_A_ROW = 256  # a larger column, such as one of captions or embeddings, is read only if a flag names it
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


def image_columns(file: pq.ParquetFile, name: str, config: DataConfig) -> dict[str, str]:
    """The columns to take the images from, each with the path of its bytes: `{"image": "image.bytes"}`.

    There are none if the file is a table of paths. `name` is what messages call it.
    """
    embedded = {}
    for field in file.schema_arrow:
        path = _path_of_bytes(field)
        if path and not _is_empty(file.metadata, path):
            embedded[field.name] = path
    return {title: embedded[title] for title in choose_images(list(embedded), name, config)}


def choose_images(embedded: list[str], name: str, config: DataConfig) -> list[str]:
    """Those of the columns that hold images which are read. There are none if `--image-field` names others."""
    if config.image_field:
        by_key = {title_key(title): title for title in embedded}
        titles = [wanted if wanted in embedded else by_key.get(title_key(wanted)) for wanted in config.image_field]
        if any(titles) and not all(titles):
            raise UserError(f"--image-field: the columns of {name} that hold images are {abbreviate(embedded)}.")
        return [title for title in titles if title]
    if len(embedded) <= 1:
        return embedded
    titled = [title for title in embedded if title_key(title) in PATH_TITLES]
    if len(titled) != 1:
        raise UserError(f"{name} has several columns of images: {abbreviate(embedded)}. Choose with --image-field.")
    return titled


def other_columns(file: pq.ParquetFile, config: DataConfig) -> list[str]:
    """The columns that may hold a label, a split, a group or an image's path."""
    named = named_columns(config)
    groups = range(min(1, file.metadata.num_row_groups))
    most_bytes = sum(file.metadata.row_group(group).num_rows for group in groups) * MOST_BYTES_A_ROW + 4096
    titles = []
    for field in data_fields(file.schema_arrow):
        size = sum(chunk.total_compressed_size for chunk in chunks_of(file.metadata, [field.name], groups))
        if has_cells(field.type) and (size <= most_bytes or title_key(field.name) in named):
            titles.append(field.name)
    return titles


def data_fields(schema: pa.Schema) -> list[pa.Field]:
    """All columns but the row numbers that pandas stores for a shuffled or filtered table, which are no label."""
    return [field for field in schema if not (_PANDAS_INDEX.fullmatch(field.name) and pa.types.is_integer(field.type))]


def named_columns(config: DataConfig) -> set[str]:
    """The columns that flags name, as `title_key` spells them."""
    flags = (config.split_field, config.group_field, config.fold_field)
    return {title_key(title) for title in (*config.label_field, *config.image_field, *flags) if title}


def path_columns(schema: pa.Schema) -> dict[str, str]:
    """For each of the `datasets` library's image columns, the part with the files' names: `{"image": "image.path"}`."""
    structs = [field for field in schema if pa.types.is_struct(field.type)]
    return {field.name: f"{field.name}.path" for field in structs if field.type.get_field_index("path") >= 0}


def cells_of(column: pa.ChunkedArray) -> list[Cell]:
    """A column's values as cells."""
    if pa.types.is_struct(column.type):  # an image, of which only the path was read
        (column,) = column.flatten()
    if pa.types.is_float32(column.type):  # Python would write 0.1 as 0.10000000149011612
        column = column.cast(pa.string())
    return [cell_of(value) for value in column.to_pylist()]


def read_metadata_table(path: AnyPath) -> Sheet:
    """An image folder's `metadata.parquet`, with the names of the classes where the file stores them."""
    data = read_bytes(path, MAX_BYTES, "manifest")
    with reading(str(path)):
        file = read_footer(FileView(len(data), lambda start, count: data[start : start + count]), str(path))
        titles = [field.name for field in data_fields(file.schema_arrow) if has_cells(field.type)]
        table = file.read(titles, use_threads=False)
        table.validate(full=True)
        columns = [cells_of(table[title]) for title in titles]
    classes = {title: names for title, names in class_names(file.schema_arrow).items() if title in titles}
    return Sheet(str(path), titles, columns, table.num_rows, "row {}".format, classes)


def _path_of_bytes(field: pa.Field) -> str | None:
    if pa.types.is_struct(field.type):
        place = field.type.get_field_index("bytes")
        return f"{field.name}.bytes" if place >= 0 and _is_binary(field.type.field(place).type) else None
    return field.name if _is_binary(field.type) else None


def _is_binary(kind: pa.DataType) -> bool:
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)


def _is_empty(metadata: pq.FileMetaData, path: str) -> bool:
    """`datasets` may store only the paths of an image column."""
    chunks = chunks_of(metadata, [path], range(metadata.num_row_groups))
    if any(chunk.physical_type != "BYTE_ARRAY" for chunk in chunks):
        return False  # the footer is damaged, and pyarrow would abort the process over these statistics
    return bool(metadata.num_rows) and all(
        chunk.is_stats_set and chunk.statistics.null_count == chunk.num_values for chunk in chunks
    )


def has_cells(kind: pa.DataType) -> bool:
    """Whether a column holds numbers or text, or flat lists of them."""
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        kind = kind.value_type
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)
    return is_text or pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
