"""The list of data formats: working out what `--data` names, and opening it.

A format is a module with a function `index(request)`, which returns a `Table` for each split. To add one, write that
module and give it a row in `FORMATS`. `examples/tfrecord_format.py` is a whole one.
"""

import importlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dtrain.config import DataConfig
from dtrain.data.index.spelling import split_name
from dtrain.data.index.table import Table, is_image_name
from dtrain.data.sources.base import Source
from dtrain.data.store.reader import TableSource
from dtrain.distributed.world import World
from dtrain.errors import UserError, did_you_mean
from dtrain.runtime import user_code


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

    @property
    def by_split(self) -> bool:
        """Whether a column may divide the samples into splits."""
        return self.labelled or self.split is not None


class Format(NamedTuple):
    """One way to store a dataset.

    Attributes:
        module: It is imported only if a pattern matches. Its `index(request)` returns a table or a source for each
            split, or `{WHOLE: ...}` for data without splits, or {} if the data is not in this format after all.
        in_text: A regular expression to seek in what the user gave.
        in_folder: If the user gave a folder, one to seek in the names near its top.
    """

    module: str
    in_text: str
    in_folder: str | None = None


NAMED_SETS = ("shapes", "fake", "cifar10", "cifar100", "mnist", "fashion-mnist")
_NAMED = rf"^({'|'.join(NAMED_SETS)})(:|$)"
_REMOTE = r"^([a-z0-9]+://|pipe:)"
TAR = r"\.(tar|tgz|tar\.(gz|xz|bz2))"
_PACKED = rf"(\.parquet|\.zip|{TAR})($|[,}}?/:])"  # also in a list, in braces, before a query, or with a place in it
_FEW_IMAGES = 3  # that a folder of shards may hold as illustrations
_MOST_NEIGHBOURS = 1000  # that a mistyped path is compared with
_DEEPEST = 3  # CONFIG/SPLIT/FILE

# They are asked in this order. The last two take any folder and any file.
FORMATS = [
    Format("dtrain.data.sources.named", _NAMED),
    Format("dtrain.data.index.archive", rf"(\.zip|{TAR})($|/)", in_folder=rf"(\.zip|{TAR})$"),
    Format("dtrain.data.index.parquet", r"\.parquet($|[,}?:])|^hf://", in_folder=r"\.parquet$"),
    Format("dtrain.data.index.shards", rf"{_REMOTE}|{TAR}|\.(json|txt)$", rf"{TAR}$|^index\.json$|^\.packing$"),
    Format("dtrain.data.index.beton", r"\.beton$"),
    Format("dtrain.data.index.folder", ""),
    Format("dtrain.data.index.manifest", ""),
]


def open_source(
    given: Any, flag: str, config: DataConfig, world: World, labelled: bool = True, split: str | None = None
) -> dict[str, Source]:
    """Open some data as a source for each of its splits. Every rank must call this.

    Args:
        given: A flag's text, or the user's own dataset or datasets.
        flag: The flag that `given` came with, such as "--val-data", for messages.
        config: The run's data settings.
        world: The ranks, which share the work of opening it.
        labelled: False if labels are not needed. A folder or a manifest is then one source, unless `split` is given.
        split: The split that the caller wants of unlabelled data. The result holds it if the data has it, and may
            then lack the others. Otherwise the result holds whatever the data has.

    Returns:
        The sources by split: some of "train", "val" and "test", or the one key `WHOLE`.
    """
    if not isinstance(given, str) or user_code.split_reference(given):
        from dtrain.data.sources import user

        if isinstance(given, str):
            return user.open_function(given, flag, config, labelled)
        return user.open_datasets(given, "the dataset", config, labelled)

    request = Request(text=given, flag=flag, config=config, world=world, labelled=labelled, split=split)
    names = "\n".join(_names_near_top(request.path))
    for module, in_text, in_folder in FORMATS:
        if _is_in(in_text, given) or (in_folder and _is_in(in_folder, names)):
            opened = importlib.import_module(module).index(request)
            if opened:
                return {name: _as_source(samples, config) for name, samples in opened.items()}
    raise UserError(f"{flag} {given}: there is no such folder, file or dataset.{_suggestion(request)}")


def _suggestion(request: Request) -> str:
    """A sentence with a dataset or a neighbouring file that a mistyped text may have meant, or ""."""
    folder = request.path.parent
    names = os.listdir(folder)[:_MOST_NEIGHBOURS] if os.path.isdir(folder) and os.access(folder, os.R_OK) else []
    neighbours = [str(folder / name) for name in names]
    return did_you_mean(request.text, NAMED_SETS) or did_you_mean(str(request.path), neighbours)


def absolute(given: str) -> str:
    """The same data as `given`, named so that it opens from any working directory."""
    reference = user_code.split_reference(given)
    if reference:
        return str(reference)
    if re.search(_NAMED, given):
        from dtrain.data.sources import named

        if named.is_name_among(given, NAMED_SETS):
            return named.absolute(given)
    if os.path.exists(os.path.expanduser(given)):
        return os.path.abspath(os.path.expanduser(given))
    if _is_in(_PACKED, given):  # patterns, lists and places in an archive are paths too, though no file has their name
        from dtrain.data.index.shards import patterns

        return patterns.absolute(given)
    return given


def is_manifest(given: str) -> bool:
    """Whether `given` is a file that only lists images, and so could be copied without them."""
    if not os.path.isfile(given) or _is_in(rf"{_PACKED}|\.beton$", given):
        return False
    from dtrain.data.index.shards import names_shards

    return not names_shards(given)


def _is_in(pattern: str, lines: str) -> bool:
    return re.search(pattern, lines, re.IGNORECASE | re.MULTILINE) is not None


def _as_source(samples: Table | Source, config: DataConfig) -> Source:
    return TableSource(samples, config.cache_dir) if isinstance(samples, Table) else samples


def _names_near_top(root: Path) -> Iterator[str]:
    """The names under `root` that are no image's, until the walk meets a folder of images."""
    for folder, subfolders, names in os.walk(root, followlinks=True):
        others = [name for name in names if not is_image_name(name)]
        yield from (*others, *subfolders)
        depth = len(Path(folder).relative_to(root).parts)
        if depth and len(names) - len(others) > _FEW_IMAGES:
            return
        shown = [name for name in subfolders if not name.startswith(".") and depth + 1 < _DEEPEST]
        subfolders[:] = sorted(shown, key=lambda name: (split_name(name) is None, name))
