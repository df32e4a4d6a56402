"""`dtrain compare`: a table of runs, with the mean and the spread over seeds and folds.

The table comes from what each run has recorded. Paired differences and out-of-fold predictions need each sample's
outputs, which `by_sample.py` adds.
"""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dtrain.commands.compare import by_sample, report
from dtrain.commands.compare.report import Comparison
from dtrain.commands.compare.rows import Row, make_rows
from dtrain.commands.compare.scores import choose_scores, higher_is_better, reported_losses
from dtrain.commands.compare.stored_runs import StoredRun, read_runs
from dtrain.config.comparing import CompareConfig
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import configure_logging, log


def compare(places: Sequence[str], settings: CompareConfig, eval_flags: dict[str, Any]) -> None:
    """Print the comparison of the runs in or below `places`. Only the result goes to stdout.

    Args:
        places: Runs' folders, or folders of runs.
        settings: What to show.
        eval_flags: Settings for any evaluation that is needed, such as `device`.
    """
    configure_logging(0, "stderr")
    runs = read_runs(places, settings.split)
    if not any(run.scores for run in runs):
        cure = "--test-data" if settings.split == "test" else "--val-data, --val-fraction or --folds"
        raise UserError(f"None of these runs has {settings.split} scores. Train them with {cure}.")
    keys = choose_scores(runs, settings.metric)
    _check_scores_compare(runs, keys)
    if any(run.scores and key not in run.scores for run in runs for key in keys):
        by_sample.add_missing_scores(runs, keys, settings.split, eval_flags)

    # Two runs that are named one by one are meant to be set against each other, even if only their seeds differ.
    are_two_named = len(places) == len(runs) == 2 and not settings.out_of_fold
    rows = make_rows(runs, settings.each_run or are_two_named)
    descending = higher_is_better(keys[0], runs, settings.best_mode)
    comparison = Comparison(settings.split, keys, descending, _sorted(rows, keys[0], descending))
    if settings.split == "val" and not (settings.each_run or are_two_named):
        _check_same_folds(rows)
    unscored = [run.name for run in runs if run.scores.get(keys[0]) is None]
    if unscored:
        log.warning(f"There is no finite {keys[0]} for {abbreviate(unscored)}, so their rows have none.")

    if settings.paired and len(rows) == 1:
        raise UserError("--paired needs two rows, and these runs make one. Add --each-run, or name more runs.")
    out = Path(settings.out or _default_out(places, runs)).expanduser()
    if settings.paired or settings.out_of_fold:
        by_sample.add_intervals(comparison, settings, eval_flags, out)
    elif settings.paired is None and len(rows) == len(runs) == 2:
        try:
            by_sample.add_intervals(comparison, replace(settings, paired=True), eval_flags, out)
        except UserError as error:  # nobody asked for the difference, so the table must not fail for it
            log.warning(f"There is no paired difference. {error}")
    _print(comparison, settings)


def _check_scores_compare(runs: list[StoredRun], keys: list[str]) -> None:
    losses = reported_losses(runs)
    if "loss" in keys and len(losses) > 1:
        raise UserError(
            f"These runs report different losses ({abbreviate(losses)}), so a lower loss does not mean a better "
            "model. Compare them by another --metric."
        )
    names = [run.name for run in runs if run.validated_on_test]
    if names:
        log.warning(
            f"The test set is also the validation set of {abbreviate(names)}, so it cannot confirm a choice among "
            "them. --val-fraction or --folds keeps it apart."
        )


def _sorted(rows: list[Row], key: str, descending: bool) -> list[Row]:
    """The best first, and last the rows that have no such score."""
    scored = [row for row in rows if not math.isnan(row.spread(key).mean)]
    unscored = [row for row in rows if math.isnan(row.spread(key).mean)]
    return sorted(scored, key=lambda row: row.spread(key).mean, reverse=descending) + unscored


def _check_same_folds(rows: list[Row]) -> None:
    """Rows that were split in other ways show that in a column. One that merely lacks a fold would not."""
    first_of_kind: dict[tuple[Any, Any], Row] = {}
    for row in rows:
        settings = row.runs[0].settings
        first = first_of_kind.setdefault((settings.get("folds"), settings.get("fold_field")), row)
        if _fold_shares(row) != _fold_shares(first):
            raise UserError(
                f"{first.name} and {row.name} do not have the same folds, so their means would be of different "
                "samples. Train the missing runs, or give --each-run."
            )


def _fold_shares(row: Row) -> frozenset[tuple[int | None, float]]:
    counts = Counter(run.fold for run in row.runs)
    return frozenset((fold, count / len(row.runs)) for fold, count in counts.items())


def _default_out(places: Sequence[str], runs: list[StoredRun]) -> Path:
    """`compare/` in the first folder that was named, or beside it if that is a run itself."""
    first = Path(places[0]).expanduser()
    is_a_run = any(run.folder == first for run in runs)
    return (first.absolute().parent if is_a_run else first) / "compare"


def _print(comparison: Comparison, settings: CompareConfig) -> None:
    if settings.json:
        print(report.as_json(comparison))
    elif settings.csv:
        sys.stdout.flush()
        sys.stdout.buffer.write(report.as_csv(comparison))
    else:
        print(report.as_text(comparison))
