"""Files that several processes share: writing them whole, locking them, and the node's cache folder."""

import errno
import fcntl
import functools
import multiprocessing
import os
import socket
import tempfile
import time
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dtrain.errors import UserError
from dtrain.runtime.logs import log
from dtrain.runtime.progress import note_progress_elsewhere, showing_progress_in, waiting_for

# What reading a missing, cut or damaged `.npy` or `.npz` file can raise.
DAMAGED_ARRAYS = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error)

_QUIET_WAIT_SECONDS = 2.0  # a shorter wait for a lock is not worth a word
_LONGEST_PAUSE_SECONDS = 0.02


class CacheError(UserError):
    """The node's cache cannot be used: its disk is full, say, or its files are another user's."""


@contextmanager
def atomic(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file for writing that replaces `path` only once it is complete.

    The bytes go to a temporary file beside `path`, which is renamed when the block ends. A reader therefore finds
    the old file or the new one, never a part, even if the writer is killed. If the block raises, `path` is untouched.

    Args:
        path: The file to write. Its folder must exist.
        durable: Wait until the bytes are on the disk, so that they also survive a crash of the machine.
    """
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with temporary.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
        if durable:
            _sync_folder(path.parent)  # the new name is part of the folder, not of the file
    finally:
        temporary.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # some network file systems refuse it
        os.fsync(descriptor)
    os.close(descriptor)


@contextmanager
def output(path: Path) -> Iterator[BinaryIO]:
    """`atomic`, for a file that the user asked for: its folder is made, and a failure is a `UserError`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as file:
            yield file
    except OSError as error:
        cure = "Choose another --out."
        if is_disk_full(error):
            cure = "Make room on that disk and run the same command again, or choose another --out."
        raise UserError(f"Cannot write {path}: {error.strerror}. {cure}") from None


def remove_unfinished(folder: Path) -> None:
    """Delete the temporary files that a killed `atomic` left in `folder`. The caller must be its only writer."""
    for path in folder.glob(f".*.{'[0-9a-f]' * 8}.tmp"):  # not a user's own hidden .tmp files
        path.unlink(missing_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for the lock file `path`, and hold it for the block. One process on a node holds it at a time.

    The kernel frees the lock when its holder dies, so a killed run leaves no stale one. The holder writes its name
    in the file, and shows its progress there. So a long wait says whom it is for, and is no hang while they get on.
    """
    with path.open("a+b", buffering=0) as file:
        if not _lock_within(file, _QUIET_WAIT_SECONDS):
            _wait_for_holder(file, path)
        try:
            with suppress(OSError):  # the disk may be full
                file.truncate(0)
                file.write(_own_name().encode())
            with showing_progress_in(path):
                yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if a worker was forked meanwhile


def _own_name() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _lock_within(file: BinaryIO, seconds: float) -> bool:
    """Try to lock `file` for that long. Meanwhile the progress of its holder counts as this process's."""
    deadline = time.monotonic() + seconds
    pause = 0.0005
    touched_at = None
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        touched_before, touched_at = touched_at, os.fstat(file.fileno()).st_mtime_ns
        if touched_before not in (None, touched_at):
            note_progress_elsewhere()
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _wait_for_holder(file: BinaryIO, path: Path) -> None:
    while True:
        holder = os.pread(file.fileno(), 300, 0).decode(errors="replace") or "another process"
        # Loader threads and workers wait for each other's downloads all the time.
        if holder != _own_name() and not multiprocessing.current_process().daemon:
            _say_once(f"Waiting for {holder}, which is working in {path.parent}.")
        with waiting_for(f"{holder}, which holds the lock {path}"):
            if _lock_within(file, _QUIET_WAIT_SECONDS):
                return


@functools.cache
def _say_once(message: str) -> None:
    log.info(message)


def cache_folder(cache_dir: str | None, name: str) -> Path:
    """The folder `name` in this node's cache, created if need be.

    The cache is `cache_dir` (the value of `--cache-dir`), or else `$DTRAIN_CACHE`, or else a folder of this user's
    own in the system's temporary folder.
    """
    chosen = cache_dir or os.environ.get("DTRAIN_CACHE")
    root = Path(chosen).expanduser() if chosen else Path(tempfile.gettempdir(), f"dtrain-{os.getuid()}")
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Anyone can make a folder of the default's name first, and could then change what a run reads.
        if not chosen and root.stat().st_uid != os.getuid():
            raise PermissionError(0, "another user owns it")
        (root / name).mkdir(exist_ok=True)
    except OSError as error:
        raise CacheError(f"Cannot use {root} as the cache: {error.strerror}. Set --cache-dir.") from error
    return root / name


@contextmanager
def using_cache(folder: Path) -> Iterator[None]:
    """Turn an `OSError` in the block, which works in the cache's `folder`, into a `CacheError` with the cure."""
    try:
        yield
    except OSError as error:
        cure = "Set --cache-dir to a folder of your own."
        if is_disk_full(error):
            cure = "Make room on that disk, or set --cache-dir to a folder on another."
        raise CacheError(f"Cannot use the cache in {folder}: {error.strerror}. {cure}") from error


def is_disk_full(error: BaseException) -> bool:
    """Whether `error` says that a disk, or the user's quota on it, has no room left."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
