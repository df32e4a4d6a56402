"""Finding the `metadata.csv`, `.jsonl` or `.parquet` that labels the images of a folder from the Hugging Face hub.

It lies in each split's folder, or once above them all. manifest/described_folder.py reads it, and is imported only if
there is one.
"""

from dtrain.config import DataConfig
from dtrain.data.index.any_path import AnyPath
from dtrain.data.index.folder.layout import split_folders
from dtrain.data.index.folder.listing import holds_images, is_folder, visible
from dtrain.data.index.spelling import split_name
from dtrain.data.index.table import Table
from dtrain.errors import UserError
from dtrain.runtime.logs import log

_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def file_in(folder: AnyPath) -> AnyPath | None:
    """The metadata file that lies directly in `folder`, or None."""
    names = [entry.name for entry in visible(folder) if entry.name.lower() in _NAMES and not is_folder(entry)]
    if len(names) > 1:
        raise UserError(f"{folder} has both {names[0]} and {names[1]}. Remove one, or give it as --data.")
    return folder / names[0] if names else None


def data_folder(root: AnyPath) -> AnyPath:
    """`root/data`, where a downloaded repository keeps its images and their metadata there; or else `root`."""
    data = root / "data"
    if not data.is_dir() or file_in(root):
        return root
    others = [root / entry.name for entry in visible(root) if is_folder(entry) and entry.name != "data"]
    if any(map(holds_images, others)) or not any(map(file_in, (data, *split_folders(data).values()))):
        return root
    log.info(f"{root}: its images and their metadata are in data/, so the data is read from there.")
    return data


def open_described(root: AnyPath, config: DataConfig, by_split: bool, train: AnyPath | None = None) -> dict[str, Table]:
    """The images under `root` with the labels of a metadata file; or {} if their folders are to label them.

    Args:
        root: A folder without splits, or one split's folder.
        config: The run's data settings.
        by_split: Whether a column may divide the images into splits.
        train: The training split's folder, if `root` is a split of the same data.

    Raises:
        Unlabelled: Neither the file nor any folder gives labels, as in a competition's test set.
    """
    file = _file_for(root)
    if file is None:
        return {}
    from dtrain.data.index.manifest.described_folder import read_described

    return read_described(root, file, config, by_split, _file_for(train) if train and train != root else None)


def _file_for(root: AnyPath) -> AnyPath | None:
    own = file_in(root)
    if own is None and split_name(root.absolute().name):
        return file_in(root.absolute().parent)
    return own
