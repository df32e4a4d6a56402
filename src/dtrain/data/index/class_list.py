"""`--classes FILE`: the names of the classes, and perhaps the number by which the data refers to each.

These all say that the label 0 is a cat and the label 1 a dog:

    cat             0 cat           cat,0           ["cat", "dog"]
    dog             1 dog           dog,1           {"0": "cat", "1": "dog"}
                                                    {"cat": 0, "dog": 1}

ImageNet's `{"0": ["n01440764", "tench"]}` names each class by its id, as ImageNet's folders do.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dtrain.config import DataConfig
from dtrain.config.text_files import read_text
from dtrain.data.index.json_text import parse_json
from dtrain.data.index.spelling import nfc, numeral
from dtrain.errors import UserError, abbreviate

_MAX_BYTES = 100_000_000
_EMPTY_ROW = " \t,;"  # a spreadsheet saves an empty row as its separators
_MOST_TITLE_LINES = 3  # above numbered lines
_TITLE = re.compile(
    r"(#\s|```).*|((class(es)?|labels?|category|categories)[ _-]?(names?|id)?|names?|species|id|index):?", re.IGNORECASE
)
_THREE_TITLES = re.compile(r'[\w "]+([,;\t])[\w "]+(\1[\w "]+)+')  # `id,name,remarks`
_JSON_START = re.compile(r"""\s*(\{\s*("|'|\d+\s*:)|\[\s*["'\[{\d])""")
# `3 cat`, `3,cat`, `3: cat`, `3. cat`, `3 - cat`. Not `003.cat`, which is how some datasets name their folders.
_NUMBER_FIRST = re.compile(r'"?(?P<number>[0-9]{1,15})"?(?:(?:\.0)?\s*[,;:=|]|[.)]\s|\s+-\s|\s)(?P<name>.*[^\s,;].*)')
_NUMBER_LAST = re.compile(r'(?P<name>.*[^\s,;:=|])[\s,;:=|]{1,20}"?(?P<number>[0-9]{1,15})"?')
_NUMBER_IN_A_COLUMN = re.compile(r"[0-9]+([,;\t]|: )(?![0-9])")  # not `1,000 yen`
_MAX_NUMBERED_LINE = 1000  # characters
# Shards hold every label as a number. Where that could be taken for a class's name, a word gets one from here on.
_FIRST_NUMBER_FOR_WORDS = 10**15


@dataclass(frozen=True)
class ClassList:
    """Classes in the order of the head's outputs.

    Attributes:
        names: Each class's name.
        numbers: The label that stands for each class, if the file says so.
        lines: Each class's whole line, if the numbers were read from lines such as `3 cat`.
        may_have_title: Whether the first name is a line such as `class_name`, which could as well be a title.
    """

    names: Sequence[str]
    numbers: Sequence[int] | None = None
    lines: Sequence[str] = ()
    may_have_title: bool = False

    def as_spelled_in(self, names: Iterable[str]) -> "ClassList":
        """This list, with its whole lines as the names if the data has such names, as in a folder `1 euro`."""
        if set(self.lines).isdisjoint(names):
            return self
        return replace(self, names=self.lines)

    def has_misplaced_numerals(self) -> bool:
        """Whether a class is named by a number other than its place, so that a label could mean either."""
        return any(numeral(name) not in (None, place) for place, name in enumerate(self.names))

    def label_of_each_name(self) -> dict[str, int]:
        """For a reader that has to hold labels as numbers: a number that stands for each name, and for no other."""
        if self.numbers is not None:
            return dict(zip(self.lines, self.numbers, strict=False)) | dict(zip(self.names, self.numbers, strict=True))
        if not self.has_misplaced_numerals():
            return {name: place for place, name in enumerate(self.names)}
        labels = {}
        for place, name in enumerate(self.names):
            number = numeral(name)
            labels[name] = _FIRST_NUMBER_FOR_WORDS + place if number is None else number
        return labels


def class_list_of(config: DataConfig) -> ClassList | None:
    """The list that `--classes` names, or None."""
    text = class_list_text(config)
    if config.classes is None or text is None:
        return None
    return _parse(text, Path(config.classes).expanduser())


def class_list_text(config: DataConfig) -> str | None:
    """What the `--classes` file holds. For a trained run that is what it held then, wherever the file is today."""
    if config.classes is None:
        return None
    return config.stored_class_list or read_text(Path(config.classes).expanduser(), _MAX_BYTES, "class list")


def read_classes(file: str | None) -> list[str] | None:
    """The names in `file`, in the order of the head's outputs. None if there is no `file`."""
    if file is None:
        return None
    return list(read_class_list(file).names)


def read_class_list(file: str) -> ClassList:
    """The class list in `file`."""
    path = Path(file).expanduser()
    return _parse(read_text(path, _MAX_BYTES, "class list"), path)


def _parse(text: str, path: Path) -> ClassList:
    """Read the text of `path` as a class list in any of its forms. Numbered classes are sorted by their numbers."""
    if _JSON_START.match(text) or (path.suffix.lower() == ".json" and re.search(r"[{\[]", text)):
        classes = _from_json(text, path)
    else:
        lines = _lines(text)
        classes = _from_numbered_lines(lines, path) or _from_plain_lines(lines, path)
    if not classes.names:
        raise UserError(f"--classes {path} is empty. It takes one class name a line.")
    if _repeated(classes.names):
        raise UserError(
            f"--classes {path} lists {abbreviate(_repeated(classes.names))} more than once. "
            "Give each class its own name."
        )
    if classes.numbers and _repeated(classes.numbers):
        raise UserError(
            f"--classes {path} gives the number {_repeated(classes.numbers)[0]} to several classes. Give each its own."
        )
    return classes


def _lines(text: str) -> list[str]:
    return [nfc(_unquoted(line.strip())) for line in text.split("\n") if line.strip(_EMPTY_ROW)]


def _from_numbered_lines(lines: list[str], path: Path) -> ClassList | None:
    """The list, if its lines hold a number and a name, below a title such as `id,name` if there is one.

    Lines such as `grade 0` and `grade 1`, or `Boeing 737` and `Airbus 320`, are plain names.
    """
    if any(len(line) > _MAX_NUMBERED_LINE for line in lines):
        return None
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST):
        matches = [pattern.fullmatch(line) for line in lines]
        numbered = [match for match in matches if match]
        title_count = len(lines) - len(numbered)
        if len(numbered) < 2 or title_count > _MOST_TITLE_LINES or any(matches[:title_count]):
            continue
        titles = _THREE_TITLES.fullmatch(lines[title_count - 1]) if title_count else None
        if titles and any(titles[1] in match["name"].strip(_EMPTY_ROW) for match in numbered):
            raise UserError(f"--classes {path} has the columns {titles[0][:80]!r}. Keep only the number and the name.")
        numbered.sort(key=lambda match: int(match["number"]))
        numbers = [int(match["number"]) for match in numbered]
        names = [_unquoted(match["name"].strip(_EMPTY_ROW).strip('"')) for match in numbered]
        has_columns = all(re.search(r"[,;:=|\t]", match[0]) for match in numbered)
        is_counting = numbers[0] <= 1 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
        is_plainly_numbered = has_columns or is_counting or (pattern is _NUMBER_FIRST and not title_count)
        are_distinct = not _repeated(names) and not _repeated(numbers)
        if (is_plainly_numbered and are_distinct) or (has_columns and pattern is _NUMBER_FIRST):
            return ClassList(names, numbers, lines=[match[0] for match in numbered])
    return None


def _from_plain_lines(lines: list[str], path: Path) -> ClassList:
    """A name on each line. One stray line among numbered ones must not turn them all into names."""
    numbered = [line for line in lines if _NUMBER_IN_A_COLUMN.match(line)]
    if len(numbered) > 1 and len(numbered) >= len(lines) / 2:
        strays = [repr(line[:80]) for line in lines if not _NUMBER_FIRST.fullmatch(line[:_MAX_NUMBERED_LINE])]
        raise UserError(
            f"--classes {path} numbers its lines, but these lack a number or a name: {abbreviate(strays)}. "
            "Correct or remove them."
        )
    return ClassList(lines, may_have_title=len(lines) > 1 and bool(_TITLE.fullmatch(lines[0])))


def _from_json(text: str, path: Path) -> ClassList:
    document = parse_json(text, f"--classes {path}")
    if isinstance(document, dict):
        document = document.get("id2label", document)  # a transformers config.json
    if isinstance(document, list) and all(type(name) in (str, int) for name in document):
        return ClassList([nfc(str(name)) for name in document])

    entries: list[tuple[int, str] | None] = [None]  # a document of any other kind is not understood
    if isinstance(document, dict):
        entries = [_number_and_name(key, value) for key, value in document.items()]
    understood = sorted(entry for entry in entries if entry)
    if len(understood) < len(entries):
        raise UserError(
            f'--classes {path} is JSON in a layout that dtrain does not read. Write ["cat", "dog"], '
            '{"0": "cat", "1": "dog"} or {"cat": 0, "dog": 1}.'
        )
    return ClassList(names=[nfc(name) for _, name in understood], numbers=[number for number, _ in understood])


def _number_and_name(key: str, value: Any) -> tuple[int, str] | None:
    """What one entry of a JSON object says. A JSON number is always the label, so `{"10": 2}` is a class called 10."""
    if isinstance(value, list) and value:
        value = value[0]
    if type(value) not in (str, int):
        return None
    number, name = numeral(key), value
    if isinstance(value, int) or number is None:
        number, name = numeral(str(value)), key
    if number is None:
        return None
    return number, name


def _repeated(values: Iterable[Any]) -> list[Any]:
    return [value for value, count in Counter(values).items() if count > 1]


def _unquoted(name: str) -> str:
    """`name` without the quotes that a spreadsheet puts around a name with a comma."""
    if len(name) > 2 and name.startswith('"') and name.endswith('"'):
        return name[1:-1]
    return name
