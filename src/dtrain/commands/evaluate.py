"""`dtrain eval`: score a run, or pretrained weights, on every sample of a split."""

import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from dtrain.commands.eval_files import Scored, write_eval_files
from dtrain.commands.eval_intervals import find_intervals, log_intervals
from dtrain.config import Config
from dtrain.config.python_objects import is_placeholder
from dtrain.data.index.spelling import SPLITS
from dtrain.data.loading import streams
from dtrain.data.loading.bad_samples import BadSamples
from dtrain.data.loading.prefetch import Batch, Prefetcher
from dtrain.data.sources.base import WHOLE, Source
from dtrain.distributed.devices import autocast_dtype
from dtrain.distributed.launch import launch
from dtrain.distributed.world import World
from dtrain.engine import validation
from dtrain.runs import inference_setup, parts, weights_checks
from dtrain.runs.parts import Objects
from dtrain.runs.resolve import resolve
from dtrain.runs.scored_split import ScoredSplit, split_to_score
from dtrain.runtime.logs import configure_logging, log
from dtrain.runtime.progress import track
from dtrain.tasks import Task
from dtrain.tasks.base import significant_digits
from dtrain.tasks.metrics.collection import Metrics
from dtrain.tasks.metrics.function import MAX_WHOLE_SPLIT_VALUES
from dtrain.tasks.scored_samples import ScoredSamples
from dtrain.trackers.console import format_scores

# With only these, a run's own split is scored as the run itself scored it.
_FLAGS_THAT_KEEP_THE_OUTPUTS = {
    "data", "data_root", "metric", "topk", "batch_size", "eval_batch_size", "workers", "worker_type", "device",
    "threads", "deterministic", "hang_timeout", "fetch_timeout", "cache", "cache_in", "cache_dir", "cache_size",
}  # fmt: skip


class Evaluation(NamedTuple):
    scores: dict[str, Any]  # with their intervals, and the remarks `groups`, `bad_samples` and `left_out` if due
    text: str  # the scores as one line


class SplitResults(NamedTuple):
    """What one pass over a split leaves on rank 0."""

    scores: dict[str, float]
    samples: ScoredSamples
    predictions: list[Scored]
    split: ScoredSplit
    folder_name: str  # in RUN/eval/
    hidden_scores: set[str]
    metrics: Metrics
    stream: Prefetcher  # it is closed, but can still read single images
    bad_samples: BadSamples


def evaluate_run(run: str | None, ema: bool, split: str | None, out: str | None, **flags: Any) -> Evaluation | None:
    """Every rank must call this. It returns the result on rank 0, and None on the others."""
    with launch(Config(**flags)) as (world, _):
        configure_logging(world.rank)
        results = score_split(run, ema, split, flags, world)
        if results is None:
            return None
        scores, samples, hidden = results.scores, results.samples, results.hidden_scores
        intervals = find_intervals(scores, samples, results.metrics, world.device)
        log_intervals(scores, intervals, samples, hidden)
        folder = Path(out).expanduser() if out else default_folder(run, results.folder_name)
        if folder:
            write_eval_files(folder, results.predictions, samples, results.stream)
    remarks: dict[str, Any] = {}
    for key, (low, high) in intervals.items():  # as plain numbers, since programs go through the object's values
        remarks |= {f"{key}_low": significant_digits(low), f"{key}_high": significant_digits(high)}
    if samples.groups is not None:
        remarks["groups"] = len(set(samples.groups))
    if results.bad_samples.known:
        remarks["bad_samples"] = results.bad_samples.known
    if results.split.left_out:
        remarks["left_out"] = results.split.left_out
    return Evaluation(scores | remarks | scores, format_scores(scores, hidden))  # a user's score may end in _low too


def score_split(
    run: str | None, ema: bool, split: str | None, flags: dict[str, Any], world: World
) -> SplitResults | None:
    """Every rank must call this. It runs the model over the split, and returns the results on rank 0."""
    trained = inference_setup.open_weights(run, ema, flags)
    if split is None and "test_data" in flags and "val_data" not in flags:
        split = "test"
    chosen = split_to_score(trained, split, world)
    weights, source, task = trained.weights, chosen.source, chosen.dataset.task
    given = _without_python_objects(chosen.config)
    weights_checks.check_head(weights, chosen.dataset.class_list, given)
    config = resolve(given, source, task, weights)
    weights_checks.note_published_test_settings(weights, config)
    model = inference_setup.model_on_device(config, weights, task.num_outputs, world)
    loss = parts.load_losses(config, task, Objects(), train_data=None).evaluation
    metrics = parts.load_metrics(config, task, loss, Objects())

    log.info(f"Evaluating {weights.name} on {source.name}")
    bad_samples = BadSamples(config.max_bad_samples)
    scored: list[Scored] = []
    arrays_by_batch: list[ScoredSamples] = []
    stream = streams.eval_stream(source, config, world, task, transform=parts.load_part("eval_transform", config))

    def batches() -> Iterator[tuple[Batch, Tensor]]:
        dtype = autocast_dtype(config.precision, world.device)
        results = validation.run_model(model, stream, task, world, dtype=dtype, bad_samples=bad_samples)
        for batch, outputs in track(results, stream.sampler.steps, "Evaluating"):
            indices = batch.indices.tolist()
            predictions = task.predictions(outputs, max(config.topk))
            scored.extend(map(Scored, indices, map(source.key, indices), batch.labels.tolist(), predictions))
            arrays_by_batch.append(_as_arrays(batch, outputs, source, task, metrics))
            yield batch, outputs

    with closing(stream):
        scores = validation.score(batches(), metrics, len(source), world)
    everyones = [sample for of_rank in world.gather(scored) for sample in of_rank]
    arrays_by_batch = [arrays for of_rank in world.gather(arrays_by_batch) for arrays in of_rank]
    if world.rank != 0:
        return None

    samples = ScoredSamples.joined(arrays_by_batch)
    if chosen.is_own and ema and flags.keys() <= _FLAGS_THAT_KEEP_THE_OUTPUTS:
        samples = replace(samples, checkpoint=weights.digest)
    return SplitResults(
        scores=scores,
        samples=samples,
        predictions=everyones,
        split=chosen,
        folder_name=chosen.name if chosen.is_own else _name_of_other_data(chosen, flags),
        hidden_scores=task.uninformative_scores() - {config.best_by},
        metrics=metrics,
        stream=stream,
        bad_samples=bad_samples,
    )


def _as_arrays(batch: Batch, outputs: Tensor, source: Source, task: Task, metrics: Metrics) -> ScoredSamples:
    indices = batch.indices.tolist()
    outputs_fit = len(source) * task.num_outputs <= MAX_WHOLE_SPLIT_VALUES
    return ScoredSamples(
        task=task,
        keys=np.array([source.key(index) for index in indices]),
        groups=np.array([source.groups[index] for index in indices]) if source.groups else None,
        labels=batch.labels.to("cpu", copy=True).numpy(),
        outputs=outputs.to("cpu", copy=True).numpy() if outputs_fit else None,
        scores={key: values.float().cpu().numpy() for key, values in metrics.of_samples(outputs, batch.labels).items()},
    )


def _without_python_objects(config: Config) -> Config:
    """A stored config cannot bring back what was passed in from Python. Evaluation goes on without it, and says so."""
    changes: dict[str, Any] = {}
    for name in ("loss", "eval_transform"):
        if is_placeholder(getattr(config, name)):
            log.warning(f"This run's {name} was passed in from Python, so the built-in one stands in.")
            changes[name] = None
    metrics = config.metric
    if any(map(is_placeholder, metrics)):
        log.warning("This run's metric was passed in from Python, so it is left out. Give --metric file.py:function.")
        changes["metric"] = [text for text in metrics if not is_placeholder(text)]
    return replace(config, **changes)


def _name_of_other_data(chosen: ScoredSplit, flags: dict[str, Any]) -> str:
    """A name for the results' folder. It is never a split's, as those hold the results on the run's own splits."""
    setting = next((name for name in (f"{chosen.name}_data", "data") if name in flags), None)
    if setting is None:
        return chosen.name
    path = Path(os.path.abspath(getattr(chosen.config, setting).partition("?")[0]))
    name = f"{path.parent.name}-{path.name}" if path.name in (*SPLITS, WHOLE) else path.name
    return name[:40]


def default_folder(run: str | None, name: str) -> Path | None:
    """`RUN/eval/NAME`, unless the run belongs to someone else."""
    folder = inference_setup.default_out(run, "eval", name)
    return folder if folder and os.access(folder.parent.parent, os.W_OK) else None
