"""Reading text files as people save them."""

import codecs
import os
from pathlib import Path

from dtrain.errors import UserError, format_bytes


def read_text(path: Path, limit: int, what: str) -> str:
    """The text of a file of at most `limit` bytes, with `\\n` line ends."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            data = b"" if size > limit else file.read(size or limit)
    except OSError as error:
        raise UserError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from error
    if size > limit:
        raise UserError(f"{path} is {format_bytes(size)}, over the limit of {format_bytes(limit)} for a {what}.")
    return decode_text(data, str(path))


def decode_text(data: bytes, name: str) -> str:
    """UTF-8 or UTF-16 with or without a BOM. A legacy code page cannot be told, so it is refused."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif 0 in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    else:
        encoding = "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}, line {line}: this is not UTF-8 or UTF-16. Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
