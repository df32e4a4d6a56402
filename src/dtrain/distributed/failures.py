"""What a rank's exception means: for the user, for the other ranks, and for a job that may be requeued."""

import os
import socket
from collections.abc import Iterator

import torch

from dtrain.config.redaction import redact
from dtrain.errors import StoppedWaiting, StorageOutage, UserError
from dtrain.runtime.files import is_disk_full
from dtrain.runtime.resources import limit_reached
from dtrain.runtime.signals import request_to_leave
from dtrain.runtime.slurm_job import Cause, is_outage

# The first three are gloo's words, the next two NCCL's, and the last the store's.
_LOST_PEER = (
    "Connection closed by peer",
    "Connection reset by peer",
    "Broken pipe",
    "Connection closed by remote peer",
    "remote process exited",
    "Connection was likely closed",
)
_OUT_OF_MEMORY = (
    "can't allocate memory",
    "CUDA error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
)
# CUDA and NCCL raise the same exceptions for broken hardware as for a program's mistakes, so only their words tell.
# A device-side assert and an illegal address are not among these, because they would come again on another node.
_BROKEN_HARDWARE = (
    "ecc error",
    "nvlink error",
    "hardware error",
    "unspecified launch failure",  # what a running kernel gets when its GPU goes
    "fallen off the bus",
    "gpu is lost",
    "unable to determine the device handle",
    "no cuda-capable device",
    "busy or unavailable",
    "cuda error: unknown error",
    "cuda unknown error",
    "system not yet initialized",  # NVSwitch's fabric manager is down
    "unhandled system error",
    "ncclsystemerror",
)


class NoGpu(UserError):
    """A rank that should have a GPU finds none that it can use."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation has failed, on the GPU or the host. Only torch's own allocator has a type for that."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return any(symptom in str(error) for symptom in _OUT_OF_MEMORY)


def is_lost_peer(error: Exception) -> bool:
    """Whether `error` only says that another rank has gone."""
    return isinstance(error, RuntimeError) and any(symptom in str(error) for symptom in _LOST_PEER)


def cause_of(error: Exception) -> Cause:
    """What `dtrain supervise` is told, so that it can decide whether the job is worth another start."""
    if limit_reached(error):  # which NCCL calls a system error
        return "error"
    if is_lost_peer(error):  # as it may this, on a node that is sound
        return "lost rank"
    if _hardware_symptom(error) or (isinstance(error, NoGpu) and _lacks_gpus_that_slurm_gave()):
        return "hardware fault"
    if any(isinstance(one, StorageOutage) or is_outage(one) for one in chain_of(error)):
        return "storage outage"
    if isinstance(error, StoppedWaiting) and not request_to_leave():  # so the signal was the time limit's warning
        return "storage outage"
    return "error"


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, and then each error that led to it."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _hardware_symptom(error: Exception) -> str | None:
    """The line in which CUDA or NCCL reports a broken GPU or fabric, if there is one."""
    text = "\n".join(str(one) for one in chain_of(error) if isinstance(one, RuntimeError))
    if "out of memory" in text.lower():  # which NCCL wraps in its own errors
        return None
    for line in text.splitlines():
        if any(symptom in line.lower() for symptom in _BROKEN_HARDWARE):
            return line.strip()
    return None


def _lacks_gpus_that_slurm_gave() -> bool:
    usable = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return bool(torch.version.cuda) and usable < int(os.environ.get("SLURM_GPUS_ON_NODE", 0))


def explain(error: Exception) -> Exception:
    """A `UserError` with the cure if `error` is a failure with a known cure, and otherwise `error` itself."""
    if is_out_of_memory(error) and not isinstance(error, UserError):  # which has its cure already
        first_sentence = str(error).partition("\n")[0].partition(". ")[0]
        return UserError(
            "Out of memory. In training, try --shard-optimizer, --lora, a smaller --micro-batch-size or a smaller "
            f"model. In evaluation, lower --eval-batch-size. ({first_sentence})"
        )
    cure = limit_reached(error)
    if cure and not isinstance(error, UserError):
        return UserError(cure)
    if is_lost_peer(error):
        return UserError("Another rank died. Run the same command to continue from the last checkpoint.")
    symptom = _hardware_symptom(error)
    if symptom:
        return UserError(
            f"A GPU or the fabric has failed on {socket.gethostname()} ({symptom}). Run the same command on another "
            "node to continue from the last checkpoint. If it fails there too, NCCL_DEBUG=WARN may tell why."
        )
    if isinstance(error, OSError) and is_disk_full(error):
        target = error.filename or "the run's files"
        return UserError(
            f"Cannot write {target}: {error.strerror}. Make room on that disk, and run the same command to continue."
        )
    if isinstance(error, OSError) and is_outage(error):
        target = error.filename or "a file"
        return StorageOutage(
            f"The file system of {target} is failing: {error.strerror}. Run the same command once it is back."
        )
    return error


def describe(error: Exception) -> str:
    """The error as text that can be stored: without credentials, and without bytes that are not UTF-8."""
    text = str(error)
    if not isinstance(error, UserError):
        text = f"{type(error).__name__}: {text}"
    return redact(text).encode(errors="replace").decode()
