"""Writing files that appear whole, reading text as people save it, and locking between processes."""

import codecs
import fcntl
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dtrain.errors import UserError, amount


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


def read_text(path: Path, limit: int, what: str) -> str:
    """The text of a file of at most `limit` bytes, with `\\n` line ends."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            data = b"" if size > limit else file.read(size or limit)
    except OSError as error:
        raise UserError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from error
    if size > limit:
        raise UserError(f"{path} is {amount(size)}, over the limit of {amount(limit)} for a {what}.")
    return decode_text(data, str(path))


def decode_text(data: bytes, name: str) -> str:
    """UTF-8 or UTF-16 with or without a BOM. A legacy code page cannot be told, so it is refused."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif 0 in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    else:
        encoding = "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}, line {line}: this is not UTF-8 or UTF-16. Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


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
