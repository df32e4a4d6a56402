"""Which scores the table shows, and which way it is sorted."""

import re
from collections import Counter
from collections.abc import Sequence

from dtrain.commands.compare.stored_runs import StoredRun
from dtrain.config.values import score_key
from dtrain.tasks.base import LOWER_IS_BETTER


def choose_scores(runs: Sequence[StoredRun], asked: Sequence[str]) -> list[str]:
    """The keys of the scores to show, as the runs spell them. The first sorts the rows."""
    recorded = list(dict.fromkeys(key for run in runs for key in run.scores))
    spelling = {score_key(key): key for key in recorded}
    if asked:
        keys = [score_key(word).removeprefix("val/") for text in asked for word in re.findall(r"[^,\s]+", text)]
        if keys:
            return list(dict.fromkeys(spelling.get(key, key) for key in keys))

    shared = [key for key in recorded if all(key in run.scores for run in runs if run.scores)]
    if all(run.settings.get("num_classes", 0) <= 5 for run in runs):  # top-5 is then 100
        shared = [key for key in shared if key != "top5"]
    if len(reported_losses(runs)) > 1 and shared != ["loss"]:  # a squared error cannot be set against an absolute one
        shared = [key for key in shared if key != "loss"]
    # The score that picked the most runs' best weights comes first. Otherwise the loss comes last.
    votes = Counter(spelling.get(score_key(run.best_by)) for run in runs)
    return sorted(shared, key=lambda key: (-votes[key], key == "loss"))


def reported_losses(runs: Sequence[StoredRun]) -> list[str]:
    """The different functions that the runs report as their `loss`."""
    return sorted({run.reported_loss for run in runs})


def higher_is_better(key: str, runs: Sequence[StoredRun], best_mode: str | None) -> bool:
    """By `--best-mode`, or else as the runs picked their best weights, or else by the score's name."""
    if best_mode:
        return best_mode == "max"
    for run in runs:
        if run.best_mode and score_key(run.best_by) == score_key(key):
            return run.best_mode == "max"
    return key not in LOWER_IS_BETTER
