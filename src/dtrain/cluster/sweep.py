"""A sweep such as `lr=0.05,0.1 seed=0,1`: one run for every combination of values, each in a folder of its own."""

import itertools
import math
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dtrain.config.comparing import CompareConfig
from dtrain.errors import UserError

MAX_RUNS = 1000
_VALUE_CHARACTERS = 40  # of a value in a folder's name


def combinations(sweep: Sequence[str]) -> dict[str, dict[str, Any]]:
    """The runs of a sweep: each one's folder name, and the settings that it changes, still as text.

    Without a sweep there is one run, with an empty name and no settings.

    Example:
        >>> combinations(["lr=0.05,0.1", "seed=0"])
        {'lr=0.05,seed=0': {'lr': '0.05', 'seed': '0'}, 'lr=0.1,seed=0': {'lr': '0.1', 'seed': '0'}}
    """
    choices = _parse(sweep)
    if math.prod(len(values) for values in choices.values()) > MAX_RUNS:
        raise UserError(f"The sweep makes more than {MAX_RUNS} runs, the limit. Split it.")
    runs: dict[str, dict[str, Any]] = {}
    for values in itertools.product(*choices.values()):
        settings = dict(zip(choices, values, strict=True))
        name = _folder_name(settings)
        if name in runs:  # two values differ only in what a folder's name leaves out
            name = f"{name}-{len(runs)}"
        runs[name] = settings
    return runs


def print_results(folder: Path) -> None:
    """End the sweep in `folder` with `dtrain compare`'s table. It takes the recorded scores, and evaluates nothing."""
    from dtrain.commands.compare import compare

    print()
    try:
        compare([str(folder)], CompareConfig(paired=False), eval_flags={})
    except UserError as error:  # the runs are no worse for it
        print(f"There is no table of results. {error}")
    print(f"Next: dtrain compare {shlex.quote(os.path.relpath(folder))}")


def _parse(sweep: Sequence[str]) -> dict[str, list[str]]:
    choices: dict[str, list[str]] = {}
    for word in sweep:
        key, _, listed = word.partition("=")
        setting = key.strip().lower().lstrip("-").replace("-", "_")
        values = [value.strip() for value in listed.split(",")]
        if "" in values or len(set(values)) < len(values) or setting in choices or setting == "out":
            raise UserError(f"Cannot sweep {word}: write KEY=A,B with distinct values, each key once, and not out.")
        choices[setting] = values
    return choices


def _folder_name(settings: dict[str, str]) -> str:
    parts = []
    for setting, value in settings.items():
        safe = re.sub("[^A-Za-z0-9.+-]+", "_", value)
        parts.append(f"{setting}={safe[-_VALUE_CHARACTERS:]}")  # paths differ at their ends
    return ",".join(parts)
