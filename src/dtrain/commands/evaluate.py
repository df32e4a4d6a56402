"""`dtrain eval` and `dtrain.evaluate`: score a run, or pretrained weights, on every sample of a split."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from dtrain.commands.eval_files import FILES, write_eval_files
from dtrain.commands.eval_intervals import find_intervals, log_intervals
from dtrain.commands.python_arguments import Location, take_arguments
from dtrain.commands.result import Result
from dtrain.config import Config
from dtrain.config.values import is_placeholder
from dtrain.data.index.spelling import SPLITS
from dtrain.data.loading import streams
from dtrain.data.loading.prefetch import Batch, Prefetcher
from dtrain.data.loading.reading import BadSamples
from dtrain.data.sources.base import WHOLE
from dtrain.distributed.launch import autocast_dtype, launch
from dtrain.distributed.world import World
from dtrain.engine import validation
from dtrain.engine.kept_samples import KeptSamples
from dtrain.runs import inference_setup, parts, weights_checks
from dtrain.runs.own_inputs import refuse_to_replace
from dtrain.runs.parts import Objects
from dtrain.runs.resolve import resolve
from dtrain.runs.scored_split import ScoredSplit, split_to_score
from dtrain.runtime.logs import configure_logging, log, track
from dtrain.runtime.selected_rows import in_pieces
from dtrain.tasks.base import significant_digits
from dtrain.tasks.metrics.collection import Metrics
from dtrain.tasks.scored_samples import ScoredSamples
from dtrain.trackers.console import format_scores

_MOST_OUTPUTS_ALWAYS_KEPT = 100_000_000  # 400 MB, or twice ImageNet's validation set
_COPIES_OF_KEPT_OUTPUTS = 4  # at most: on their ranks, on rank 0, and two for the intervals and the tables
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
    indices: np.ndarray  # of the samples in the split
    predictions: list[Any]
    split: ScoredSplit
    folder_name: str  # in RUN/eval/
    hidden_scores: set[str]
    metrics: Metrics
    stream: Prefetcher  # it is closed, but can still read single images
    bad_samples: BadSamples


def evaluate(
    run: Location | Result | None = None,
    data: Any = None,
    *,
    split: str | None = None,
    out: Location | None = None,
    ema: bool = True,
    model: nn.Module | str | None = None,
    eval_transform: Callable[..., Any] | str | None = None,
    loss: Callable[..., Any] | str | None = None,
    metric: Any = None,
    **settings: Any,
) -> dict[str, Any]:
    """Score a run on every sample of a split, as `dtrain eval` does, and write that command's files.

    Under torchrun or srun, every rank calls it. A `Result` brings the objects that were passed to `train`. With a
    run's folder, pass those again.

    Args:
        run: The `Result` of `train`, a run's folder or a checkpoint. None scores `model=NAME, pretrained=True`.
        data: Other data than the run's: a path, or a dataset as `train` takes it.
        split: "train", "val" or "test". The default is `val`, or else `test`.
        out: The folder for each sample's prediction, the tables and the pictures. The default is `RUN/eval/SPLIT`.
        ema: Whether to take the moving average of the weights, if the run kept one.
        model: A module of the run's architecture. The weights go into a copy of it.
        eval_transform: As for `train`.
        loss: As for `train`.
        metric: As for `train`.
        **settings: Flags' names, such as `eval_flip=True`.

    Returns:
        What `dtrain eval --json` prints, on every rank: `count`, each score such as `top1`, and the ends of its 95%
        interval, such as `top1_low` and `top1_high`.

    Example:
        scores = dtrain.evaluate(result, "new_photos", metric="f1")
        print(scores["f1"], scores["f1_low"], scores["f1_high"])
    """
    given = {"data": data, "model": model, "eval_transform": eval_transform, "loss": loss}
    path, flags, objects = take_arguments(run, given, settings, metric)
    return evaluate_run(path, ema, split, out, flags, objects).scores


def evaluate_run(
    run: str | None, ema: bool, split: str | None, out: Location | None, flags: dict[str, Any], objects: Objects
) -> Evaluation:
    """Every rank must call this. It scores the split, and rank 0 writes the files."""
    with launch(Config(**flags)) as (world, _):
        configure_logging(world.rank)
        folder = Path(out).expanduser() if out else None
        targets = [folder / name for name in FILES] if folder else []
        results = score_split(run, ema, split, flags, world, targets=targets, objects=objects)
        evaluation = results and _conclude(results, folder or _default_folder(run, results.folder_name), world)
        return cast(Evaluation, world.broadcast(evaluation))


def _conclude(results: SplitResults, folder: Path | None, world: World) -> Evaluation:
    scores, samples, hidden = results.scores, results.samples, results.hidden_scores
    intervals = find_intervals(scores, samples, results.metrics, world.device)
    log_intervals(scores, intervals, samples, hidden)
    if folder:
        write_eval_files(folder, samples, results.indices, results.predictions, results.stream)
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
    run: str | None,
    ema: bool,
    split: str | None,
    flags: dict[str, Any],
    world: World,
    keep_outputs: bool = False,
    targets: Sequence[Path] = (),
    objects: Objects | None = None,
) -> SplitResults | None:
    """Every rank must call this. It runs the model over the split, and returns the results on rank 0.

    Of a large split it keeps the outputs only if a score or the predictions need them, or with `keep_outputs`.
    `targets` are the files that the caller will write, and none may be an input.
    """
    trained = inference_setup.open_weights(run, ema, flags, objects)
    objects = trained.objects
    refuse_to_replace(targets, vars(trained.config), trained.weights.settings, run=trained.weights.name)
    if split is None and "test_data" in flags and "val_data" not in flags:
        split = "test"
    chosen = split_to_score(trained, split, world)
    weights, source, task = trained.weights, chosen.source, chosen.dataset.task
    given = _without_absent_objects(chosen.config, objects)
    weights_checks.check_head(weights, chosen.dataset.class_list, given)
    config = resolve(given, source, task, weights)
    weights_checks.note_published_test_settings(weights, config)
    model = inference_setup.model_on_device(
        config, weights, task.num_outputs, world, given=objects.by_setting.get("model")
    )
    loss = parts.load_losses(config, task, objects, train_data=None).evaluation
    parts.prepare_for_evaluation(loss, config.loss, weights.header, world.device)
    metrics = parts.load_metrics(config, task, loss, objects)
    metrics.refuse_doubts()
    keep_outputs |= task.needs_outputs(metrics.known_keys())
    keep_outputs |= len(source) * task.num_outputs <= _MOST_OUTPUTS_ALWAYS_KEPT
    kept_bytes = _COPIES_OF_KEPT_OUTPUTS * len(source) * task.bytes_of_a_sample() if keep_outputs else 0
    metrics.check_memory(len(source), world, besides={"each sample's outputs": kept_bytes})

    log.info(f"Evaluating {weights.name} on {source.name}")
    bad_samples = BadSamples(config.max_bad_samples)
    keys: list[str] = []
    predictions: list[Any] = []
    kept = KeptSamples(source, task, metrics, metrics.known_keys(), keep_outputs)
    transform = parts.load_part("eval_transform", config, objects)
    stream = streams.eval_stream(source, config, world, task, transform=transform)

    def batches() -> Iterator[tuple[Batch, Tensor]]:
        dtype = autocast_dtype(config.precision, world.device)
        results = validation.run_model(model, stream, task, world, dtype=dtype, bad_samples=bad_samples)
        for batch, outputs in track(kept.watch(results), stream.sampler.steps, "Evaluating"):
            keys.extend(map(source.key, batch.indices.tolist()))
            if not keep_outputs:
                predictions.extend(task.predictions(outputs, max(config.topk)))
            yield batch, outputs

    with closing(stream):
        scores = validation.score(batches(), metrics, len(source), world)
    keys, predictions = _gather(keys, world), _gather(predictions, world)
    numbered = kept.gather(world)
    if numbered is None:
        return None

    samples = replace(numbered, keys=np.array(keys))
    if samples.outputs is not None:
        for piece in in_pieces(samples.outputs):
            predictions += task.predictions(torch.from_numpy(piece), max(config.topk))
    if is_placeholder(chosen.config.loss) and not is_placeholder(config.loss):  # the built-in one is another score
        del scores["loss"]
        samples = replace(samples, scores={key: values for key, values in samples.scores.items() if key != "loss"})
    if chosen.is_own and ema and flags.keys() <= _FLAGS_THAT_KEEP_THE_OUTPUTS:
        samples = replace(samples, checkpoint=weights.digest)
    return SplitResults(
        scores=scores,
        samples=samples,
        indices=numbered.keys,
        predictions=predictions,
        split=chosen,
        folder_name=chosen.name if chosen.is_own else _name_of_other_data(chosen, flags),
        hidden_scores=task.uninformative_scores() - {config.best_by},
        metrics=metrics,
        stream=stream,
        bad_samples=bad_samples,
    )


def _gather(own: list[Any], world: World) -> list[Any]:
    return [item for of_rank in world.gather(own) for item in of_rank]


def _without_absent_objects(config: Config, objects: Objects) -> Config:
    """A stored config cannot bring back a loss or a metric from Python, so one that `objects` lack is left out."""
    changes: dict[str, Any] = {}
    if is_placeholder(config.loss) and "loss" not in objects.by_setting:
        log.warning("This run's loss was passed in from Python, so it is left out. Give --loss file.py:function.")
        changes["loss"] = None
    metrics = config.metric
    if any(map(is_placeholder, metrics)) and not objects.metrics:
        log.warning("This run's metric was passed in from Python, so it is left out. Give --metric file.py:function.")
        changes["metric"] = [text for text in metrics if not is_placeholder(text)]
    return replace(config, **changes)


def _name_of_other_data(chosen: ScoredSplit, flags: dict[str, Any]) -> str:
    """A name for the results' folder. It is never a split's, as those hold the results on the run's own splits."""
    setting = next((name for name in (f"{chosen.name}_data", "data") if name in flags), None)
    if setting is None:
        return chosen.name
    text = getattr(chosen.config, setting)
    if is_placeholder(text):
        return "dataset"
    path = Path(os.path.abspath(text.partition("?")[0]))
    name = f"{path.parent.name}-{path.name}" if path.name in (*SPLITS, WHOLE) else path.name
    return name[:40]


def _default_folder(run: str | None, name: str) -> Path | None:
    """`RUN/eval/NAME`, unless the run belongs to someone else."""
    folder = inference_setup.default_out(run, "eval", name)
    return folder if folder and os.access(folder.parent.parent, os.W_OK) else None
