"""`dtrain replay`: the batch of any step. It is worked out again, so nothing had to be recorded."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dtrain import models
from dtrain.config import Config
from dtrain.data.loading import streams
from dtrain.data.transforms import mixing
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.optim.schedule import total_steps
from dtrain.runs import checkpoint
from dtrain.runs.identity import code_digest
from dtrain.runs.plan import training_splits
from dtrain.runs.run_files import read_summary
from dtrain.runs.trained import checkpoint_in
from dtrain.runtime import logs
from dtrain.runtime.files import output
from dtrain.runtime.logs import log
from dtrain.runtime.pictures import grid
from dtrain.runtime.tables import to_csv

_SHOWN = 256


def replay(run: str, step: int, out: str | None, **flags: Any) -> dict[str, Any]:
    logs.configure_logging(0)
    folder = Path(run).expanduser()
    if not (folder / "config.toml").is_file() or not read_summary(folder):
        raise UserError(f"{run} is not a run's folder. Name the one that holds config.toml and summary.json.")
    config = Config(recipe=folder / "config.toml", **flags)
    if given := [name for name in ("data", "transform") if (getattr(config, name) or "").startswith(models.GIVEN)]:
        raise UserError(f"This run's {given[0]} was passed in from Python. Give it as --{given[0]} file.py:function.")
    if not config.cache_max_side:
        config = replace(config, cache="none")
    splits = training_splits(config, World())
    source = splits.sources["train"]
    if (folder / "checkpoints" / "last.pt").exists():
        identity = checkpoint.read(checkpoint_in(folder, "last.pt"))["identity"]
        edited = [
            n
            for n in ("data", "transform")
            if n not in flags and identity.get(f"{n} code") != code_digest(getattr(config, n))
        ]
        if edited or identity["train"] != source.fingerprint:
            raise UserError(
                f"The {(edited or ['data'])[0]} has changed since the run, so its batches cannot be made again. "
                "Restore it."
            )
    total = total_steps(config, streams.steps_per_epoch(source, config))
    if not 1 <= step <= total:
        raise UserError(f"--step takes 1 to {total} for this run, not {step}.")
    stream = streams.train_stream(source, config, World(), splits.num_classes, total, torch.uint8)
    stream.sampler.stop = step  # type: ignore[union-attr]
    batch = stream.get(step - 1)
    stream.loader.close()
    keys, names = [source.key(index) for index in batch.indices.tolist()], splits.class_names
    labels = [names[label] if names else round(label, 6) for label in batch.labels.tolist()]
    result: dict[str, Any] = {"step": step, "keys": keys, "images": batch.images, "labels": batch.labels}
    columns, shown, captions = {"key": keys, "label": labels}, batch.images, list(map(str, labels))
    if batch.mix:
        result |= {"mix_weight": batch.mix.weight, "mix_boxes": batch.mix.boxes}
        partners = mixing.neighbours(torch.arange(len(keys))).tolist()
        columns |= {"mixed_with": [keys[n] for n in partners], "weight": batch.mix.weight.tolist()}
        shown = mixing.mix_images(batch.images.float(), batch.mix).round().byte()
        captions = [f"{labels[n]} {w:.0%}\n{labels[partners[n]]}" for n, w in enumerate(batch.mix.weight.tolist())]
    table = to_csv([list(columns), *zip(*columns.values(), strict=True)])
    target = Path(out).expanduser() if out else folder / "replay" / str(step)
    with (
        output(target / "batch.pt") as tensors,
        output(target / "batch.png") as picture,
        output(target / "samples.csv") as listing,
    ):
        torch.save(result, tensors)
        grid(shown[:_SHOWN], captions[:_SHOWN]).save(picture, "PNG")
        listing.write(table)
    sys.stdout.write(table.decode(errors="replace").replace("\r\n", "\n"))
    log.info(f"Wrote batch.png, batch.pt and samples.csv in {target}")
    return result
