import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
torch.set_num_threads(1)

# Tests reach only servers that they start themselves.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", GLOO_SOCKET_IFNAME=os.environ.get("GLOO_SOCKET_IFNAME", "lo"))
for name in [name for name in os.environ if name.startswith("SLURM_")]:
    del os.environ[name]


def need(present, reason):
    """Skip without an optional part; in CI, where all are installed, fail."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(name="need", scope="session")
def need_fixture():
    return need


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DTRAIN_CACHE", str(tmp_path / "node-cache"))


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("DTRAIN_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
    need((folder / "photos").is_dir(), "needs the sample photos: set DTRAIN_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """train/ and val/ with three classes of JPEGs in many sizes. Read-only."""
    from support.images import write_folder

    root = tmp_path_factory.mktemp("photos")
    write_folder(root / "train", 16)
    write_folder(root / "val", 5, seed=1)
    return root
