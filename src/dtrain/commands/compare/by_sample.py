"""The parts of a comparison that need each sample's outputs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dtrain.commands.compare.out_of_fold import check_folds, write_out_of_fold
from dtrain.commands.compare.pooling import paired_differences, pool_of
from dtrain.commands.compare.predictions import samples_of
from dtrain.commands.compare.report import Comparison
from dtrain.commands.compare.stored_runs import StoredRun
from dtrain.config.comparing import CompareConfig
from dtrain.errors import UserError, did_you_mean
from dtrain.runs.own_inputs import refuse_to_replace
from dtrain.runtime.logs import log
from dtrain.tasks import task_named
from dtrain.tasks.one_against_rest import RANKED
from dtrain.tasks.resampling import FEW_GROUPS


def add_missing_scores(runs: Sequence[StoredRun], keys: Sequence[str], split: str, eval_flags: dict[str, Any]) -> None:
    """Work out the built-in scores among `keys` that a run did not measure while it trained."""
    built_in = {run: task_named(run.task).metric_names for run in runs}
    known = list(dict.fromkeys(key for run in runs for key in (*run.scores, *built_in[run])))
    for key in keys:
        if key not in known:
            raise UserError(
                f"--metric {key}: these runs have no such score.{did_you_mean(key, known)} "
                f"Use one of {', '.join(known)}."
            )
    for run in runs:
        missing = [key for key in keys if key not in run.scores and key in built_in[run]]
        if missing and run.scores:
            samples = samples_of(run, split, eval_flags, with_outputs=any(key in RANKED for key in missing))
            for key in missing:
                statistic = samples.statistic(key)
                run.scores[key] = samples.bootstrap().estimate(statistic) if statistic else None


def add_intervals(comparison: Comparison, settings: CompareConfig, eval_flags: dict[str, Any], out: Path) -> None:
    """Fill in what `--out-of-fold` and `--paired` ask for. Only two rows' outputs are in memory at a time."""
    rows = [row for row in comparison.rows if all(run.scores for run in row.runs)]
    if not rows or rows[0] is not comparison.rows[0]:
        raise UserError(f"Some runs of {comparison.rows[0].name} have no {settings.split} scores. Name the other runs.")
    if settings.out_of_fold:
        check_folds(rows)
        of_runs = [run.settings for row in comparison.rows for run in row.runs]
        refuse_to_replace([out / "out_of_fold.csv", out / "mislabelled.csv"], eval_flags, *of_runs)

    ranks = any(key in RANKED for key in comparison.keys)
    first = pool_of(rows[0], settings.split, eval_flags, with_outputs=ranks or settings.out_of_fold)
    if settings.out_of_fold:
        comparison.suspects = write_out_of_fold(first, out)
    for row in rows:
        pool = first if row is rows[0] else pool_of(row, settings.split, eval_flags, with_outputs=ranks)
        if settings.out_of_fold:
            row.out_of_fold = {key: pool.estimate(key) for key in comparison.keys}
        if settings.paired and pool is not first:
            try:
                row.difference = paired_differences(pool, first, comparison.keys)
            except UserError as error:  # the other rows may pair
                log.warning(str(error))

    groups = first.samples.bootstrap().group_count
    if groups < FEW_GROUPS:
        log.warning(f"With only {groups} independent group(s) or sample(s), the intervals are rough.")
