"""Zip and tar files of image folders, read in place. A member's name never becomes a path on the disk.

An archive is shown to the code in folder/ as a tree of folders, so it gives the data set that it would give unpacked.

- opening.py finds the archive that `--data` names, and the folder in it where the data starts.
- listing.py lists its members, through zip_format.py or tar_format.py, and file.py reads one.
- path.py is the tree: `ArchivePath` stands in for `pathlib.Path`.
"""

from dtrain.data.index import folder, manifest
from dtrain.data.index.archive import opening
from dtrain.data.index.formats import Request
from dtrain.data.index.table import Table
from dtrain.distributed.world import once_on_each_node


def index(request: Request) -> dict[str, Table]:
    """The tables of an archive, of a place in one, or of a folder with one for each split. Shards give none."""
    return once_on_each_node(lambda: _index_here(request), request.world)


def _index_here(request: Request) -> dict[str, Table]:
    path, config = request.path, request.config
    if opening.holds_split_archives(path):
        return folder.index_splits(opening.open_split_archives(path, config), request)
    place = opening.open_archive(path, config)
    if place is None:
        return {}
    if place.is_file():
        by_split = request.labelled or request.split is not None
        return manifest.open_manifest(place, config, labelled=request.labelled, by_split=by_split)
    return folder.index_folder(place, request)
