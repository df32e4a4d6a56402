"""Telling a folder of splits from a folder of classes."""

from pathlib import Path

from dtrain.data.sources.folder.listing import is_folder, visible
from dtrain.data.sources.spelling import split_name
from dtrain.errors import UserError, abbreviate


def split_folders(root: Path) -> dict[str, Path]:
    """The folder of each split in `root`, or {} if the folders in `root` are classes."""
    folders = [Path(entry.path) for entry in visible(root) if is_folder(entry)]
    by_split: dict[str, Path] = {}
    named_for_splits = []
    for folder in folders:
        split = split_name(folder.name)
        if split:
            by_split[split] = folder
            named_for_splits.append(folder.name)

    # Beside `car` and `boat`, a `train` without folders of its own is a class.
    has_other_folders = len(named_for_splits) < len(folders)
    train_has_folders = "train" in by_split and any(is_folder(entry) for entry in visible(by_split["train"]))
    if has_other_folders and not train_has_folders and len(by_split) < 2:
        return {}
    if len(by_split) < len(named_for_splits):
        raise UserError(
            f"{root} has two folders for one split ({abbreviate(named_for_splits)}). "
            "Name them with --data and --val-data."
        )
    return by_split


def training_folder_beside(folder: Path) -> Path | None:
    """`data/train` for `data/val` or `data/test`. None if `folder` is no such split, or has no such neighbour."""
    folder = folder.absolute()
    if split_name(folder.name) not in ("val", "test"):
        return None
    return split_folders(folder.parent).get("train")
