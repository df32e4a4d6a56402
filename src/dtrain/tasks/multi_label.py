"""Any number of classes for each sample. A class that a sample has is called one of its *tags*."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dtrain.config import DataConfig, OptimConfig
from dtrain.config.labels import UNKNOWN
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
from dtrain.tasks.metrics.base import Metric
from dtrain.tasks.one_against_rest import Tags
from dtrain.tasks.reports import TAG_SCORES, count_by_class

_MOST_CLASSES_SHOWN = 10
_TAG_SEPARATOR = "|"  # in the tables that dtrain writes


class MultiLabel(Task):
    """Labels are float32 [N, classes]: 1 if a sample has the class, 0 if it has not, and -1 if that is unknown.

    Outputs are logits, [N, classes]. Targets are the labels, or under Mixup and CutMix values from 0 to 1, and -1.
    A prediction is a sample's logits.
    """

    name = "multi-label"
    label_form = "tags"
    label_dtype = torch.float32
    loss_names = ("bce",)
    default_best_by = "average_precision"
    metric_names = TAG_SCORES

    def __init__(self, num_outputs: int, class_names: Sequence[str] = ()) -> None:
        super().__init__(num_outputs, class_names or [str(number) for number in range(num_outputs)])

    @classmethod
    def for_data(cls, config: DataConfig, data: LabelledData, class_list: Sequence[str]) -> Self:
        shape = data.label_shape()
        if not shape:
            raise UserError(
                f"--task multi-label: {data.name} has a single label for each image. Give a manifest or shards that "
                "list each image's tags, or a dataset whose labels are vectors; or leave out --task."
            )
        num_outputs = len(class_list) or shape[0]
        if config.num_classes not in (None, num_outputs):
            raise UserError(
                f"The head has {config.num_classes} outputs, but {data.name} has {num_outputs} classes. Leave out "
                "--num-classes, or name every output in --classes FILE."
            )
        return cls(num_outputs, class_list)

    def settings(self) -> dict[str, Any]:
        return {"task": self.name}  # `--num-classes` stays as it was given, since it orders tags that are numbers

    def describe(self) -> str:
        return f"multi-label, {self.num_outputs:,} classes"

    def find_bad_label(self, labels: np.ndarray) -> tuple[int, str] | None:
        if len(labels) and labels.shape[1:] != (self.num_outputs,):
            return 0, (
                f"has a label of {labels[0].size} value(s), but the head has {self.num_outputs} classes. "
                "Give each label a value for every class, or correct --classes."
            )
        first_row = 0
        for piece in in_pieces(labels):
            is_bad = (piece != 1) & (piece != 0) & (piece != UNKNOWN)
            if is_bad.any():
                row, number = np.argwhere(is_bad)[0].tolist()
                return first_row + row, (
                    f"has the value {piece[row, number]:g} for the class {self.class_names[number]!r}. A tag is 1 if "
                    "present, 0 if absent, and -1 if unknown. For float targets give --task regression."
                )
            first_row += len(piece)
        return None

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """Each sample's rarest tag, so that even a rare one is held out in proportion. No tag is a stratum too."""
        rarest_first = np.argsort(-count_by_class(labels, 1), kind="stable")[::-1]
        strata = []
        for piece in in_pieces(labels):
            has_tag = (piece == 1).take(rarest_first, axis=1)
            strata.append(np.where(has_tag.any(1), rarest_first[has_tag.argmax(1)], self.num_outputs))
        return np.concatenate(strata)

    def absent_classes(self, labels: np.ndarray) -> list[str]:
        return [self.class_names[number] for number in np.flatnonzero(count_by_class(labels, 1) == 0).tolist()]

    def mixed_targets(self, labels: Tensor, partners: Tensor, own_share: Tensor) -> Tensor:
        """A class is unknown in a blend if it is unknown in an image that has a share in it."""
        share = own_share[:, None]
        is_unknown = ((labels == UNKNOWN) & (share > 0)) | ((partners == UNKNOWN) & (share < 1))
        blend = super().mixed_targets(labels.clamp(min=0), partners.clamp(min=0), own_share)
        return blend.masked_fill(is_unknown, UNKNOWN)

    def kept_labels(self, labels: Tensor) -> np.ndarray:
        return labels.to("cpu", torch.int8, copy=True).numpy()

    def example_labels(self, count: int) -> Tensor:
        return ((torch.arange(count)[:, None] // 2 + torch.arange(self.num_outputs)) % 2).float()

    def readable_label(self, label: Any) -> str:
        """Such as `haze|road?`, where road is unknown."""
        pairs = zip(self.class_names, label, strict=True)
        return _TAG_SEPARATOR.join(f"{name}?" if value == UNKNOWN else name for name, value in pairs if value)

    def summarize_labels(self, labels: np.ndarray | None) -> str:
        if labels is None:
            return f"tags: {abbreviate(self.class_names, most=_MOST_CLASSES_SHOWN)}"
        counts = count_by_class(labels, 1)
        names = [f"{name} ({count:,})" for name, count in zip(self.class_names, counts.tolist(), strict=True)]
        line = f"tags: {abbreviate(names, most=_MOST_CLASSES_SHOWN)}; {counts.sum() / len(labels):.2f} an image"
        unknown = count_by_class(labels, UNKNOWN).sum()
        if unknown:
            line += f"; {unknown:,} of {len(labels) * self.num_outputs:,} values are unknown"
        return line

    def describe_labels(self, labels: Mapping[str, np.ndarray]) -> list[str]:
        columns = {}
        for split, values in labels.items():
            columns[split], unknown = count_by_class(values, 1), count_by_class(values, UNKNOWN)
            if unknown.any():
                columns[f"{split} unknown"] = unknown
        return reports.count_table(columns, self.class_names)

    def probabilities(self, outputs: Tensor) -> Tensor:
        return outputs.double().sigmoid()

    def guesses(self, outputs: Tensor) -> Tensor:
        return (outputs > 0).long()

    def losses(self, name: str, config: OptimConfig, train_data: LabelledData | None) -> Losses:
        """The loss of evaluation is never weighted or smoothed, so that runs with different recipes compare."""
        if train_data is None:
            return Losses(train=_masked_bce, evaluation=_masked_bce)
        weights = ClassWeights(given_weights(config, self.num_outputs))
        positive_weights = ClassWeights(_negatives_per_positive(train_data.labels) if config.balance_loss else None)
        train = partial(_training_loss, weights=weights, positive_weights=positive_weights, config=config)
        return Losses(train=train, evaluation=_masked_bce)

    def distillation_loss(self, label_loss: Loss, temperature: float) -> Loss:
        return partial(_divergence, temperature=temperature)

    def default_metrics(self, topk: Sequence[int]) -> list[Metric]:
        return []

    def trivial_scores(self, labels: np.ndarray) -> tuple[str, dict[str, float]]:
        positives, known = count_by_class(labels, 1), len(labels) - count_by_class(labels, UNKNOWN)
        if not positives.any():
            return "", {}
        prevalence = (positives / np.maximum(known, 1))[positives > 0].mean()
        return "giving every image the same tags", {"average_precision": 100 * prevalence, "auroc": 50}

    def why_undefined(self, key: str, labels: np.ndarray) -> str:
        is_present = count_by_class(labels, 1) > 0
        if key == "auroc" and not count_by_class(labels, 0)[is_present].any():
            return "in which no class is both present and absent"
        return "without any tag" if key in TAG_SCORES and not is_present.any() else ""

    def one_against_rest(
        self, labels: np.ndarray, outputs: np.ndarray | None, likeliest: np.ndarray | None
    ) -> Tags | None:
        return None if outputs is None else Tags(self.num_outputs, labels, outputs)

    def predictions(self, outputs: Tensor, top: int) -> list[np.ndarray]:
        return list(outputs.to("cpu", copy=True).numpy())

    def prediction_record(self, prediction: np.ndarray) -> dict[str, Any]:
        """The tags whose probability is over a half, and every class's probability."""
        chances = self.probabilities(torch.from_numpy(prediction)).tolist()
        return {
            "tags": [self.class_names[number] for number in np.flatnonzero(prediction > 0)],
            "probabilities": dict(zip(self.class_names, map(significant_digits, chances), strict=True)),
        }

    def prediction_row(self, prediction: np.ndarray) -> dict[str, Any]:
        record = self.prediction_record(prediction)
        chances = {f"probability_{name}": chance for name, chance in record["probabilities"].items()}
        return {"tags": _TAG_SEPARATOR.join(record["tags"]), **chances}

    def analyse(
        self, keys: Sequence[str], labels: np.ndarray, outputs: np.ndarray | None, likeliest: np.ndarray | None
    ) -> Analysis:
        assert outputs is not None
        return reports.analyse_tags(keys, Tags(self.num_outputs, labels, outputs), self.class_names)

    def label_doubts(self, outputs: Tensor, labels: np.ndarray) -> np.ndarray:
        """The probability that a known value is wrong, less that it is right, for the sample's most doubtful class."""
        return self._doubts_by_class(outputs, labels).max(1)

    def doubted_classes(self, outputs: Tensor, labels: np.ndarray) -> list[str]:
        doubts = self._doubts_by_class(outputs, labels)
        return [self.class_names[row.argmax()] if row.max() > 0 else "" for row in doubts]

    def _doubts_by_class(self, outputs: Tensor, labels: np.ndarray) -> np.ndarray:
        chances = self.probabilities(outputs).numpy()
        of_label = np.where(labels == 1, chances, 1 - chances)
        return np.where(labels == UNKNOWN, -1, 1 - 2 * of_label)


def _negatives_per_positive(labels: np.ndarray) -> Tensor:
    """torch's `pos_weight`, with which a class's positives weigh as much as its negatives. 1 if it lacks either."""
    positives, negatives = count_by_class(labels, 1), count_by_class(labels, 0)
    has_both = (positives > 0) & (negatives > 0)
    return torch.from_numpy(np.where(has_both, negatives / np.maximum(positives, 1), 1)).float()


def _masked_bce(outputs: Tensor, targets: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(outputs, targets.clamp(min=0), weight=(targets != UNKNOWN).float())


def _divergence(outputs: Tensor, teacher_outputs: Tensor, temperature: float) -> Tensor:
    """Each class's Kullback-Leibler divergence, which is the cross-entropy less the teacher's own entropy."""
    student, teacher = outputs / temperature, teacher_outputs / temperature
    cross_entropy = F.binary_cross_entropy_with_logits(student, teacher.sigmoid())
    entropy = F.binary_cross_entropy_with_logits(teacher, teacher.sigmoid())
    return temperature**2 * (cross_entropy - entropy)


def _training_loss(
    outputs: Tensor, targets: Tensor, weights: ClassWeights, positive_weights: ClassWeights, config: OptimConfig
) -> Tensor:
    """An unknown value gets the weight 0, and still counts in the mean's divisor.

    Dividing by the number of known values would weigh a sample by which others share its rank and its micro-batch.
    """
    weight = (targets != UNKNOWN).float()
    class_weights = weights.beside(outputs)
    if class_weights is not None:
        weight = weight * class_weights
    targets = targets.clamp(min=0) * (1 - config.label_smoothing) + config.label_smoothing / 2
    if config.bce_threshold is not None:
        targets = (targets > config.bce_threshold).float()
    return F.binary_cross_entropy_with_logits(outputs, targets, weight, pos_weight=positive_weights.beside(outputs))
