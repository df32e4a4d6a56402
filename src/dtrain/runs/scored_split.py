"""Choosing the samples that `dtrain eval` and `dtrain predict --split` work on.

A run's validation and test sets are the very samples that it held out. If the data has changed so that those cannot
be found again, the command refuses. Any other data is scored as it is, with a warning if it is known to have been
trained on.
"""

from dataclasses import dataclass, replace
from typing import Any

from dtrain.config import Config
from dtrain.data.sampling import selection
from dtrain.data.sources.base import WHOLE, Source
from dtrain.data.splits import choose_split
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runs import trained_on
from dtrain.runs.checkpoint import State
from dtrain.runs.dataset import Dataset, open_dataset
from dtrain.runs.header import format_of
from dtrain.runs.inference_setup import WAY_OF_READING, TrainedWeights
from dtrain.runtime.logs import log, quiet

_DESCRIPTIONS = {"val": "validation set", "test": "test set"}


@dataclass(frozen=True)
class ScoredSplit:
    config: Config  # the one that opened it
    dataset: Dataset
    name: str
    was_trained_on: bool = False

    @property
    def source(self) -> Source:
        return self.dataset.splits[self.name]


def find_own_split(trained: TrainedWeights, wanted: str | None, world: World) -> ScoredSplit | None:
    """Every rank must call this. It returns the run's own split, or None if the flags name other data.

    `wanted` is `--split`. Without `--data`, a held-out split that has changed is refused.
    """
    header, flags = trained.header, trained.flags
    if header is None or f"{wanted or 'val'}_data" in flags:
        return None
    config = replace(trained.config, data_format=format_of(header))
    if "data" in flags:
        stored = {name: header["config"][name] for name in WAY_OF_READING if name in header["config"]}
        config = replace(config, **{name: value for name, value in stored.items() if name not in flags})
        if not world.broadcast(world.rank == 0 and _holds_own_split(config, header, wanted)):
            return None

    dataset = _open_as_trained(config, header, world)
    name = choose_split(dataset.splits, wanted, config.data)
    if name not in trained_on.HELD_OUT:
        if dataset.task.class_names != header["classes"]:
            return None  # the training set has changed, and must be numbered by the head
        return _as_training_data(config, dataset, name, wanted)
    if not _is_unchanged(dataset, name, header):
        raise _changed(name, dataset, config)
    return ScoredSplit(config, dataset, name)


def open_other_split(trained: TrainedWeights, wanted: str | None, world: World) -> ScoredSplit:
    """Every rank must call this. It opens data that is not known to be the run's own, numbered by the head."""
    config, weights = trained.config, trained.weights
    dataset = open_dataset(
        replace(config, num_classes=weights.outputs or config.num_classes), world, head_classes=weights.classes
    )
    name = choose_split(dataset.splits, wanted, config.data)
    split = ScoredSplit(config, dataset, name)
    if trained.header is None or wanted == "train":
        return split
    seen = world.broadcast(world.rank == 0 and _check_other_split(split, trained.header, trained.flags))
    return _as_training_data(config, dataset, name, wanted) if seen else split


def _open_as_trained(config: Config, header: State, world: World) -> Dataset:
    """With the run's own class list. For bare numbers the head has only made-up names, which must not count."""
    classes = header["classes"]
    are_made_up = classes == [str(number) for number in range(len(classes))]
    class_list = header.get("class_list", [] if are_made_up else classes)  # dtrain 0.1.0 did not store it
    return open_dataset(config, world, head_classes=class_list or None)


def _holds_own_split(config: Config, header: State, wanted: str | None) -> bool:
    """It uses no collective."""
    try:
        with quiet():
            dataset = _open_as_trained(config, header, World())
        name = choose_split(dataset.splits, wanted, config.data)
    except UserError:  # the run's way of reading does not fit this data
        return False
    return (name in trained_on.HELD_OUT or wanted == "train") and _is_unchanged(dataset, name, header)


def _is_unchanged(dataset: Dataset, name: str, header: State) -> bool:
    """Whether the split is the one in the run's identity. `--max-samples` may take more or less of it than the run."""
    settings, identity = header["config"], header["identity"]
    source = selection.subset(
        dataset.whole_splits[name], settings.get("max_samples"), settings["seed"], settings["balance_subset"]
    )
    key = "train" if name == WHOLE else name
    content = source.version()
    return source.fingerprint == identity.get(key) and content == identity.get(f"{key} content", content)


def _check_other_split(split: ScoredSplit, header: State, flags: dict[str, Any]) -> bool:
    """Refuse a changed copy of the run's own split. Returns whether the split is known to have been trained on."""
    config, dataset, name = split.config, split.dataset, split.name
    records = trained_on.records_in(header)
    was_drawn = header["config"]["val_fraction"] or header["config"].get("fold") is not None
    if f"{name}_data" not in flags and trained_on.is_same_data(dataset, config, records[0]):
        if name in trained_on.HELD_OUT and not trained_on.is_recorded(dataset, name, records[0]["held_out"]):
            raise _changed(name, dataset, config)
        if name == WHOLE and was_drawn and "val" in header["identity"]:
            raise UserError(
                f"{config.data} holds images that the run was trained on, but has changed, so its validation set "
                "cannot be told from them. Undo the change; or give --data with other images; or score all of them "
                "regardless, with --split train."
            )
    if name == WHOLE and was_drawn and not records[0]["landmarks"]:
        log.warning(
            f"This run has no record of its training images. If {config.data} is its data, moved and changed, "
            "most of it was trained on, and this is no held-out score."
        )
    is_training_set = any(trained_on.is_recorded(dataset, name, [record["train"]]) for record in records)
    return is_training_set or trained_on.has_landmarks(split.source, records)


def _changed(name: str, dataset: Dataset, config: Config) -> UserError:
    if name == "val" and trained_on.is_drawn(dataset, config):
        return UserError(
            f"{trained_on.drawing_flag(config)} would now hold out other samples than it did for the run, and most of "
            f"those were trained on. The data's files or labels, {trained_on.drawing_flags(config, 'or')} differ from "
            "the run's. Undo that; or give --val-data, with images that the run never saw."
        )
    return UserError(
        f"The {_DESCRIPTIONS[name]} is not the one that the run held out: its files or labels have changed. Undo "
        f"that; or, if you know that none of it was trained on, score it as it is now by naming it with --{name}-data."
    )


def _as_training_data(config: Config, dataset: Dataset, name: str, wanted: str | None) -> ScoredSplit:
    if wanted != "train":
        log.warning(f"The model was trained on images of {dataset.splits[name].name}, so this is no held-out score.")
    return ScoredSplit(config, dataset, name, was_trained_on=wanted != "train")
