"""What a rank's exception means: for the user, for the other ranks, and for a job that may be requeued."""

import torch

from dtrain.config.redaction import redact
from dtrain.errors import StoppedWaiting, UserError
from dtrain.runtime.files import is_disk_full
from dtrain.runtime.signals import request_to_leave
from dtrain.runtime.slurm_job import Cause

# The first three are gloo's words, and the last is NCCL's.
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")


def is_lost_peer(error: Exception) -> bool:
    """Whether `error` only says that another rank has gone."""
    return isinstance(error, RuntimeError) and any(symptom in str(error) for symptom in _LOST_PEER)


def cause_of(error: Exception) -> Cause:
    """What `dtrain supervise` is told, so that it can decide whether the job is worth another start."""
    if is_lost_peer(error):
        return "lost rank"
    if isinstance(error, StoppedWaiting) and not request_to_leave():  # so the signal was the time limit's warning
        return "busy server"
    return "error"


def explain(error: Exception) -> Exception:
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


def describe(error: Exception) -> str:
    """The error as text that can be stored: without credentials, and without bytes that are not UTF-8."""
    text = str(error)
    if not isinstance(error, UserError):
        text = f"{type(error).__name__}: {text}"
    return redact(text).encode(errors="replace").decode()
