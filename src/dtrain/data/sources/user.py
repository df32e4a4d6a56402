"""A user's own map-style dataset of (image, label)."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from dtrain.data.sources.base import WHOLE, Sample, Source
from dtrain.data.sources.image_files import read_file
from dtrain.data.sources.spelling import nfc, split_name
from dtrain.data.transforms.decode import Stored, as_pixels
from dtrain.errors import UserError
from dtrain.runtime import user_code
from dtrain.runtime.logs import track
from dtrain.runtime.seeding import digest, key, preserve_global_rng, seed_global_rng


def call_for_datasets(reference: str, flag: str, seed: int) -> Any:
    function = user_code.load(reference, flag)
    with preserve_global_rng():
        seed_global_rng(key("dataset", seed))  # a random_split in it must fall alike on every rank and start
        if "split" in user_code.parameters(function):
            return {split: function(split=split) for split in ("train", "val", "test")}
        return function()


def open_datasets(given: Any, name: str) -> dict[str, Source]:
    """One dataset, a mapping of splits to datasets, or a tuple (train, val[, test])."""
    if isinstance(given, tuple) and len(given) in (2, 3) and not isinstance(given[0], tuple):
        given = dict(zip(("train", "val", "test"), given, strict=False))
    if not isinstance(given, Mapping):
        return {WHOLE: UserDataset(given, name)}
    splits: dict[str, Source] = {}
    for word, dataset in given.items():
        if not (split := split_name(str(word))):
            raise UserError(f"{name} has a split {word!r}. Call them train, val and test.")
        if dataset is not None:
            splits[split] = UserDataset(dataset, f"{name} ({split})")
    return splits


class UserDataset(Source):
    runs_user_code = True

    def __init__(self, dataset: Any, name: str) -> None:
        if isinstance(dataset, IterableDataset) or not all(hasattr(dataset, m) for m in ("__len__", "__getitem__")):
            raise UserError(f"{name} is {type(dataset).__name__}. It must be a dataset with __len__ and __getitem__.")
        self._dataset, self.name = dataset, name
        if (classes := getattr(dataset, "classes", None)) is not None:
            self.classes = [nfc(str(name)) for name in classes]
        targets = getattr(dataset, "targets", None)
        usable = targets is not None and len(targets) == len(dataset) and not getattr(dataset, "target_transform", 0)
        self._targets = np.asarray(targets) if usable and np.asarray(targets).dtype.kind in "iuf" else None
        self.labels_at_hand = self._targets is not None

    def __len__(self) -> int:
        return len(self._dataset)

    def _item(self, index: int) -> tuple[Any, float]:
        item = self._dataset[index]
        if isinstance(item, Mapping) and {"image", "label"} <= item.keys():
            item = item["image"], item["label"]
        if isinstance(item, tuple | list) and len(item) == 2 and np.size(item[1]) == 1:
            label = np.asarray(item[1]).item()
            if isinstance(label, int | float):
                return item[0], label
        raise UserError(f"{self.describe(index)} is {item!r:.100}. A sample must be (image, number).")

    def read(self, index: int) -> Sample:
        images, label = self._item(int(index))
        return tuple(map(_stored, images if isinstance(images, tuple | list) else [images])), label

    @cached_property
    def labels(self) -> np.ndarray:
        labels = self._targets
        if labels is None:
            with preserve_global_rng():
                seed_global_rng(0)
                labels = np.array([self._item(n)[1] for n in track(range(len(self)), len(self), "Reading labels")])
        return labels.astype(np.float64 if labels.dtype.kind == "f" else np.int64)

    @cached_property
    def fingerprint(self) -> str:
        return digest(len(self), self.labels if self.labels_at_hand else None)


def _stored(image: Any) -> Stored:
    if isinstance(image, str | os.PathLike):
        return read_file(os.fspath(image))
    return image if isinstance(image, bytes) else as_pixels(image)
