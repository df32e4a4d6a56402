"""WebDataset shards: ordinary tar files, on a disk or remote, read by random access."""

from dtrain.config import DataConfig
from dtrain.config.redaction import MASK, redact
from dtrain.data.sources.base import WHOLE, Source
from dtrain.data.sources.shards.discovery import discover, names_shards
from dtrain.data.sources.shards.locations import is_remote, parts_of
from dtrain.data.sources.shards.source import Shards
from dtrain.distributed.world import World
from dtrain.errors import UserError, abbreviate

__all__ = ["is_remote", "names_shards", "open_shards", "parts_of"]


def open_shards(text: str, config: DataConfig, world: World, labelled: bool) -> dict[str, Source]:
    if MASK in text and redact(text) == text:
        raise UserError(f"{text} was stored without its credentials. Give --data again.")
    sources: dict[str, Source] = {}
    for index in world.broadcast(discover(text, config.fetch_timeout) if world.rank == 0 else []):
        for split in filter(index.splits.__contains__, ("train", "val", "test", WHOLE)):
            name = redact(text)[:300] + ("" if split == WHOLE else f" ({split})")
            sources[split] = Shards(name, index, split, config, world, labelled)
        if not sources:
            raise UserError(
                f"{text} has no train, val or test split, only {abbreviate(index.splits)}. Name the shards by a pattern."
            )
    return sources
