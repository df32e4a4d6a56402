"""The settings of `dtrain pack`, which writes a dataset as tar files (*shards*) in the WebDataset format."""

from dataclasses import dataclass

from dtrain.config import values
from dtrain.config.values import setting


@dataclass(frozen=True, kw_only=True)
class PackConfig:
    """Packing"""  # the heading of these flags in --help

    shard_samples: int | None = setting(
        None, "the samples in each shard (enough for about --shard-size)", low=1, high=1_000_000
    )
    shard_size: int = setting(
        128_000_000,
        "the rough size of each shard, in bytes or as 128MB",
        low=1,
        parse=values.byte_count,
        metavar="SIZE",
    )
    max_side: int | None = setting(None, "shrink larger images to this longer side, and store them as JPEG", low=1)
    quality: int | None = setting(
        None, "re-encode every image as JPEG of this quality (90 when shrinking)", low=1, high=100
    )
    seekable: bool = setting(False, "add restart markers to JPEGs, without loss, so that a crop decodes alone")
    workers: int | None = setting(None, "the number of processes (one for each core)", low=1)
