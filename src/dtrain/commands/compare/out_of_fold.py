"""The files of `dtrain compare --out-of-fold`: each sample's prediction by models that never trained on it."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dtrain.commands.compare.pooling import Pool
from dtrain.commands.compare.rows import Row
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.files import output
from dtrain.runtime.logs import log
from dtrain.runtime.selected_rows import in_pieces
from dtrain.runtime.tables import to_csv
from dtrain.tasks.base import significant_digits

_CLASSES_LISTED = 5


def check_folds(rows: Sequence[Row]) -> None:
    """Refuse runs without folds, and a cross-validation that lacks some."""
    for row in rows:
        folds_by_seeds = defaultdict(set)
        for run in row.runs:
            if run.fold is None:
                raise UserError(
                    f"--out-of-fold: {run.folder} has no folds. Name only runs that do, as those of "
                    "`dtrain sweep fold=0,1,2 --folds 3`."
                )
            folds_by_seeds[run.seeds].add(run.fold)
        expected = set(range(row.runs[0].settings.get("folds", 0))).union(*folds_by_seeds.values())
        for (seed, _), folds in folds_by_seeds.items():
            if folds != expected:
                raise UserError(
                    f"--out-of-fold: seed {seed} of {row.name} lacks fold(s) {abbreviate(sorted(expected - folds))}, "
                    "so its predictions would cover only a part of the data. Train those, or name the other runs."
                )


def write_out_of_fold(pool: Pool, folder: Path) -> list[dict[str, Any]]:
    """Write `out_of_fold.csv` and `mislabelled.csv`, and return the second's rows, the most doubtful first."""
    samples, task, outputs = pool.samples, pool.samples.task, pool.mean_outputs()
    if not np.isfinite(outputs).all():
        raise UserError(f"--out-of-fold: the outputs of {pool.name} are not finite. Name the other runs.")
    predictions = []
    for piece in in_pieces(outputs):
        predictions += task.predictions(torch.from_numpy(piece), _CLASSES_LISTED)
    doubts = task.label_doubts(torch.from_numpy(outputs), samples.labels)
    doubted = task.doubted_classes(torch.from_numpy(outputs), samples.labels)

    records = []
    for number, (key, label) in enumerate(zip(samples.keys.tolist(), samples.labels.tolist(), strict=True)):
        record = {"key": key}
        if samples.groups is not None:
            record["group"] = str(samples.groups[number])
        record |= {"label": task.readable_label(label), "doubt": significant_digits(doubts[number])}
        if doubted is not None:
            record["doubted_class"] = doubted[number]
        records.append(record | task.prediction_row(predictions[number]))
    suspects = [records[number] for number in np.argsort(-doubts, kind="stable") if doubts[number] > 0]

    for name, listed in (("out_of_fold.csv", records), ("mislabelled.csv", suspects)):
        with output(folder / name) as file:
            file.write(to_csv([list(records[0]), *(list(record.values()) for record in listed)]))
    log.info(f"Wrote out_of_fold.csv and mislabelled.csv in {folder}, from {len(records):,} predictions of {pool.name}")
    return suspects
