"""One rank's exception ends every rank, and the user reads one message.

In plain DDP, a rank that raises leaves the others waiting in their next collective. When they do fail, each prints
a traceback about a closed connection, which buries the real cause. Here the first rank to fail writes its message
to the store and raises its own error. The others learn of it from the store, and leave quietly.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dtrain.config.redaction import redact
from dtrain.distributed.watchdog import Watchdog
from dtrain.errors import PeerFailed, StoppedWaiting, UserError
from dtrain.runtime.files import is_disk_full
from dtrain.runtime.signals import request_to_leave
from dtrain.runtime.slurm_job import Cause, record_fault

# The first three are gloo's words, and the last is NCCL's.
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")


@contextmanager
def failing_together(watchdog: Watchdog) -> Iterator[None]:
    """Tell the other ranks if this block raises. However the block ends, the watchdog stops listening.

    Raises:
        PeerFailed: In place of the block's error, if another rank failed earlier.
    """
    try:
        yield
    except Exception as error:
        watchdog.stop_listening()  # this rank is leaving by itself, so its watchdog must not cut that short
        explained = _explain(error)
        failure = watchdog.report_failure(_describe(explained))
        if failure.is_own:
            record_fault(_cause(error))
        watchdog.on_failure(failure.message)
        if not failure.is_own:
            time.sleep(1)  # a launcher kills the rest when one rank exits, so let the first one speak
            raise PeerFailed(failure.message) from error
        if explained is error:
            raise
        raise explained from error
    except SystemExit:
        record_fault("error")  # to the other ranks, `sys.exit` in the user's code looks like a lost rank
        raise
    finally:
        watchdog.stop_listening()


def is_lost_peer(error: Exception) -> bool:
    """Whether `error` only says that another rank has gone."""
    return isinstance(error, RuntimeError) and any(symptom in str(error) for symptom in _LOST_PEER)


def _cause(error: Exception) -> Cause:
    """What `dtrain supervise` is told, so that it can decide whether the job is worth another start."""
    if is_lost_peer(error):
        return "lost rank"
    if isinstance(error, StoppedWaiting) and not request_to_leave():  # so the signal was the time limit's warning
        return "busy server"
    return "error"


def _explain(error: Exception) -> Exception:
    """A `UserError` with the cure if `error` is a failure with a known cure, and otherwise `error` itself."""
    text = str(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in text:
        first_sentence = text.partition(". ")[0]
        return UserError(
            "Out of memory. Set a smaller --micro-batch-size: gradients accumulate, so the global batch "
            f"stays the same. In evaluation, lower --eval-batch-size. ({first_sentence})"
        )
    if is_lost_peer(error):
        return UserError("Another rank died. Run the same command to continue from the last checkpoint.")
    if isinstance(error, OSError) and is_disk_full(error):
        target = error.filename or "the run's files"
        return UserError(
            f"Cannot write {target}: {error.strerror}. Make room on that disk, and run the same command to continue."
        )
    return error


def _describe(error: Exception) -> str:
    """The error as text that can be stored: without credentials, and without bytes that are not UTF-8."""
    text = str(error)
    if not isinstance(error, UserError):
        text = f"{type(error).__name__}: {text}"
    return redact(text).encode(errors="replace").decode()
