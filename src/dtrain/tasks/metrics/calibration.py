"""The expected calibration error: the gap between confidence and accuracy, over equally wide bins of confidence."""

import numpy as np
from torch import Tensor

from dtrain.distributed.world import World
from dtrain.tasks.base import Task
from dtrain.tasks.metrics.base import Metric

_BINS = 15


def calibration_gaps(likeliest: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """float64 [N, bins]. Each sample has its confidence in its own bin, less 1 if the model is right."""
    confidences = likeliest["probability"]
    bins = np.minimum(np.nan_to_num(confidences * _BINS).astype(np.int64), _BINS - 1)
    return np.eye(_BINS)[bins] * (confidences - (likeliest["class"] == labels))[:, None]


class CalibrationError(Metric):
    higher_is_better = False

    def __init__(self, task: Task) -> None:
        self.keys = ["ece"]
        self._task = task

    def reset(self, split_size: int) -> None:
        self._gaps = np.zeros(_BINS)
        self._samples = 0

    def update(self, outputs: Tensor, labels: Tensor) -> None:
        likeliest = self._task.likeliest(outputs)
        assert likeliest is not None
        self._gaps += calibration_gaps(likeliest, labels.cpu().numpy()).sum(0)
        self._samples += len(labels)

    def compute(self, world: World) -> dict[str, float]:
        world.all_reduce_array(self._gaps)
        return {"ece": 100 * float(np.abs(self._gaps).sum()) / world.all_reduce_sum(self._samples)}
