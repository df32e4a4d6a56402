"""Which scores the table shows, and which way it is sorted."""

import re
from collections import Counter
from collections.abc import Sequence

from dtrain.commands.compare.stored_runs import StoredRun
from dtrain.config.own_code import score_key

_LOWER_IS_BETTER = ("loss", "mae", "rmse", "ece")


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
    votes = Counter(spelling.get(score_key(run.best_by)) for run in runs)
    return sorted(shared, key=lambda key: (-votes[key], key == "loss"))


def higher_is_better(key: str, runs: Sequence[StoredRun], best_mode: str | None) -> bool:
    """By `--best-mode`, or else as the runs picked their best weights, or else by the score's name."""
    modes = [best_mode, *(run.best_mode for run in runs if score_key(run.best_by) == score_key(key))]
    known = [mode for mode in modes if mode]
    return known[0] == "max" if known else key not in _LOWER_IS_BETTER
