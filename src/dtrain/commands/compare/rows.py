"""Sorting runs into the rows of the table. A *row* holds the runs that differ only in their seeds and their fold.

Their checkpoints must record the same data and code. *Twins*, which agree in their seeds and their fold too, are not
repeats of one experiment either.
"""

import dataclasses
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dtrain.commands.compare.stored_runs import StoredRun
from dtrain.config import Config

_REPEATS = ("seed", "split_seed", "fold")
# A run may continue with other values of these, but its scores depend on them.
_DECISIVE = {"data", "val_data", "test_data", "patience"}
# Settings such as --workers, which say how a run is carried out.
_OPERATIONAL = {one.name for one in dataclasses.fields(Config) if one.metadata["may_change_on_resume"]} - _DECISIVE
_RECIPE = "recipe"  # it is shown in place of its values, but tells no runs apart
_FOLDER = "run"  # the column for runs that no setting tells apart


class Spread(NamedTuple):
    """One score over a row's runs. Both are NaN if a run has no such score, and `std` is NaN for a single run."""

    mean: float
    std: float


class Estimate(NamedTuple):
    """A figure with its 95% interval."""

    value: float
    low: float
    high: float


@dataclass
class Row:
    """`settings` has only those that differ between rows. The last two are filled in on request, by score."""

    settings: dict[str, Any]
    runs: list[StoredRun]
    difference: dict[str, Estimate] = field(default_factory=dict)  # this row less the first
    out_of_fold: dict[str, Estimate] = field(default_factory=dict)

    def spread(self, key: str) -> Spread:
        """A run without the score is not passed over: the mean of those that did not diverge would flatter the row."""
        values = [score for run in self.runs if (score := run.scores.get(key)) is not None and math.isfinite(score)]
        if len(values) < len(self.runs):
            return Spread(math.nan, math.nan)
        return Spread(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else math.nan)

    @property
    def name(self) -> str:
        """For messages."""
        if len(self.runs) == 1:
            return self.runs[0].name
        return ",".join(f"{name}={plain_setting(value)}" for name, value in self.settings.items()) or "the runs"


def plain_setting(value: Any) -> Any:
    """A setting's value as a flag or a sweep takes it."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return " ".join(map(str, value)) or "none"
    return value


def make_rows(runs: Sequence[StoredRun], each_run: bool) -> list[Row]:
    """With `each_run` nothing is averaged, and the seeds and the fold are shown like any setting."""
    differing = _differing(runs)
    names = [name for name in differing if name not in _OPERATIONAL and name not in _REPEATS]
    # Between twins something else was tried, such as --precision, and that gets a column too.
    identifying = [*names, *_REPEATS]
    for twins in _grouped(runs, lambda run: _values(run, identifying)):
        names += [name for name in _differing(twins) if name not in names]

    groups = []
    needs_folders = each_run
    for alike in _grouped(runs, lambda run: _values(run, names)):
        experiments = _by_experiment(alike)
        needs_folders = needs_folders or len(experiments) > 1
        groups += experiments
    shown = _worth_showing(names, runs)
    if each_run:
        groups = [[run] for run in runs]
        shown += [name for name in _REPEATS if name in differing]

    rows = []
    for group in groups:
        settings = {name: _value(group[0], name) for name in shown}
        if needs_folders:
            settings = {_FOLDER: _common_folder(group)} | settings
        rows.append(Row(settings, group))
    return rows


def _by_experiment(runs: list[StoredRun]) -> list[list[StoredRun]]:
    """Runs with the same settings, parted where they are twins, or their data, code or pretrained weights differ."""
    experiments: list[list[StoredRun]] = []
    for run in runs:
        for members in experiments:
            if all(_are_repeats(run, other) for other in members):
                members.append(run)
                break
        else:
            experiments.append([run])
    return experiments


def _are_repeats(run: StoredRun, other: StoredRun) -> bool:
    agree = all(other.facts.get(name, value) == value for name, value in run.facts.items())
    return agree and _values(run, _REPEATS) != _values(other, _REPEATS)


def _common_folder(runs: list[StoredRun]) -> str:
    """The folder that the runs are in, where that tells them from the others; or else their own."""
    parents = sorted({run.name.rpartition("/")[0] for run in runs})
    if len(runs) > 1 and all(parents):
        return " ".join(parents)
    return " ".join(run.name for run in runs)


def _worth_showing(names: list[str], runs: Sequence[StoredRun]) -> list[str]:
    """`names`, less those that merely follow from the others, as `eval_image_size` does from `image_size`."""
    given = [name for name in names if any(name in run.settings and name not in run.derived for run in runs)]
    if names and len({run.recipe for run in runs}) > 1:
        given.insert(0, _RECIPE)
    follow = len({_values(run, given) for run in runs}) == len({_values(run, [*given, *names]) for run in runs})
    return given if follow else list(names)


def _differing(runs: Sequence[StoredRun]) -> list[str]:
    names = sorted({name for run in runs for name in run.settings})
    return [name for name in names if len({_values(run, [name]) for run in runs}) > 1]


def _values(run: StoredRun, names: Iterable[str]) -> tuple[str, ...]:
    return tuple(repr(_value(run, name)) for name in names)  # as text, because a list cannot be a key


def _value(run: StoredRun, name: str) -> Any:
    return run.recipe if name == _RECIPE else run.settings.get(name)


def _grouped(runs: Sequence[StoredRun], key: Callable[[StoredRun], Hashable]) -> list[list[StoredRun]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())
