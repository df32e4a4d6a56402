"""`dtrain average`: the mean of several checkpoints' weights, written as a finished run."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dtrain.commands.evaluate import score_split
from dtrain.config import Config, ResolvedConfig
from dtrain.config.recipes import to_toml
from dtrain.data.loading import streams
from dtrain.distributed.launch import launch
from dtrain.distributed.world import World, place_from
from dtrain.errors import UserError
from dtrain.models.modes import BatchNorm
from dtrain.runs import inference_setup, provenance, trained
from dtrain.runs.averaging import Average
from dtrain.runs.checkpoint import State
from dtrain.runs.folder import RunFolder, holds_a_run, refuse_users_files
from dtrain.runs.parts import load_part
from dtrain.runs.resolve import resolve
from dtrain.runs.run_files import SummaryFile
from dtrain.runs.scored_split import split_to_score
from dtrain.runs.split_record import Ranges, digest_set, split_names
from dtrain.runtime.files import output
from dtrain.runtime.logs import configure_logging, log, track
from dtrain.trackers.console import format_scores

# Batch norm's statistics have settled long before 12,800 samples.
_MOST_BATCHES = 200
_LARGEST_BATCH = 64
# With these `--resume-from` takes the average, and its optimizer starts anew.
_NOT_TRAINED: State = {
    "ema": None,
    "optimizer": {"state": {}, "param_groups": [{}]},
    "optimizer_parameters": [],
    "scaler": {},
    "progress": {"best": None},
}


def average(checkpoints: Sequence[str], out: str, ema: bool = True, **flags: Any) -> Path:
    """Write the mean of the checkpoints' weights as a run, and score it. It has the first one's settings and split.

    Args:
        checkpoints: Checkpoints, or runs' folders for their best weights.
        out: The new run's folder.
        ema: Whether to take the moving average of the weights, where a run kept one.
        **flags: Settings for running the model, such as `device`, or `data` if that has moved.

    Returns:
        The new run's folder.
    """
    folder = Path(out).expanduser()
    if len(checkpoints) < 2:
        raise UserError("Name two or more checkpoints or runs, as in: dtrain average RUN/checkpoints/*.pt --out NEW")
    if place_from(os.environ).size > 1:
        raise UserError("dtrain average is one process. Run it without torchrun or srun.")
    if holds_a_run(folder):
        raise UserError(f"{folder} holds a run already. Choose another --out.")
    refuse_users_files(folder)

    with launch(Config(**flags)) as (world, _):
        configure_logging(world.rank)
        mean = Average(trained.run_weights(checkpoints[0], ema))
        for name in checkpoints[1:]:
            mean.add(trained.run_weights(name, ema))
        weights, also_seen = mean.weights(), Ranges()
        # Statistics that are the same in all were frozen, and the layers after them have learnt to expect those.
        norms = [name.removesuffix(".running_mean") for name in mean.differing if name.endswith(".running_mean")]
        if norms:
            weights, also_seen = _with_fresh_statistics(mean.first.name, weights, norms, flags, world)
        state = mean.header(also_seen) | _NOT_TRAINED | {"model": weights}
        _write_run(folder, state, flags, world)
    log.info(f"Wrote the mean of {len(checkpoints)} checkpoints to {folder}")
    return folder


def _with_fresh_statistics(
    checkpoint: str, weights: dict[str, Any], norms: list[str], flags: dict[str, Any], world: World
) -> tuple[dict[str, Any], Ranges]:
    """Measure the statistics of the layers `norms` anew, for the mean of the old ones does not fit the mean weights.

    Returns:
        The weights with those, and the samples on which they were measured, unless these are the training set of
        `checkpoint`.
    """
    opened = inference_setup.open_weights(checkpoint, True, flags)
    train = split_to_score(opened, "train", world)
    source, task = train.source, train.dataset.task
    config = resolve(train.config, source, task, opened.weights)
    # The run's own crops and augmentation, at their final size, and without the mixing that blurs the statistics.
    batch_size = min(config.batch_size, _LARGEST_BATCH, len(source))
    config = replace(config, batch_size=batch_size, steps_per_epoch=None, start_image_size=None, repeats=1)
    config = replace(config, mixup=0, cutmix=0, eval_flip=False)
    model = inference_setup.model_on_device(config, replace(opened.weights, state=weights), task.num_outputs, world)
    for layer in map(model.get_submodule, norms):
        if isinstance(layer, BatchNorm):
            layer.reset_running_stats()
            layer.momentum = None  # every batch then counts equally
            layer.train()

    steps = min(streams.steps_per_epoch(source, config), _MOST_BATCHES)
    log.info(f"Measuring batch norm's statistics on {steps * batch_size:,} samples of {source.name}")
    stream = streams.train_stream(source, config, world, task, transform=load_part("transform", config), stop=steps)
    with closing(stream), torch.no_grad():
        for step in track(range(steps), steps, "Measuring"):
            model(stream.get(step).images)
    return model.state_dict(), Ranges() if train.is_own else digest_set(source, world)


def _write_run(folder: Path, state: State, flags: dict[str, Any], world: World) -> None:
    """The checkpoint is scored as `dtrain eval` scores it, and is then written again with those scores."""
    config = ResolvedConfig(**state["config"])
    with closing(RunFolder(folder, world, keep_last=1)) as run:
        if run.restore():
            raise UserError(f"Another command has just written a run to {folder}. Choose another --out.")
        run.save(state, best=False, milestone=False)
        run.wait()
        scores = {
            split: _score(folder, split, flags, world) for split in split_names(state["split"]) if split != "train"
        }
        val = scores.get("val")
        best = val | {"step": state["step"]} if val else None
        if best:
            run.save(state | {"progress": {"best": best}}, best=True, milestone=False)
            run.wait()

        with output(folder / "config.toml") as file:
            file.write(to_toml(config).encode(errors="replace"))
        summary = {
            "status": "finished",
            "step": state["step"],
            "total_steps": state["step"],
            "epoch": state["step"] // state["steps_per_epoch"],
            "val": val,
            "best": best,
            "test": scores.get("test"),
            "best_by": config.best_by,
            "starts": [provenance.describe_start(world)],
        }
        SummaryFile(folder, summary)


def _score(folder: Path, split: str, flags: dict[str, Any], world: World) -> dict[str, float] | None:
    """None if the data is out of reach, or if the checkpoints have between them trained on most of the split."""
    try:
        results = score_split(str(folder), True, split, flags, world)
    except UserError as error:
        log.info(f"The mean has no {split} score: {error}")
        return None
    assert results is not None, "there is only one rank"
    if not results.split.is_own:
        log.info(f"The mean has no {split} score: the data is no longer as the run had it. `dtrain eval` scores it.")
        return None
    log.info(f"  {split}: {format_scores(results.scores, results.hidden_scores)}")
    return results.scores
