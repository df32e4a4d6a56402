"""Trying again after a failure that may pass, and explaining one that will not."""

import gzip
import lzma
import threading
import time
import zlib
from collections.abc import Callable
from typing import TypeVar

from dtrain.config.redaction import redact
from dtrain.data.store.locations import is_remote, shown
from dtrain.errors import StoppedWaiting, StorageOutage, UserError
from dtrain.runtime.logs import duration, log, progress_bar
from dtrain.runtime.resources import limit_reached
from dtrain.runtime.signals import stop_was_requested
from dtrain.runtime.slurm_job import is_outage

T = TypeVar("T")

_WAIT_SECONDS = (0.25, 0.5, 1, 2, 4, 8, 8)  # before each further attempt
_MOST_MISMATCHES = 3  # by then it is the file that is wrong, not the connection
_MOST_BUSY_SECONDS = 15 * 60  # for one file, over all the waits that its server asks for
_LEAST_BUSY_SECONDS = 1
_PATIENCE_SECONDS = 5  # after a stop signal, a wait that has this much left is seen through
_POLL_SECONDS = 0.2
# An address that is none, and a compressed file that is damaged.
_LASTING_ERRORS = (ValueError, EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError)

_announced_until = 0.0  # the end of the wait that this process last spoke of


class Missing(UserError):
    """There is no such file."""


class Denied(UserError):
    """The credentials do not give access to the file."""


class Changed(UserError):
    """Every attempt was a `Mismatch`."""


class Mismatch(Exception):
    """What arrived has another size, checksum or version than was expected."""


class Busy(Exception):
    """The server gave `answer`, such as "HTTP 429 Too Many Requests", and asked for a wait of `seconds`."""

    def __init__(self, answer: str, seconds: float) -> None:
        super().__init__(answer)
        self.seconds = max(seconds, _LEAST_BUSY_SECONDS)


def retrying(location: str, attempt: Callable[[], T]) -> T:
    """Call `attempt`, which reads from `location`, until it returns. A local file gets a single attempt.

    A wait that the server asks for uses up no attempt, but all such waits together are limited to 15 minutes.

    Raises:
        Missing: At once, if there is no such file.
        Denied: At once, if access is denied.
        Changed: If what arrives is not the file that was expected.
        StorageOutage: If the attempts are used up on a server or a file system that is failing.
        UserError: At once if `attempt` raises one, and otherwise for a failure that no later start would be spared.
    """
    waits = list(_WAIT_SECONDS) if is_remote(location) else []
    name = shown(location)
    mismatches = 0
    busy_seconds = 0.0
    while True:
        try:
            return attempt()
        except UserError:
            raise
        except Busy as busy:
            busy_seconds += busy.seconds
            if busy_seconds > _MOST_BUSY_SECONDS:
                raise StorageOutage(
                    f"Cannot read {name}: the server asks to wait {busy_seconds:,.0f} seconds in all ({busy}), "
                    f"and the limit is {_MOST_BUSY_SECONDS}. Run the same command again later."
                ) from None
            _wait_for_server(name, busy)
        except FileNotFoundError:
            raise Missing(f"{name} does not exist. Check the name, and the pattern's range.") from None
        except Exception as error:  # each library has its own kinds
            if cure := limit_reached(error):
                raise UserError(cure) from None
            why = _without_credentials(error)
            if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
                raise Denied(f"Access to {name} is denied ({why}). Check your credentials.") from None
            if isinstance(error, Mismatch):
                mismatches += 1
                if not waits or mismatches == _MOST_MISMATCHES:
                    cure = "Check the file and the connection, and then run the same command again."
                    raise Changed(f"Cannot read {name}: {why}. {cure}") from None
            if not waits:
                kind = StorageOutage if _may_pass(error, location) else UserError
                raise kind(f"Cannot read {name}: {why}. Check the file and the connection.") from None
            time.sleep(waits.pop(0))


def _may_pass(error: Exception, location: str) -> bool:
    if not is_remote(location):
        return is_outage(error)
    return not isinstance(error, _LASTING_ERRORS) and "CERTIFICATE_VERIFY_FAILED" not in str(error)


def _wait_for_server(name: str, busy: Busy) -> None:
    global _announced_until
    until = time.monotonic() + busy.seconds
    _give_up_if_told_to_stop(name, until)
    if until > _announced_until + _LEAST_BUSY_SECONDS / 2:  # many threads meet the same limit at once
        _announced_until = until
        # Of all levels, only this one is printed by every rank, and rank 0 may not be among those that wait.
        log.critical(f"The server of {name} is busy ({busy}). Waiting {duration(busy.seconds)}, as it asks.")
    with progress_bar("Waiting for the server", round(busy.seconds / _POLL_SECONDS)) as advance:
        while time.monotonic() < until:
            _give_up_if_told_to_stop(name, until)
            time.sleep(_POLL_SECONDS)
            advance(1)  # this wait has a known end, so it is no hang


def _give_up_if_told_to_stop(name: str, until: float) -> None:
    is_in_the_way = threading.current_thread() is threading.main_thread()  # any other can be left waiting
    if is_in_the_way and stop_was_requested() and until - time.monotonic() > _PATIENCE_SECONDS:
        raise StoppedWaiting(
            f"Told to stop while waiting for the server of {name}. Run the same command to continue."
        ) from None


def _without_credentials(error: Exception) -> str:
    """A library's message may quote a URL's path and query without its scheme, and `redact` looks for a `://`."""
    message = str(error) or type(error).__name__
    return redact("://" + message).removeprefix("://")
