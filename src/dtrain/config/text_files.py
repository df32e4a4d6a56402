"""Reading the text files that people write, such as recipes, class lists and CSV files, however they were saved."""

import json
import os
from pathlib import Path

from dtrain.errors import UserError, format_bytes

_DOS_END_OF_FILE = "\x1a"  # Ctrl-Z, which some Windows tools append


def read_text(path: Path, limit: int, what: str) -> str:
    """Read a text file, decoded as `decode_text` does.

    Args:
        path: The file.
        limit: The most bytes that it may have. A larger file is refused without being read.
        what: The kind of file, for messages, such as "class list".
    """
    return decode_text(read_bytes(path, limit, what), str(path))


def read_bytes(path: Path, limit: int, what: str) -> bytes:
    """`read_text`, without the decoding."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > limit:
                raise UserError(
                    f"{path} is {format_bytes(size)}, over the limit of {format_bytes(limit)} for a {what}."
                )
            return file.read(size or limit)  # a pipe, such as the shell's `<(...)`, reports a size of 0
    except OSError as error:
        raise UserError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from error


def decode_text(data: bytes, name: str) -> str:
    """Decode UTF-8 or UTF-16, with or without a byte-order mark, to text whose lines end in `\\n`.

    Legacy code pages cannot be told apart, so text in one is refused. `name` is the file's, for that message.
    """
    try:
        text = data.decode(json.detect_encoding(data))  # it reads only the first bytes, so it suits any text
    except UnicodeDecodeError as error:
        # The error's position is in its own bytes, which may lack the byte-order mark.
        before = error.object[: error.start].decode(error.encoding, errors="replace")
        line = _with_newlines(before).count("\n") + 1
        raise UserError(f"{name}, line {line}: this is not UTF-8 or UTF-16. Save it as UTF-8.") from error
    return _with_newlines(text).rstrip(_DOS_END_OF_FILE)


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
