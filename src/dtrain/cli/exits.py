"""How the command's process ends: with one message for a user's mistake, and a traceback only for a bug."""

import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from dtrain.config.redaction import redact
from dtrain.errors import PeerFailed, UserError

_FAILED = 1
_USER_ERROR = 2  # as argparse has it
_INTERRUPTED = 130  # as a shell reports Ctrl-C


def run_or_exit(work: Callable[[], int], on_error: Callable[[str], object] = lambda message: None) -> int:
    """Call `work` and return its exit status. If it raises, report the error and end the process.

    Args:
        work: The command.
        on_error: Called with the error's message, on the rank that prints it.
    """
    try:
        return work()
    except (PeerFailed, BrokenPipeError):  # another rank has said why, or the reader of the output has gone
        exit_now(_FAILED)
    except KeyboardInterrupt:
        exit_now(_INTERRUPTED)
    except Exception as error:
        if _another_rank_reports():
            time.sleep(5)  # the launcher would kill that rank as soon as this one exits
        else:
            print(redact(_format_error(error)), file=sys.stderr)
            on_error(redact(str(error)))
        exit_now(_USER_ERROR if isinstance(error, UserError) else _FAILED)


def _another_rank_reports() -> bool:
    """Every rank finds the same mistake in the flags, so only each node's first rank prints it.

    That holds until the flags are accepted and `launch` is imported. From there on, the ranks settle among themselves
    which of them failed first.
    """
    local_rank = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0"))
    return local_rank != "0" and "dtrain.distributed.launch" not in sys.modules


def _format_error(error: Exception) -> str:
    if isinstance(error, UserError):
        return f"dtrain: error: {error}"
    return "".join(traceback.format_exception(error)).rstrip()


def exit_now(status: int) -> NoReturn:
    """End the process at once. An orderly exit would wait for downloads, and for collectives that will never end."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
