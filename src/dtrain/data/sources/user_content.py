"""A digest that tells one dataset of the user's from another of the same size, such as two folds.

A dataset is known by the attributes that its `__getitem__` reads: a `Subset` by its indices and its parent, an
`ImageFolder` by its samples and its transform. Attributes that `__getitem__` changes, such as caches, counters and
files opened on first use, do not count. Neither does the folder that the data lies in.

Where attributes may not tell all, as in a class of the user's own, a few samples are read as well.
"""

import math
import os
import random
import re
from collections.abc import Callable, Collection
from operator import itemgetter
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from dtrain.data.index.spelling import nfc
from dtrain.runtime.object_state import code, methods
from dtrain.runtime.object_state.attributes import attributes_of
from dtrain.runtime.object_state.values import are_plain, short_digest
from dtrain.runtime.object_state.walk import Walk
from dtrain.runtime.seeding import key, preserve_global_rng, seed_global_rng

# Whatever is larger than these limits counts by evenly spaced parts of it, so that a digest takes about a second.
MAX_ARRAY_BYTES = 2**25
MAX_PLAIN_ITEMS = 2_000_000  # numbers and strings
MAX_PATH_OBJECTS = 100_000
MAX_OTHER_ITEMS = 256
SAMPLES_READ = 8

_FEWEST_ROWS = 64
_NAME_OF_A_FOLDER = re.compile(r"(root|dir|directory|folder|path)$", re.IGNORECASE)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def version(dataset: Any, read: Callable[[int], Any]) -> str:
    """The digest of a map-style dataset. `read(index)` returns one of its samples as `(image, label)`."""
    walk = _DatasetWalk()
    description = walk.describe(dataset, "dataset")
    attributes_tell_all = not walk.met_users_dataset and not description.uncomparable
    if attributes_tell_all or walk.met_generator:  # samples that come from an unseeded generator prove nothing
        return description.digest()
    return short_digest(description.digest(), _digest_of_samples(len(dataset), read))


def _digest_of_samples(length: int, read: Callable[[int], Any]) -> str:
    """A digest of a few samples' images and labels. Images or labels that differ on a second reading are left out."""
    indices = [key("content", number) % length for number in range(min(length, SAMPLES_READ))]
    readings = []
    with preserve_global_rng():
        for reading in range(2):
            images, labels = [], []
            for index in indices:
                seed_global_rng(key("content", reading, index))
                try:
                    image, label = read(index)
                except Exception:  # the loader reports it, with the sample's name, if the run needs this sample
                    image, label = None, None
                if isinstance(image, bytes):  # an encoded file may be a damaged one, and be repaired
                    image = None
                images.append(_DatasetWalk().describe(image, "image").digest())
                labels.append(_DatasetWalk().describe(label, "label").digest())
            readings.append((images, labels))
    return short_digest(*(first for first, second in zip(*readings, strict=True) if first == second))


class _DatasetWalk(Walk):
    """A walk that leaves out folders and changing attributes, and takes only parts of what is large."""

    def __init__(self, follows_globals: bool = True) -> None:
        super().__init__()
        self._follows_globals = follows_globals
        self.met_users_dataset = False
        self.met_generator = False
        self._array_bytes = MAX_ARRAY_BYTES

    def visit(self, value: Any, path: str) -> None:
        self.met_generator |= isinstance(value, _GENERATORS)
        if isinstance(value, str | PurePath):
            text = os.fspath(value)
            may_be_folder = isinstance(value, PurePath) or "/" in text or _NAME_OF_A_FOLDER.search(path)
            is_folder = may_be_folder and os.path.isdir(os.path.expanduser(text))
            value = "(a folder)" if is_folder else nfc(os.path.basename(text))
        super().visit(value, path)

    def visit_object(self, value: Any, path: str, left_out: Collection[str] = ()) -> None:
        kind: type = type(value)
        if isinstance(value, torch.nn.Module):
            super().visit_object(value, path)
        elif hasattr(kind, "__getitem__") and hasattr(kind, "__len__"):
            usage = methods.usage(kind, "__getitem__", "__len__")
            own = [method for method in usage.methods if code.is_users_function(method)]
            self.met_users_dataset |= bool(own)
            self.remember(value, path)
            self.record(path, short_digest(*(code.source_digest(method.__code__) for method in own)))
            attributes = attributes_of(value, with_weights=True)
            counted = attributes.keys() & (usage.read - usage.changed)
            self.visit_named({name: attributes[name] for name in counted}, path)
            if self._follows_globals:
                self._look_for_generators(own)
        else:
            super().visit_object(value, path, left_out=methods.usage(kind, "__call__").changed)

    def _look_for_generators(self, own_methods: list[Any]) -> None:
        """Module-level values do not count, since they may be caches. But a transform among them may be unseeded."""
        for method in own_methods:
            self.met_generator |= "default_rng" in method.__code__.co_names
            search = _DatasetWalk(follows_globals=False)
            search.describe(code.used_values(method), "used")
            self.met_generator |= search.met_generator

    def visit_tensor(self, tensor: torch.Tensor, path: str) -> None:
        self.record(f"{path}.shape", str(list(tensor.shape)))
        if tensor.layout == torch.strided:
            tensor = _thinned(tensor, self._array_bytes)
        super().visit_tensor(tensor, path)

    def visit_array(self, array: np.ndarray, path: str) -> None:
        self.record(f"{path}.shape", str(list(array.shape)))
        if array.dtype.kind == "U":  # the width of its strings depends on the length of their folder's name
            self.visit(array.tolist(), path)
        else:
            super().visit_array(_thinned(array, self._array_bytes), path)

    def visit_mapping(self, mapping: Any, path: str) -> None:
        keys = list(mapping)
        if keys and all(isinstance(name, str | PurePath) and "/" in os.fspath(name) for name in keys):
            keys.sort(key=os.fspath)
            self.visit_items(keys, f"{path}.(keys)", "list")
            self.visit_items([mapping[name] for name in keys], f"{path}.(values)", "list")
        else:
            super().visit_mapping(mapping, path)

    def visit_items(self, items: list[Any], path: str, kind: str) -> None:
        self.record(f"{path}.length", str(len(items)))
        items = _spaced(items, MAX_PLAIN_ITEMS)
        kinds = set(map(type, items))
        columns = _columns(items, kinds)
        if columns:
            for column in columns:
                self.visit(list(map(itemgetter(column), items)), f"{path}[:, {column!r}]")
        elif items and all(issubclass(kind, str) for kind in kinds):
            self.record(path, _digest_without_folder(items))
        elif items and all(issubclass(kind, str | PurePath) for kind in kinds):
            self.record(path, _digest_without_folder(list(map(os.fspath, _spaced(items, MAX_PATH_OBJECTS)))))
        elif items and all(issubclass(kind, np.number) for kind in kinds):
            self.visit_array(np.array(items), path)
        elif are_plain(items):
            self.record(path, short_digest(items))
        else:
            items = _spaced(items, MAX_OTHER_ITEMS)
            for_all = self._array_bytes
            if len(items) > _FEWEST_ROWS:
                self._array_bytes = for_all // len(items)
            super().visit_items(items, path, "list")
            self._array_bytes = for_all


def _columns(rows: list[Any], kinds: set[type]) -> list[Any]:
    """The positions or keys of the columns, if `rows` is a table such as a list of (path, label)."""
    if len(rows) < 2 or not all(issubclass(kind, tuple | list | dict) for kind in kinds):
        return []
    if len(set(map(len, rows))) > 1 or len(rows[0]) > _FEWEST_ROWS:
        return []
    if not any(issubclass(kind, dict) for kind in kinds):
        return list(range(len(rows[0])))
    if kinds == {dict} and all(row.keys() == rows[0].keys() for row in rows):
        return [name for name in rows[0] if isinstance(name, str | int)]
    return []


def _digest_without_folder(names: list[str]) -> str:
    """A digest of file names, less the folder that all of them share."""
    folder, last = min(names), max(names)  # a start that these two share, all the names between them share
    folder = folder[: folder.rfind("/") + 1]
    while not last.startswith(folder):
        folder = folder[: folder.rfind("/", 0, -1) + 1]
    return short_digest(nfc(("\0" + "\0".join(names)).replace(f"\0{folder}", "\0")))


def _spaced(items: list[Any], most: int) -> list[Any]:
    if len(items) <= most:
        return items
    return items[:: math.ceil(len(items) / most)]


def _thinned(array: Any, most_bytes: int) -> Any:
    """A view of an array or tensor with evenly spaced rows, then columns and so on, of about `most_bytes`."""
    for axis, length in enumerate(array.shape):
        if array.nbytes <= most_bytes:
            break
        step = min(math.ceil(array.nbytes / most_bytes), math.ceil(length / _FEWEST_ROWS))
        array = array[(slice(None),) * axis + (slice(None, None, step),)]
    return array
