"""A script for torchrun: many evaluations in one launch. Each rank writes all its results to scores-RANK.json."""

import json
from pathlib import Path

import known_outputs
import torch
import torch.distributed as dist
import torchmetrics
from torchmetrics import classification

EVAL_BATCH_SIZES = (1, 10, 64)


def whole_split(outputs, labels):
    """Its scores tell how many samples it got, in which order, and how often it has been called with all of them."""
    if len(labels) == 53:
        calls.append(len(labels))
    in_order = torch.arange(len(labels)).double() @ (labels + outputs[:, 0].double())
    return {"seen": len(labels), "in_order": in_order, "calls": len(calls)}


def of_classes():
    # The collection computes one state for both precision and recall.
    collection = {
        "micro_precision": classification.MulticlassPrecision(6, average="micro"),
        "weighted_recall": classification.MulticlassRecall(6, average="weighted"),
        "weighted_f1": classification.MulticlassF1Score(6, average="weighted"),
        "matthews": classification.MulticlassMatthewsCorrCoef(6),
    }
    return {
        "whole_split": whole_split,
        "kappa": classification.MulticlassCohenKappa(6),
        "collection": torchmetrics.MetricCollection(collection),
    }


def of_values():
    return {"pearson": torchmetrics.PearsonCorrCoef(), "spearman": torchmetrics.SpearmanCorrCoef()}


dist.init_process_group("gloo")
results = {}
for size in EVAL_BATCH_SIZES:
    calls = []
    results[f"classes-{size}"] = known_outputs.train_on(
        *known_outputs.classification(),
        parts={"metric": of_classes()},
        metric=known_outputs.OF_CLASSES,
        eval_batch_size=size,
        out=f"classes-{size}",
    )
for size, scale in zip(EVAL_BATCH_SIZES, (1, 1e-8, 1e6), strict=True):
    results[f"values-{scale:g}"] = known_outputs.train_on(
        *known_outputs.regression(scale),
        parts={"metric": of_values()} if scale == 1 else None,
        metric=known_outputs.OF_VALUES,
        loss="mse",
        eval_batch_size=size,
        out=f"values-{scale:g}",
    )
for size in (1, 10):
    results[f"tags-{size}"] = known_outputs.train_on(
        *known_outputs.tags(),
        parts={"metric": {"hamming": classification.MultilabelHammingDistance(6, average="micro", ignore_index=-1)}},
        task="multi-label",
        minus_one="unknown",  # no sample lacks a fox
        metric=known_outputs.OF_TAGS,
        eval_batch_size=size,
        out=f"tags-{size}",
    )
results["vectors"] = known_outputs.train_on(
    *known_outputs.regression(1, width=[3]), metric=known_outputs.OF_VALUES, loss="mse", out="vectors"
)
scores = {name: {"val": result.val, "test": result.test} for name, result in results.items()}
Path(f"scores-{dist.get_rank()}.json").write_text(json.dumps(scores))
dist.barrier()
dist.destroy_process_group()
