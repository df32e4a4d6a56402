"""Finding the files that a manifest names, though it was written on another system."""

import os
import posixpath

from dtrain.data.sources.image_files import EXTENSIONS, is_image_name
from dtrain.data.sources.spelling import nfc


class Finder:
    """Lists each folder once, which on a network file system beats a look-up for each file."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._exact: dict[str, set[str]] = {}
        self._loose: dict[str, dict[str, str | None]] = {}

    def find(self, written: str) -> str | None:
        """The path on disk, which may differ in separators, Unicode form or case, or have an extension more."""
        path = posixpath.normpath(written.replace("\\", "/"))
        if len(path) > 4096 or "\0" in path:
            return None
        folder, name = posixpath.split(path)
        if name in self._names(folder):
            return path
        found = "/" if path.startswith("/") else ""
        for part in filter(None, folder.split("/")):
            if (entry := part if part == ".." else self._entry(found, part)) is None:
                return None
            found = posixpath.join(found, entry)
        tries = [name] if is_image_name(name) else [name, *(f"{name}.{ending}" for ending in EXTENSIONS)]
        entry = next(filter(None, (self._entry(found, candidate) for candidate in tries)), None)
        return entry and posixpath.join(found, entry)

    def _names(self, folder: str) -> set[str]:
        if folder not in self._exact:
            try:
                self._exact[folder] = set(os.listdir(os.path.join(self._root, folder)))
            except (OSError, ValueError):
                self._exact[folder] = set()
        return self._exact[folder]

    def _entry(self, folder: str, name: str) -> str | None:
        if name in self._names(folder):
            return name
        if folder not in self._loose:
            loose = self._loose[folder] = {}
            for entry in self._names(folder):
                key = nfc(entry).casefold()
                loose[key] = None if key in loose else entry  # ambiguous: match neither
        return self._loose[folder].get(nfc(name).casefold())
