"""WebDataset shards: ordinary tar files, on a disk or remote, read by random access.

From what the user typed to a sample's bytes:

- recognition.py tells whether `--data` names shards, and discovery.py lists them for each split, with the help of
  index.py (index files), locations.py (paths, URLs and commands) and patterns.py (lists and braces).
- measuring.py finds out their sizes and versions, with what versions.py has kept from earlier starts.
- source.py is the `Source`. It reads from files.py, which opens a shard and knows where its samples are (tar.py).
- A remote or compressed shard is first copied into the node's cache (store.py) by download.py, through transfer/.
  fetcher.py does so ahead of need.
"""

from dtrain.config import DataConfig
from dtrain.config.redaction import MASK, redact
from dtrain.data.index.shards.discovery import discover
from dtrain.data.index.shards.patterns import absolute, parts_of
from dtrain.data.index.shards.recognition import names_shards
from dtrain.data.index.shards.source import Shards
from dtrain.data.index.spelling import SPLITS
from dtrain.data.sources.base import WHOLE, Source
from dtrain.data.store.locations import is_remote
from dtrain.data.store.measuring import asking_once
from dtrain.data.store.transfer import is_hub_folder
from dtrain.distributed.world import World
from dtrain.errors import UserError, abbreviate

__all__ = ["absolute", "asking_once", "is_hub_folder", "is_remote", "names_shards", "open_shards", "parts_of"]


def open_shards(text: str, config: DataConfig, world: World, labelled: bool) -> dict[str, Source]:
    """Open shards as a source for each split. Every rank must call this.

    Args:
        text: A folder, an index file, a pattern or a list of patterns; each a path, a URL or a `pipe:` command.
        config: The run's data settings.
        world: The ranks. Rank 0 lists the shards for all.
        labelled: False if the samples need no labels.
    """
    if MASK in text and redact(text) == text:
        raise UserError(f"{text} was stored without its credentials. Give --data again.")
    indexes = discover(text, config.fetch_timeout) if world.rank == 0 else []
    indexes = world.broadcast(indexes)

    shown = redact(text)[:300]
    sources: dict[str, Source] = {}
    for index in indexes:
        for split in (*SPLITS, WHOLE):
            if split in index.splits:
                name = shown if split == WHOLE else f"{shown} ({split})"
                sources[split] = Shards(name, index, split, config=config, world=world, labelled=labelled)
        if not sources:
            raise UserError(
                f"{text} has no train, val or test split, only {abbreviate(index.splits)}. "
                "Name the shards by a pattern."
            )
    return sources
