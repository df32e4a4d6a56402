"""Reading other data by the columns that the user named for a run, where it has them too.

A second manifest from the same source has the same columns, and a guess could take another of them for the label.
Every rank must call these functions.
"""

from dataclasses import replace
from typing import Any

from dtrain.config import DataConfig
from dtrain.config.labels import NO_COLUMN
from dtrain.data.index.formats import open_source
from dtrain.data.splits import open_splits, pick
from dtrain.distributed.failures import chain_of
from dtrain.distributed.world import World
from dtrain.errors import NoSuchField, UserError
from dtrain.runs.inference_setup import TrainedWeights
from dtrain.runtime.logs import quiet
from dtrain.tasks import with_label_form

Settings = dict[str, Any]


def with_images_of_run(trained: TrainedWeights, world: World) -> TrainedWeights:
    """For data that is opened without its labels."""
    return _with_first_present(trained, [_named(trained, "image_field")], world, labelled=False)


def with_labels_of_run(trained: TrainedWeights, world: World) -> TrainedWeights:
    """For data that is opened with them. It may have the run's column of images, that of labels, or both."""
    images = _named(trained, "image_field")
    labels = _named(trained, "label_field", "label_separator", "blank_labels", "minus_one")
    return _with_first_present(trained, [images | labels, labels, images], world)


def with_groups_of_run(trained: TrainedWeights, world: World) -> TrainedWeights:
    return _with_first_present(trained, [_named(trained, "group_field")], world)


def _named(trained: TrainedWeights, field: str, *ways_to_read_it: str) -> Settings:
    """The run's values of these settings, unless a flag replaces them. A column's number means nothing elsewhere."""
    of_run = trained.header["config"] if trained.header else {}
    value = of_run.get(field) or []
    titles = [value] if isinstance(value, str) else value
    if not titles or field in trained.flags or any(title.isdecimal() or title == NO_COLUMN for title in titles):
        return {}
    return {name: of_run[name] for name in (field, *ways_to_read_it) if name in of_run and name not in trained.flags}


def _with_first_present(
    trained: TrainedWeights, choices: list[Settings], world: World, labelled: bool = True
) -> TrainedWeights:
    if "data" not in trained.flags:  # the run's own data has the run's settings already
        return trained
    for settings in filter(None, choices):
        config = replace(trained.config, **settings)
        if not world.any(_lacks_a_field(with_label_form(config), trained.data, labelled)):
            return trained._replace(config=config)
    return trained


def _lacks_a_field(config: DataConfig, data: Any, labelled: bool) -> bool:
    """Any other error, such as a mistake in one row, is the user's to mend. Each rank tries alone."""
    try:
        with quiet():
            if labelled:
                splits = open_splits(config, World(), data)
            else:
                splits = open_source(config.data if data is None else data, "--data", config, World(), labelled=False)
            source = pick(splits, "val", "test")
            if len(source):
                source.read(0)  # a shard shows its fields only now
    except UserError as error:
        return any(isinstance(cause, NoSuchField) for cause in chain_of(error))
    return False
