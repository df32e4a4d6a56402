"""One split of a table that holds its images, such as a Parquet file or a `datasets.Dataset`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from dtrain.data.index.labels.rows import Split
from dtrain.data.index.table import Strings
from dtrain.data.sources.base import Sample, Source
from dtrain.data.sources.view import View
from dtrain.runtime.seeding import digest


class LabelledRows(View):
    """Some rows of `images`, with the labels that other columns give them.

    Args:
        name: What messages call the source.
        images: A sample for every row of the table. Its `describe` says where a row is.
        split: The rows and their labels.
        keys: The key of every row of the table.
        identity: What else belongs in the fingerprint.
        unused: The titles of the table's columns that were left unused.
    """

    def __init__(
        self, name: str, images: Source, split: Split, keys: Strings, identity: Sequence[Any], unused: Sequence[str]
    ) -> None:
        super().__init__(images, split.rows)
        split.fill(self)
        self.wrapped_classes = split.read.stored_tags
        self.name = name
        self.labels_at_hand = True
        self.unused = unused
        self._keys = keys
        self._rows = split.rows
        self._identity = identity

    def read(self, index: int) -> Sample:
        return super().read(index)[0], self.labels[index]

    def key(self, index: int) -> str:
        return self._keys[int(self._rows[index])]

    def describe(self, index: int) -> str:
        return f"{self.key(index)} ({super().describe(index)})"

    def describe_fields(self) -> str:
        return ""  # the rules for labels have said which columns are read

    @cached_property
    def fingerprint(self) -> str:
        rows_and_labels = digest("".join(f"{row}\0" for row in self._rows.tolist()), self.labels)
        return digest(rows_and_labels, self._keys.text, *self._identity)
