"""GPUs that are there, or were asked for, but cannot be used. `torch.cuda` is a stand-in."""

from pathlib import Path

import pytest
import torch
from support.runs import train

from dtrain.distributed import gpu_binding
from dtrain.distributed.launch import choose_device
from dtrain.errors import UserError

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver"


@pytest.fixture
def node(monkeypatch):
    """A function that sets how many GPUs torch counts, and the error with which CUDA then fails to start."""

    def set_up(counted, error):
        def fail():
            raise RuntimeError(error)

        monkeypatch.setattr(torch.cuda, "device_count", lambda: counted)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "init", fail)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(gpu_binding, "DEVICE_FOLDER", Path())
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return set_up


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_driver_that_is_too_old_stops_the_run(node, device):
    node(8, TOO_OLD)
    with pytest.raises(UserError, match=r"can use no GPU.*too old \(found version 12020\).*nvidia-smi.*--device cpu"):
        train(device=device)
    assert not Path("run").exists()


def test_the_cpu_can_still_be_asked_for(node):
    node(8, TOO_OLD)
    assert choose_device("cpu", 0).type == "cpu"


def test_a_machine_without_gpus_trains_on_the_cpu_unless_told_not_to(node):
    node(0, "Found no NVIDIA driver on your system. Please check")
    assert choose_device("auto", 0).type == "cpu"
    with pytest.raises(UserError, match=r"can use no GPU.*Found no NVIDIA driver"):
        choose_device("cuda", 0)


def test_slurms_gpus_are_expected_on_a_node_that_has_some(node, monkeypatch):
    node(0, "Found no NVIDIA driver on your system. Please check")
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert choose_device("auto", 0).type == "cpu"
    Path("nvidia0").touch()
    with pytest.raises(UserError, match=r"can use no GPU.*Found no NVIDIA driver"):
        choose_device("auto", 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device("auto", 0).type == "cpu"
