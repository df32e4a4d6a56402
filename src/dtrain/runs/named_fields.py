"""Reading other data by the columns that the user named for a run, where it has them too.

A second manifest from the same source has the same columns, and a guess could take another of them for the label.
"""

from dataclasses import replace

from dtrain.config import Config
from dtrain.config.labels import NO_COLUMN
from dtrain.data.index.formats import open_source
from dtrain.data.index.tar_members import Damage
from dtrain.data.splits import open_splits, pick
from dtrain.distributed.failures import chain_of
from dtrain.distributed.world import World
from dtrain.errors import NoSuchField, UserError
from dtrain.runs.inference_setup import TrainedWeights
from dtrain.runtime.logs import quiet
from dtrain.tasks import with_label_form

# Each of these is taken or left as a whole.
_OF_IMAGES = ("image_field",)
_OF_LABELS = ("label_field", "label_separator", "blank_labels", "minus_one")
_OF_GROUPS = ("group_field",)


def with_fields_of_run(trained: TrainedWeights, world: World, labelled: bool = True) -> TrainedWeights:
    """Every rank must call this. A flag of this command beats the run's."""
    if trained.header is None:
        return trained
    config = trained.config
    of_run = {name: value for name, value in trained.header["config"].items() if value and value != NO_COLUMN}
    for names in (_OF_IMAGES, _OF_LABELS, _OF_GROUPS) if labelled else (_OF_IMAGES,):
        named = {name: of_run[name] for name in names if name in of_run and name not in trained.flags}
        wanted = replace(config, **named)
        if names[0] in trained.flags or vars(wanted) == vars(config):
            continue
        if not world.any(_lacks_a_field(wanted, trained, labelled=names is not _OF_IMAGES)):
            config = wanted
    return trained._replace(config=config)


def _lacks_a_field(config: Config, trained: TrainedWeights, labelled: bool) -> bool:
    """Any other error, such as a mistake in one row, is the user's to mend. Each rank tries alone."""
    config = with_label_form(config)
    try:
        with quiet():
            if labelled:
                splits = open_splits(config, World(), trained.data)
            else:
                data = config.data if trained.data is None else trained.data
                splits = open_source(data, "--data", config, World(), labelled=False)
            source = pick(splits, "val", "test")
            if len(source):
                source.read(0)  # a shard shows its fields only now
    except UserError as error:
        return any(isinstance(cause, NoSuchField | Damage) for cause in chain_of(error))
    return False
