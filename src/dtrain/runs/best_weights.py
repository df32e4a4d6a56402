"""Whether validation picks a run's weights. The test set never does."""

import numpy as np

from dtrain.config import Config
from dtrain.errors import UserError
from dtrain.runs.dataset import Dataset
from dtrain.runs.split_record import parts_in
from dtrain.runs.stored_runs import StoredRun


def picks_best(dataset: Dataset, config: Config, stored: StoredRun | None) -> bool:
    """False if the run ends with its last weights. Its `val` curves, if it has any, are then the test set's."""
    picks = stored.header["picks_best"] if stored else _has_validation_set_of_its_own(dataset)
    if config.patience and not picks:
        raise UserError(
            "--patience needs a validation set, and the test set may not choose the weights. Give --val-data or "
            "--val-fraction."
        )
    return picks


def _has_validation_set_of_its_own(dataset: Dataset) -> bool:
    if "val" not in dataset.parts or dataset.parts["val"].origin == "test":
        return False
    if "test" not in dataset.parts or dataset.record is None:
        return True
    val, test = (parts_in(dataset.record)[name] for name in ("val", "test"))
    if val.digests is None or test.digests is None:
        return (val.fingerprint, val.version) != (test.fingerprint, test.version)
    return not np.array_equal(np.sort(val.digests), np.sort(test.digests))
