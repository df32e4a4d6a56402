"""How an image folder is laid out: in splits or in classes, and whether a `metadata.csv` labels it.

Such a file lies in each split's folder, or once above them all. manifest/described_folder.py reads it.
"""

from contextlib import suppress
from pathlib import Path
from typing import TypeVar, cast

from dtrain.config import DataConfig
from dtrain.data.doubts import doubt
from dtrain.data.index.any_path import AnyPath
from dtrain.data.index.class_list import class_list_of
from dtrain.data.index.folder.listing import holds_images, is_folder, visible
from dtrain.data.index.spelling import is_named_like_a_part, nfc, split_name
from dtrain.data.index.table import Table, is_image_name
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import log

P = TypeVar("P", bound=AnyPath)

_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def split_folders(root: P) -> dict[str, P]:
    """The folder of each split in `root`, going by names alone; or {} if the folders in `root` are classes."""
    folders = folders_in(root)
    named_for_splits = [folder.name for folder in folders if split_name(folder.name)]
    by_split = {split: folder for folder in folders if (split := split_name(folder.name))}

    # Beside `car` and `boat`, a `train` without folders of its own is a class.
    has_other_folders = len(named_for_splits) < len(folders)
    train_has_folders = "train" in by_split and bool(folders_in(by_split["train"]))
    if has_other_folders and not train_has_folders and len(by_split) < 2:
        return {}
    if len(by_split) < len(named_for_splits):
        raise UserError(
            f"{root} has two folders for one split ({abbreviate(named_for_splits)}). "
            "Name them with --data and --val-data."
        )
    return by_split


def choose_splits(root: AnyPath, config: DataConfig) -> dict[str, AnyPath]:
    """The folder of each split of the image folder `root`, or {} if the folders in `root` are classes.

    It names what this leaves out. It refuses where `train` could be a class, or another folder could be a split.
    """
    folders = folders_in(root)
    named_for_splits = [folder for folder in folders if split_name(folder.name)]
    if all(is_listed_class(folder.name, config) for folder in named_for_splits):
        return {}

    with_images = [folder for folder in folders if folder not in named_for_splits and holds_images(folder)]
    splits = split_folders(root)
    if not splits and not with_images:
        # A lone `val` is a split, and stays one when a folder such as `runs` appears beside it.
        splits = {str(split_name(folder.name)): folder for folder in named_for_splits}
    if not splits:
        return {}

    unread = [folder for folder in with_images if not _is_named_by_flag(folder, config)]
    flags_say_splits = config.classes or len(unread) < len(with_images)
    if list(splits) == ["train"] and not flags_say_splits:
        _refuse_two_readings(root, splits["train"], unread)
    classes = {folder.name for folder in folders_in(splits["train"])} if "train" in splits else set()
    for folder in unread:
        if not classes.isdisjoint(inner.name for inner in folders_in(folder)):
            doubt(
                f"{folder} has the classes of {splits['train']}, but is not named for a split. Name the sets that you "
                f"mean with --data {splits['train']}, --val-data and --test-data."
            )
    read = {folder.name for folder in (*splits.values(), *with_images) if folder not in unread}
    left_out = [entry.name for entry in visible(root) if entry.name not in read]
    if left_out:
        log.info(f"{root}: left out what is in no split's folder: {abbreviate(left_out, 10)}.")
    return splits


def is_listed_class(name: str, config: DataConfig) -> bool:
    """Whether `--classes` says that a folder called `name` is a class."""
    with suppress(UserError):  # a faulty list is reported where it is needed, and a trained run can do without
        listed = class_list_of(config) if config.classes else None
        return listed is not None and nfc(name) in listed.names
    return False


def training_folder_beside(folder: AnyPath) -> AnyPath | None:
    """`data/train` for `data/val` or `data/test`. None if `folder` is no such split, or has no such neighbour."""
    folder = folder.absolute()
    if split_name(folder.name) not in ("val", "test"):
        return None
    return split_folders(folder.parent).get("train")


def _refuse_two_readings(root: AnyPath, train: AnyPath, siblings: list[AnyPath]) -> None:
    """Refuse if `train` could as well be a class among its `siblings`, as it is beside `ferry` and `tram`."""
    rivals = [folder for folder in siblings if not is_named_like_a_part(folder.name)]
    train_looks_like_a_class = _has_loose_images(train) or len(folders_in(train)) < 2
    if not train_looks_like_a_class:  # then a flat folder, such as `samples`, is not of its kind
        rivals = [folder for folder in rivals if not _has_loose_images(folder)]
    if rivals:
        names = abbreviate(folder.name for folder in rivals)
        raise UserError(
            f"{train} may be the training split, which leaves out {names}; or it may be a class beside them. For the "
            f"split, give --data {train}. For classes, list the folders of {root} in --classes FILE, a name a line."
        )


def folders_in(folder: P) -> list[P]:
    return [cast(P, folder / entry.name) for entry in visible(folder) if is_folder(entry)]


def _has_loose_images(folder: AnyPath) -> bool:
    return any(is_image_name(entry.name) for entry in visible(folder))


def _is_named_by_flag(folder: AnyPath, config: DataConfig) -> bool:
    given = [text for text in (config.val_data, config.test_data) if text]
    return any(Path(text).expanduser().resolve().is_relative_to(folder.resolve()) for text in given)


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
    others = [folder for folder in folders_in(root) if folder != data]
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
