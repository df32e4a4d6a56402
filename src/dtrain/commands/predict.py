"""`dtrain predict` and `dtrain.predict`: what a model says of each image, in the data's order."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from torch import nn

from dtrain.commands.embeddings import Embeddings, Labelled, with_labels
from dtrain.commands.python_arguments import Location, take_arguments
from dtrain.commands.result import Result
from dtrain.config import Config, ResolvedConfig
from dtrain.data.index.class_list import read_classes
from dtrain.data.index.formats import open_source
from dtrain.data.loading import streams
from dtrain.data.loading.prefetch import AnyLabels
from dtrain.data.loading.reading import BadSamples
from dtrain.data.sampling import order
from dtrain.data.sources import bare_images
from dtrain.data.splits import choose_split
from dtrain.distributed.launch import autocast_dtype, launch
from dtrain.distributed.world import World
from dtrain.engine import validation
from dtrain.errors import UserError
from dtrain.models.embeddings import Embedder
from dtrain.models.weights import Weights
from dtrain.runs import inference_setup
from dtrain.runs.inference_setup import TrainedWeights
from dtrain.runs.named_fields import with_images_of_run, with_labels_of_run
from dtrain.runs.own_inputs import refuse_to_replace
from dtrain.runs.parts import Objects, load_part
from dtrain.runs.resolve import resolve
from dtrain.runs.scored_split import find_own_split
from dtrain.runs.split_record import split_names
from dtrain.runtime.files import output
from dtrain.runtime.logs import configure_logging, log, track
from dtrain.runtime.tables import to_csv, to_json
from dtrain.tasks import Task, task_named, with_label_form


@dataclass(frozen=True)
class Predictions:
    """Each image's key, and what `task` makes of the model's outputs for it."""

    keys: list[str]
    predictions: list[Any]
    task: Task

    def _records(self) -> Iterator[dict[str, Any]]:
        for key, prediction in zip(self.keys, self.predictions, strict=True):
            yield {"key": key} | self.task.prediction_record(prediction)

    def to_python(self) -> list[dict[str, Any]]:
        """The objects of a .jsonl file."""
        return list(self._records())

    def write(self, file: BinaryIO, format: str) -> None:
        if format == "jsonl":
            file.writelines(to_json(record).encode() + b"\n" for record in self._records())
            return
        file.write(to_csv([["key", *self.task.prediction_row(self.predictions[0])]]))
        for key, prediction in zip(self.keys, self.predictions, strict=True):
            file.write(to_csv([[key, *self.task.prediction_row(prediction).values()]]))


def predict(
    run: Location | Result | None = None,
    data: Any = None,
    *,
    split: str | None = None,
    embeddings: bool = False,
    out: Location | None = None,
    ema: bool = True,
    model: nn.Module | str | None = None,
    eval_transform: Callable[..., Any] | str | None = None,
    **settings: Any,
) -> Any:
    """Find what a run's model says of each image, in the data's order, as `dtrain predict` does.

    Under torchrun or srun, every rank calls it, and all but rank 0 get None. A `Result` brings the objects that were
    passed to `train`. With a run's folder, pass those again.

    Args:
        run: The `Result` of `train`, a run's folder or a checkpoint. None takes `model=NAME, pretrained=True`.
        data: A path; a dataset as `train` takes it; or a Pillow image, or a list of images or of their paths.
        split: One split of `data`, or without that one of the run's own.
        embeddings: Whether to give the features that the model's head takes in, and not its outputs.
        out: A file to write too: .csv or .jsonl, and for embeddings also .npz.
        ema: Whether to take the moving average of the weights, if the run kept one.
        model: A module of the run's architecture. The weights go into a copy of it.
        eval_transform: As for `train`.
        **settings: Flags' names, such as `topk=3`.

    Returns:
        A list with a dict for each image. Beside its `key`, that has the likeliest `classes` and their
        `probabilities`; or the `tags` and every tag's probability; or in regression the `value` or the `values`.
        With `embeddings`, a dict of arrays: `keys`, `embeddings` [N, D], and for labelled data `labels` and `classes`.

    Example:
        for row in dtrain.predict(result, "new_photos"):
            print(row["key"], row["classes"][0], row["probabilities"][0])
    """
    given = {"data": bare_images.as_dataset(data), "model": model, "eval_transform": eval_transform}
    path, flags, objects = take_arguments(run, given, settings)
    found = predict_run(path, ema, split, embeddings, flags, objects, out=os.fspath(out) if out else None)
    return found.to_python() if found else None


def predict_run(
    run: str | None,
    ema: bool,
    split: str | None,
    embeddings: bool,
    flags: dict[str, Any],
    objects: Objects,
    out: str | None = None,
    format: str | None = None,
) -> Predictions | Embeddings | None:
    """Every rank must call this. Rank 0 gets the result, and writes it to the file `out` if that is given."""
    with launch(Config(**flags)) as (world, _), ExitStack() as cleanup:
        configure_logging(world.rank)
        if "data" not in flags and split is None:
            raise UserError("Give --data: the folder, manifest or shards to label. Or name the run's own --split.")
        _check_out(out, embeddings)
        trained = inference_setup.open_weights(run, ema, flags, objects)
        weights = trained.weights
        # Embeddings need no head, so a backbone, or a file that does not describe its head, gets a stand-in.
        new_head = embeddings and not weights.outputs
        task = task_named("classification")(2, []) if new_head else _task_of(weights, trained.config)
        if out:
            refuse_to_replace([Path(out).expanduser()], vars(trained.config), weights.settings, run=weights.name)
        given, images = _open_images(trained, split, embeddings, world)
        config = resolve(given, images.source, task, weights)
        own_model = objects.by_setting.get("model")
        model = inference_setup.model_on_device(config, weights, task.num_outputs, world, new_head, own_model)
        if embeddings:
            model = Embedder(model, task.num_outputs)

        file = None
        if out and world.rank == 0:  # opened now, so that a path which cannot be written costs no time
            file = cleanup.enter_context(output(Path(out).expanduser()))
        found = _run_model(model, None if embeddings else task, images, config, trained, world)
        if found and file:
            found.write(file, format or _format_by_name(out))
    if out:
        log.info(f"Wrote {out}")
    return found


def _run_model(
    model: nn.Module, task: Task | None, images: Labelled, config: ResolvedConfig, trained: TrainedWeights, world: World
) -> Predictions | Embeddings | None:
    """Every rank must call this. Without a `task`, the model gives embeddings."""
    transform = load_part("eval_transform", config, trained.objects)
    own: list[tuple[list[str], Any, np.ndarray | None]] = []  # each batch's keys, results and labels
    with closing(streams.eval_stream(images.source, config, world, AnyLabels(), transform=transform)) as stream:
        dtype = autocast_dtype(config.precision, world.device)
        bad_samples = BadSamples(config.max_bad_samples)
        batches = validation.run_model(model, stream, task, world, dtype=dtype, bad_samples=bad_samples)
        for batch, outputs in track(batches, stream.sampler.steps, "Predicting"):
            names = [images.source.key(index) for index in batch.indices.tolist()]
            results = task.predictions(outputs, max(config.topk)) if task else outputs.cpu().numpy()
            own.append((names, results, images.labels(batch.indices, batch.labels)))

    everyones = [batch for of_rank in world.gather(own) for batch in of_rank]  # their ranges follow one another
    if world.rank != 0:
        return None
    if not everyones:
        raise UserError("No image of the data is readable. Run `dtrain doctor` on it.")
    keys_by_batch, results_by_batch, labels_by_batch = zip(*everyones, strict=True)
    keys = list(chain.from_iterable(keys_by_batch))
    if isinstance(trained.data, bare_images.BareImages):
        keys = [trained.data.key(int(place)) for place in keys]
    if task:
        return Predictions(keys, list(chain.from_iterable(results_by_batch)), task)
    labels = np.concatenate(labels_by_batch) if images.task else None
    return Embeddings(keys, np.concatenate(results_by_batch), labels, images.task)


def _open_images(
    trained: TrainedWeights, split: str | None, wants_labels: bool, world: World
) -> tuple[Config, Labelled]:
    """Every rank must call this. It also returns the settings that opened the images."""
    own = find_own_split(trained, split, world) if _may_be_own(split, trained) else None
    if own:
        return own.config, Labelled(own.source, own.dataset.task if wants_labels else None)
    config = with_images_of_run(trained, world).config
    data = config.data if trained.data is None else trained.data
    splits = open_source(data, "--data", with_label_form(config), world, labelled=False, split=split)
    images = Labelled(splits[choose_split(splits, split, config.data, preferred=("test", "val"))])
    if wants_labels and not isinstance(data, bare_images.BareImages):
        images = with_labels(images.source, with_labels_of_run(trained, world), world)
    rows = order.subset_rows(images.source, config.max_samples, config.seed, balanced=False)
    return config, images if rows is None else images.subset(rows)


def _may_be_own(split: str | None, trained: TrainedWeights) -> bool:
    """A test folder without labels is no split of the run, but is still there to be labelled."""
    if split == "test" and trained.header:
        return "test" in split_names(trained.header["split"])
    return split is not None


def _task_of(weights: Weights, config: Config) -> Task:
    """The data has no labels to tell the task, so it comes from the weights and the flags."""
    names = weights.classes or read_classes(config.classes) or []
    num_outputs = weights.outputs or config.num_classes or len(names)
    if not num_outputs or len(names) not in (0, num_outputs):
        raise UserError(f"Give --classes with one name for each output of {weights.name}, or --num-classes.")
    if num_outputs == 1 and not config.task:
        raise UserError(f"{weights.name} has one output. Give --task regression for a value, or multi-label for a tag.")
    return task_named(config.task or "classification")(num_outputs, names)


def _check_out(out: str | None, embeddings: bool) -> None:
    """Refuse a file name that promises another format than the file would have."""
    name = (out or "").lower()
    if embeddings and name.endswith((".npy", ".pt", ".pth", ".safetensors", ".parquet")):
        raise UserError(f"--out {out}: embeddings are written with their keys. End the name in .npz, .csv or .jsonl.")
    if not embeddings and name.endswith(".npz"):
        raise UserError(f"--out {out}: only --embeddings are written as .npz. Add that flag, or end the name in .csv.")


def _format_by_name(out: str | None) -> str:
    name = (out or "").lower()
    if name.endswith(".npz"):
        return "npz"
    return "jsonl" if name.endswith((".jsonl", ".ndjson", ".json")) else "csv"
