"""Top-k accuracy."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dtrain.tasks.metrics.base import BatchAverage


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
