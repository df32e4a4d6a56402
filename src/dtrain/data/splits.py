"""A run's training, validation and test sets, all numbered by one class list."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.sampling import selection
from dtrain.data.sources import open_source
from dtrain.data.sources.base import WHOLE, Source
from dtrain.data.sources.class_list import read_classes
from dtrain.data.sources.view import View
from dtrain.distributed.world import World
from dtrain.errors import UserError, abbreviate, did_you_mean
from dtrain.runtime.logs import log

_MOST_IMPLIED_CLASSES = 1_000_000


@dataclass(frozen=True)
class Splits:
    sources: dict[str, Source]  # some of train, val and test; or WHOLE
    classes: Sequence[str] | None  # None if the labels are bare numbers
    num_classes: int | None  # None in regression

    def pick(self, name: str | None, *preferred: str) -> Source:
        """The split `name`, or else the first of `preferred` that exists, or else the only one."""
        if name and name not in self.sources and WHOLE not in self.sources:
            raise UserError(f"The data has no {name} split, only {abbreviate(self.sources)}.")
        return next(self.sources[n] for n in (name, *preferred, *self.sources) if n in self.sources)

    @property
    def class_names(self) -> list[str]:
        named = list(self.classes or [])
        return named + [str(number) for number in range(len(named), self.num_classes or 0)]


def open_splits(config: DataConfig, world: World, data: Any = None, classes: Sequence[str] | None = None) -> Splits:
    """`data` is a user's dataset in place of `config.data`; `classes` is a trained head's list."""
    sources = open_source(config.data if data is None else data, "--data", config, world)
    if WHOLE in sources and (config.val_data or config.test_data or config.val_fraction):
        sources = {"train": sources[WHOLE]}
    for split, other, given in (("val", "test", config.val_data), ("test", "val", config.test_data)):
        if given:
            found = open_source(given, f"--{split}-data", config, world)
            sources[split] = Splits(found, None, None).pick(None, split, other)
    for source in sources.values():
        if not len(source):
            raise UserError(f"{source.name} holds no samples. Check the path.")
    first = Splits(sources, None, None).pick(None, "train")
    num_classes = None
    if not _is_regression(config, first):
        origin = "the run's classes" if classes else config.classes or "the training set"
        classes = classes or read_classes(config.classes) or first.classes
        sources = {split: _renumbered(source, classes, origin) for split, source in sources.items()}
        num_classes = _count_classes(config, sources, classes)
    if config.val_fraction and "train" in sources:
        if "val" in sources:
            log.info("--val-fraction is not used: the data has a validation set.")
        else:
            sources["train"], sources["val"] = selection.hold_out(sources["train"], config.val_fraction, config.seed)
    for split, source in sources.items():
        sources[split] = selection.subset(source, config.max_samples, config.seed, config.balance_subset)
    return Splits(sources, classes if num_classes else None, num_classes)


def _is_regression(config: DataConfig, source: Source) -> bool:
    if config.task == "regression" and source.classes:
        raise UserError(f"--task regression needs numbers as labels, but {source.name} has named classes.")
    if config.task or source.classes or config.classes or config.num_classes:
        return config.task == "regression"
    return source.labels.dtype.kind == "f"


def _renumbered(source: Source, classes: Sequence[str] | None, origin: str) -> Source:
    if source.classes is None or (classes and list(source.classes) == list(classes)):
        return source
    numbers = {name: number for number, name in enumerate(classes or ())}
    if not numbers:  # the training labels are bare numbers, so these names must be numbers too
        numbers = {name: int(name) for name in source.classes if name.isdecimal()}
    used = np.unique(source.labels).tolist() if source.labels_at_hand else range(len(source.classes))
    if unknown := [
        source.classes[n] for n in used if 0 <= n < len(source.classes) and source.classes[n] not in numbers
    ]:
        raise UserError(
            f"{source.name} has classes that are not in {origin}: {abbreviate(map(repr, unknown))}."
            f"{did_you_mean(unknown[0], list(numbers)[:5000])} Rename or remove them, or list every class in "
            "--classes FILE, a name a line."
        )
    view = View(source, label_map=np.array([numbers.get(name, -1) for name in source.classes]))
    view.classes = classes
    return view


def _count_classes(config: DataConfig, sources: dict[str, Source], classes: Sequence[str] | None) -> int:
    count = config.num_classes or len(classes or ())
    if not count:
        first = Splits(sources, None, None).pick(None, "train")
        count = int(first.labels.max()) + 1
        if count > _MOST_IMPLIED_CLASSES:
            raise UserError(
                f"{first.name} has the label {count - 1}, which looks like an id, not a class number. "
                "List the ids in --classes FILE, or give --task regression."
            )
    for source in sources.values():
        if source.labels_at_hand:
            labels = source.labels
            if (wrong := (labels < 0) | (labels >= count) | (labels % 1 != 0)).any():
                raise source.beyond_head(int(wrong.argmax()), labels[wrong.argmax()], count)
    return count
