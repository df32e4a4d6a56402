"""Signs that a training set's classes are not what the user meant."""

from collections.abc import Sequence

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.doubts import doubt
from dtrain.data.index.spelling import is_named_like_a_part, numeral, split_name, splits_named_in
from dtrain.data.sources.base import Source
from dtrain.errors import abbreviate


def doubt_one_class(train: Source, classes: Sequence[str], config: DataConfig) -> None:
    """Refuse to train on one class, unless the flags ask for it. `classes` names the head's outputs."""
    used = _used(train, classes)
    if len(used) != 1 or config.classes or config.num_classes == 1:
        return
    if not config.num_classes or numeral(used[0]) is None:
        doubt(
            f"{train.name} has one class, {used[0]!r}, so there is nothing to tell apart. Give the folder that holds a "
            "folder for each class, or name the labels with --label-field. If one class is meant, list the classes in "
            "--classes FILE."
        )


def doubt_splits_as_classes(train: Source, classes: Sequence[str], config: DataConfig) -> None:
    """Refuse classes such as `train` and `val`; or `seg_train` and `seg_test`, if all are so, unlike `test tube`."""
    used = _used(train, classes)
    parts = used if all(map(is_named_like_a_part, used)) else [name for name in used if split_name(name)]
    splits = {split for name in parts for split in splits_named_in(name)}
    if len(splits) > 1 and not (config.classes or config.label_field):
        doubt(
            f"The classes of {train.name} look like splits: {abbreviate(parts)}. Give the splits with --data and "
            "--val-data, or name the labels with --label-field. If these are the classes, list them in --classes FILE."
        )


def _used(train: Source, classes: Sequence[str]) -> list[str]:
    if not train.labels_at_hand:
        return list(classes)
    return [classes[int(label)] for label in np.unique(train.labels)]
