"""Signs that a training set's classes are not what the user meant."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.index.spelling import split_name
from dtrain.data.sources.base import Source
from dtrain.errors import abbreviate

_TAG_SEPARATORS = (r"\s*\|\s*", r"\s*;\s*", r"\s*,\s*", r"\s*\+\s*", r"\s+")
_MOST_TAGS = 100  # in one label


class Doubt(NamedTuple):
    """Something about the classes that is hardly ever meant.

    Attributes:
        problem: What was found, as a sentence.
        cure: What to do about it.
        is_deliberate: Whether the user's flags ask for just this.
    """

    problem: str
    cure: str
    is_deliberate: bool


def find_doubt(train: Source, classes: Sequence[str], config: DataConfig) -> Doubt | None:
    """Whether `train` has one class, or classes that look like splits. `classes` names the head's outputs."""
    used = list(classes)
    if train.labels_at_hand:
        used = [classes[int(label)] for label in np.unique(train.labels)]
    if len(used) == 1:
        return Doubt(
            problem=f"{train.name} has one class, {used[0]!r}, so there is nothing to tell apart.",
            cure="Give the folder that holds a folder for each class, or name the labels with --label-field. "
            "If one class is meant, say so with --num-classes or --classes.",
            is_deliberate=bool(config.num_classes or config.classes),
        )
    like_splits = [name for name in used if split_name(name)]
    if len({split_name(name) for name in like_splits}) > 1:
        return Doubt(
            problem=f"The classes of {train.name} look like splits: {abbreviate(like_splits)}.",
            cure="Give the splits with --data and --val-data, or name the labels with --label-field. "
            "If these are the classes, list them in --classes FILE.",
            is_deliberate=bool(config.classes or config.label_field),
        )
    return None


def combined_labels(names: Collection[str]) -> list[str]:
    """Those of `names` that look like several tags, such as "haze road" or "Mass|Nodule". Usually there are none.

    "sea lion" beside "lion" is no such name: its word "sea" is not used again.
    """
    for separator in _TAG_SEPARATORS:
        tags_by_name = {name: frozenset(re.split(separator, name, maxsplit=_MOST_TAGS)) for name in names}
        tag_sets = set(tags_by_name.values())
        uses = Counter(tag for tags in tags_by_name.values() for tag in tags)
        several = {name: tags for name, tags in tags_by_name.items() if len(tags) > 1}
        if "|" in separator and several:  # no ordinary name holds a bar
            return list(several)
        recurring = {name: tags for name, tags in several.items() if all(uses[tag] > 1 for tag in tags)}
        extending = [name for name, tags in recurring.items() if any(tags - {tag} in tag_sets for tag in tags)]
        # A few names of a large vocabulary recur by chance, as "tiger cat" does beside "tiger" and "Persian cat".
        if len(uses) <= len(names) + 1 and extending:
            return extending
        if len(uses) <= len(names) and len(recurring) > len(names) / 2:
            return list(recurring)
    return []
