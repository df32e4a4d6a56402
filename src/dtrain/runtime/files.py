"""Writing files that appear whole, and locking between processes."""

import fcntl
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dtrain.errors import UserError


@contextmanager
def atomic(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that replaces `path` only once it is complete."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with temporary.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
        if durable:
            _sync_folder(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # some network file systems refuse it
        os.fsync(descriptor)
    os.close(descriptor)


def remove_unfinished(folder: Path) -> None:
    """Delete what a killed `atomic` left in `folder`. The caller must be its only writer."""
    for path in folder.glob(".*.tmp"):
        path.unlink(missing_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the node-wide lock `path`. The kernel frees it when its holder dies."""
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if a worker was forked meanwhile


def cache_folder(cache_dir: str | None, name: str) -> Path:
    """The folder `name` in this node's cache, created if need be."""
    chosen = cache_dir or os.environ.get("DTRAIN_CACHE")
    root = Path(chosen).expanduser() if chosen else Path(tempfile.gettempdir(), f"dtrain-{os.getuid()}")
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not chosen and root.stat().st_uid != os.getuid():
            raise PermissionError(0, "another user owns it")
        (root / name).mkdir(exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot use {root} as the cache: {error.strerror}. Set --cache-dir.") from error
    return root / name


@contextmanager
def output(path: Path) -> Iterator[BinaryIO]:
    """`atomic`, for a file that the user asked for: its folder is made, and a failure is explained."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as file:
            yield file
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from None
