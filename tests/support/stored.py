"""Opening what a release stored in tests/fixtures, and comparing it with the answers that the release gave.

Each release has one archive. Every folder in it is a place where that release made runs, and holds their data, the
answers in expected/, and the script that wrote them. Only that release can write them, so they are never written again.
"""

import hashlib
import io
import json
import lzma
import tarfile
from functools import cache
from pathlib import Path

import pytest
import torch

from dtrain.cli import main

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASE_OF_PLACE = {"v1": "0.1.0", "v1-release": "0.1.0", "v2-release": "0.2.0", "formats": "0.2.0"}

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


@cache
def _files_of(release):
    unpacked = io.BytesIO(lzma.decompress((FIXTURES / f"{release}.tar.xz").read_bytes()))
    with tarfile.open(fileobj=unpacked) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}


def stored_file(place, path):
    """The bytes of one file, such as `stored_file("v1", "runs/shapes/config.toml")`."""
    return _files_of(RELEASE_OF_PLACE[place])[f"{place}/{path}"]


def stored_json(place, path):
    return json.loads(stored_file(place, path))


def expected_of(place, name):
    """What the release gave for a run: some `batches`, its `val` samples, and its `model` and `scores` at its end."""
    return torch.load(io.BytesIO(stored_file(place, f"expected/{name}.pt")), weights_only=True)


def unpack(place, leave_out=()):
    """Make the working directory the place where a release made its runs, without the folders in `leave_out`."""
    if not Path("/proc/self/cwd").exists():
        pytest.skip("these runs name their files through Linux's /proc/self/cwd")
    for name, content in _files_of(RELEASE_OF_PLACE[place]).items():
        top, *parts = name.split("/")
        if top == place and parts[0] not in ("expected", *leave_out):
            path = Path(*parts)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


def replayed(folder, step, *flags):
    assert main.run(["replay", folder, "--step", str(step), "--out", "replayed", *flags]) == 0
    return torch.load("replayed/batch.pt", weights_only=True)


def batch_digest(batch):
    """Of the keys, labels and pixels of a result of `replayed`."""
    described = json.dumps([batch["keys"], batch["labels"].tolist(), list(batch["images"].shape)])
    return hashlib.sha256(described.encode() + batch["images"].contiguous().numpy().tobytes()).hexdigest()[:10]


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
