"""Reading parts of one file, wherever it is."""

from dtrain.data.store.locations import is_remote
from dtrain.data.store.transfer import buckets, disk, web
from dtrain.data.store.transfer.retries import Denied, Mismatch, Missing, retrying
from dtrain.runtime.progress import note_progress


class Ranges:
    """Reads parts of the file at `location`, which is a path or a URL. Several threads may use it at once."""

    def __init__(self, location: str, timeout: float) -> None:
        self._location = location
        self._redirected = location
        self._timeout = timeout

    def read(self, start: int, count: int) -> bytes:
        """The `count` bytes from `start`. A transfer that fails is tried again."""
        data = retrying(self._location, lambda: self._read_once(start, count))
        note_progress()
        return data

    def _read_once(self, start: int, count: int) -> bytes:
        if self._location.startswith(web.SCHEMES):
            data = self._read_from_web(start, count)
        elif is_remote(self._location):
            data = buckets.read_range(self._location, start, count, self._timeout)
        else:
            data = disk.read_range(self._location, start, count)
        if len(data) != count:
            raise Mismatch("it is cut short")
        return data

    def _read_from_web(self, start: int, count: int) -> bytes:
        try:
            data, self._redirected = web.read_range(self._redirected, start, count, self._timeout)
        except (Denied, Missing):
            if self._redirected == self._location:
                raise
            data, self._redirected = web.read_range(self._location, start, count, self._timeout)  # it has expired
        return data
