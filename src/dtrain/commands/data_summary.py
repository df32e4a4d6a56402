"""The lines that open a run and say what it has read, so that a wrong reading shows before any training."""

from dtrain.config import DataConfig
from dtrain.data.splits import Splits
from dtrain.runs.dataset import Dataset
from dtrain.runs.validation_split import describe_draw


def describe_data(dataset: Dataset, config: DataConfig) -> list[str]:
    """The splits and where each comes from, the fields that are read, and the training labels. For example::

    Data: 40 train, 10 val; 2 classes
      train: photos
      val: held out by --val-fraction 0.2
      classes: cat (24), dog (16)
    """
    splits, task = dataset.splits, dataset.task
    counts = ", ".join(f"{len(source):,} {split}" for split, source in splits.items())
    details = [f"{split}: {_origin(split, splits, config)}" for split in splits]

    train = splits["train"]
    fields = train.describe_fields()
    if fields:
        details.append(f"fields: {fields}")
    if train.groups:
        groups = [f"{len(source.groups.names):,} {split}" for split, source in splits.items() if source.groups]
        details.append(f"groups by {train.groups.field!r}: {', '.join(groups)}")
    labels = task.summarize_labels(train.labels if train.labels_at_hand else None)
    if labels:
        details.append(labels)
    return [f"Data: {counts}; {task.describe()}", *(f"  {detail}" for detail in details)]


def _origin(split: str, splits: Splits, config: DataConfig) -> str:
    source = splits[split]
    if split == "val" and source is splits.get("test"):
        return "the test set"
    if split == "val" and config.draws_validation_set and not config.val_data and source.name == splits["train"].name:
        return f"held out by {describe_draw(config)}"
    return source.name
