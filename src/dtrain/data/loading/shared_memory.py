"""Cache files in RAM: finding those that another process of the node has made, and giving way when memory is short.

They are anonymous, so they need no /dev/shm, and go with the last process that has them open.
"""

import fcntl
import os
import threading
import weakref
from contextlib import suppress

from dtrain.data.loading.cache_file import CacheFile
from dtrain.runtime import resources
from dtrain.runtime.files import CacheError, cache_folder, locked, using_cache
from dtrain.runtime.logs import log

HAS_FILES_IN_RAM = hasattr(os, "memfd_create")
_SPARED_SHARE = 0.25  # a default cache grows only while this share of the memory is free
_LEAST_SHARE = 0.1  # with less than this free, it is emptied
_POLL_SECONDS = 0.25


def memory_to_spare() -> float:
    """The bytes that all which is kept unasked, by any run on this node, may still take."""
    return max(0, resources.free_memory() - _SPARED_SHARE * resources.total_memory())


def private_files(rows: list[int], name: str = "private") -> list[CacheFile]:
    """New files, one for each number of `rows`. Only this process and its workers have them."""
    files = []
    for count in rows:
        descriptor = os.memfd_create(f"dtrain-{name}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            files.append(CacheFile(f"/proc/self/fd/{descriptor}", count))
        finally:
            os.close(descriptor)
    return files


def shared_files(rows: list[int], name: str, series: str, cache_dir: str | None) -> list[CacheFile]:
    """The files called `name`, which are made unless a living process has made them.

    They have no paths but their maker's /proc/PID/fd/N, which it lists in a file of the byte cache, one for a `series`.
    """
    with suppress(CacheError):  # without that folder, each rank has a cache of its own
        folder = cache_folder(cache_dir, "bytes")
        with using_cache(folder), locked(folder / f"ram-{series}") as listing:
            with suppress(OSError, ValueError):  # nobody has made them, or their maker has gone
                paths = listing.read().decode().split()
                if all(f"dtrain-{name}" in os.readlink(path) for path in paths):
                    return [CacheFile(path, count) for path, count in zip(paths, rows, strict=True)]
            files = private_files(rows, name)
            listing.truncate(0)
            paths = [f"/proc/{os.getpid()}/fd/{file.descriptor}" for file in files]
            os.pwrite(listing.fileno(), " ".join(paths).encode(), 0)
            return files
    return private_files(rows)


def give_way_when_needed(files: list[CacheFile]) -> None:
    """For as long as `files` live, stop them growing when memory gets scarce, and empty them before it runs out.

    What was free when a run began says little: other runs fill their caches at the same time, and a model grows.
    """
    are_gone = threading.Event()
    weakref.finalize(files[0], are_gone.set)
    references = [weakref.ref(file) for file in files]

    def watch() -> None:
        while not are_gone.wait(_POLL_SECONDS):
            share = resources.free_memory() / resources.total_memory()
            if share < _SPARED_SHARE:
                _seal([file for reference in references if (file := reference())], empty=share < _LEAST_SHARE)
            if share < _LEAST_SHARE:
                log.warning("Memory is short, so the cache of decoded pixels has been given up. Loading is now slower.")
                return

    threading.Thread(target=watch, name="dtrain-memory", daemon=True).start()


def _seal(files: list[CacheFile], empty: bool) -> None:
    """The system refuses any process's attempt to make a sealed file longer."""
    for file in files:
        fcntl.fcntl(file.descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)
        if empty:
            os.ftruncate(file.descriptor, 0)
