"""What every source is: random access to labelled images."""

import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from dtrain.data.sources.shard_set import ShardSet
from dtrain.data.transforms.decode import Stored
from dtrain.errors import BadImage, UserError
from dtrain.runtime.seeding import digest

Sample = tuple[tuple[Stored, ...], float]  # its images, and its label
WHOLE = "all"  # the one split of a source that has none
_SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLIT_NAMES |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")


class Source:
    name: str  # for messages
    labels: Any  # int64 [N], or float64 for regression; a costly property unless `labels_at_hand`
    labels_at_hand = True
    classes: Sequence[str] | None = None  # None if the labels are bare numbers
    defaults: dict[str, Any] = {}  # noqa: RUF012 - settings that suit this dataset
    shards: ShardSet | None = None
    runs_user_code = False

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def pixels(self) -> np.ndarray | None:
        """uint8 [N, H, W, C], if the source is one such array."""
        return None

    def read(self, index: int) -> Sample:
        raise NotImplementedError

    def key(self, index: int) -> str:
        return str(index)

    def describe(self, index: int) -> str:
        """Where to find the sample."""
        return f"{self.key(index)} in {self.name}"

    def unreadable(self, index: int, error: BadImage) -> UserError:
        return UserError(
            f"Cannot read the image {self.describe(index)}: {error}. Replace it, or allow some with "
            "--max-bad-samples N. `dtrain doctor` lists them all."
        )

    def beyond_head(self, index: int, label: float, num_classes: int) -> UserError:
        return UserError(
            f"{self.describe(index)} has the label {label:g}, but the head has {num_classes} classes, numbered "
            "from 0. Correct the label, --num-classes or --classes; for float targets give --task regression."
        )

    @property
    def fingerprint(self) -> str:
        """Covers keys and labels, not the location, so that moved data resumes."""
        raise NotImplementedError

    def stamp(self) -> str:
        """Changes when an image does. It names this source's entry in a cache."""
        return self.fingerprint


class ArraySource(Source):
    def __init__(self, name: str, pixels: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> None:
        self.name, self._pixels, self.labels, self.classes = name, pixels, labels.astype(np.int64), classes

    @property
    def pixels(self) -> np.ndarray:
        return self._pixels

    def read(self, index: int) -> Sample:
        return (self._pixels[index],), self.labels[index]

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._pixels.shape, self.labels)

    def stamp(self) -> str:
        return digest(self._pixels, self.labels)


class View(Source):
    """Some of a source's samples (`indices`, ascending), or its labels renumbered through `label_map`."""

    def __init__(self, base: Source, indices: np.ndarray | None = None, label_map: np.ndarray | None = None):
        self._base, self._indices, self._map = base, indices, label_map
        self.name, self.classes, self.defaults = base.name, base.classes, base.defaults
        self.labels_at_hand, self.runs_user_code, self.shards = base.labels_at_hand, base.runs_user_code, base.shards
        if indices is not None and base.shards:
            self.shards = base.shards.restricted_to(indices)

    def __len__(self) -> int:
        return len(self._base if self._indices is None else self._indices)

    def _at(self, index: int) -> int:
        return index if self._indices is None else int(self._indices[index])

    @cached_property
    def labels(self) -> np.ndarray:
        labels = self._base.labels if self._indices is None else self._base.labels[self._indices]
        return labels if self._map is None else self._map[labels]

    @cached_property
    def pixels(self) -> np.ndarray | None:
        pixels = self._base.pixels
        return pixels if pixels is None or self._indices is None else pixels[self._indices]

    def read(self, index: int) -> Sample:
        images, label = self._base.read(self._at(index))
        return images, self._map[int(label)] if self._map is not None and 0 <= label < len(self._map) else label

    def key(self, index: int) -> str:
        return self._base.key(self._at(index))

    def describe(self, index: int) -> str:
        return self._base.describe(self._at(index))

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._base.fingerprint, self._indices, self._map)

    def stamp(self) -> str:
        return digest(self._base.stamp(), self.fingerprint)


class Strings:
    """Many strings in two flat arrays. A list's reference counts would copy it into each forked worker."""

    def __init__(self, text: np.ndarray) -> None:
        self.text = text  # uint8: each string, then a NUL
        self._ends = np.flatnonzero(text == 0)

    @classmethod
    def of(cls, strings: Iterable[str]) -> "Strings":
        text = bytearray()
        for string in strings:
            text += string.encode(errors="surrogateescape") + b"\0"
        return cls(np.frombuffer(text, np.uint8))

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> str:
        start = self._ends[index - 1] + 1 if index else 0
        return self.text[start : self._ends[index]].tobytes().decode(errors="surrogateescape")


def split_name(word: str) -> str | None:
    """train, val or test, however it is spelled."""
    return _SPLIT_NAMES.get(word.strip().casefold())


def nfc(text: str) -> str:
    """macOS writes accents apart from their letters; the same name must be the same class everywhere."""
    return unicodedata.normalize("NFC", text)


def lookalikes(names: Iterable[str]) -> tuple[str, str] | None:
    """Two names that differ only by case or spacing."""
    seen: dict[str, str] = {}
    for name in names:
        if (twin := seen.setdefault("".join(name.casefold().split()), name)) != name:
            return twin, name
    return None
