"""All the metrics of a run, under keys that do not collide, and the one that picks the best checkpoint."""

import math
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrain.config.values import score_key
from dtrain.distributed.world import World
from dtrain.errors import UserError, format_bytes
from dtrain.runtime import resources, user_code
from dtrain.runtime.logs import log
from dtrain.tasks.base import Loss, Task
from dtrain.tasks.metrics.base import Metric, SampleMean, rounded
from dtrain.tasks.metrics.function import UsersFunction
from dtrain.tasks.metrics.whole_split import BuiltInScores

# These stand beside the scores in TensorBoard or in `summary.json`.
_RESERVED_KEYS = ("count", "step", "lr", "grad_norm", "samples", "skipped_steps", "bad_samples")
_BYTES_BETWEEN_RELEASES = 2**26  # of outputs
_TRIAL_BATCH_SIZES = (2, 3, 4, 7)
_FEWEST_TRIAL_SAMPLES = 100  # so that two readings of a metric hardly agree by chance
_MOST_TRIAL_VALUES = 2**22  # samples times outputs


@dataclass(frozen=True)
class BestBy:
    """The score that picks best.pt."""

    key: str
    higher_is_better: bool
    own_metrics: tuple[str, ...] = ()  # the names of the user's metrics that it may rest on

    def is_better(self, scores: Mapping[str, float], best: Mapping[str, float] | None) -> bool:
        """Whether `scores` beat `best`. Scores that are not finite never do."""
        key = next((key for key in scores if plain_key(key) == plain_key(self.key)), None)
        if key is None:
            raise UserError(f"--best-by {self.key}: validation gave no such score, only {', '.join(scores)}.")
        if not (math.isfinite(scores["loss"]) and math.isfinite(scores[key])):
            return False
        if best is None:
            return True
        if self.higher_is_better:
            return scores[key] > best[key]
        return scores[key] < best[key]


class Metrics:
    """The loss, the task's default metrics, the built-in ones in `names`, and the user's own.

    Args:
        task: The run's task.
        loss: The loss of evaluation.
        topk: The accuracies to report.
        names: Built-in metrics, spelled with hyphens or underscores.
        own: The user's functions and torchmetrics objects, by name.
    """

    def __init__(
        self, task: Task, loss: Loss, topk: Sequence[int], names: Sequence[str], own: Mapping[str, Any]
    ) -> None:
        self._task = task
        self._loss = SampleMean("loss", loss, higher_is_better=False)
        self._built_in = task.default_metrics(topk)
        self._built_in += _named_metrics(task, [task.default_best_by, *names], ["loss", *_keys_of(self._built_in)])
        self._taken = {*_RESERVED_KEYS, "loss", *_keys_of(self._built_in)}
        self._own = {name: _adapt(name, metric, task) for name, metric in own.items()}
        self._curves: dict[str, list[str]] = {}  # for each of those, the keys that get a `train/` curve
        self._untried = self._learn_own_keys()
        self._samples = 0
        self._bytes_since_release = 0

    def _all(self) -> list[Metric]:
        return [self._loss, *self._built_in, *self._own.values()]

    def _learn_own_keys(self) -> list[str]:
        """Try the user's metrics on made-up outputs: a bug then shows before training, and so do a dict's keys.

        Returns the names of those that are not defined on such outputs, and whose keys are therefore unknown.
        """
        if not self._own:
            return []
        outputs, labels = _made_up_samples(self._task)
        untried, seen = [], set()
        for name, metric in self._own.items():
            metric.keys = metric.try_out(outputs, labels)
            self._curves[name] = _means_over_samples(metric, outputs, labels)
            if not metric.keys:
                untried.append(name)
            for key in metric.keys:
                if key in seen:
                    raise UserError(f"Two metrics report {key}. Rename one.")
                seen.add(key)
        return untried

    def refuse_doubts(self) -> None:
        """Stop if it is not clear what a user's metric takes or gives."""
        for metric in self._own.values():
            if metric.doubt:
                raise UserError(metric.doubt)

    def check_can_pick(self, best_by: BestBy, labels: np.ndarray) -> None:
        """Stop if the score that picks best.pt is not defined on a validation set with these labels."""
        lack = self._task.why_undefined(best_by.key, labels)
        if lack:
            raise UserError(
                f"--best-by {best_by.key} is not defined on a validation set {lack}. Choose another score, such as "
                "--best-by loss, or another validation set."
            )

    def check_memory(self, samples: int, world: World, besides: Mapping[str, float] | None = None) -> None:
        """Every rank must call this. It stops unless there is room to score `samples`, and for the bytes `besides`."""
        on_this_node = (world.local_size - 1) / world.size  # rank 0's own rows are among the gathered ones
        needs = {
            ", ".join(metric.keys): samples * (on_this_node * metric.kept_bytes + metric.gathered_bytes)
            for metric in self._all()
        } | dict(besides or {})
        total, free = world.broadcast((sum(needs.values()), max(resources.free_memory(), 0)))
        if total > free:
            names = ", ".join(name for name, need in needs.items() if need)
            raise UserError(
                f"Scoring {samples:,} samples of {self._task.num_outputs:,} outputs needs {format_bytes(total)} of "
                f"memory for {names}, and {format_bytes(free)} is free. Give the job more memory, or leave such "
                "scores out of --metric and --best-by, or score a smaller split."
            )

    def free_key(self, key: str) -> str:
        """The key under which a user's score is reported. It must not replace one of dtrain's."""
        return f"own_{key}" if key in self._taken else key

    def _keyed(self, metric: Metric, scores: Mapping[str, Any]) -> dict[str, Any]:
        if metric not in self._own.values():
            return dict(scores)
        return {self.free_key(key): value for key, value in scores.items()}

    def reset(self, split_size: int) -> None:
        self._samples = 0
        for metric in self._all():
            metric.reset(split_size)

    def update(self, outputs: Tensor, labels: Tensor) -> None:
        self._samples += len(labels)
        for metric in self._all():
            metric.update(outputs, labels)
        # What is kept of a batch fences in the blocks that it has freed, and torch's aligned blocks do not fit there
        # again. With a large head, the process would grow by twice the outputs.
        self._bytes_since_release += outputs.nbytes
        if self._bytes_since_release > _BYTES_BETWEEN_RELEASES:
            resources.release_freed_memory()
            self._bytes_since_release = 0

    def compute(self, world: World) -> dict[str, float]:
        """Every rank must call this. It returns the whole split's scores, and its `count` of samples."""
        scores: dict[str, float] = {"count": world.all_reduce_sum(self._samples)}
        if not scores["count"]:
            raise UserError("No image of the evaluation set is readable. Run `dtrain doctor` on it.")
        for metric in self._all():
            for key, value in self._keyed(metric, metric.compute(world)).items():
                scores[key] = rounded(value)
        return scores

    def of_batch(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """The scores of one training batch. The loss is not among them, because the train step gives its own."""
        scores: dict[str, Tensor] = {}
        for metric in self._built_in:
            scores |= metric.of_batch(outputs, labels)
        for name, keys in self._curves.items():
            try:
                values = self._own[name].of_batch(outputs, labels) if keys else {}
                scores |= {self.free_key(key): values[key] for key in keys}
            except Exception as error:  # a curve is never worth ending a run for
                log.warning(f"The metric {name} fails on a single batch ({error!r:.200}), so its train/ curve ends.")
                self._curves[name] = []
        return scores

    def of_samples(self, outputs: Tensor, labels: Tensor, keys: Collection[str]) -> dict[str, Tensor]:
        """Each sample's own value, [N], of those of `keys` that are the loss, or built-in means over samples."""
        values: dict[str, Tensor] = {}
        for metric in (self._loss, *self._built_in):
            if any(key in keys for key in metric.keys):
                values |= metric.of_samples(outputs, labels)
        return values

    def score_once(self, key: str, outputs: Tensor, labels: Tensor, world: World) -> float:
        """Every rank of `world` must call this. It returns the one score `key` of these samples."""
        metric = self._by_key()[key]
        metric.reset(len(labels))
        metric.update(outputs, labels)
        return self._keyed(metric, metric.compute(world))[key]

    def known_keys(self) -> list[str]:
        """The names of all scores that are known before the first evaluation."""
        return list(self._by_key())

    def reports(self, key: str) -> bool:
        return plain_key(key) in map(plain_key, self._by_key())

    def _by_key(self) -> dict[str, Metric]:
        found: dict[str, Metric] = {}
        for metric in self._all():
            found |= self._keyed(metric, dict.fromkeys(metric.keys, metric))
        return found

    def best_by(self, wanted: str, mode: str | None) -> BestBy:
        """The rule that `--best-by wanted --best-mode mode` means."""
        for key, metric in self._by_key().items():
            if plain_key(key) == plain_key(wanted):
                owners = tuple(name for name, own in self._own.items() if own is metric)
                return BestBy(key, _direction(key, mode, metric.direction_of(key)), owners)
        if self._untried:  # one of those may yet report it
            return BestBy(wanted, _direction(wanted, mode, None), tuple(self._untried))
        choices = list(dict.fromkeys([*self._by_key(), *self._task.metric_names]))
        raise UserError(
            f"--best-by {wanted} does not exist for this task. Use one of {', '.join(choices)}, "
            "or add your own --metric."
        )


def _made_up_samples(task: Task) -> tuple[Tensor, Tensor]:
    """The outputs and the labels of a model that is mostly right. They have every class, unless those are too many."""
    count = max(_FEWEST_TRIAL_SAMPLES, min(2 * task.num_outputs, _MOST_TRIAL_VALUES // task.num_outputs))
    labels = task.example_labels(count)
    noise = torch.rand(count, task.num_outputs, generator=torch.Generator().manual_seed(0)) - 0.5
    outputs = task.outputs_from(noise)
    targets = task.mixed_targets(labels, labels.roll(2, 0), own_share=(torch.arange(count) % 3 > 0).float())
    return outputs + targets if targets.shape == outputs.shape else outputs, labels


def _means_over_samples(metric: Metric, outputs: Tensor, labels: Tensor) -> list[str]:
    """The keys whose average over batches is their score on the whole. Of F1, say, such an average would be wrong."""
    count = sum(_TRIAL_BATCH_SIZES)
    outputs, labels = outputs[:count], labels[:count]
    try:
        whole = metric.of_batch(outputs, labels)
        parts = list(map(metric.of_batch, outputs.split(_TRIAL_BATCH_SIZES), labels.split(_TRIAL_BATCH_SIZES)))
    except Exception:  # a mean is defined on any batch
        return []
    totals = {
        key: sum(size * float(part.get(key, math.nan)) for size, part in zip(_TRIAL_BATCH_SIZES, parts, strict=True))
        for key in whole
    }
    return [key for key in whole if math.isclose(totals[key] / count, whole[key], rel_tol=1e-5, abs_tol=1e-7)]


def _direction(key: str, mode: str | None, higher_is_better: bool | None) -> bool:
    if mode:
        return mode == "max"
    if higher_is_better is None:
        raise UserError(f"--best-by {key}: say which is better, with --best-mode max or --best-mode min.")
    return higher_is_better


def plain_key(name: str) -> str:
    """`Balanced-Accuracy`, `balanced_accuracy` and the tag `val/balanced_accuracy` are one name."""
    return score_key(name).removeprefix("val/")


def _keys_of(metrics: Sequence[Metric]) -> list[str]:
    return [key for metric in metrics for key in metric.keys]


def _named_metrics(task: Task, names: Sequence[str], already: Sequence[str]) -> list[Metric]:
    wanted = [key for key in dict.fromkeys(map(plain_key, names)) if key not in already]
    for key in wanted:
        if key not in task.metric_names:
            known = ", ".join(name.replace("_", "-") for name in task.metric_names)
            raise UserError(
                f"--metric {key}: {task.name} takes {known} or file.py:function. It always has {', '.join(already)}."
            )
    return [BuiltInScores(wanted, task)] if wanted else []


def _adapt(name: str, metric: Any, task: Task) -> Metric:
    torchmetrics = sys.modules.get("torchmetrics")  # whoever made such an object has imported it
    if torchmetrics and isinstance(metric, torchmetrics.Metric | torchmetrics.MetricCollection):
        from dtrain.tasks.metrics.adapter import TorchMetric

        return TorchMetric(name, metric, task)
    if isinstance(metric, type) or not user_code.accepts(metric, 2):
        raise UserError(f"The metric {name} must be a function of (outputs, labels), or a torchmetrics object.")
    return UsersFunction(name, metric, task)
