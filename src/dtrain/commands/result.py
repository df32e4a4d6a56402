"""What `dtrain.train` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from dtrain.runs.parts import Objects
from dtrain.runs.plan import Plan
from dtrain.trackers.console import final_scores

Scores = dict[str, float]
_USED_IN_EVALUATION = ("model", "data", "eval_transform", "loss")


@dataclass(frozen=True, repr=False)
class Result:
    """What `train` returns. It is the same on every rank, and `evaluate`, `predict` and `export` take it.

    Attributes:
        status: "finished", or "interrupted" if a signal or the time budget stopped the run.
        step: The steps done.
        epoch: The whole epochs done.
        val: The last validation's scores, such as `top1`, or None without a validation set.
        best: The best validation's scores, with its `step`. If the test set stands in for validation, the last one's.
        test: The test set's scores with the best weights, once the run has finished.
        out: The run's folder.
        model: The bare model. Once the run has finished, it has the best weights.
        steps_now: The steps that this call took.
        stopped_by: The name of the signal that interrupted the run, or "the time budget".
        intervals: The 95% interval of a finished run's main score, as in `intervals["test"]["top1"] == [88.1, 93.9]`.
    """

    status: str
    step: int
    epoch: int
    val: Scores | None
    best: Scores | None
    test: Scores | None
    out: Path
    model: nn.Module
    steps_now: int = 0
    stopped_by: str | None = None
    intervals: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    _objects: Objects = field(default_factory=Objects)  # what was passed to `train`, and no checkpoint can bring back
    _hidden_scores: frozenset[str] = frozenset()
    _run_id: str | None = None  # as its checkpoints have it

    def __repr__(self) -> str:
        outcome = f"interrupted by {self.stopped_by}" if self.stopped_by else self.status
        lines = [f"Result: {outcome} at step {self.step}, in {self.out}"]
        return "\n".join(lines + final_scores(vars(self), self._hidden_scores))


def result_of(summary: Mapping[str, Any], plan: Plan, folder: Path, run_id: str, steps_now: int) -> Result:
    """The result of the run in `folder`, whose `summary.json` holds `summary`."""
    given = plan.objects
    kept = {name: part for name, part in given.by_setting.items() if name in _USED_IN_EVALUATION}
    return Result(
        **{name: summary[name] for name in ("status", "step", "epoch", "val", "best", "test")},
        out=folder,
        model=plan.model,
        steps_now=steps_now,
        stopped_by=summary.get("stopped_by"),
        intervals=summary.get("intervals") or {},
        _objects=Objects(kept, given.metrics),
        _hidden_scores=frozenset(plan.hidden_scores),
        _run_id=run_id,
    )
