"""Parquet files, as the Hugging Face hub keeps image datasets. Each is a shard, read by the code in shards/.

- discovery.py lists the files of each split.
- listing.py reads their footers (footer.py) and their small columns (partial_file.py). Those become a manifest's cells
  (cells.py), from which a manifest's rules take the labels (rows.py).
- images.py finds the images in a file, or unpacks them into the node's cache.
- source.py is the `Source`.
- metadata_table.py reads the `metadata.parquet` of an image folder, which is no shard.
"""

from dtrain.config import DataConfig
from dtrain.config.redaction import MASK, redact
from dtrain.data.index.parquet.discovery import discover, names_parquet
from dtrain.data.sources.base import WHOLE, Source
from dtrain.distributed.world import World
from dtrain.errors import UserError, require
from dtrain.runtime.logs import log

__all__ = ["names_parquet", "open_parquet"]


def open_parquet(text: str, config: DataConfig, world: World, labelled: bool, split: str | None) -> dict[str, Source]:
    """Open Parquet files as a source for each split. Every rank must call this.

    Args:
        text: A file, a pattern, a list of those, a folder, or a repository on the hub.
        config: The run's data settings.
        world: The ranks. Rank 0 lists the files and reads their labels for all.
        labelled: False if the samples need no labels.
        split: The split that is wanted of unlabelled data, if any.

    Returns:
        The sources. There are none if `text` is a repository on the hub that has tar shards, or no Parquet files.
    """
    if MASK in text and redact(text) == text:
        raise UserError(f"{text} was stored without its credentials. Give --data again.")
    files_by_split = world.broadcast(discover(text, config.fetch_timeout) if world.rank == 0 else {})
    if not files_by_split:
        return {}
    require("pyarrow.parquet", "Reading Parquet")
    from dtrain.data.index.parquet.source import open_files

    if split in files_by_split:
        files_by_split = {split: files_by_split[split]}
    shown = redact(text)[:300]
    sources: dict[str, Source] = {}
    by_split = labelled or split is not None
    training_label = None
    for files_split, files in files_by_split.items():
        name = shown if files_split == WHOLE else f"{shown} ({files_split})"
        opened, label_column = open_files(
            files, name, config, world, labelled=labelled, by_split=by_split, training_label=training_label
        )
        if files_split == "train":  # which comes first
            training_label = label_column
        if not opened and len(files_by_split) > 1:
            log.warning(f"Left out {name}, which has no labels. `dtrain predict --split {files_split}` takes it.")
        for rows_split, source in opened.items():
            taken = files_split if rows_split == WHOLE else rows_split
            if sources.setdefault(taken, source) is not source:
                raise UserError(
                    f"{shown}: the files' names and a column both give a {taken} set. Give --split-field ignore, or "
                    "name one split's files with a pattern."
                )
    if not sources:
        raise UserError(f"{shown} has no labels. If a column holds them, name it with --label-field.")
    return sources
