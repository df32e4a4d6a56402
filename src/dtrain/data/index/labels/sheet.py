"""`Sheet`: the cells of a manifest, a metadata file or some Parquet files, with ways to look a column up."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from dtrain.data.index.labels.cells import NESTED, Cell, as_text, title_key
from dtrain.data.index.spelling import numeral
from dtrain.errors import NoSuchField, UserError, abbreviate

MAX_COLUMNS = 10_000
_TEXTS_REMEMBERED = 25_000  # of one column


class Column(list[Cell]):
    """A column's cells as they are being read. One that recurs, as a label does, is held only once."""

    def __init__(self) -> None:
        self._seen: dict[Cell, Cell] = {}

    def add(self, cell: Cell) -> None:
        has_room = len(self._seen) < _TEXTS_REMEMBERED
        self.append(self._seen.setdefault(cell, cell) if has_room else self._seen.get(cell, cell))

    def pad(self, length: int) -> None:
        """Add blanks up to `length`."""
        self.extend([""] * (length - len(self)))


@dataclass(frozen=True)
class Sheet:
    """A table of cells. A column is known by its position, from 0.

    Attributes:
        name: What messages call the table.
        titles: Each column's title. Without a header, that is its number from 1.
        columns: Each column's cells. A column that holds the images themselves needs none.
        row_count: The number of rows.
        place: Says where a row stands, such as "line 7".
        classes: For the title of each column that holds class numbers, the names that the file stores for them.
    """

    name: str
    titles: Sequence[str]
    columns: Sequence[Sequence[Cell]]
    row_count: int
    place: Callable[[int], str]
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @cached_property
    def keys(self) -> list[str]:
        """The titles, as `title_key` spells them."""
        return [title_key(title) for title in self.titles]

    def named(self, wanted: str, flag: str, missing: type[NoSuchField] = NoSuchField) -> int:
        """The column with the title `wanted`, spelled exactly or loosely; or else with that number, from 1.

        `flag` is the one that names it, and `missing` is raised if there is no such column.
        """
        alike = self.titled([title_key(wanted)], range(len(self.titles)))
        found = [column for column in alike if self.titles[column] == wanted] or alike
        if len(found) > 1:
            raise UserError(
                f"{flag} {wanted}: the columns {found[0] + 1} and {found[1] + 1} of {self.name} both have that title. "
                "Give the column's number."
            )
        if found:
            return found[0]
        if 1 <= (numeral(wanted) or 0) <= len(self.titles):
            return int(wanted) - 1
        raise missing(f"{flag} {wanted}: {self.name} has no such column, only {abbreviate(self.titles, 20)}.")

    def titled(self, keys: Iterable[str], among: Sequence[int]) -> list[int]:
        """The columns of `among` that have one of these titles, in the order of `keys`."""
        return [column for key in keys for column in among if self.keys[column] == key]

    def values(self, column: int) -> Counter[str]:
        """How often the column holds each text. Blank and nested cells do not count."""
        counts = Counter(map(as_text, self.columns[column]))
        del counts[""], counts[NESTED]
        return counts

    def is_filled(self, column: int) -> bool:
        """Whether the column has any `values`."""
        return any(as_text(cell) not in ("", NESTED) for cell in self.columns[column])

    def mostly(self, test: Callable[[str], object], column: int) -> bool:
        """Whether over half of the column's `values` pass `test`. A mistyped cell does not change what a column is."""
        test = lru_cache(_TEXTS_REMEMBERED)(test)
        texts = map(as_text, self.columns[column])
        outcomes = Counter(bool(test(text)) for text in texts if text not in ("", NESTED))
        return outcomes[True] > outcomes[False]

    def texts(self, column: int) -> list[str]:
        """The text of each row's cell."""
        return list(map(as_text, self.columns[column]))

    def full_texts(self, column: int, cure: str = "") -> list[str]:
        """`texts`, of a column that every row must fill. `cure` is a further sentence for the refusal."""
        texts = self.texts(column)
        if "" in texts:
            problem = f"column {self.titles[column]!r} is empty. Fill it in, or remove the row. {cure}"
            raise self.error(texts.index(""), problem.strip())
        return texts

    def take(self, rows: Sequence[int]) -> "Sheet":
        """Some of the rows, which keep their places."""
        columns = [[cells[row] for row in rows] if cells else cells for cells in self.columns]
        return replace(self, columns=columns, row_count=len(rows), place=lambda row: self.place(rows[row]))

    def with_class_names(self) -> "Sheet":
        """This sheet with the stored names in place of class numbers. The number -1 gives a blank."""
        columns = [
            self._class_names(column) if title in self.classes else self.columns[column]
            for column, title in enumerate(self.titles)
        ]
        return replace(self, columns=columns)

    def _class_names(self, column: int) -> list[Cell]:
        title, cells = self.titles[column], self.columns[column]
        names = {str(number): name for number, name in enumerate(self.classes[title])} | {"": "", "-1": ""}
        try:
            return [names[cell] if isinstance(cell, str) else tuple(names[item] for item in cell) for cell in cells]
        except KeyError as error:
            raise UserError(
                f"The column {title!r} of {self.name} has a number beyond its {len(self.classes[title])} classes, "
                f"{error}. Correct the number, or store the missing names."
            ) from None

    def listed(self, columns: Iterable[int]) -> str:
        """The columns' titles, for a message."""
        return abbreviate((repr(self.titles[column]) for column in columns), 20)

    def error(self, row: int, problem: str) -> UserError:
        """The refusal of a row."""
        return UserError(f"{self.name}, {self.place(row)}: {problem}")
