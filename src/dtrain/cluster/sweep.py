"""`--sweep lr=0.05,0.1 seed=0,1`: every combination, each with a folder's name."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

from dtrain.errors import UserError

MAX_RUNS = 1000


def combinations(sweep: Sequence[str]) -> dict[str, dict[str, Any]]:
    """name -> settings. Without a sweep there is one, with no name and no settings."""
    axes: dict[str, list[str]] = {}
    for word in sweep:
        name, _, listed = word.partition("=")
        name, choices = name.strip().lstrip("-").replace("-", "_"), [value.strip() for value in listed.split(",")]
        if not all(choices) or len(set(choices)) < len(choices) or name in (*axes, "out"):
            raise UserError(f"--sweep {word}: write KEY=A,B with distinct values, each key once, and not out.")
        axes[name] = choices
    if math.prod(map(len, axes.values())) > MAX_RUNS:
        raise UserError(f"--sweep makes more than {MAX_RUNS} runs, the limit. Split it.")
    runs: dict[str, dict[str, Any]] = {}
    for values in itertools.product(*axes.values()):
        label = ",".join(
            name + "=" + re.sub("[^A-Za-z0-9.+-]+", "_", value)[-40:] for name, value in zip(axes, values, strict=True)
        )
        runs[f"{label}-{len(runs)}" if label in runs else label] = dict(zip(axes, values, strict=True))
    return runs
