"""`dtrain eval`."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dtrain import models
from dtrain.commands.error_analysis import Verdicts, write_analysis
from dtrain.config import Config
from dtrain.data.loading import streams
from dtrain.data.loading.bad_samples import BadSamples
from dtrain.data.loading.prefetch import Batch
from dtrain.data.splits import open_splits
from dtrain.distributed.devices import autocast_dtype
from dtrain.distributed.launch import launch
from dtrain.engine import validation
from dtrain.optim.losses import build_losses
from dtrain.runs import inference_setup
from dtrain.runtime import logs
from dtrain.runtime.logs import log, track


def evaluate_run(run: str | None, ema: bool, split: str | None, out: str | None, **flags: Any) -> dict[str, Any] | None:
    """The scores on rank 0, and None on the others."""
    with launch(Config(**flags)) as (world, _):
        logs.configure_logging(world.rank)
        config, weights = inference_setup.open_subject(run, ema, flags)
        for name in ("loss", "metric", "eval_transform"):
            if (getattr(config, name) or "").startswith(models.GIVEN):
                log.warning(f"This run's {name} was passed in from Python, so the built-in one stands in.")
                config = replace(config, **{name: None})  # type: ignore[arg-type]
        head = {"num_classes": weights.outputs} if weights.outputs and config.task != "regression" else {}
        splits = open_splits(replace(config, **head), world, classes=weights.classes or None)  # type: ignore[arg-type]
        if not weights.settings:
            inference_setup.check_published_head(weights, splits.classes, config)
        source, regression = splits.pick(split, "val", "test"), splits.num_classes is None
        config, model = inference_setup.ready_model(config, weights, source, splits.num_classes or 1, world)
        loss = build_losses(
            replace(config, loss=config.loss or ("huber" if regression else "cross-entropy")), regression, None, None
        )[1]
        stream = streams.eval_stream(source, config, world, splits.num_classes)
        bad, seen = BadSamples(config.max_bad_samples), []
        log.info(f"Evaluating {weights.name} on {source.name}")

        def noted(batches: Iterator[tuple[Batch, torch.Tensor]]) -> Iterator[tuple[Batch, torch.Tensor]]:
            for batch, logits in track(batches, stream.sampler.steps, "Evaluating"):
                confidence, guess = logits.float().reshape(len(logits), -1).softmax(1).max(1)
                seen.append((batch.indices, *(part.cpu().numpy() for part in (batch.labels, guess, confidence))))
                yield batch, logits

        batches = validation.outputs(model, stream, world, autocast_dtype(config.precision, world.device), bad)
        result: dict[str, Any] = validation.evaluate(noted(batches), validation.build_scorer(config, loss, regression))
        stream.loader.close()
        verdicts = Verdicts(
            *map(np.concatenate, zip(*(part for own in world.all_gather(seen) for part in own), strict=True))
        )
        name = (
            next(name for name, other in splits.sources.items() if other is source)
            if "data" not in flags
            else Path(config.data).name[:40]
        )
        folder = (
            Path(out).expanduser()
            if out
            else inference_setup.default_out(run, "eval", name.partition("?")[0].replace("/", "-"))
        )
        if world.rank == 0 and folder and not regression and (out or os.access(folder.parent.parent, os.W_OK)):
            write_analysis(folder, verdicts, stream, splits.class_names)
    return result | ({"bad_samples": bad.known} if bad.known else {}) if world.rank == 0 else None
