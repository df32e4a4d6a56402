"""Which of a rank's errors are worth another start. The texts are those of CUDA, NCCL and torch."""

import errno

import pytest
import torch
import torch.distributed as dist

from dtrain.distributed import failures
from dtrain.errors import StorageOutage, UserError

ADVICE = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
ECC = torch.AcceleratorError(f"CUDA error: uncorrectable ECC error encountered{ADVICE}")


def nccl(kind, last_error):
    return dist.DistBackendError(
        f"NCCL error in: NCCLUtils.cpp:77, {kind}, NCCL version 2.27\nLast error:\n{last_error}"
    )


def because(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (ECC, "hardware fault"),
        (because(UserError("--model resnet50 fails on 3x224x224 images"), ECC), "hardware fault"),
        (RuntimeError("CUDA error: uncorrectable NVLink error detected during the execution"), "hardware fault"),
        (RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable"), "hardware fault"),
        (nccl("unhandled system error", "Call to ibv_modify_qp failed"), "hardware fault"),
        (nccl("unhandled system error", "socketProgress: Connection closed by remote peer gpu08"), "lost rank"),
        (nccl("unhandled system error", "Call to socket failed : Too many open files"), "error"),
        (nccl("unhandled cuda error", "Cuda failure 2 'out of memory'"), "error"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."), "error"),
        (torch.AcceleratorError(f"CUDA error: device-side assert triggered{ADVICE}"), "error"),
        (torch.AcceleratorError(f"CUDA error: an illegal memory access was encountered{ADVICE}"), "error"),
        (UserError("photos/ECC error/1.jpg is no image"), "error"),
        (StorageOutage("Cannot read shard-7.tar: HTTP 503"), "storage outage"),
        (because(UserError("Cannot write last.pt"), OSError(errno.ESTALE, "Stale file handle")), "storage outage"),
        (OSError(errno.ENOSPC, "No space left on device"), "error"),
        (FileNotFoundError(errno.ENOENT, "No such file or directory"), "error"),
    ],
)
def test_only_a_failure_that_may_pass_is_not_the_users(error, cause):
    assert failures.cause_of(error) == cause


@pytest.mark.parametrize(("usable", "cause"), [(7, "hardware fault"), (0, "hardware fault"), (8, "error")])
def test_a_rank_without_a_gpu_blames_its_node_only_if_that_lacks_some(usable, cause, monkeypatch):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "8")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: usable)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: usable > 0)
    assert failures.cause_of(failures.NoGpu("This node has more ranks than GPUs.")) == cause


def test_a_broken_gpu_is_explained_in_one_line():
    message = str(failures.explain(ECC))
    assert "uncorrectable ECC error" in message and "another node" in message and "\n" not in message
