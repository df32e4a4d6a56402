"""Columns that are first filled below the rows from which a manifest's columns were chosen."""

from collections.abc import Iterable, Iterator

from dtrain.config import DataConfig
from dtrain.data import format1
from dtrain.data.index.manifest.head import Head
from dtrain.data.index.manifest.split_columns import may_give_the_split
from dtrain.data.index.manifest.table import Row, column_key
from dtrain.runtime.logs import log


class LateColumns:
    """Names each such column once. One that marks held-out rows is refused, since those would be trained on."""

    def __init__(self, manifest: str, config: DataConfig, by_split: bool) -> None:
        self._manifest = manifest
        self._config = config
        self._split_is_open = by_split and not config.split_field
        self._seen: set[str] = set()

    def note(self, title: str, place: str) -> None:
        if title in self._seen:
            return
        self._seen.add(title)
        problem = f"{self._manifest}, {place}: the column {title[:80]!r} is filled here, but not in the first rows."
        if self._split_is_open and may_give_the_split(column_key(title)):
            cure = "If it gives the split, fill it in for every row. If not, give --split-field ignore."
            format1.refuse_unless_stored(self._config, problem, cure)
        else:
            log.info(f"{problem} It is left out.")

    def watching(self, rows: Iterable[Row], head: Head) -> Iterator[Row]:
        """`rows`, unchanged."""
        empty = [column for column in head.all if column not in head.filled]
        for place, cells in rows:
            for column in empty:
                if column < len(cells) and cells[column]:
                    self.note(head.names[column], place)
            yield place, cells
