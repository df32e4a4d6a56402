"""Finding the files that a manifest names, though it was written on another system."""

import os
import posixpath
from pathlib import Path

from dtrain.data.index.any_path import AnyPath
from dtrain.data.index.spelling import nfc
from dtrain.data.index.table import EXTENSIONS, is_image_name

_MAX_PATH_LENGTH = 4096


class Finder:
    """Looks up paths under `root`.

    It lists each folder once, which on a network file system is much faster than a look-up for each file.
    """

    def __init__(self, root: str | AnyPath) -> None:
        self.root = os.path.expanduser(root) if isinstance(root, str | Path) else root
        self._names_by_folder: dict[str, set[str]] = {}
        self._loose_names_by_folder: dict[str, dict[str, str | None]] = {}

    def find(self, written: str) -> str | None:
        """The path on the disk that `written` means, or None.

        The two may differ in separators, Unicode form and case, and `written` may lack the extension:
        `Cats\\001` finds `cats/001.jpg`. A path with a leading `/` that is not on the disk starts from the root too.
        """
        path = self._find(written)
        if path is None and written.startswith(("/", "\\")):
            return self._find(written.lstrip("/\\"))
        return path

    def finds_image(self, written: str) -> bool:
        """Whether `written` means an image file on the disk, and not a folder or nothing."""
        return is_image_name(self.find(written) or "")

    def _find(self, written: str) -> str | None:
        path = posixpath.normpath(written.replace("\\", "/"))
        if len(path) > _MAX_PATH_LENGTH or "\0" in path:
            return None
        written_folder, name = posixpath.split(path)
        if name in self._names_in(written_folder):
            return written if path == written else path  # which spares a second copy of each

        folder = self._find_folder(written_folder)
        if folder is None:
            return None
        candidates = [name]
        if not is_image_name(name):
            candidates += [f"{name}.{extension}" for extension in EXTENSIONS]
        for candidate in candidates:
            entry = self._find_entry(folder, candidate)
            if entry:
                return posixpath.join(folder, entry)
        return None

    def _find_folder(self, written: str) -> str | None:
        """The folder's path as the disk spells it, found a level at a time."""
        folder = "/" if written.startswith("/") else ""
        for part in written.split("/"):
            if not part:
                continue
            entry = part if part == ".." else self._find_entry(folder, part)
            if entry is None:
                return None
            folder = posixpath.join(folder, entry)
        return folder

    def _find_entry(self, folder: str, name: str) -> str | None:
        """`name` if `folder` has it, or else the one entry that differs from it only by case or Unicode form."""
        if name in self._names_in(folder):
            return name
        return self._loose_names_in(folder).get(_loose(name))

    def _names_in(self, folder: str) -> set[str]:
        if folder not in self._names_by_folder:
            try:
                self._names_by_folder[folder] = self._list(folder)
            except (OSError, ValueError):
                self._names_by_folder[folder] = set()
        return self._names_by_folder[folder]

    def _list(self, folder: str) -> set[str]:
        if isinstance(self.root, str):
            return set(os.listdir(os.path.join(self.root, folder)))
        return {entry.name for entry in (self.root / folder).entries()}

    def _loose_names_in(self, folder: str) -> dict[str, str | None]:
        """The entries of `folder` by their loose spelling. Where two share one, it matches neither."""
        if folder not in self._loose_names_by_folder:
            entries: dict[str, str | None] = {}
            for entry in self._names_in(folder):
                spelling = _loose(entry)
                entries[spelling] = None if spelling in entries else entry
            self._loose_names_by_folder[folder] = entries
        return self._loose_names_by_folder[folder]


def _loose(name: str) -> str:
    return nfc(name).casefold()
