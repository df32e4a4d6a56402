"""Recognising what dtrain itself has written, so that a run's pictures under the data folder never become samples.

Each kind of output is known by names that occur together in one folder. Only dtrain's own entries are picked out, since
`--out` may be a folder that also holds the user's files.
"""

import re
from collections.abc import Collection

_RUN_ENTRIES = {"config.toml", "summary.json", "metrics.jsonl", "log.txt", ".lock", "checkpoints", "tensorboard"}
_RUN_ENTRIES |= {"dtrain-events.jsonl"}
_REPLAY_FILES = {"batch.pt", "batch.png", "samples.csv"}
_EVAL_TABLES = {"predictions.csv", "per_class.csv", "confusion.csv", "mistakes.csv", "samples.npz"}
_EVAL_PICTURES = {"confusion.png", "per_class.png", "mistakes.png", "roc.png", "precision_recall.png"}
_EVAL_EVENTS_SUFFIX = ".dtrain-eval"
# A shard, or a split's table: `train-000012.tar`, `train.index.npy`.
_PACKED_FILE = re.compile(r"(train|val|test|shard)-\d{6}\.tar|(train|val|test|all)\.(index|facts)\.npy")
_CACHE = re.compile(r"dtrain-\d+")  # the byte cache of the user with that id


def own_names(names: Collection[str]) -> set[str]:
    """Those of a folder's `names` that dtrain wrote. `names` includes the hidden ones."""
    own: set[str] = set()
    if "summary.json" in names and "config.toml" in names and "metrics.jsonl" in names:
        own |= _RUN_ENTRIES
    if "batch.pt" in names and "batch.png" in names:
        own |= _REPLAY_FILES
    if "predictions.csv" in names:
        events = {name for name in names if name.endswith(_EVAL_EVENTS_SUFFIX)}
        if events or "confusion.csv" in names:
            own |= _EVAL_TABLES | _EVAL_PICTURES | events
    if "index.json" in names or ".packing" in names:
        packed = {name for name in names if _PACKED_FILE.fullmatch(name)}
        if packed:
            own |= packed | {"index.json", ".packing"}
    own |= {name for name in names if name.startswith("dtrain-") and _CACHE.fullmatch(name)}
    return own.intersection(names)
