"""The questions that the rest of dtrain asks about labels and outputs.

Three words are kept apart throughout:

- A *label* is what the data says of a sample, such as the class number 3.
- A *target* is what the loss compares with. It is the label itself, or under Mixup and CutMix a blend of two labels.
- An *output* is what the model says of a sample, in float32.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dtrain.config import DataConfig, OptimConfig
from dtrain.config.labels import LabelForm
from dtrain.errors import UserError, did_you_mean
from dtrain.tasks.metrics.base import Metric
from dtrain.tasks.one_against_rest import RANKED, OneAgainstRest
from dtrain.tasks.resampling import Statistic

# (outputs, targets) -> the mean over the samples given. Being a plain mean is what lets ranks and micro-batches
# each take a part of a batch, and add up to exactly the whole.
Loss = Callable[[Tensor, Tensor], Tensor]
LOWER_IS_BETTER = ("loss", "mae", "rmse", "ece")  # among the built-in scores


class LabelledData(Protocol):
    """What a task may know of a data set."""

    name: str
    classes: Sequence[str] | None  # None if the labels are bare numbers
    labels: Any  # an array with a row for each sample; the first use may read the whole data set
    label_form: LabelForm | None  # what the labels are known to be, where they are vectors

    def label_shape(self) -> tuple[int, ...]:
        """() if a label is one number, and (K,) if it is a vector."""


class Losses(NamedTuple):
    train: Loss
    evaluation: Loss


@dataclass(frozen=True)
class Analysis:
    """What an evaluation shows besides its scores. Each key becomes a file's name, or a picture's tag."""

    tables: dict[str, list[Sequence[Any]]] = field(default_factory=dict)  # rows, the header first
    pictures: dict[str, Image.Image] = field(default_factory=dict)
    mistakes: dict[int, str] = field(default_factory=dict)  # the rows whose images are worth showing, with captions


class Task(ABC):
    """One kind of target. A run chooses its task once, and nothing downstream asks which it got.

    A subclass sets the four class attributes and writes the abstract methods. The other methods have defaults that
    suit labels which are plain numbers or vectors.
    """

    name: ClassVar[str]  # what `--task` takes
    label_dtype: ClassVar[torch.dtype]  # of a batch's labels
    loss_names: ClassVar[tuple[str, ...]]  # what `--loss` takes; the first is the default
    default_best_by: ClassVar[str]  # the score that picks best.pt
    label_form: ClassVar[LabelForm] = "numbers"  # what the sources must read as a label
    metric_names: ClassVar[tuple[str, ...]] = ()  # what `--metric` takes

    def __init__(self, num_outputs: int, class_names: Sequence[str] = ()) -> None:
        self.num_outputs = num_outputs  # the size of the model's head
        self.class_names = list(class_names)

    # Building the task.

    @classmethod
    @abstractmethod
    def for_data(cls, config: DataConfig, data: LabelledData, class_list: Sequence[str]) -> Self:
        """The task with a head that fits the training set. `class_list` is empty if nothing names the classes."""

    def settings(self) -> dict[str, Any]:
        """The settings that this task decides, for the run's `config.toml`."""
        return {"task": self.name, "num_classes": None}

    def describe(self) -> str:
        """A few words for the line that opens a run."""
        return self.name

    # Labels and targets.

    def find_bad_label(self, labels: np.ndarray) -> tuple[int, str] | None:
        """The first label that this task cannot train on: its row, and what is wrong with it."""
        return None

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """A stratum's number for each sample. `--val-fraction` and `--folds` take the same part of every stratum."""
        return np.zeros(len(labels), np.int64)

    def absent_classes(self, labels: np.ndarray) -> list[str]:
        """The classes that none of these samples has."""
        return []

    def mixed_targets(self, labels: Tensor, partners: Tensor, own_share: Tensor) -> Tensor:
        """The float32 targets of samples that are mixed with others, whose labels are `partners`.

        `own_share`, [N], is the weight of each sample's own label.
        """
        return partners.lerp(labels, own_share.view(-1, *[1] * (labels.ndim - 1)))

    def kept_labels(self, labels: Tensor) -> np.ndarray:
        """A copy of a batch's labels, as an evaluation keeps them."""
        return labels.to("cpu", copy=True).numpy()

    def bytes_of_a_sample(self) -> int:
        """The memory that an evaluation needs to keep one sample's outputs and label."""
        return 4 * self.num_outputs + self.kept_labels(self.example_labels(1)).nbytes

    @abstractmethod
    def example_labels(self, count: int) -> Tensor:
        """Made-up, varied labels, with which the model, the step and the metrics are tried before training."""

    def readable_label(self, label: Any) -> Any:
        """One label, from `labels.tolist()`, as it should appear in a table or a caption."""
        return label

    def summarize_labels(self, labels: np.ndarray | None) -> str:
        """One line on the training labels, for the opening of a run. They are None if only a scan would give them."""
        if labels is None:
            return ""
        return f"targets: {labels.min():g} to {labels.max():g}, mean {labels.mean():g}"

    def describe_labels(self, labels: Mapping[str, np.ndarray]) -> list[str]:
        """Lines that sum up each split's labels, for `dtrain doctor`."""
        return [f"{split} {self.summarize_labels(values)}" for split, values in labels.items()]

    # Outputs, losses and metrics.

    def outputs_from(self, logits: Tensor) -> Tensor:
        """The model's logits, [N, num_outputs], as the losses and the metrics take them."""
        return logits.float()

    def probabilities(self, outputs: Tensor) -> Tensor:
        """The outputs as probabilities, if they stand for such, and otherwise unchanged."""
        return outputs

    def guesses(self, outputs: Tensor) -> Tensor:
        """The labels that the model would give."""
        return outputs

    def likeliest(self, outputs: Tensor) -> np.ndarray | None:
        """Each sample's likeliest class and its probability, where those can stand in for all its outputs."""
        return None

    def needs_outputs(self, keys: Sequence[str]) -> bool:
        """Whether the scores `keys` take more of a sample than `likeliest` gives."""
        return self.likeliest(torch.zeros(1, self.num_outputs)) is None or any(key in RANKED for key in keys)

    def check_loss_name(self, name: str) -> None:
        if name not in self.loss_names:
            raise UserError(
                f"--loss {name}: {self.name} takes {', '.join(self.loss_names)} or file.py:function."
                f"{did_you_mean(name, self.loss_names)}"
            )

    @abstractmethod
    def losses(self, name: str, config: OptimConfig, train_data: LabelledData | None) -> Losses:
        """The loss `name`, one of `loss_names`. `train_data` is None where nothing is trained."""

    def distillation_loss(self, label_loss: Loss, temperature: float) -> Loss:
        """How far a student's outputs are from its teacher's. `label_loss` is the run's loss against the labels."""
        raise UserError(f"--task {self.name} has no loss for distillation. Call your teacher in a --train-step.")

    @abstractmethod
    def default_metrics(self, topk: Sequence[int]) -> list[Metric]:
        """The means over samples that every run reports besides the loss."""

    def uninformative_scores(self) -> set[str]:
        """Scores that are recorded, but not worth showing on the console."""
        return set()

    def trivial_scores(self, labels: np.ndarray) -> tuple[str, dict[str, float]]:
        """An answer that ignores the images, in words, and its scores on these labels."""
        return "", {}

    def why_undefined(self, key: str, labels: np.ndarray) -> str:
        """If no model has the score `key` on these labels, the words that complete "a split ..."."""
        return ""

    def one_against_rest(
        self, labels: np.ndarray, outputs: np.ndarray | None, likeliest: np.ndarray | None
    ) -> OneAgainstRest | None:
        """Some samples class by class, for macro averages and curves. None without classes."""
        return None

    def statistic(
        self, key: str, labels: np.ndarray, outputs: np.ndarray | None, likeliest: np.ndarray | None
    ) -> Statistic | None:
        """Any of `metric_names` that is no macro average, as a function of the samples' weights."""
        return None

    # Predictions.

    @abstractmethod
    def predictions(self, outputs: Tensor, top: int) -> list[Any]:
        """What the model says of each sample, in plain Python values. `top` limits a ranking."""

    def prediction_record(self, prediction: Any) -> dict[str, Any]:
        """One prediction as the fields of a JSON object."""
        return {"value": prediction}

    def prediction_row(self, prediction: Any) -> dict[str, Any]:
        """One prediction as the cells of a CSV row, by column."""
        return self.prediction_record(prediction)

    def analyse(
        self, keys: Sequence[str], labels: np.ndarray, outputs: np.ndarray | None, likeliest: np.ndarray | None
    ) -> Analysis:
        """Where the model goes wrong on a whole split. `outputs` may be None only where there is `likeliest`."""
        return Analysis()

    def label_doubts(self, outputs: Tensor, labels: np.ndarray) -> np.ndarray:
        """For each sample, how firmly a model that never trained on it contradicts its label. 0 or less is not at all.

        For numbers it is the largest of the sample's errors, each in units of that target's root mean squared error.
        """
        errors = np.abs(outputs.numpy() - labels).reshape(len(labels), -1).astype(np.float64)
        typical = np.sqrt(np.square(errors).mean(0))
        return (errors / np.where(typical > 0, typical, 1)).max(1)

    def doubted_classes(self, outputs: Tensor, labels: np.ndarray) -> list[str] | None:
        """If a label has a value for each class, the class that each sample's doubt is about, or "" if it has none."""
        return None


def significant_digits(value: float) -> float:
    """`value` without the digits that float32 does not hold."""
    return float(f"{value:.6g}")


class ClassWeights:
    """A weight for each class, or None. It takes the outputs' device and type at its first use."""

    def __init__(self, weights: Tensor | None) -> None:
        self._weights = weights

    def beside(self, outputs: Tensor) -> Tensor | None:
        if self._weights is not None:
            self._weights = self._weights.to(outputs)
        return self._weights


def given_weights(config: OptimConfig, num_classes: int) -> Tensor | None:
    """`--class-weights`, if it was given."""
    if not config.class_weights:
        return None
    if len(config.class_weights) != num_classes:
        raise UserError(
            f"--class-weights has {len(config.class_weights)} values for {num_classes} classes. Give one each."
        )
    return torch.tensor(config.class_weights)
