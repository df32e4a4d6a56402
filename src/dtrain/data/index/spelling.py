"""Telling when two spellings name the same split, class or file."""

import re
import unicodedata
from collections.abc import Iterable

SPLITS = ("train", "val", "test")
_MAX_DIGITS = 15  # a float64 holds every such number
_SPLIT_OF_WORD = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}
_PART_WORDS = {"eval", "evaluation", "holdout", "heldout", "extra", "pred", "predict", "unlabeled", "unlabelled"}


def split_name(word: str) -> str | None:
    """The split that `word` names ("Validation" gives "val"), or None if it names none."""
    return _SPLIT_OF_WORD.get(word.strip().casefold())


def splits_named_in(name: str) -> set[str]:
    """The splits that the words of `name` name: "seg_train" gives train, and "test1.csv" gives test."""
    return {split for word in re.findall("[a-z]+", name.lower()) if (split := split_name(word))}


def is_named_like_a_part(name: str) -> bool:
    """Whether a word of `name` marks a part of a dataset, as in "eval", "test1" and "seg_train"."""
    return any(word in _PART_WORDS or split_name(word) for word in re.findall("[a-z]+", name.lower()))


def numeral(name: str) -> int | None:
    """The whole number that `name` spells ("007" gives 7), or None if it is a word or too long to be exact."""
    if name.isdecimal() and len(name) <= _MAX_DIGITS:
        return int(name)
    return None


def nfc(text: str) -> str:
    """`text` in Unicode's composed form, NFC.

    macOS writes accents apart from their letters, and the same name must be the same class on every system.
    """
    return unicodedata.normalize("NFC", text)


def lookalikes(names: Iterable[str]) -> tuple[str, str] | None:
    """The first two of `names` that differ only by case, spacing or stray marks, as "Sea lion" and "sealion." do."""
    first_spelling: dict[str, str] = {}
    for name in names:
        letters = "".join(unicodedata.normalize("NFKC", name).casefold().split()).strip(".*")
        earlier = first_spelling.setdefault(letters, name)
        if earlier != name:
            return earlier, name
    return None
