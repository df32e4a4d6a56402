"""Finding a run's training, validation and test sets, and numbering their classes by one list."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.sources import open_source
from dtrain.data.sources.base import WHOLE, Source
from dtrain.data.sources.view import View
from dtrain.distributed.world import World
from dtrain.errors import UserError, abbreviate, did_you_mean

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


def renumbered(source: Source, classes: Sequence[str] | None, origin: str) -> Source:
    """`source`, with each of its named classes numbered by its place in `classes`, which came from `origin`."""
    if source.classes is None or (classes and list(source.classes) == list(classes)):
        return source
    if classes:
        numbers = {name: number for number, name in enumerate(classes)}
    else:  # the training labels are bare numbers, so these names must be numbers too
        numbers = {name: int(name) for name in source.classes if name.isdecimal()}
    used = list(source.classes)
    if source.labels_at_hand:
        used = [used[label] for label in np.unique(source.labels).tolist() if 0 <= label < len(used)]
    unknown = [name for name in used if name not in numbers]
    if unknown:
        raise UserError(
            f"{source.name} has classes that are not in {origin}: {abbreviate(map(repr, unknown))}."
            f"{did_you_mean(unknown[0], list(numbers)[:5000])} Rename or remove them, or list every class in "
            "--classes FILE, a name a line."
        )
    view = View(source, label_map=np.array([numbers.get(name, -1) for name in source.classes]))
    view.classes = classes
    return view
