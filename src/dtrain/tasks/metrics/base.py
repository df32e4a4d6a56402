"""What a metric is, and the simplest kinds: a mean over samples, and top-k accuracy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dtrain.distributed.meters import NamedAverages
from dtrain.distributed.world import World
from dtrain.errors import UserError

_TORCH_LOSSES = (F.cross_entropy, F.huber_loss, F.l1_loss, F.mse_loss)  # these can give a value for each sample


class Metric(ABC):
    """One or more scores of a split. An evaluation calls `reset`, then `update` with each batch, then `compute`.

    Ranks see different numbers of batches, and some may see none. So only `compute` may use a collective.
    """

    keys: list[str]  # the names of the scores
    higher_is_better: bool | None = None  # None if it is not known
    kept_bytes = 0  # what an evaluation holds of each sample, on the rank that has it
    gathered_bytes = 0  # and on rank 0 besides
    doubt = ""  # after `try_out`, why it is not clear what a user's metric means

    @abstractmethod
    def reset(self, split_size: int) -> None:
        """Forget the last evaluation. The next covers `split_size` samples, over all ranks."""

    @abstractmethod
    def update(self, outputs: Tensor, labels: Tensor) -> None:
        """Take in one batch of this rank."""

    @abstractmethod
    def compute(self, world: World) -> dict[str, float]:
        """Every rank must call this. It returns the whole split's scores, the same on each."""

    def of_batch(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Scalar scores of one training batch, for the `train/` curves. Only means over samples get one."""
        return {}

    def of_samples(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Each sample's own value, [N], of the scores that are means over samples."""
        return {}

    def direction_of(self, key: str) -> bool | None:
        """Whether the score `key` is better when it is higher. None if that is not known."""
        return self.higher_is_better

    def try_out(self, outputs: Tensor, labels: Tensor) -> list[str]:
        """The keys of the scores of made-up outputs. There are none if the metric is not defined on those."""
        return list(self.of_batch(outputs, labels))


class BatchAverage(Metric):
    """The average of `of_batch`, weighted by the batches' sizes.

    That is the whole split's score only for a mean over samples, such as accuracy. It is not for F1.
    """

    def reset(self, split_size: int) -> None:
        self._averages = NamedAverages()

    def update(self, outputs: Tensor, labels: Tensor) -> None:
        for key, value in self.of_batch(outputs, labels).items():
            self._averages[key].update(value, len(labels))

    def compute(self, world: World) -> dict[str, float]:
        self._averages.all_reduce(world)
        return {key: meter.avg for key, meter in self._averages.items()}


class SampleMean(BatchAverage):
    """One score, from a function of (outputs, labels) that returns the mean over the samples given."""

    def __init__(self, key: str, mean: Callable[[Tensor, Tensor], Tensor], higher_is_better: bool) -> None:
        self.keys = [key]
        self.higher_is_better = higher_is_better
        self._mean = mean

    def of_batch(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {self.keys[0]: self._mean(outputs, labels)}

    def of_samples(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        if self._mean in _TORCH_LOSSES:
            unreduced = partial(self._mean, reduction="none")(outputs, labels)
            return {self.keys[0]: unreduced.reshape(len(labels), -1).mean(1)}
        try:
            return {self.keys[0]: torch.stack(list(map(self._mean, outputs.split(1), labels.split(1)))).detach()}
        except Exception:  # a user's loss may need several samples
            return {}


def rounded(value: float) -> float:
    """`value` without its last bits, which depend on the order of a sum. A tiny value keeps its leading digits."""
    if abs(value) < 0.01:
        return float(f"{value:.9g}")
    return round(value, 10)


def as_scores(result: Any, name: str) -> dict[str, Tensor]:
    """What the metric `name` returned, as float64 scalars by key."""
    return {key: value.mean() for key, value in _by_key(result, name).items()}


def doubt_about_result(result: Any, name: str) -> str:
    """Several values under one key could be meant as their mean, or each by itself."""
    for key, value in _by_key(result, name).items():
        if value.numel() > 1:
            return (
                f"The metric {key} gives {value.numel():,} values, and a score is one number. Return their mean, or a "
                "dict with a key for each, as torchmetrics.ClasswiseWrapper does."
            )
    return ""


def _by_key(result: Any, name: str) -> dict[str, Tensor]:
    values = result if isinstance(result, Mapping) else {name: result}
    try:
        return {str(key): torch.as_tensor(value, dtype=torch.float64).detach() for key, value in values.items()}
    except (TypeError, ValueError, RuntimeError):
        raise UserError(
            f"The metric {name} returned {result!r:.60}. It must return a number, or a dict of numbers."
        ) from None


def accuracy(output: Tensor, target: Tensor, topk: Sequence[int] = (1,)) -> list[Tensor]:
    """The share of samples whose class is among the model's k likeliest, in percent.

    Args:
        output: The model's logits, [N, classes].
        target: Class numbers, [N]; or class probabilities, [N, classes], whose likeliest class then counts.
        topk: The values of k. One that exceeds the number of classes gives 100.

    Returns:
        A float64 scalar tensor for each k, on the device of `output`. Nothing waits for the device.

    Example:
        top1, top5 = dtrain.accuracy(model(images), labels, topk=(1, 5))
    """
    if target.ndim == 2:
        target = target.argmax(1)
    guesses = output.detach().topk(min(max(topk), output.shape[1]), dim=1).indices
    hits = guesses == target[:, None]
    return [hits[:, :k].sum(dtype=torch.float64) * 100 / max(1, len(target)) for k in topk]


class TopK(BatchAverage):
    """`top1`, `top5` and so on."""

    higher_is_better = True

    def __init__(self, topk: Sequence[int]) -> None:
        self.keys = [f"top{k}" for k in topk]
        self._topk = topk

    def of_batch(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.keys, accuracy(outputs, labels, self._topk), strict=True))

    def of_samples(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        hits = outputs.topk(min(max(self._topk), outputs.shape[1]), dim=1).indices == labels[:, None]
        return {key: 100.0 * hits[:, :k].any(1) for key, k in zip(self.keys, self._topk, strict=True)}
