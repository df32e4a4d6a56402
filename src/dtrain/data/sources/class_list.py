"""`--classes FILE`: a class name on each line."""

from collections import Counter
from pathlib import Path

from dtrain.config.text_files import read_text
from dtrain.data.sources.spelling import nfc
from dtrain.errors import UserError, abbreviate

_MAX_BYTES = 100_000_000
_EMPTY_ROW = " \t,;"  # a spreadsheet saves an empty row as its separators


def read_classes(file: str | None) -> list[str] | None:
    """The names in `file`, in order: the first is class 0. Blank lines are skipped. None if there is no `file`."""
    if file is None:
        return None
    path = Path(file).expanduser()
    lines = read_text(path, _MAX_BYTES, "class list").split("\n")
    names = [nfc(_unquoted(line.strip())) for line in lines if line.strip(_EMPTY_ROW)]
    if not names:
        raise UserError(f"--classes {path} is empty. It takes one class name a line.")
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise UserError(f"--classes {path} lists {abbreviate(repeated)} more than once. Give each class its own name.")
    return names


def _unquoted(name: str) -> str:
    """`name` without the quotes that a spreadsheet puts around a name with a comma."""
    if len(name) > 2 and name.startswith('"') and name.endswith('"'):
        return name[1:-1]
    return name
