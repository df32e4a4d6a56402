"""Some rows of a table of tags, without a copy. With a byte for each sample and class, it can fill gigabytes."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_VALUES_AT_ONCE = 2**20
_MOST_VALUES_COPIED = 2**20


class SelectedRows(np.lib.mixins.NDArrayOperatorsMixin):
    """It stands for `convert(table[rows])`. Indexing copies only what is asked for, and any other use copies it all."""

    def __init__(self, table: Any, rows: np.ndarray, convert: Callable[[np.ndarray], np.ndarray] = np.asarray) -> None:
        self._table = table
        self._rows = rows
        self._convert = convert
        self.shape = (len(rows), *self[:0].shape[1:])
        self.ndim = table.ndim
        self.dtype = table.dtype

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> np.ndarray:
        if isinstance(index, tuple):
            return np.asarray(self)[index]
        return self._convert(self._table[self._rows[index]])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        arrays = [np.asarray(value) if isinstance(value, SelectedRows) else value for value in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pickle asks for those before there is a table
            raise AttributeError(name)
        return getattr(np.asarray(self), name)


def select_rows(labels: Any, rows: np.ndarray, convert: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Any:
    """`convert(labels[rows])`, which for a large table of tags is no copy. `convert` must work row by row."""
    if labels.ndim == 2 and labels.dtype == np.int8 and len(rows) * labels.shape[1] > _MOST_VALUES_COPIED:
        return SelectedRows(labels, rows, convert)
    return convert(labels[rows])


def in_pieces(labels: Any) -> Iterator[np.ndarray]:
    """All rows of `labels`, a few at a time, so that working on them takes little memory."""
    step = max(1, _VALUES_AT_ONCE // max(1, int(np.prod(labels.shape[1:]))))
    for start in range(0, len(labels), step):
        yield labels[start : start + step]
