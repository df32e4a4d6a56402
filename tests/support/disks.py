"""A small disk that a test can fill, and what the byte cache has put on one."""

import os
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path


def cached_files(cache_dir="node-cache"):
    """The entries of the byte cache in `cache_dir`, sorted, with any that are unfinished."""
    files = Path(cache_dir).glob("dtrain-*/bytes/*")
    return sorted(path for path in files if not path.name.startswith((".", "ram-")))


@contextmanager
def small_disk(folder, need, size="1m"):
    """Mount a tmpfs of `size` on `folder`, which is made. `need` is the fixture: mounting takes root."""
    Path(folder).mkdir(parents=True)
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], capture_output=True)
    need(mounted.returncode == 0, "needs root, to mount a small disk")
    try:
        yield Path(folder)
    finally:
        subprocess.run(["umount", "-l", folder], check=True)


def fill(disk):
    """Use up all the room on a small disk, with one file, which is returned."""
    filler = Path(disk, "filler")
    assert os.path.ismount(disk)
    with suppress(OSError), filler.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    return filler
