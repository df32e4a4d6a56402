"""What an evaluation keeps of each sample, from which any score or interval can be worked out again."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from dtrain.errors import UserError
from dtrain.runtime.files import DAMAGED_ARRAYS
from dtrain.runtime.selected_rows import in_pieces
from dtrain.tasks import Task, task_named
from dtrain.tasks.base import Analysis
from dtrain.tasks.one_against_rest import OneAgainstRest
from dtrain.tasks.resampling import Bootstrap, Statistic, mean_of

FILE_NAME = "samples.npz"
FORMAT = 1
_SCORE_PREFIX = "score_"


@dataclass(frozen=True)
class ScoredSamples:
    """Each array has a row for each readable sample of a split.

    Attributes:
        task: What the labels and the outputs mean.
        keys: The samples' names.
        groups: Their groups' names, or None.
        labels: As `Task.kept_labels` gives them.
        outputs: The model's, in float32; or None if there were too many to keep.
        scores: Each sample's own value of the scores that are means, such as `loss` and `top1`.
        checkpoint: The digest of a run's checkpoint, if this is that run's own split, scored with its own settings.
        likeliest: What `Task.likeliest` makes of the outputs. If it is not given, it is worked out from them.
    """

    task: Task
    keys: np.ndarray
    groups: np.ndarray | None
    labels: np.ndarray
    outputs: np.ndarray | None
    scores: Mapping[str, np.ndarray]
    checkpoint: str | None = None
    likeliest: np.ndarray | None = None

    def __post_init__(self) -> None:
        if self.likeliest is None and self.outputs is not None:
            pieces = [self.task.likeliest(torch.from_numpy(piece)) for piece in in_pieces(self.outputs)]
            object.__setattr__(self, "likeliest", _join(pieces))

    def bootstrap(self) -> Bootstrap:
        return Bootstrap(len(self.keys), self.groups)

    def statistic(self, key: str) -> Statistic | None:
        """The built-in score `key` as a function of the samples' weights, or None if these samples cannot give it."""
        if key in self.scores:
            values = self.scores[key]
            is_accuracy = key.startswith("top")
            return mean_of(values, low=0 if values.min() >= 0 else -math.inf, high=100 if is_accuracy else math.inf)
        macro_average = self.one_against_rest.statistic(key) if self.one_against_rest else None
        return macro_average or self.task.statistic(key, self.labels, self.outputs, self.likeliest)

    def interval(self, key: str, score: float, statistic: Statistic | None = None) -> tuple[float, float] | None:
        """The 95% interval of the built-in score `key`, or of `statistic`. It is None unless that gives `score`.

        It may not: a user's loss may depend on the batches, and a user's metric may have a built-in one's name.
        """
        statistic = statistic or self.statistic(key)
        bootstrap = self.bootstrap()
        if statistic and math.isclose(bootstrap.estimate(statistic), score, rel_tol=1e-3, abs_tol=1e-6):
            return bootstrap.interval(statistic)
        return None

    def analyse(self) -> Analysis:
        return self.task.analyse(self.keys.tolist(), self.labels, self.outputs, self.likeliest)

    @cached_property
    def one_against_rest(self) -> OneAgainstRest | None:
        split = self.task.one_against_rest(self.labels, self.outputs, self.likeliest)
        return split if split and split.is_finite() else None

    @classmethod
    def joined(cls, parts: Sequence["ScoredSamples"]) -> "ScoredSamples":
        """The samples of `parts`, one after another. What any of them lacks is left out."""
        if len(parts) == 1:
            return parts[0]
        shared_scores = [key for key in parts[0].scores if all(key in part.scores for part in parts)]
        return cls(
            task=parts[0].task,
            keys=np.concatenate([part.keys for part in parts]),
            groups=_join([part.groups for part in parts]),
            labels=np.concatenate([part.labels for part in parts]),
            outputs=_join([part.outputs for part in parts]),
            scores={key: np.concatenate([part.scores[key] for part in parts]) for key in shared_scores},
            likeliest=_join([part.likeliest for part in parts]),
        )

    def save(self, file: BinaryIO) -> None:
        arrays: dict[str, Any] = {
            "format": FORMAT,
            "task": self.task.name,
            "num_outputs": self.task.num_outputs,
            "classes": np.array(self.task.class_names, str),
            "keys": self.keys,
            "groups": self.groups,
            "labels": self.labels,
            "outputs": self.outputs,
            "likeliest": self.likeliest,
            "checkpoint": self.checkpoint,
            **{_SCORE_PREFIX + key: values for key, values in self.scores.items()},
        }
        np.savez(file, **{name: array for name, array in arrays.items() if array is not None})

    @classmethod
    def load(cls, path: Path) -> "ScoredSamples":
        try:
            with np.load(path, allow_pickle=False) as file:
                arrays = dict(file)
            if arrays["format"] > FORMAT:
                raise ValueError("a later dtrain wrote it")
            scores = {
                name.removeprefix(_SCORE_PREFIX): arrays[name] for name in arrays if name.startswith(_SCORE_PREFIX)
            }
            task = task_named(str(arrays["task"]))(int(arrays["num_outputs"]), arrays["classes"].tolist())
            return cls(
                task=task,
                keys=arrays["keys"],
                groups=arrays.get("groups"),
                labels=arrays["labels"],
                outputs=arrays.get("outputs"),
                scores=scores,
                checkpoint=str(arrays["checkpoint"]) if "checkpoint" in arrays else None,
                likeliest=arrays.get("likeliest"),
            )
        except DAMAGED_ARRAYS as error:
            raise UserError(f"Cannot read {path}: {error}. `dtrain eval` writes it again.") from None


def _join(arrays: Sequence[np.ndarray | None]) -> np.ndarray | None:
    present = [array for array in arrays if array is not None]
    return np.concatenate(present) if present and len(present) == len(arrays) else None
