"""The titles and the first cells of a manifest's columns, from which their meaning is told."""

from collections.abc import Callable, Iterable, Sequence

from dtrain.config import DataConfig
from dtrain.data import format1
from dtrain.data.index.manifest.table import column_key
from dtrain.errors import UserError, abbreviate

_MAX_COLUMN_DIGITS = 5


class Head:
    """A manifest's first rows, with ways to look a column up. A column is its position in a row, from 0.

    Args:
        header: The titles, if the manifest has any.
        rows: The first rows of data.
        manifest: The manifest's path, for messages.
        embedded: As in `Table`.
        declared_label: As in `Table`.
        declared_image: As in `Table`.

    Attributes:
        names: Every column's title, or its number from 1 if there is no header.
        keys: `names`, as `column_key` spells them.
        cells: For each column, its cells that are not empty.
        filled: The columns that have such cells.
    """

    def __init__(
        self,
        header: list[str] | None,
        rows: list[list[str]],
        manifest: str,
        embedded: Sequence[int] = (),
        declared_label: int | None = None,
        declared_image: int | None = None,
    ) -> None:
        self.embedded = embedded
        self.declared_label = declared_label
        self.declared_image = declared_image
        self.manifest = manifest
        self.rows = rows
        self.names = header or [str(number) for number in range(1, len(rows[0]) + 1)]
        self.keys = [column_key(title) for title in self.names]
        self.all = range(len(self.names))
        self.cells = [[row[column] for row in rows if column < len(row) and row[column]] for column in self.all]
        self.filled = [column for column in self.all if self.cells[column]]

    def named_by_user(self, wanted: str, flag: str, config: DataConfig) -> int:
        """The column with the title `wanted`, spelled exactly or loosely; or else with that number, from 1."""
        alike = [column for column in self.all if self.keys[column] == column_key(wanted)]
        exact = [column for column in alike if self.names[column] == wanted]
        if len(exact) == 1 and format1.rules(config).exact_title_wins:
            return exact[0]
        if len(alike) > 1:
            numbers = " and ".join(str(column + 1) for column in alike[:2])
            problem = f"{flag} {wanted}: the columns {numbers} of {self.manifest} both have that title."
            format1.refuse_unless_stored(config, problem, cure="Give the column's number.")
        if alike:
            return alike[0]
        if wanted.isdecimal() and len(wanted) <= _MAX_COLUMN_DIGITS and 1 <= int(wanted) <= len(self.names):
            return int(wanted) - 1
        raise UserError(f"{flag} {wanted}: {self.manifest} has no such column, only {abbreviate(self.names, 20)}.")

    def titled(self, titles: Iterable[str], among: Sequence[int]) -> list[int]:
        """The columns of `among` that have one of `titles`, in the order of `titles`."""
        return [column for title in titles for column in among if self.keys[column] == title]

    def mostly(self, test: Callable[[str], object], column: int) -> bool:
        """Whether more than half of the column's filled cells pass `test`."""
        passing = [cell for cell in self.cells[column] if test(cell)]
        return len(passing) > len(self.cells[column]) / 2

    def listed(self, columns: Iterable[int]) -> str:
        """The columns' names, for a message."""
        return abbreviate((repr(self.names[column]) for column in columns), 20)
