"""A user's own map-style dataset of (image, label), given as an object or as `--data file.py:function`."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset

from dtrain.config import DataConfig
from dtrain.data.index.labels import vectors
from dtrain.data.index.spelling import SPLITS, nfc, split_name
from dtrain.data.sources import user_content
from dtrain.data.sources.base import WHOLE, Sample, Source
from dtrain.data.store.reader import read_file
from dtrain.data.transforms import albumentations, user_images
from dtrain.data.transforms.decode import Stored
from dtrain.errors import UserError, abbreviate
from dtrain.runtime import user_code
from dtrain.runtime.logs import log, track
from dtrain.runtime.seeding import digest, key, preserve_global_rng, seed_global_rng

_HUB_DATASET = "datasets.arrow_dataset.Dataset"
_HUB_DATASET_DICT = "datasets.dataset_dict.DatasetDict"


def open_function(reference: str, flag: str, config: DataConfig, labelled: bool = True) -> dict[str, Source]:
    """Call the user's function, and open the datasets that it returns.

    A function with a parameter `split` is called once for each split, and returns None for one that it lacks. Any
    other is called once, and returns what `open_datasets` takes.
    """
    function = user_code.load(reference, flag)
    with preserve_global_rng():
        seed_global_rng(key("dataset", config.seed))  # a random_split in it must fall alike on every rank and start
        if "split" in user_code.parameters(function):
            datasets = {split: function(split=split) for split in SPLITS}
        else:
            datasets = function()
    return open_datasets(datasets, reference, config, labelled)


def open_datasets(given: Any, name: str, config: DataConfig, labelled: bool = True) -> dict[str, Source]:
    """Wrap the user's datasets as sources.

    Args:
        given: One dataset, a mapping of splits to datasets, or a tuple `(train, val)` or `(train, val, test)`.
        name: What messages call them.
        config: The run's data settings.
        labelled: False if labels are not needed. Those of the `datasets` library may then have none.
    """
    if _is_tuple_of_datasets(given):
        given = dict(zip(SPLITS, given, strict=False))
    if not isinstance(given, Mapping):
        sources = _open_dataset(given, name, config, labelled, by_split=True)
    else:
        sources = _open_splits(given, name, config, labelled)
    if not sources:
        raise UserError(f"{name} has no labels. If a column holds them, name it with --label-field.")
    return sources


def _open_splits(datasets: Mapping[Any, Any], name: str, config: DataConfig, labelled: bool) -> dict[str, Source]:
    by_split = {split_name(str(word)): dataset for word, dataset in datasets.items() if dataset is not None}
    others = [word for word in datasets if not split_name(str(word))]
    if others and not (_class_path(datasets) == _HUB_DATASET_DICT and by_split.keys() - {None}):
        raise UserError(f"{name} has a split {others[0]!r}. Call them train, val and test.")
    if others:  # the hub names those, and not the user
        log.info(f"Left out, as neither train, val nor test: the splits {abbreviate(others)} of {name}.")
    if not by_split:
        raise UserError(f"{name} gives no dataset for any split.")
    for split in SPLITS:
        words = [word for word, dataset in datasets.items() if split_name(str(word)) == split and dataset is not None]
        if len(words) > 1:
            raise UserError(f"{name} has two {split} sets: {abbreviate(words)}. Keep one.")

    sources: dict[str, Source] = {}
    for split in sorted(filter(None, by_split), key=lambda split: split != "train"):  # the others follow its label
        train = sources.get("train")
        opened = _open_dataset(by_split[split], f"{name} ({split})", config, labelled, by_split=False, train=train)
        if opened:
            sources[split] = opened[WHOLE]
        else:
            log.info(f"Left out {name} ({split}), which has no labels.")
    return {split: sources[split] for split in by_split if split in sources}


def _open_dataset(
    dataset: Any, name: str, config: DataConfig, labelled: bool, by_split: bool, train: Source | None = None
) -> dict[str, Source]:
    """The dataset as `WHOLE`, unless a column divides it and `by_split`. It is left out if it lacks its labels."""
    if _class_path(dataset) == "datasets.iterable_dataset.IterableDataset":
        raise UserError(
            f"{name} is a streaming dataset, which has no random access. Load it without streaming=True, or let "
            "dtrain stream it: give hf://datasets/OWNER/NAME as the data."
        )
    if _class_path(dataset) == _HUB_DATASET:
        from dtrain.data.sources import hub_dataset  # it needs pyarrow, which that library has

        if hub_dataset.holds_image_files(dataset):
            return hub_dataset.open_hub_dataset(dataset, name, config, labelled, by_split, train)
    return {WHOLE: UserDataset(dataset, name, config)}


def _class_path(given: Any) -> str:
    """This tells the `datasets` library's objects without importing it. A subclass may read in its own way."""
    return f"{type(given).__module__}.{type(given).__name__}"


def _is_tuple_of_datasets(given: Any) -> bool:
    """A tuple of tuples is not: it is one dataset, of (image, label) pairs."""
    return isinstance(given, tuple) and len(given) in (2, 3) and not isinstance(given[0], tuple)


class UserDataset(Source):
    """A dataset whose items are `(image, label)`, or mappings with the keys "image" and "label".

    A label is a number or a vector, as a list, an array or a tensor. The dataset's attributes `classes` and `targets`
    are used if it has them, as torchvision's datasets do. Without `targets`, asking for `labels` reads every item.
    """

    runs_user_code = True

    def __init__(self, dataset: Any, name: str, config: DataConfig) -> None:
        is_map_style = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if isinstance(dataset, IterableDataset) or not is_map_style:
            raise UserError(f"{name} is {type(dataset).__name__}. It must be a dataset with __len__ and __getitem__.")
        self.name = name
        self._dataset = dataset
        self._config = config
        self._own_generators = albumentations.transforms_within(dataset)
        self._has_noted_reading = False
        classes = getattr(dataset, "classes", None)
        if classes is not None:
            self.classes = [nfc(str(class_name)) for class_name in classes]
        self.wrapped_classes = _classes_inside(dataset)
        self._as_tags = config.label_form == "tags"
        self._wants_one_class = vectors.wants_one_class(config.label_form, self.classes, config)
        self._label_shape: tuple[int, ...] | None = None  # that of the first label that was read
        self._targets = _targets_of(dataset, self._as_tags)
        self.labels_at_hand = self._targets is not None

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, index: int) -> Sample:
        images, label = self._image_and_label(int(index))
        if not isinstance(images, tuple | list):
            images = [images]
        return tuple(self._as_stored(image, len(images)) for image in images), label

    def _as_stored(self, image: Any, images_per_sample: int) -> Stored:
        """A path, an encoded file, a Pillow image, an array or a tensor, in a form that the decoder takes."""
        if isinstance(image, str | os.PathLike):
            return read_file(os.fspath(image))
        if isinstance(image, bytes):
            return image
        channels = self._config.channels // images_per_sample if self._config.channels else None
        if user_images.has_channels_on_the_other_side(image, channels) and not self._has_noted_reading:
            self._has_noted_reading = True
            side = "last" if isinstance(image, torch.Tensor) else "first"
            log.info(f"Images of {self.name}, such as {list(image.shape)}, are read as channels {side}.")
        return user_images.as_stored(image, channels)

    def _image_and_label(self, index: int) -> tuple[Any, Any]:
        albumentations.seed_like_global_rng(self._own_generators)
        item = self._dataset[index]
        if isinstance(item, Mapping) and {"image", "label"} <= item.keys():
            item = item["image"], item["label"]
        if isinstance(item, tuple | list) and len(item) == 2:
            image, label = item[0], _as_label(item[1], self._as_tags)
            if label is not None:
                return image, self._checked(label, index)
        raise UserError(
            f"{self.describe(index)} is {item!r:.100}. A sample must be (image, number) or (image, vector of numbers)."
        )

    def _checked(self, label: Any, index: int) -> Any:
        shape = np.shape(label)
        if self._label_shape is None:
            self._label_shape = shape
        if shape != self._label_shape:
            raise UserError(
                f"{self.describe(index)} has a label shaped {list(shape)}, and another is {list(self._label_shape)}. "
                "All must be alike. For tags, give a 1 or a 0 for every class."
            )
        if shape and self._wants_one_class:
            return vectors.as_classes(label[None], self._config.label_form, lambda _: self.describe(index)).item()
        return label

    @cached_property
    def labels(self) -> np.ndarray:
        labels = self._targets
        if labels is None:
            labels = self._read_every_label()
        if labels.ndim == 2 and self._wants_one_class:
            return vectors.as_classes(labels, self._config.label_form, self.describe)
        if self._as_tags and vectors.are_marks(labels).all():
            return labels.astype(np.int8)
        return labels.astype(np.float64 if labels.dtype.kind == "f" else np.int64)

    def _read_every_label(self) -> np.ndarray:
        with preserve_global_rng():
            seed_global_rng(0)  # the dataset may draw random numbers, and every rank must see the same labels
            indices = track(range(len(self)), len(self), "Reading labels")
            return np.array([self._image_and_label(index)[1] for index in indices])

    @cached_property
    def fingerprint(self) -> str:
        return digest(len(self), self.labels if self.labels_at_hand else None)

    def version(self) -> str:
        """Tells two folds of equal size apart, by some of their samples."""
        return self._known_version

    @cached_property
    def _known_version(self) -> str:
        return user_content.version(self._dataset, self.read)


def _classes_inside(dataset: Any) -> list[str] | None:
    """The classes of the dataset that a `Subset` is a part of. Its labels are places in that list."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    classes = getattr(dataset, "classes", None)
    if classes is None or getattr(dataset, "target_transform", None):
        return None
    return [nfc(str(class_name)) for class_name in classes]


def _targets_of(dataset: Any, as_tags: bool) -> np.ndarray | None:
    """The dataset's `targets`, [N] or [N, K], if they are numbers and are the labels that its items have."""
    targets = getattr(dataset, "targets", None)
    if type(dataset) is TensorDataset and len(dataset.tensors) == 2:
        targets = dataset.tensors[1].tolist()
    if targets is None or len(targets) != len(dataset) or getattr(dataset, "target_transform", None):
        return None
    try:
        targets = np.asarray(targets)
    except ValueError:  # lists of different lengths
        return None
    if targets.size == len(dataset) and not as_tags:
        targets = targets.flatten()
    kinds = "iuf" if targets.ndim == 1 else "iufb"  # signed, unsigned, float or bool
    return targets if targets.dtype.kind in kinds and targets.ndim <= 2 else None


def _as_label(label: Any, as_tags: bool) -> float | np.ndarray | None:
    """`label` as a Python number or as float64 [K], or None if it is neither. Only tags can be a vector of one."""
    if isinstance(label, torch.Tensor):
        label = label.tolist()
    try:
        values = np.asarray(label)
    except ValueError:
        return None
    if values.dtype.kind in "iufb" and values.ndim == 1 and (values.size > 1 or as_tags):
        return values.astype(np.float64)
    if values.size != 1:
        return None
    number = values.item()
    return number if isinstance(number, int | float) else None
