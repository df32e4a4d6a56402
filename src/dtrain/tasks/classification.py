"""One class for each sample."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dtrain.config import DataConfig, OptimConfig
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.selected_rows import in_pieces
from dtrain.tasks import reports
from dtrain.tasks.base import (
    Analysis,
    ClassWeights,
    LabelledData,
    Loss,
    Losses,
    Task,
    given_weights,
    significant_digits,
)
from dtrain.tasks.metrics.base import Metric, TopK
from dtrain.tasks.one_against_rest import COUNTED, LIKELIEST, RANKED, SingleClasses
from dtrain.tasks.resampling import Statistic, weighted_means

_MOST_IMPLIED_CLASSES = 1_000_000
_MOST_CLASSES_SHOWN = 10
_CONFIDENCE_BINS = 15


class TopClasses(NamedTuple):
    """The likeliest classes of one sample, the likeliest first."""

    classes: list[int]
    probabilities: list[float]


class Classification(Task):
    """Labels are class numbers, int64 [N], and outputs are logits, [N, classes].

    Targets are the labels, or under Mixup and CutMix class probabilities, float32 [N, classes].
    """

    name = "classification"
    label_form = "class"
    label_dtype = torch.int64
    loss_names = ("cross-entropy", "bce")
    default_best_by = "top1"
    metric_names = (*COUNTED, *RANKED, "ece")

    def __init__(self, num_outputs: int, class_names: Sequence[str] = ()) -> None:
        unnamed = [str(number) for number in range(len(class_names), num_outputs)]
        super().__init__(num_outputs, [*class_names, *unnamed])

    @classmethod
    def for_data(cls, config: DataConfig, data: LabelledData, class_list: Sequence[str]) -> Self:
        if config.num_classes or class_list:
            return cls(config.num_classes or len(class_list), class_list)
        largest = int(data.labels.max())
        if largest >= _MOST_IMPLIED_CLASSES:
            raise UserError(
                f"{data.name} has the label {largest}, which looks like an id, not a class number. "
                "List the ids in --classes FILE, or give --task regression."
            )
        return cls(largest + 1)

    def settings(self) -> dict[str, Any]:
        return {"task": self.name, "num_classes": self.num_outputs}

    def describe(self) -> str:
        return f"{self.num_outputs:,} classes"

    def find_bad_label(self, labels: np.ndarray) -> tuple[int, str] | None:
        # On a GPU, such a label would be a device-side assert that names nothing.
        is_bad = (labels < 0) | (labels >= self.num_outputs) | (labels % 1 != 0)
        if not is_bad.any():
            return None
        row = int(is_bad.argmax())
        if labels[row] < 0:
            return row, (
                f"has the label {labels[row]:g}, but classes are numbered from 0. If it marks a sample without a "
                "label, remove those samples. If it is a class, as with the labels -1 and 1, write the labels as "
                "names or as numbers from 0. For targets that are quantities, give --task regression. "
                "If 1, 0 and -1 mean present, absent and unknown, give --task multi-label."
            )
        return row, (
            f"has the label {labels[row]:g}, but the head has {self.num_outputs} classes, numbered from 0. "
            f"If the labels count from 1, give --classes FILE with numbered lines: `1 {self.class_names[0]}` and so "
            "on. Otherwise correct the label, --num-classes or --classes; for float targets give --task regression."
        )

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return labels.astype(np.int64)

    def absent_classes(self, labels: np.ndarray) -> list[str]:
        return [self.class_names[number] for number in np.flatnonzero(self._counts(labels) == 0).tolist()]

    def _counts(self, labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels.astype(np.int64), minlength=self.num_outputs)

    def mixed_targets(self, labels: Tensor, partners: Tensor, own_share: Tensor) -> Tensor:
        return super().mixed_targets(
            _one_hot(labels, self.num_outputs), _one_hot(partners, self.num_outputs), own_share
        )

    def example_labels(self, count: int) -> Tensor:
        return torch.arange(count) // 2 % self.num_outputs  # in pairs, for losses that compare samples of a class

    def readable_label(self, label: Any) -> str:
        return self.class_names[label]

    def summarize_labels(self, labels: np.ndarray | None) -> str:
        names = self.class_names[: self.num_outputs]
        if labels is not None:
            names = [f"{name} ({count:,})" for name, count in zip(names, self._counts(labels).tolist(), strict=False)]
        return f"classes: {abbreviate(names, most=_MOST_CLASSES_SHOWN)}"

    def describe_labels(self, labels: Mapping[str, np.ndarray]) -> list[str]:
        counts = {split: self._counts(values) for split, values in labels.items()}
        return reports.count_table(counts, self.class_names)

    def probabilities(self, outputs: Tensor) -> Tensor:
        # In float32, every confident prediction would round to 1, and tie with the others in a ranking.
        return outputs.double().softmax(1)

    def guesses(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1)

    def likeliest(self, outputs: Tensor) -> np.ndarray:
        found = np.empty(len(outputs), LIKELIEST)
        found["class"] = self.guesses(outputs).cpu().numpy()
        found["probability"] = self.probabilities(outputs).amax(1).cpu().numpy()
        return found

    def losses(self, name: str, config: OptimConfig, train_data: LabelledData | None) -> Losses:
        """The loss of evaluation is always plain cross-entropy, so that runs with different recipes compare."""
        weights = ClassWeights(self._class_weights(config, train_data) if train_data else None)
        function = _binary_cross_entropy if name == "bce" else _cross_entropy
        return Losses(train=partial(function, weights=weights, config=config), evaluation=F.cross_entropy)

    def _class_weights(self, config: OptimConfig, data: LabelledData) -> Tensor | None:
        if config.balance_loss:
            counts = self._counts(data.labels)
            mean_count = counts.sum() / np.count_nonzero(counts)  # makes the training set's mean weight 1
            return torch.from_numpy(mean_count / np.maximum(counts, 1)).float()
        return given_weights(config, self.num_outputs)

    def distillation_loss(self, label_loss: Loss, temperature: float) -> Loss:
        return partial(_divergence, temperature=temperature)

    def default_metrics(self, topk: Sequence[int]) -> list[Metric]:
        return [TopK(sorted({1, 5, *topk}))]

    def uninformative_scores(self) -> set[str]:
        return {"top5"} if self.num_outputs <= 5 else set()

    def trivial_scores(self, labels: np.ndarray) -> tuple[str, dict[str, float]]:
        counts = self._counts(labels)
        share, present = float(counts.max() / len(labels)), int(np.count_nonzero(counts))
        if present < 2:
            return "", {}
        scores = dict.fromkeys(("balanced_accuracy", "recall", "average_precision"), 100 / present)
        scores |= {"top1": 100 * share, "auroc": 50, "f1": 200 * share / (1 + share) / present}
        return f"always naming {self.class_names[counts.argmax()]!r}, the commonest class", scores

    def why_undefined(self, key: str, labels: np.ndarray) -> str:
        return "with a single class" if key == "auroc" and labels.min() == labels.max() else ""

    def one_against_rest(
        self, labels: np.ndarray, outputs: np.ndarray | None, likeliest: np.ndarray | None
    ) -> SingleClasses | None:
        return None if likeliest is None else SingleClasses(self.num_outputs, labels, outputs, likeliest)

    def statistic(
        self, key: str, labels: np.ndarray, outputs: np.ndarray | None, likeliest: np.ndarray | None
    ) -> Statistic | None:
        """The expected calibration error: the gap between confidence and accuracy, over bins of confidence."""
        if key != "ece" or likeliest is None:
            return None
        confidences = likeliest["probability"]
        bins = np.minimum(np.nan_to_num(confidences * _CONFIDENCE_BINS).astype(np.int64), _CONFIDENCE_BINS - 1)
        gaps = np.eye(_CONFIDENCE_BINS)[bins] * (confidences - (likeliest["class"] == labels))[:, None]
        return Statistic(lambda weights: 100 * np.abs(weighted_means(gaps, weights)).sum(0), low=0, high=100)

    def predictions(self, outputs: Tensor, top: int) -> list[TopClasses]:
        probabilities, classes = outputs.softmax(1).topk(min(top, self.num_outputs))
        return [
            TopClasses(numbers, [significant_digits(chance) for chance in chances])
            for numbers, chances in zip(classes.tolist(), probabilities.tolist(), strict=True)
        ]

    def prediction_record(self, prediction: TopClasses) -> dict[str, Any]:
        names = [self.class_names[number] for number in prediction.classes]
        return {"classes": names, "probabilities": prediction.probabilities}

    def prediction_row(self, prediction: TopClasses) -> dict[str, Any]:
        row: dict[str, Any] = {}
        for place, (number, probability) in enumerate(zip(*prediction, strict=True), 1):
            row[f"class_{place}"] = self.class_names[number]
            row[f"probability_{place}"] = probability
        return row

    def analyse(
        self, keys: Sequence[str], labels: np.ndarray, outputs: np.ndarray | None, likeliest: np.ndarray | None
    ) -> Analysis:
        assert likeliest is not None
        return reports.analyse_classes(keys, SingleClasses(self.num_outputs, labels, None, likeliest), self.class_names)

    def label_doubts(self, outputs: Tensor, labels: np.ndarray) -> np.ndarray:
        """The probability of the likeliest other class, less that of the label."""
        doubts: list[float] = []
        for piece in in_pieces(outputs):
            chances = self.probabilities(torch.as_tensor(piece)).numpy()
            cells = np.arange(len(piece)), labels[len(doubts) : len(doubts) + len(piece)]
            of_label = chances[cells]
            chances[cells] = 0
            doubts += (chances.max(1) - of_label).tolist()
        return np.array(doubts)


def _cross_entropy(outputs: Tensor, targets: Tensor, weights: ClassWeights, config: OptimConfig) -> Tensor:
    total = F.cross_entropy(
        outputs, targets, weights.beside(outputs), reduction="sum", label_smoothing=config.label_smoothing
    )
    # torch's own mean divides by the sum of the samples' weights, which would differ from rank to rank.
    return total / len(outputs)


def _binary_cross_entropy(outputs: Tensor, targets: Tensor, weights: ClassWeights, config: OptimConfig) -> Tensor:
    num_classes = outputs.shape[1]
    if targets.ndim == 1:
        targets = _one_hot(targets, num_classes)
    targets = targets * (1 - config.label_smoothing) + config.label_smoothing / num_classes
    if config.bce_threshold is not None:
        targets = (targets > config.bce_threshold).float()
    return F.binary_cross_entropy_with_logits(outputs, targets, weights.beside(outputs))


def _divergence(outputs: Tensor, teacher_outputs: Tensor, temperature: float) -> Tensor:
    """The Kullback-Leibler divergence of the softened probabilities. The factor keeps its gradient's size."""
    student, teacher = (outputs / temperature).log_softmax(1), (teacher_outputs / temperature).log_softmax(1)
    return temperature**2 * F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def _one_hot(labels: Tensor, num_classes: int) -> Tensor:
    return torch.zeros(len(labels), num_classes, device=labels.device).scatter_(1, labels[:, None], 1)
