"""`dtrain predict`: write what a model says of each image, in the data's order."""

import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dtrain.config import Config
from dtrain.data.index.class_list import read_classes
from dtrain.data.index.formats import open_source
from dtrain.data.loading import streams
from dtrain.data.loading.prefetch import AnyLabels
from dtrain.data.loading.reading import BadSamples
from dtrain.data.sampling import order
from dtrain.data.sources.base import Source
from dtrain.data.splits import choose_split
from dtrain.distributed.launch import autocast_dtype, launch
from dtrain.distributed.world import World
from dtrain.engine import validation
from dtrain.errors import UserError
from dtrain.models.embeddings import Embedder
from dtrain.models.weights import Weights
from dtrain.runs import inference_setup
from dtrain.runs.inference_setup import TrainedWeights
from dtrain.runs.own_inputs import refuse_to_replace
from dtrain.runs.parts import load_part
from dtrain.runs.resolve import resolve
from dtrain.runs.scored_split import find_own_split
from dtrain.runs.split_record import split_names
from dtrain.runtime.files import output
from dtrain.runtime.logs import configure_logging, log, track
from dtrain.runtime.tables import to_csv, to_json
from dtrain.tasks import Task, task_named, with_label_form


def predict(
    run: str | None,
    ema: bool,
    out: str | None,
    format: str | None,
    split: str | None,
    embeddings: bool = False,
    **flags: Any,
) -> None:
    """Every rank must call this. Rank 0 writes to the file `out`, or else to stdout."""
    with launch(Config(**flags)) as (world, _), ExitStack() as cleanup:
        configure_logging(world.rank)
        if "data" not in flags and split is None:
            raise UserError("Give --data: the folder, manifest or shards to label. Or name the run's own --split.")
        _check_out(out, embeddings)
        trained = inference_setup.open_weights(run, ema, flags)
        weights = trained.weights
        # Embeddings need no head, so a backbone, or a file that does not describe its head, gets a stand-in.
        new_head = embeddings and not weights.outputs
        task = task_named("classification")(2, []) if new_head else _task_of(weights, trained.config)
        if out:
            refuse_to_replace([Path(out).expanduser()], vars(trained.config), weights.settings, run=weights.name)
        own_split = find_own_split(trained, split, world) if _may_be_own(split, trained) else None
        if own_split:
            given, source = own_split.config, own_split.source
        else:
            given, source = trained.config, _open_unlabelled(trained.config, split, world)
        config = resolve(given, source, task, weights)
        model = inference_setup.model_on_device(config, weights, task.num_outputs, world, new_head)
        if embeddings:
            model = Embedder(model, task.num_outputs)

        file = sys.stdout.buffer
        if out and world.rank == 0:  # opened now, so that a path which cannot be written costs no time
            file = cleanup.enter_context(output(Path(out).expanduser()))
        stream = streams.eval_stream(source, config, world, AnyLabels(), transform=load_part("eval_transform", config))
        cleanup.enter_context(closing(stream))
        dtype = autocast_dtype(config.precision, world.device)
        bad_samples = BadSamples(config.max_bad_samples)
        batches = validation.run_model(
            model, stream, None if embeddings else task, world, dtype=dtype, bad_samples=bad_samples
        )
        keyed: list[tuple[str, Any]] = []
        for batch, outputs in track(batches, stream.sampler.steps, "Predicting"):
            keys = map(source.key, batch.indices.tolist())
            results = outputs.cpu().numpy() if embeddings else task.predictions(outputs, max(config.topk))
            keyed += zip(keys, results, strict=True)

        everyones = [pair for of_rank in world.gather(keyed) for pair in of_rank]  # their ranges follow one another
        if world.rank == 0:
            if not everyones:
                raise UserError("No image of the data is readable. Run `dtrain doctor` on it.")
            _write(file, everyones, None if embeddings else task, format or _format_by_name(out))
            file.flush()
    if out:
        log.info(f"Wrote {out}")


def _may_be_own(split: str | None, trained: TrainedWeights) -> bool:
    """A test folder without labels is no split of the run, but is still there to be labelled."""
    if split == "test" and trained.header:
        return "test" in split_names(trained.header["split"])
    return split is not None


def _open_unlabelled(config: Config, split: str | None, world: World) -> Source:
    splits = open_source(config.data, "--data", with_label_form(config), world, labelled=False, split=split)
    source = splits[choose_split(splits, split, config.data, preferred=("test", "val"))]
    return order.subset(source, config.max_samples, config.seed, balanced=False)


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


def _write(file: BinaryIO, keyed: list[tuple[str, Any]], task: Task | None, format: str) -> None:
    """Write each image's key with its prediction, or without a `task` with its embedding."""
    if format == "npz":
        keys, vectors = zip(*keyed, strict=True)
        np.savez(file, keys=np.array(keys), embeddings=np.stack(vectors))
        return
    for number, (key, result) in enumerate(keyed):
        if format == "jsonl":
            record = task.prediction_record(result) if task else {"embedding": _shortest(result)}
            file.write(to_json({"key": key} | record).encode() + b"\n")
            continue
        row = task.prediction_row(result) if task else {f"embedding_{n}": x for n, x in enumerate(_shortest(result))}
        if number == 0:
            file.write(to_csv([["key", *row]]))
        file.write(to_csv([[key, *row.values()]]))


def _shortest(vector: np.ndarray) -> list[float]:
    """With the fewest digits that give the same float32."""
    return [float(text) for text in vector.astype(str)]
