"""Settings and fixtures that every test shares."""

import gc
import os
import shutil
import tempfile
from pathlib import Path

# Tests run side by side on few cores, where a thread that spins while it waits keeps another from its work. The
# libraries read these as they load.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from support import markers
from support.images import write_folder

from dtrain.runtime.logs import log

# Property tests draw the same few examples every time.
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
# Hypothesis would also draw the constants in all imported source. Parsing that takes seconds, and the examples would
# change with each edit, and with the tests that ran before.
providers.is_local_module_file = lambda path: False

# Sums over several threads come out in another order, and many tests compare weights bit for bit.
torch.set_num_threads(1)

# Tests reach only servers that they start themselves.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks PyPI for its latest version
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["WANDB_X_DISABLE_STATS"] = "true"  # or W&B may ask a cloud's metadata server about the machine
os.environ["WANDB_X_DISABLE_MACHINE_INFO"] = "true"
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

# If the tests themselves run in a SLURM job, dtrain must not take that job for its own.
for name in list(os.environ):
    if name.startswith("SLURM_"):
        del os.environ[name]


def pytest_configure(config):
    """Keep what is cached outside any one test, as by a fixture that a module shares, out of the user's own caches."""
    caches = tempfile.mkdtemp(prefix="dtrain-tests-")
    config.add_cleanup(lambda: shutil.rmtree(caches, ignore_errors=True))
    os.environ["DTRAIN_CACHE"] = os.path.join(caches, "node-cache")
    os.environ["DTRAIN_TABLES"] = os.path.join(caches, "table-cache")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries that the tests import hold a million objects, which every full garbage collection would walk."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Tests that launch processes take longest. They start first, so that no worker is left with one at the end."""
    modules = {item.path for item in items if item.get_closest_marker("processes")}
    items.sort(key=lambda item: item.path not in modules)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    markers.running_test = item
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def need(present, reason):
    """Skip the test if an optional part is not `present`. In CI, where all are installed, fail it."""
    if present:
        return
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(name="need", scope="session")
def need_fixture():
    """The function `need`, which tests cannot import from here."""
    return need


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Run each test in an empty folder, with an empty cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DTRAIN_CACHE", str(tmp_path / "node-cache"))
    monkeypatch.setenv("DTRAIN_TABLES", str(tmp_path / "table-cache"))
    for name in list(os.environ):
        if name.startswith("DTRAIN_SECRET_"):  # an earlier test's `submit` left it for its job
            del os.environ[name]


@pytest.fixture(scope="session")
def shared():
    """The folder of real sample data, which is kept outside the repository."""
    folder = Path(os.environ.get("DTRAIN_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
    need((folder / "photos").is_dir(), "needs the sample photos: set DTRAIN_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A folder with train/ (48 JPEGs) and val/ (15), in three classes and many sizes. Tests must not change it."""
    root = tmp_path_factory.mktemp("photos")
    write_folder(root / "train", per_class=16)
    write_folder(root / "val", per_class=5, seed=1)
    return root


@pytest.fixture
def logged(caplog):
    """A function that returns all that dtrain has logged during the test."""
    log.addHandler(caplog.handler)  # dtrain's logger does not propagate
    yield lambda: "\n".join(caplog.messages)
    log.removeHandler(caplog.handler)
