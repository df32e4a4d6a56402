"""A download that goes on from where its connection was cut."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from dtrain.data.store.transfer.file_status import Reply
from dtrain.data.store.transfer.retries import Missing, retrying

OpenRest = Callable[[int], AbstractContextManager[Reply]]


class Continuing:
    """The stream of `reply`, which asks for the rest of the file whenever reading fails.

    Each cut gets all of `retrying`'s attempts, so a download that makes headway never uses them up. If the rest is
    not to be had, or is of another version, `read` raises the error that cut it, and the caller starts from the top.

    Args:
        location: The file.
        reply: Its first reply.
        open_rest: Given an offset, it opens the file from there on, or raises `Missing`.
        connection: Closes the connection of `reply`, and then each that takes its place.
    """

    def __init__(self, location: str, reply: Reply, open_rest: OpenRest, connection: ExitStack) -> None:
        self._location = location
        self._stream: Any = reply.stream
        self._version = reply.version
        self._open_rest = open_rest
        self._connection = connection
        self._position = 0

    def read(self, size: int) -> bytes:
        try:
            data = self._stream.read(size)
        except Exception:
            if self._position == 0:
                raise
            data = retrying(self._location, functools.partial(self._read_from_new_connection, size))
            if data is None:
                raise
        self._position += len(data)
        return data

    def _read_from_new_connection(self, size: int) -> bytes | None:
        self._connection.close()
        try:
            reply = self._connection.enter_context(self._open_rest(self._position))
        except Missing:  # it may be only the range that is refused
            return None
        if reply.version != self._version:
            return None
        self._stream = reply.stream
        return self._stream.read(size)
