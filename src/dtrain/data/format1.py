"""How dtrain 0.1.0 read data, where that differs from today.

A run that it stored (format 1) keeps its samples, its split and its labels. When such a run is continued, evaluated or
replayed, its config has `data_format = 1`. It then goes through the same readers as any other run, with two changes:

- A reader that now reads something differently asks `rules(config)`. `Rules` lists every such difference.
- A check that stops a new run only warns, through `refuse_unless_stored`.
"""

import inspect
import re
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from dtrain.config import DataConfig
from dtrain.errors import UserError
from dtrain.runtime.logs import log
from dtrain.runtime.seeding import digest


@dataclass(frozen=True)
class Rules:
    """Each rule of reading that has come since dtrain 0.1.0. All hold for a new run, and none for a format-1 run."""

    # Folders
    heic_photos_are_images: bool = True
    own_output_is_left_out: bool = True
    listed_classes_are_no_splits: bool = True  # a folder `train` is a class if --classes lists it
    lone_split_stays_a_split: bool = True  # also beside a folder that holds no images
    metadata_files_give_labels: bool = True  # the hub's metadata.csv; before, it was a stray file

    # Manifests
    leading_rows_are_kept: bool = True
    leading_slash_may_be_the_root: bool = True
    exact_title_wins: bool = True  # over another column whose title differs only in case or spacing
    label_columns_are_compared: bool = True  # before, the first with a likely title was taken
    true_or_false_columns_give_splits: bool = True

    # Datasets from Python
    hub_datasets_are_read_as_files: bool = True  # before, the `datasets` library decoded each image

    # Labels
    class_lists_are_parsed: bool = True  # before, each line was a name, even in JSON or after a number
    numbers_are_matched_by_name: bool = True  # before, a label that is a number was a place in the class list
    task_chooses_strata: bool = True  # see `strata`

    # Pixels and weights
    exif_and_channel_axis_are_read: bool = True  # of arrays, and of the images of a dataset from Python
    weights_files_bring_preprocessing: bool = True


_TODAY = Rules()
_FORMAT_1 = Rules(**{rule.name: False for rule in fields(Rules)})


def applies(config: DataConfig) -> bool:
    """Whether the run is one of dtrain 0.1.0. A reader asks `rules` instead, so that each difference has a name."""
    return config.data_format == 1


def rules(config: DataConfig) -> Rules:
    """The rules by which this run reads its data."""
    return _FORMAT_1 if applies(config) else _TODAY


def warn(problem: str) -> None:
    """Say that the run's reading of its data is known to be wrong. `problem` is one or more sentences."""
    log.warning(f"{problem} This run was started by dtrain 0.1.0, and keeps that reading; --fresh starts anew.")


def refuse_unless_stored(config: DataConfig, problem: str, cure: str) -> None:
    """Stop a new run at something that cannot be meant. A format-1 run has been trained that way, and goes on."""
    if not applies(config):
        raise UserError(f"{problem} {cure}")
    warn(problem)


def object_digest(part: Any) -> str:
    """An object's part in a format-1 identity: its printed form, and its text unless it is a library's."""
    text = ""
    with suppress(OSError, TypeError):
        definition = part if inspect.isroutine(part) or inspect.isclass(part) else type(part)
        if "-packages" not in inspect.getfile(definition):
            text = inspect.getsource(definition)
    is_printed = callable(part) or hasattr(part, "param_groups")  # a dataset is not
    return digest(text, re.sub(r" at 0x\w+", "", repr(part)) if is_printed else "")


def strata(labels: np.ndarray, right_strata: np.ndarray) -> np.ndarray:
    """The groups by which `--val-fraction` divided a set: the labels if they were held as integers, or else none."""
    groups = labels if labels.dtype.kind == "i" else np.zeros(len(labels), np.int64)
    extra_groups = len(np.unique(groups)) - len(np.unique(right_strata))
    if extra_groups > 0:
        warn("--val-fraction treats each whole-number target as a class, so it holds out no target that occurs once.")
    elif extra_groups < 0:
        warn("--val-fraction does not hold out the same part of each class, because the labels are floats.")
    return groups
