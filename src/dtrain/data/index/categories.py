"""A piece of text for each sample, such as its patient or its fold."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dtrain.data.index.spelling import nfc
from dtrain.errors import NoSuchField
from dtrain.runtime.seeding import digest

MAX_NAME_LENGTH = 1000


class MissingGroups(NoSuchField):
    """The data lacks the column or field that `--group-field` names."""


@dataclass(frozen=True)
class Categories:
    """One column of a dataset, held as pandas holds a categorical one.

    Attributes:
        field: The title of the column, or the name of the shards' field.
        names: Its distinct values, sorted as text, so that they do not depend on the order of the samples.
        codes: int64 [samples], each sample's place in `names`.
    """

    field: str
    names: list[str]
    codes: np.ndarray

    @classmethod
    def of(cls, field: str, cells: Sequence[str]) -> "Categories":
        """From each sample's value, of which the first `MAX_NAME_LENGTH` characters count."""
        spelled = {cell: nfc(cell[:MAX_NAME_LENGTH]) for cell in set(cells)}
        names = sorted(set(spelled.values()))
        place = {name: number for number, name in enumerate(names)}
        return cls(field, names, np.array([place[spelled[cell]] for cell in cells], np.int64))

    def __getitem__(self, index: int) -> str:
        return self.names[self.codes[index]]

    def take(self, indices: np.ndarray) -> "Categories":
        """The values of some samples. Names that none of those has are dropped."""
        used, codes = np.unique(self.codes[indices], return_inverse=True)
        return Categories(self.field, [self.names[code] for code in used.tolist()], codes)

    def digest(self) -> str:
        return digest(self.field, self.codes, *self.names)
