"""WebDataset shards: ordinary tar files, on a disk or remote, read by random access.

- recognition.py tells whether `--data` names shards, and discovery.py lists them for each split, with the help of
  index_file.py and patterns.py.
- tar.py makes the table of one shard, and packed.py reads the columns that come with a pack.
- splits.py puts those together for `store/sharded_source.py`, which fetches and reads shards of any format.
"""

from typing import TYPE_CHECKING

from dtrain.data.sources.base import Source

if TYPE_CHECKING:
    from dtrain.data.index.formats import Request


def index(request: "Request") -> dict[str, Source]:
    """Every rank must call this. It returns a source for each split, or {} if the text names no shards."""
    # Imported here, since archives and Parquet use single modules of this package, and a manifest is asked about too.
    from dtrain.data.index.shards.recognition import names_shards

    if not names_shards(request.text):
        return {}
    from dtrain.data.index.shards.splits import open_splits

    return open_splits(request)
