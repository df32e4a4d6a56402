"""Finding a run's training, validation and test sets."""

from typing import Any

from dtrain.config import DataConfig
from dtrain.data.sources import open_source
from dtrain.data.sources.base import WHOLE, Source
from dtrain.distributed.world import World
from dtrain.errors import UserError, abbreviate

Splits = dict[str, Source]  # some of train, val and test; or WHOLE alone, for data without splits


def open_splits(config: DataConfig, world: World, data: Any = None) -> Splits:
    """What `--data`, `--val-data` and `--test-data` name. `data` is a user's dataset in place of the first."""
    splits = open_source(config.data if data is None else data, "--data", config, world)
    if WHOLE in splits and (config.val_data or config.test_data or config.val_fraction):
        splits = {"train": splits[WHOLE]}
    if config.val_data:
        splits["val"] = pick(open_source(config.val_data, "--val-data", config, world), None, "val", "test")
    if config.test_data:
        splits["test"] = pick(open_source(config.test_data, "--test-data", config, world), None, "test", "val")
    for source in splits.values():
        if not len(source):
            raise UserError(f"{source.name} holds no samples. Check the path.")
    return splits


def pick(splits: Splits, name: str | None, *preferred: str) -> Source:
    """The split `name`, or else the first of `preferred` that exists, or else the only one."""
    if name and name not in splits and WHOLE not in splits:
        raise UserError(f"The data has no {name} split, only {abbreviate(splits)}.")
    return next(splits[candidate] for candidate in (name, *preferred, *splits) if candidate in splits)
