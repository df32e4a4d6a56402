"""Keeping the credentials of URLs and `pipe:` commands out of everything that is printed or stored."""

import hashlib
import os
import re
import shlex
from contextlib import suppress

PIPE_PREFIX = "pipe:"

MASK = "***"

# The `user:password` of https://user:password@host/a.tar.
_URL_USER = re.compile(r"(?<=://)[^/\s'\"]+(?=@)")
# The whole query of a signed URL.
_URL_QUERY = re.compile(
    r"""
    (?<=\S\?)                         # after a question mark that is part of a word,
    [\w.%-]+ = [^\s'"]*?              # a key, `=`, and all that follows it,
    (?= :: | [:,.)]? (?:[\s'"]|$) )   # up to the next location or the end of the word, less a message's punctuation
    """,
    re.VERBOSE,
)
# A command that has not been masked yet, with all that follows: nothing tells where one ends.
_COMMAND = re.compile(rf"(?<![\w`])(?<!Broken ){PIPE_PREFIX}(?![\w.+@-]*\*\*\*[0-9a-f]{{8}})(.*)", re.DOTALL)
_HOST = re.compile(r"://(?:\S*@)?([\w.-]+)")
_ASSIGNMENT = re.compile(r"\w+=[^(`]*")  # with `$(` or a backtick, its value might go on in the next word


def is_command(location: str) -> bool:
    """Whether `location` is a shell command, such as `pipe:curl -s https://host/train-000.tar`, and not a path."""
    return location.startswith(PIPE_PREFIX)


def redact(text: str) -> str:
    """`text` without the credentials of its URLs, and with no more of a command than its program, host and digest.

    For example, `https://me:pw@host/a.tar?sig=abc` becomes `https://***@host/a.tar?***`, and
    `pipe:curl -u me:pw https://host/a.tar` becomes `pipe:curl@host***5d41402a`. A message must redact a command before
    it goes on, or the rest of it is taken for a part of the command.
    """
    text = _COMMAND.sub(lambda found: _outline(found[1]), text)
    if "://" in text:
        text = _URL_QUERY.sub(MASK, _URL_USER.sub(MASK, text))
    return text


def _outline(command: str) -> str:
    program = ""
    with suppress(ValueError, StopIteration):  # unclosed quotes, or no program
        word = next(word for word in shlex.split(command) if not _ASSIGNMENT.fullmatch(word))
        if re.fullmatch(r"[\w./+-]+", word):
            program = os.path.basename(word)
    host = _HOST.search(command)
    digest = hashlib.sha256(os.fsencode(command)).hexdigest()[:8]
    return f"{PIPE_PREFIX}{program}{f'@{host[1]}' if host else ''}{MASK}{digest}"
