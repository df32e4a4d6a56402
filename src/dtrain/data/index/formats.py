"""The table of data formats: working out what `--data` names, and opening it.

To add a format, write its `Source` in a module of its own, and add a row to `FORMATS`.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dtrain.config import DataConfig
from dtrain.data.index import beton, folder, manifest, near_misses, parquet, shards
from dtrain.data.index.archive import opening as archives
from dtrain.data.index.archive.path import AnyPath
from dtrain.data.index.folder.layout import split_folders
from dtrain.data.index.table import Table
from dtrain.data.sources import generated, named, user
from dtrain.data.sources.base import WHOLE, Source
from dtrain.data.store.table_source import TableSource
from dtrain.distributed.per_node import once_on_each_node
from dtrain.distributed.world import World
from dtrain.errors import UserError, did_you_mean

_MOST_NEIGHBOURS_COMPARED = 1000  # when looking for the file that a mistyped name meant


@dataclass(frozen=True)
class Request:
    """What a format is asked to open.

    Attributes:
        text: What the user gave, such as "~/photos" or "cifar10".
        flag: The flag that it was given with, for messages.
        config: The run's data settings.
        world: The ranks, all of which are opening this data.
        labelled: False if labels are not needed, as in `dtrain predict`. The data may then have none.
        split: The split that is wanted of unlabelled data. If None, such data is opened whole.
    """

    text: str
    flag: str
    config: DataConfig
    world: World
    labelled: bool
    split: str | None = None

    @property
    def path(self) -> Path:
        """`text` as a path, with `~` expanded."""
        return Path(self.text).expanduser()


@dataclass(frozen=True)
class Format:
    """One way to store a dataset.

    Attributes:
        name: What the format is called.
        recognises: Whether the user's text names data in this format.
        open: Returns a source for each split, or `{WHOLE: source}` for data without splits.
        absolute: Rewrites the user's text so that it opens from any working directory. A format that is named by
            paths or URLs needs none.
    """

    name: str
    recognises: Callable[[str], bool]
    open: Callable[[Request], dict[str, Source]]
    absolute: Callable[[str], str] | None = None


def _is_folder(text: str) -> bool:
    return os.path.isdir(Path(text).expanduser())


def _is_file(text: str) -> bool:
    return os.path.isfile(Path(text).expanduser())


def _open_folder(request: Request, root: AnyPath) -> dict[str, Source]:
    if request.labelled or request.split is None:
        return folder.open_folder(root, request.config, request.labelled, request.flag)
    by_split = _open_split_folders(request, split_folders(root))
    return by_split or folder.open_folder(root, request.config, labelled=False)


def _open_split_folders(request: Request, folders: dict[str, AnyPath]) -> dict[str, Source]:
    if request.labelled:
        return folder.open_split_folders(folders, request.config, request.flag)
    if request.split in folders:  # the other splits may take long to list
        folders = {request.split: folders[request.split]}
    return {split: folder.open_folder(path, request.config, labelled=False)[WHOLE] for split, path in folders.items()}


def _open_archive(request: Request) -> dict[str, Source]:
    """There are no sources if it turns out to be a shard."""

    def open_here() -> dict[str, Source]:
        place = archives.open_archive(request.path, request.config)
        if place is None:
            return {}
        return _read_manifest(request, place) if place.is_file() else _open_folder(request, place)

    return once_on_each_node(open_here, request.world, request.config.cache_dir)


def _open_split_archives(request: Request) -> dict[str, Source]:
    """There are no sources if they turn out to be shards."""
    return once_on_each_node(
        lambda: _open_split_folders(request, archives.open_split_archives(request.path, request.config)),
        request.world,
        request.config.cache_dir,
    )


def _open_shards(request: Request) -> dict[str, Source]:
    return shards.open_shards(request.text, request.config, request.world, request.labelled)


def _open_parquet(request: Request) -> dict[str, Source]:
    return parquet.open_parquet(request.text, request.config, request.world, request.labelled, request.split)


def _open_manifest(request: Request) -> dict[str, Source]:
    def read() -> dict[str, Source]:
        near_misses.refuse_unfinished_download(request.path)
        try:
            return _read_manifest(request, request.path)
        except UserError:
            near_misses.refuse_misnamed_file(request.path)
            raise

    return once_on_each_node(read, request.world, request.config.cache_dir)


def _read_manifest(request: Request, path: AnyPath) -> dict[str, Source]:
    by_split = request.labelled or request.split is not None
    return manifest.open_manifest(path, request.config, labelled=request.labelled, by_split=by_split)


# The first row that recognises the text opens it. The last two take any folder and any file, so new rows go above them.
FORMATS = [
    Format(
        name="Python function",
        recognises=user.names_function,
        open=lambda request: user.open_function(request.text, request.flag, request.config, request.labelled),
        absolute=user.absolute,
    ),
    Format(
        name="generated images",
        recognises=lambda text: named.is_name_among(text, generated.GENERATED),
        open=lambda request: generated.open_generated(request.text),
        absolute=named.absolute,
    ),
    Format(
        name="named dataset",
        recognises=lambda text: named.is_name_among(text, named.NAMED),
        open=lambda request: named.open_named(request.text),
        absolute=named.absolute,
    ),
    Format(
        name="Parquet files",
        recognises=lambda text: parquet.names_parquet(text) and not archives.names_archive(text),
        open=_open_parquet,
    ),
    Format(
        name="repository on the Hugging Face hub",
        recognises=shards.is_hub_folder,
        open=lambda request: _open_parquet(request) or _open_shards(request),
    ),
    Format(
        name="zip or tar of folders",
        recognises=archives.names_archive,
        open=lambda request: _open_archive(request) or _open_shards(request),
    ),
    Format(
        name="folder with an archive for each split",
        recognises=archives.names_split_archives,
        open=lambda request: _open_split_archives(request) or _open_shards(request),
    ),
    Format(
        name="WebDataset shards",
        recognises=shards.names_shards,
        open=_open_shards,
    ),
    Format(
        name="FFCV file",
        recognises=beton.names_beton,
        open=lambda request: {WHOLE: beton.Beton(request.path)},
    ),
    Format(
        name="image folder",
        recognises=_is_folder,
        open=lambda request: _open_folder(request, request.path),
    ),
    Format(
        name="manifest",
        recognises=_is_file,
        open=_open_manifest,
    ),
]


def open_source(
    given: Any, flag: str, config: DataConfig, world: World, labelled: bool = True, split: str | None = None
) -> dict[str, Source]:
    """Open some data as a source for each of its splits. Every rank must call this.

    Args:
        given: A flag's text, or the user's own dataset or datasets.
        flag: The flag that `given` came with, such as "--val-data", for messages.
        config: The run's data settings.
        world: The ranks, which share the work of opening shards and manifests.
        labelled: False if labels are not needed. A folder or a manifest is then one source, unless `split` is given.
        split: The split that the caller wants of unlabelled data. The result holds it if the data has it, and may
            then lack the others. Otherwise the result holds whatever the data has.

    Returns:
        The sources by split: some of "train", "val" and "test", or the one key `WHOLE`.
    """
    if not isinstance(given, str):
        return user.open_datasets(given, "the dataset", config, labelled)
    for data_format in FORMATS:
        if data_format.recognises(given):
            request = Request(text=given, flag=flag, config=config, world=world, labelled=labelled, split=split)
            opened = data_format.open(request).items()
            return {name: TableSource(one, config.cache_dir) if isinstance(one, Table) else one for name, one in opened}
    raise UserError(f"{flag} {given}: there is no such folder, file or dataset.{_suggestion(given)}")


def absolute(given: str) -> str:
    """The same data as `given`, named so that it opens from any working directory."""
    for data_format in FORMATS:
        if data_format.absolute and data_format.recognises(given):
            return data_format.absolute(given)
    # Patterns, lists of shards and places in an archive are paths too, though no file has their name.
    kinds_of_path = (shards.names_shards, parquet.names_parquet, archives.names_archive)
    if os.path.exists(os.path.expanduser(given)) or any(names(given) for names in kinds_of_path):
        return shards.absolute(given)
    return given


def _suggestion(text: str) -> str:
    """A sentence with a dataset or a neighbouring file that `text` may have meant, or ""."""
    path = Path(text).expanduser()
    neighbours = []
    if os.path.isdir(path.parent):
        neighbours = [str(path.with_name(name)) for name in os.listdir(path.parent)]
    dataset_names = [*generated.GENERATED, *named.NAMED]
    return (
        did_you_mean(text, dataset_names)
        or did_you_mean(str(path), neighbours[:_MOST_NEIGHBOURS_COMPARED])
        or near_misses.hub_suggestion(text)
    )
