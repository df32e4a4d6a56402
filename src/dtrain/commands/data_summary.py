"""The lines that open a run and say what it has read, so that a wrong reading shows before any training."""

from dtrain.config import DataConfig
from dtrain.errors import abbreviate
from dtrain.runs.dataset import Dataset
from dtrain.runs.split_record import NOT_LOOKED_FOR
from dtrain.runs.validation_split import describe_draw, lacking_classes


def describe_data(dataset: Dataset, config: DataConfig) -> list[str]:
    """The splits and where each comes from, the fields that are read, and the training labels. For example::

    Data: 40 train, 10 val; 2 classes
      train: photos
      val: held out by --val-fraction 0.2
      classes: cat (24), dog (16)
    """
    splits, task = dataset.splits, dataset.task
    counts = ", ".join(f"{len(source):,} {split}" for split, source in splits.items())
    details = [f"{split}: {_origin(split, dataset, config)}" for split in splits]
    if dataset.record:
        details += dataset.record.get("notes", [])
        if any(part["digests"] is None for part in dataset.record.get("parts", {}).values()):
            details.append(f"{NOT_LOOKED_FOR}: this data is not read in advance")

    train = splits["train"]
    fields = train.describe_fields()
    if fields:
        details.append(f"fields: {fields}")
    if train.groups:
        groups = [f"{len(source.groups.names):,} {split}" for split, source in splits.items() if source.groups]
        groups += [f"none given in {split}" for split, source in splits.items() if not source.groups]
        details.append(f"groups by {train.groups.field!r}: {', '.join(groups)}")
    labels = task.summarize_labels(train.labels if train.labels_at_hand else None)
    if labels:
        details.append(labels)
    if dataset.is_drawn and train.labels_at_hand:
        lacking = lacking_classes({split: splits[split].labels for split in ("train", "val")}, task)
        details += [f"{split} has no sample of {abbreviate(names)}" for split, names in lacking.items()]
    return [f"Data: {counts}; {task.describe()}", *(f"  {detail}" for detail in details)]


def _origin(split: str, dataset: Dataset, config: DataConfig) -> str:
    if split == "val" and dataset.is_drawn:
        return f"held out by {describe_draw(config)}"
    if split == "val" and dataset.parts["val"].origin == "test":
        return "the test set"
    return dataset.splits[split].name
