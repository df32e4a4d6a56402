"""`dtrain predict`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dtrain.config import Config
from dtrain.data.loading import streams
from dtrain.data.loading.bad_samples import BadSamples
from dtrain.data.sampling import selection
from dtrain.data.sources import open_source
from dtrain.data.sources.class_list import read_classes
from dtrain.data.splits import Splits
from dtrain.distributed.devices import autocast_dtype
from dtrain.distributed.launch import launch
from dtrain.engine import validation
from dtrain.errors import UserError
from dtrain.runs import inference_setup
from dtrain.runtime import logs
from dtrain.runtime.files import output
from dtrain.runtime.logs import log, track
from dtrain.runtime.tables import to_csv, to_json

Row = tuple[str, list[int], list[float]]  # key, classes, probabilities; in regression no classes and one value


def predict(run: str | None, ema: bool, out: str | None, format: str | None, split: str | None, **flags: Any) -> None:
    with launch(Config(**flags)) as (world, _), ExitStack() as cleanup:
        logs.configure_logging(world.rank)
        if "data" not in flags:
            raise UserError("Give --data: the folder, manifest or shards to label.")
        config, weights = inference_setup.open_subject(run, ema, flags)
        names = weights.classes or read_classes(config.classes) or []
        regression, outputs = config.task == "regression", weights.outputs or config.num_classes or len(names)
        if not outputs or len(names) not in (0, outputs):
            raise UserError(f"Give --classes with one name for each output of {weights.name}, or --num-classes.")
        found = Splits(open_source(config.data, "--data", config, world, labelled=False), None, None)
        source = selection.subset(found.pick(split, "test", "val"), config.max_samples, config.seed, False)
        config, model = inference_setup.ready_model(config, weights, source, outputs, world)
        file = cleanup.enter_context(output(Path(out).expanduser())) if out and world.rank == 0 else sys.stdout.buffer
        stream = streams.eval_stream(source, config, world, None)
        cleanup.callback(stream.loader.close)
        top, rows = min(outputs, max(config.topk)), list[Row]()
        batches = validation.outputs(
            model, stream, world, autocast_dtype(config.precision, world.device), BadSamples(config.max_bad_samples)
        )
        for batch, logits in track(batches, stream.sampler.steps, "Predicting"):
            logits = logits.float().reshape(len(logits), -1)
            values, classes = (logits, logits[:, :0]) if regression else logits.softmax(1).topk(top)
            rows += zip(map(source.key, batch.indices.tolist()), classes.tolist(), values.tolist(), strict=True)
        as_lines = format == "jsonl" or (
            format is None and (out or "").lower().endswith((".jsonl", ".ndjson", ".json"))
        )
        for rank in range(world.size):  # the ranks' ranges follow one another
            part = world.broadcast(rows, rank)
            if world.rank == 0:
                records = list(_records(part, names or [str(n) for n in range(outputs)]))
                header = (
                    ["value"]
                    if regression
                    else [f"{word}_{n + 1}" for n in range(top) for word in ("class", "probability")]
                )
                file.write(
                    b"".join(to_json(record).encode() + b"\n" for record in records)
                    if as_lines
                    else to_csv([["key", *header]] * (rank == 0) + list(map(_cells, records)))
                )
        file.flush()
    if out:
        log.info(f"Wrote {out}")


def _records(rows: list[Row], names: Sequence[str]) -> Iterator[dict[str, Any]]:
    for key, classes, values in rows:
        rounded = [float(f"{value:.6g}") for value in values]
        yield {"key": key} | (
            {"classes": [names[n] for n in classes], "probabilities": rounded} if classes else {"value": rounded[0]}
        )


def _cells(record: dict[str, Any]) -> list[Any]:
    if "value" in record:
        return [record["key"], record["value"]]
    return [
        record["key"],
        *(cell for pair in zip(record["classes"], record["probabilities"], strict=True) for cell in pair),
    ]
