"""Finding a run's training, validation and test sets."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dtrain.config import DataConfig
from dtrain.config.labels import NO_COLUMN
from dtrain.data.index.categories import MissingGroups
from dtrain.data.index.formats import open_source
from dtrain.data.index.spelling import splits_named_in
from dtrain.data.sources.base import WHOLE, Source
from dtrain.distributed.world import World
from dtrain.errors import UserError, abbreviate

Splits = dict[str, Source]  # some of train, val and test; or WHOLE alone, for data without splits


def open_splits(config: DataConfig, world: World, data: Any = None) -> Splits:
    """What `--data`, `--val-data` and `--test-data` name. `data` is a user's dataset in place of the first."""
    splits = open_source(config.data if data is None else data, "--data", config, world)
    train = pick(splits, "train")
    if config.named_group and not train.groups:
        raise MissingGroups(
            f"--group-field {config.group_field}: {train.name} has no columns or fields. List its images in a "
            "manifest: a CSV file with a path, a label and a group in each row."
        )
    if WHOLE in splits and (config.val_data or config.test_data or config.draws_validation_set):
        splits = {"train": splits[WHOLE]}
    if config.val_data:
        splits["val"] = pick(_open_held_out(config.val_data, "--val-data", config, world), "val", "test")
    if config.test_data:
        splits["test"] = pick(_open_held_out(config.test_data, "--test-data", config, world), "test", "val")
    for source in splits.values():
        if not len(source):
            raise UserError(f"{source.name} holds no samples. Check the path.")
    return splits


def _open_held_out(given: str, flag: str, config: DataConfig, world: World) -> Splits:
    """Data from elsewhere has no use for folds, and need not have the training data's groups."""
    config = replace(config, folds=None, fold=None, fold_field=None)
    try:
        return open_source(given, flag, config, world)
    except MissingGroups:
        return open_source(given, flag, replace(config, group_field=NO_COLUMN), world)


def pick(splits: Splits, *preferred: str) -> Source:
    """The first of the splits `preferred` that exists, or else the first that there is."""
    return next(splits[name] for name in (*preferred, *splits) if name in splits)


def choose_split(splits: Splits, wanted: str | None, data: str, preferred: Sequence[str] = ("val", "test")) -> str:
    """The key in `splits` of the split that the user asks for, or else of the one that `pick` takes.

    Undivided data passes for a held-out split only if its name `data` says so, as `pets/val` and `val_2012.csv` do.
    Otherwise asking for `train` and for `val` would give the same samples.
    """
    if wanted is None:
        return next(name for name in (*preferred, *splits) if name in splits)
    if wanted in splits:
        return wanted
    if WHOLE not in splits:
        raise UserError(f"The data has no {wanted} split, only {abbreviate(splits)}.")
    if wanted in ("train", WHOLE) or splits_named_in(Path(data).name) == {wanted}:
        return WHOLE
    raise UserError(
        f"{data} has no {wanted} split. To use every image in it, leave out --split. If a run held that split out of "
        "this data, undo the change to its files or labels. In a Loader, val_fraction= holds one out."
    )
