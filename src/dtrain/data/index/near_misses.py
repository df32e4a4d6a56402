"""The cures for a path that is a dataset, but not in a form that `--data` takes."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from dtrain.errors import UserError, did_you_mean

_MOST_NEIGHBOURS_COMPARED = 1000  # when looking for the file that a mistyped name meant
_UNFINISHED = (".crdownload", ".part", ".download", ".incomplete")  # as browsers and `hf download` name them
# What a file starts with, what it then is, and the ending that dtrain knows it by.
_SIGNATURES = [(b"PAR1\x15", "Parquet", ".parquet"), (b"PK\x03\x04", "zip", ".zip")]
_OTHER_ZIPS = (".xlsx", ".ods", ".npz", ".pt", ".pth", ".pt2", ".ckpt")
_HUB_NAME = re.compile(r"(hf[:/]/?)?(datasets/)?(?P<name>\w[\w.-]*/\w[\w-]*)")


def refuse_unfinished_download(path: Path) -> None:
    if path.suffix.lower() in _UNFINISHED:
        raise UserError(f"{path} is named as an unfinished download. Let it finish, or download it again.")


def refuse_misnamed_file(path: Path) -> None:
    """Say what a file really is that has failed as a manifest, and would otherwise be blamed for its encoding."""
    with suppress(OSError), path.open("rb") as file:  # the manifest's reader reports such an error
        start = file.read(8)
        for signature, kind, ending in _SIGNATURES:
            if start.startswith(signature) and path.suffix.lower() not in _OTHER_ZIPS:
                raise UserError(f"{path} is a {kind} file. Rename it to end in {ending}.") from None


def cure_for_folder(folder: Path) -> str | None:
    """What to do about a folder without images, if it shows what it is."""
    if (folder / "state.json").is_file() and any(folder.glob("*.arrow")):
        return (
            "It was written by `save_to_disk`. Pass `datasets.load_from_disk(...)` to `dtrain.train` as `data=`, or "
            "write each split with `to_parquet`."
        )
    snapshots = sorted(folder.glob("snapshots/*/"))
    if snapshots and (folder / "blobs").is_dir():
        return f"It is in the hub's cache. Give one of its snapshots, such as {snapshots[0]}."
    archives = sorted(folder.glob("[!.]*.zip"))
    if archives:
        return f"To read an archive in it, give that file, such as {archives[0]}."
    return None


def suggestion(text: str, named_sets: Collection[str]) -> str:
    """A sentence with a dataset or a neighbouring file that `text` may have meant, or ""."""
    path = Path(text).expanduser()
    neighbours = []
    if os.path.isdir(path.parent):
        neighbours = [str(path.with_name(name)) for name in os.listdir(path.parent)[:_MOST_NEIGHBOURS_COMPARED]]
    return did_you_mean(text, named_sets) or did_you_mean(str(path), neighbours) or _hub_suggestion(text)


def _hub_suggestion(text: str) -> str:
    """A sentence with the address of the hub's dataset, if `text` may be its OWNER/NAME and is no path; or ""."""
    named = _HUB_NAME.fullmatch(text)
    if not named or Path(text.partition("/")[0]).exists():
        return ""
    return f" For a dataset of the Hugging Face hub, write hf://datasets/{named['name']}."
