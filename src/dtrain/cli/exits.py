"""How a process ends: with one message for a user's mistake, and a traceback only for a bug."""

import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from dtrain.config.redaction import redact
from dtrain.errors import PeerFailed, UserError


def guarded(work: Callable[[], int], on_error: Callable[[str], object] = lambda message: None) -> int:
    """What `work` returns. If it raises, the process ends here."""
    try:
        return work()
    except (PeerFailed, BrokenPipeError):
        leave(1)
    except KeyboardInterrupt:
        leave(130)
    except Exception as error:
        mistake = isinstance(error, UserError)
        # Before the ranks have met, each finds the same mistake, and the node's first one reports it.
        local_rank = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0"))
        if local_rank != "0" and "dtrain.distributed.launch" not in sys.modules:
            time.sleep(5)  # the launcher would kill that rank as soon as this one exits
        else:
            message = redact(f"dtrain: error: {error}" if mistake else traceback.format_exc().rstrip())
            print(message, file=sys.stderr)
            on_error(redact(str(error)))
        leave(2 if mistake else 1)


def leave(status: int) -> NoReturn:
    """At once: an orderly exit would wait for transfers, and for collectives that will never end."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
