"""`--classes FILE`: a name a line."""

from collections import Counter
from pathlib import Path

from dtrain.config.text_files import read_text
from dtrain.data.sources.spelling import nfc
from dtrain.errors import UserError, abbreviate


def read_classes(file: str | None) -> list[str] | None:
    if file is None:
        return None
    path = Path(file).expanduser()
    lines = read_text(path, 100_000_000, "class list").split("\n")
    names = [nfc(_unquoted(line.strip())) for line in lines if line.strip(" \t,;")]
    if not names:
        raise UserError(f"--classes {path} is empty. It takes one class name a line.")
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"--classes {path} lists {abbreviate(twice)} more than once. Give each class its own name.")
    return names


def _unquoted(name: str) -> str:
    return name[1:-1] if len(name) > 2 and name[0] == name[-1] == '"' else name
