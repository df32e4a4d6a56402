"""Keeping credentials out of everything that is printed or stored."""

import re

from dtrain.config.pipes import PIPE_PREFIX

MASK = "***"

# Each pattern matches only the secret, which is `SECRET` in its examples, and leaves the text around it.

# https://SECRET@host/a.tar, where the secret is `user:password`.
_URL_USER = re.compile(r"(?<=://)[^/\s'\"]+(?=@)")

# https://host/a.tar?SECRET, where the secret is a signed URL's whole query.
_URL_QUERY = re.compile(
    r"""
    (?<=\S\?)                         # after a question mark that is part of a word,
    [\w.%-]+ = [^\s'"]*?              # a key, `=`, and all that follows it,
    (?= :: | [:,.)]? (?:[\s'"]|$) )   # up to the next location or the end of the word, less a message's punctuation
    """,
    re.VERBOSE,
)

# `Authorization: Bearer SECRET` and `Authorization: Basic SECRET`.
_AUTHORIZATION_HEADER = re.compile(r"(?<=bearer )[^\s'\"]+|(?<=authorization: basic )[^\s'\"]+", re.IGNORECASE)

# `curl -u SECRET` and `curl --user SECRET`, where the secret is `user:password`.
_CURL_USER = re.compile(r"(?:(?<=\s-u )|(?<=\s--user ))\S+:\S+")

_NAMED_SECRET = re.compile(
    r"""
    (?: (?<=-password[=\ ])   # --password=SECRET, --http-password SECRET
      | (?<=token[=:])        # HF_TOKEN=SECRET, Private-Token: SECRET
      | (?<=[_-]key[=:])      # AWS_SECRET_ACCESS_KEY=SECRET, X-Api-Key: SECRET
    )
    \ ? [^\s'"]+
    """,
    re.VERBOSE | re.IGNORECASE,
)

_SECRETS = (_URL_USER, _URL_QUERY, _AUTHORIZATION_HEADER, _CURL_USER, _NAMED_SECRET)


def redact(text: str) -> str:
    """Mask the credentials in any URLs and `pipe:` commands in `text`, which may be a whole message.

    For example, `https://me:pw@host/a.tar?sig=abc` becomes `https://***@host/a.tar?***`. Text that has neither a
    URL nor a command is returned as it is, so a local path such as `/data/a?b=c.tar` is safe.
    """
    if "://" in text or PIPE_PREFIX in text:
        for pattern in _SECRETS:
            text = pattern.sub(MASK, text)
    return text
