"""Opening the runs that a release stored in tests/fixtures, and comparing them with the answers that it gave."""

import importlib.util
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from dtrain.cli import main

FIXTURES = Path(__file__).parents[1] / "fixtures"

# Another kernel may round a resampled pixel differently. A crop that is a pixel off falls far below this.
LOWEST_PSNR = 35

# The environment in which SLURM would start a fixture's queued job.
ONE_TASK_OF_JOB_7 = {
    "SUBMITIT_EXECUTOR": "slurm",
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_NUM_NODES": "1",
    "SLURM_JOB_NODELIST": "localhost",
    "SLURM_NTASKS": "1",
    "SLURM_NODEID": "0",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
}


def runs_of(release):
    """By name, each run's `command`, its `folder`, and whether it has `exact_pixels`."""
    return json.loads((FIXTURES / release / "runs.json").read_text())


def copy_release(release):
    """Make the working directory the place where the release made its runs."""
    if not Path("/proc/self/cwd").exists():
        pytest.skip("these runs name their files through Linux's /proc/self/cwd")
    shutil.copytree(FIXTURES / release, ".", dirs_exist_ok=True)


def start_again(command, monkeypatch):
    """Repeat the command, or the Python program, that started a run. Neither names the run's folder."""
    if command:
        assert main.run(command.split()) == 0
        return
    spec = importlib.util.spec_from_file_location("own_parts", Path("own_parts.py").absolute())
    program = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "own_parts", program)
    spec.loader.exec_module(program)
    program.train()


def expected_of(name):
    return torch.load(f"expected/{name}.pt", weights_only=True)


def replayed(folder, step, *flags):
    assert main.run(["replay", folder, "--step", str(step), "--out", "replayed", *flags]) == 0
    return torch.load("replayed/batch.pt", weights_only=True)


def lowest_psnr(images, reference):
    """In dB, of the worst image in a uint8 batch."""
    squared_error = (images.double() - reference.double()).square().mean(dim=(1, 2, 3)).max()
    return float(10 * torch.log10(255**2 / squared_error))


def assert_reached(weights, expected, before, exact_pixels):
    """Each tensor is within a small part of the way that the release moved it from `before`."""
    allowed_share = 0.002 if exact_pixels else 0.1
    assert weights.keys() == expected.keys()
    for name, tensor in weights.items():
        error = torch.dist(tensor.double(), expected[name].double())
        way = torch.dist(before[name].double(), expected[name].double())
        assert error <= allowed_share * way + 1e-6, name


def assert_same_batch(batch, expected, exact_pixels):
    """Two results of `replayed` hold the same samples, with the same augmentation."""
    assert batch["keys"] == expected["keys"]
    assert batch["images"].shape == expected["images"].shape
    if exact_pixels:
        assert torch.equal(batch["images"], expected["images"])
    else:
        assert lowest_psnr(batch["images"], expected["images"]) >= LOWEST_PSNR
    for part in expected.keys() - {"keys", "images"}:  # the labels, and the weights and boxes of any mixing
        torch.testing.assert_close(batch[part], expected[part])
