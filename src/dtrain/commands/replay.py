"""`dtrain replay`: the batch of any step. It is worked out again, so nothing had to be recorded."""

import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dtrain.config import Config
from dtrain.config.values import refuse_placeholders
from dtrain.data.loading import streams
from dtrain.data.loading.prefetch import Batch
from dtrain.data.transforms import mixing
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.optim.schedule import total_steps
from dtrain.runs import checkpoint, identity, split
from dtrain.runs.dataset import open_for_training
from dtrain.runs.own_inputs import refuse_to_replace
from dtrain.runs.parts import load_part
from dtrain.runs.resolve import resolve
from dtrain.runs.run_files import read_summary
from dtrain.runtime.files import output
from dtrain.runtime.logs import configure_logging, log
from dtrain.runtime.pictures import grid
from dtrain.runtime.tables import to_csv

_MOST_SHOWN = 256


def replay(run: str, step: int, out: str | None, **flags: Any) -> dict[str, Any]:
    """Write the global batch of `step`, counted from 1, as a picture, tensors and a table. Returns the tensors."""
    configure_logging(0)
    folder = Path(run).expanduser()
    if not (folder / "config.toml").is_file() or not read_summary(folder):
        raise UserError(f"{run} is not a run's folder. Name the one that holds config.toml and summary.json.")
    header = checkpoint.peek(folder)  # a run that has not saved yet has none
    given = replace(Config(**header["config"]) if header else Config(recipe=folder / "config.toml"), **flags)
    target = Path(out).expanduser() if out else folder / "replay" / str(step)
    refuse_to_replace([target / name for name in ("batch.pt", "batch.png", "samples.csv")], vars(given), run=folder)
    refuse_placeholders(given, ["data", "transform"], "Give it as {flag} file.py:function.")
    if not given.cache_max_side:  # no other cache changes a pixel, and one batch is not worth building it
        given = replace(given, cache="none")
    if header and "classes" not in flags:
        given = replace(given, stored_class_list=header["classes_text"])
    dataset = open_for_training(given, World(), may_be_stored=True)
    if header:
        code = [name for name in identity.changed_code(header, given) if name in ("data", "transform")]
        changed = [f"the code of --{name}" for name in code if name not in flags]
        found = split.differences(dataset, header["split"], World(), folder)
        changed += found.samples + found.behaviour
        if changed:
            raise UserError(
                f"The data has changed since the run, or the code that reads it: {changed[0]}. Its batches cannot be "
                "made again. Restore it."
            )
        dataset = split.take_up(dataset, header["split"], World(), read=False)
    else:  # it ended before its first checkpoint, so its split is settled as it was then
        dataset = split.for_new_run(dataset, given, World(), ancestors={})
    source, task = dataset.splits["train"], dataset.task
    config = resolve(given, source, task)
    last_step = total_steps(config, streams.steps_per_epoch(source, config))
    if not 1 <= step <= last_step:
        raise UserError(f"--step takes 1 to {last_step} for this run, not {step}.")

    transform = load_part("transform", config)
    stream = streams.train_stream(source, config, World(), task, transform=transform, stop=step, dtype=torch.uint8)
    with closing(stream):
        batch = stream.get(step - 1)
    keys = [source.key(index) for index in batch.indices.tolist()]
    labels = [task.readable_label(label) for label in batch.labels.tolist()]
    tensors: dict[str, Any] = {"step": step, "keys": keys, "images": batch.images, "labels": batch.labels}
    if batch.mix:
        tensors |= {"mix_weight": batch.mix.weight, "mix_boxes": batch.mix.boxes}

    table = _table(batch, keys, labels)
    with output(target / "batch.pt") as file:
        torch.save(tensors, file)
    with output(target / "batch.png") as file:
        _picture(batch, labels).save(file, "PNG")
    with output(target / "samples.csv") as file:
        file.write(table)
    sys.stdout.write(table.decode(errors="replace").replace("\r\n", "\n"))
    log.info(f"Wrote batch.png, batch.pt and samples.csv in {target}")
    return tensors


def _partners(batch: Batch) -> list[int]:
    """The row that each row is mixed with."""
    return mixing.neighbours(torch.arange(len(batch.labels))).tolist()


def _table(batch: Batch, keys: list[str], labels: list[Any]) -> bytes:
    columns = {"key": keys, "label": labels}
    if batch.mix:
        columns |= {"mixed_with": [keys[row] for row in _partners(batch)], "weight": batch.mix.weight.tolist()}
    return to_csv([list(columns), *zip(*columns.values(), strict=True)])


def _picture(batch: Batch, labels: list[Any]) -> Any:
    images, captions = batch.images, [str(label) for label in labels]
    if batch.mix:
        images = mixing.mix_images(images.float(), batch.mix).round().byte()
        pairs = zip(labels, batch.mix.weight.tolist(), _partners(batch), strict=True)
        captions = [f"{label} {weight:.0%}\n{labels[partner]}" for label, weight, partner in pairs]
    return grid(images[:_MOST_SHOWN], captions[:_MOST_SHOWN])
