"""Step 0 of fine-tuning: the features of the training set, computed once, and a new head fitted to them.

A head that starts from nothing sends large, meaningless gradients into the backbone, and spoils the features that it
is about to need. A fitted one does not. It is also a good model by itself, which the later steps have to beat.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dtrain.data.loading import streams
from dtrain.data.loading.prefetch import Batch, Prefetcher
from dtrain.data.sampling import folds
from dtrain.data.sources.base import Source
from dtrain.distributed.world import World
from dtrain.engine.neighbours import knn_top1
from dtrain.errors import UserError
from dtrain.models.head_inputs import HeadInputs
from dtrain.optim.linear_head import FOLDS, NEVER_HELD_OUT, LinearHead, Samples, fit_linear_head
from dtrain.runs.plan import Plan
from dtrain.runtime.logs import log, slow_call, track

Batches = Iterable[tuple[Batch, Tensor]]
RunModel = Callable[[nn.Module, Prefetcher, str], Batches]  # over the split of that name, as `validation.run_model`


class LinearProbe:
    """Every rank must build one, and call its methods in the same order. Each keeps its own part of the features.

    Throughout, `train_set` is the source that training reads, with its cache.
    """

    def __init__(self, plan: Plan, world: World) -> None:
        self._plan, self._world = plan, world
        self._heads = _heads_of(plan, world.device)
        self._width = sum(head.weight.shape[1] for head in self._heads)
        self._train: Samples | None = None  # kept only for the nearest neighbours
        self._scored: list[tuple[Tensor, Tensor]] = []
        self.reports_knn = not plan.total_steps and plan.task.label_form == "class"

    def fit_head(self, train_set: Source, run_model: RunModel, may_stop: Callable[[], object]) -> None:
        """Overwrite the model's head. `may_stop` is a collective, which raises if the ranks agree to stop."""
        plan, task = self._plan, self._plan.task
        samples = self._training_samples(train_set, run_model)
        self._train = samples if self.reports_knn else None

        labels = samples.labels
        centre, spread = torch.tensor(0.0), torch.tensor(1.0)
        if task.label_form == "numbers":  # they may be in any unit, and the weight decay must not depend on it
            labels = labels.reshape(len(labels), task.num_outputs).double()
            centre, spread = _mean_and_std(labels, self._world)
            labels = (labels - centre) / spread
        plain = replace(plan.config, label_smoothing=0.0, bce_threshold=None)
        if plain.balance_classes and not plain.class_weights:  # the probe sees each sample once, so it weights them
            plain = replace(plain, balance_loss=True)
        loss = task.losses(task.loss_names[0], plain, plan.dataset.splits["train"]).train
        with slow_call("Fitting the head"):
            head = fit_linear_head(samples._replace(labels=labels), task.num_outputs, loss, self._world, may_stop)
        self._write(head._replace(weight=head.weight * spread.view(-1, 1), bias=head.bias * spread + centre))
        log.info(f"Probe: a head on {self._width:,} frozen features; cross-validation chose the decay {head.decay:.2g}")

    def keeping_features(self, model: nn.Module, batches: Batches) -> Iterator[tuple[Batch, Tensor]]:
        """The same `batches` of an evaluation, whose features `knn_score` then takes."""
        self._scored = []
        with HeadInputs(model, self._plan.task.num_outputs) as inputs:
            for batch, outputs in batches:
                self._scored.append((inputs.take().cpu(), batch.labels.to("cpu", copy=True)))
                yield batch, outputs

    def knn_score(self, train_set: Source, run_model: RunModel) -> dict[str, float]:
        held_out = self._joined(self._scored)
        # An earlier start may have fitted the head.
        train = self._train = self._train or self._training_samples(train_set, run_model)
        with slow_call("Finding the nearest neighbours"):
            top1 = knn_top1((train.features, train.labels), held_out, self._plan.task.num_outputs, self._world)
        return {"knn_top1": top1}

    def _training_samples(self, train_set: Source, run_model: RunModel) -> Samples:
        """This rank's part of the training set, prepared as for evaluation."""
        plan, transform = self._plan, self._plan.parts.eval_transform
        config = replace(plan.config, cache="none", cache_max_side=None)  # no second one
        stream = streams.eval_stream(train_set, config, self._world, plan.task, transform=transform, forgiving=True)
        found, indices = [], [np.zeros(0, np.int64)]
        with closing(stream), HeadInputs(plan.model, plan.task.num_outputs) as inputs:
            for batch, _ in track(run_model(plan.model, stream, "train"), stream.sampler.steps, "Computing features"):
                found.append((inputs.take().cpu(), batch.labels.to("cpu", copy=True)))
                indices.append(batch.indices.copy())
        features, labels = self._joined(found)
        if self._world.any(not features.isfinite().all()):
            raise UserError("The model's features are not finite. Check its weights, or give --precision fp32.")
        return Samples(features, labels, torch.from_numpy(self._folds()[np.concatenate(indices)]))

    def _folds(self) -> np.ndarray:
        """A group stays in one fold, or the decay that is chosen would be too weak for a new patient."""
        source, seed = self._plan.dataset.splits["train"], self._plan.config.seed
        strata = self._plan.task.strata(source.labels) if source.labels_at_hand else np.zeros(len(source), np.int64)
        if source.groups and len(source.groups.names) > 1:
            count = min(FOLDS, len(source.groups.names))
            dealt = folds.deal_groups(strata, source.groups, [1 / count] * count, seed)
        else:
            dealt = folds.deal_samples(strata, FOLDS, seed)
        # A fit that has not seen a class does best on it by knowing nothing, so it would vote for the strongest decay.
        found, in_folds = np.unique(np.unique(strata * FOLDS + dealt) // FOLDS, return_counts=True)
        return np.where(np.isin(strata, found[in_folds == 1]), NEVER_HELD_OUT, dealt)

    def _joined(self, batches: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """The features and the labels of all batches, of which a rank may have none."""
        nothing = torch.zeros(0, self._width), self._plan.task.example_labels(1)[:0]
        features, labels = (torch.cat(parts) for parts in zip(nothing, *batches, strict=True))
        return features, labels

    @torch.no_grad()
    def _write(self, fitted: LinearHead) -> None:
        """A model with two heads averages their outputs."""
        parts = fitted.weight.split([head.weight.shape[1] for head in self._heads], dim=1)
        for head, weight in zip(self._heads, parts, strict=True):
            head.weight.copy_(len(parts) * weight.reshape(head.weight.shape))
            head.bias.copy_(fitted.bias)


def _heads_of(plan: Plan, device: torch.device) -> list[Any]:
    """The last layers that evaluation uses, in the order of their features. It leaves the model in evaluation mode."""
    with HeadInputs(plan.model, plan.task.num_outputs) as inputs, torch.no_grad():
        plan.model.eval()(torch.zeros(1, *plan.config.eval_input_shape, device=device))
    heads: list[Any] = list(inputs.heads)
    if not heads or any(head.bias is None or head.weight.shape[2:].numel() > 1 for head in heads):
        raise UserError(f"--probe: {plan.config.model} does not end in a linear layer with a bias. Give --no-probe.")
    return heads


def _mean_and_std(values: Tensor, world: World) -> tuple[Tensor, Tensor]:
    """Every rank must call this, with its own rows of `values`. A constant column gets the std 1."""
    everyones = torch.cat(world.all_gather(values))
    std = everyones.std(0, correction=0)
    return everyones.mean(0), std.where(std > 0, 1)
