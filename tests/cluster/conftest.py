"""One real two-node SLURM for all tests. They are in one xdist group, so one worker starts it."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

LOCAL_SLURM = Path(__file__).parents[1] / "support" / "local-slurm"


@pytest.fixture(scope="session")
def cluster(need):
    """Its nodes are 127.0.0.1 and 127.0.0.2. Each claims 128 CPUs and 2 GPUs, which are stand-ins."""
    need(os.geteuid() == 0 and shutil.which("sbatch"), "needs root and Debian's slurm-wlm, munge and iproute2")
    folder = tempfile.mkdtemp(prefix="slurm")
    subprocess.run([LOCAL_SLURM, "up", folder], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        patch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        yield
        subprocess.run([LOCAL_SLURM, "down", folder], check=True)
    shutil.rmtree(folder)
