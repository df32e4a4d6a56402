"""Parquet files, as the Hugging Face hub keeps image datasets. Each is a shard.

- discovery.py lists the files of each split.
- listing.py reads their footers (footer.py) and their small columns (cells.py), but no image.
- images.py unpacks a file's images into the byte cache.
- splits.py gives the columns to the rules for labels, and the files to `store/sharded_source.py`.
"""

from dtrain.data.index.formats import Request
from dtrain.data.index.parquet.discovery import discover, names_parquet
from dtrain.data.index.shards import patterns
from dtrain.data.index.table import Table
from dtrain.data.sources.base import Source
from dtrain.data.store import transfer
from dtrain.errors import require


def index(request: Request) -> dict[str, Table | Source]:
    """Every rank must call this. The text may be a file, a pattern, a list of those, a folder, or a hub repository.

    It returns the samples of each split; or {} if there are no Parquet files, or tar shards beside them.
    """
    if not names_parquet(request.text) and not transfer.is_hub_folder(request.text):
        return {}
    shown = patterns.shown(request.text)
    world = request.world
    files = world.broadcast(discover(request.text, request.config.fetch_timeout) if world.rank == 0 else {})
    if not files:
        return {}
    require("pyarrow.parquet", "Reading Parquet")
    from dtrain.data.index.parquet.splits import open_splits

    return open_splits(files, shown, request)
