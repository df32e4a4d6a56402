"""Files that several processes share: writing them whole, locking them, and the node's cache folder."""

import errno
import fcntl
import json
import os
import tempfile
import time
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from dtrain.errors import UserError
from dtrain.runtime.logs import progress_bar, waiting_for
from dtrain.runtime.resources import limit_reached

# What reading a missing, cut or damaged `.npy` or `.npz` file can raise.
DAMAGED_ARRAYS = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error)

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
        raise UserError(limit_reached(error) or f"Cannot write {path}: {error.strerror}. {cure}") from None


def json_in(path: Path, first_line_only: bool = False) -> dict[str, Any]:
    """The JSON object in a file, or {} if the file is absent, damaged or holds something else."""
    try:
        with path.open("rb") as file:
            return {**json.loads(file.readline() if first_line_only else file.read())}
    except (OSError, ValueError, TypeError):
        return {}


def remove_unfinished(folder: Path) -> None:
    """Delete the temporary files that a killed `atomic` left in `folder`. The caller must be its only writer."""
    for path in folder.glob(f".*.{'[0-9a-f]' * 8}.tmp"):  # not a user's own hidden .tmp files
        path.unlink(missing_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[BinaryIO]:
    """Wait for the lock on the file `path`, which is made if need be, and hold it for the block.

    The kernel frees the lock when its holder dies, so a killed run leaves no stale one. The holder gets the open file,
    which it may write, rename or delete. While it writes or touches the file, waiting for it counts as progress.
    """
    while True:
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            if not try_lock(file):
                _wait_for_lock(file, path)
            try:
                if is_at(file, path):  # or else the last holder has taken it away, and another file is the lock
                    yield file
                    return
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if a worker was forked meanwhile


def try_lock(file: BinaryIO) -> bool:
    """Lock `file` until it is closed, unless another has. Returns whether it did."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_at(file: BinaryIO, path: Path) -> bool:
    """Whether `path` still names the open `file`."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _wait_for_lock(file: BinaryIO, path: Path) -> None:
    pause = 0.0005
    touched_at = os.fstat(file.fileno()).st_mtime_ns
    with (
        waiting_for(f"the process that holds the lock {path}"),
        progress_bar(f"Waiting for another process, which is working in {path.parent}") as advance,
    ):
        while not try_lock(file):
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            touched_before, touched_at = touched_at, os.fstat(file.fileno()).st_mtime_ns
            if touched_at != touched_before:
                advance(1)


def cache_folder(cache_dir: str | None, name: str) -> Path:
    """The folder `dtrain-UID/name` on this node, which only this user can enter. It is made if need be.

    It lies in `cache_dir` (the value of `--cache-dir`), or else in `$DTRAIN_CACHE`, or else in the system's temporary
    folder. Several users may share any of those.
    """
    root = Path(cache_dir or os.environ.get("DTRAIN_CACHE") or tempfile.gettempdir()).expanduser()
    own = root / f"dtrain-{os.getuid()}"
    with using_cache(own):
        own.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = own.lstat()
        # Anyone can make a folder of that name first, and could then change what a run reads.
        if status.st_uid != os.getuid():
            raise PermissionError(0, "another user owns it")
        if status.st_mode & 0o077:
            own.chmod(0o700)
        (own / name).mkdir(mode=0o700, exist_ok=True)
    return own / name


@contextmanager
def using_cache(folder: Path) -> Iterator[None]:
    """Turn an `OSError` in the block, which works in the cache's `folder`, into a `CacheError` with the cure."""
    try:
        yield
    except OSError as error:
        cure = "Set --cache-dir to a folder of your own."
        if is_disk_full(error):
            cure = "Make room on that disk, or set --cache-dir to a folder on another."
        message = limit_reached(error) or f"Cannot use the cache in {folder}: {error.strerror}. {cure}"
        raise CacheError(message) from error


def is_disk_full(error: BaseException) -> bool:
    """Whether `error` says that a disk, or the user's quota on it, has no room left."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
