"""Keeping credentials out of everything that is printed or stored."""

import re

MASK = "***"
_SECRETS = [
    re.compile(r"(?<=://)[^/\s'\"]+(?=@)"),  # user:password@host
    re.compile(r"(?<=\S\?)[\w.%-]+=[^\s'\"]*?(?=::|[:,.)]?(?:[\s'\"]|$))"),  # a signed URL's query
    re.compile(r"(?i)(?<=bearer )[^\s'\"]+|(?<=authorization: basic )[^\s'\"]+"),
    re.compile(r"(?:(?<=\s-u )|(?<=\s--user ))\S+:\S+"),  # curl
    re.compile(r"(?i)(?:(?<=password[= ])(?<=-password.)|(?<=token[=:])|(?<=[_-]key[=:])) ?[^\s'\"]+"),
]


def redact(text: str) -> str:
    """`text` with the credentials in its URLs and `pipe:` commands masked."""
    if "://" in text or "pipe:" in text:
        for pattern in _SECRETS:
            text = pattern.sub(MASK, text)
    return text
