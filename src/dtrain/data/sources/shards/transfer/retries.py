"""Trying again after a failure that may pass, and explaining one that will not."""

import time
from collections.abc import Callable
from typing import TypeVar

from dtrain.config.redaction import redact
from dtrain.data.sources.shards.locations import is_remote
from dtrain.errors import UserError

T = TypeVar("T")

_WAIT_SECONDS = (0.25, 0.5, 1, 2, 4, 8, 8)  # before each further attempt
_MOST_MISMATCHES = 3  # by then it is the file that is wrong, not the connection


class Missing(UserError):
    """There is no such file."""


class Denied(UserError):
    """The credentials do not give access to the file."""


class Mismatch(Exception):
    """What arrived is whole, but not what the index describes."""


def retrying(location: str, attempt: Callable[[], T]) -> T:
    """Call `attempt`, which reads from `location`, until it returns. A local file gets a single attempt.

    Raises:
        Missing: At once, if there is no such file.
        Denied: At once, if access is denied.
        UserError: At once if `attempt` raises one, and otherwise when the attempts are used up.
    """
    waits = list(_WAIT_SECONDS) if is_remote(location) else []
    mismatches = 0
    while True:
        try:
            return attempt()
        except UserError:
            raise
        except FileNotFoundError:
            raise Missing(redact(f"{location} does not exist. Check the name, and the pattern's range.")) from None
        except Exception as error:  # each library has its own kinds
            why = _without_credentials(error)
            if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
                raise Denied(redact(f"Access to {location} is denied ({why}). Check your credentials.")) from None
            if isinstance(error, Mismatch):
                mismatches += 1
            if not waits or mismatches == _MOST_MISMATCHES:
                raise UserError(redact(f"Cannot read {location}: {why}. Check the file and the connection.")) from None
            time.sleep(waits.pop(0))


def _without_credentials(error: Exception) -> str:
    """A library's message may quote a URL's path and query without its scheme, and `redact` looks for a `://`."""
    message = str(error) or type(error).__name__
    return redact("://" + message).removeprefix("://")
