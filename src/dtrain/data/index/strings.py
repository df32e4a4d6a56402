"""A list of strings that forked workers share without copying it."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np


class Strings:
    """Many strings, such as a million paths, in two flat arrays.

    Reading from a Python list changes its items' reference counts, so each forked worker would end up with its own
    copy of the list's memory. Reading from an array changes nothing.

    Args:
        text: uint8, each string in UTF-8 followed by a NUL. `Strings.of` builds it.
    """

    def __init__(self, text: np.ndarray) -> None:
        self.text = text
        self._ends = np.flatnonzero(text == 0)

    @classmethod
    def of(cls, strings: Iterable[str]) -> "Strings":
        """Pack `strings`, none of which may hold a NUL. File names that are not valid UTF-8 are kept exactly."""
        text = bytearray()
        for string in strings:
            text += string.encode(errors="surrogateescape") + b"\0"
        return cls(np.frombuffer(text, np.uint8))

    @classmethod
    def joined(cls, columns: Sequence["Strings"]) -> "Strings":
        """The strings of `columns`, one column after another."""
        if len(columns) == 1:
            return columns[0]
        return cls(np.concatenate([column.text for column in columns]))

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> str:
        start = self._ends[index - 1] + 1 if index else 0
        return self.text[start : self._ends[index]].tobytes().decode(errors="surrogateescape")

    def __iter__(self) -> Iterator[str]:
        return iter(self.text.tobytes().decode(errors="surrogateescape").split("\0")[:-1])
