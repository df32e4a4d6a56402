"""`--dry-run`: check a run and say what it needs, without doing any of its work. `submit` checks its runs so too.

The model is built on torch's *meta* device, whose tensors have a shape and a dtype, but no values. A billion parameters
there take neither time nor memory, and a forward and a backward pass still find every shape that does not fit.
"""

import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dtrain.commands import announce
from dtrain.config import Config
from dtrain.data.loading.cache_choice import CacheChoice
from dtrain.data.loading.streams import training_cache
from dtrain.distributed.failures import chain_of
from dtrain.distributed.launch import uses_gpu
from dtrain.distributed.world import World, place_from
from dtrain.engine.ddp import micro_batch_rows
from dtrain.engine.trainer import Trainer
from dtrain.errors import UserError, format_bytes
from dtrain.models.freezing import stored_once
from dtrain.models.hub.repository import leaving_weights_on_the_hub
from dtrain.models.sync_batch_norm import synchronize_batch_norms
from dtrain.optim.optimizers import state_bytes
from dtrain.runs.folder import StoredRun
from dtrain.runs.lookup import Lookup
from dtrain.runs.parts import Objects, refuse_settings_without_effect
from dtrain.runs.plan import Plan, make_plan
from dtrain.runs.settings import has_other_length
from dtrain.runtime import user_code
from dtrain.runtime.logs import configure_logging, log


class Trial(NamedTuple):
    """A run that has passed every check that needs neither its images nor its GPUs."""

    command: Config  # the user's settings, with absolute paths
    plan: Plan
    trainer: Trainer
    stored: StoredRun | None  # the run that it would continue, as far as can be told without reading the images
    folder: Path

    @property
    def is_finished(self) -> bool:
        """Whether the stored run leaves this command nothing to train."""
        if not (self.stored and self.stored.has_ended):
            return False
        header = self.stored.header
        has_other_patience = header["config"].get("patience") != self.plan.config.patience
        may_go_further = has_other_patience or has_other_length(header, self.command)
        return header["step"] >= self.plan.total_steps or not may_go_further


def dry_run(command: Config) -> None:
    """Print the lines that would open the run, and what it needs. Under a launcher, rank 0 speaks for all."""
    place = place_from(os.environ)
    if place.rank > 0:
        return
    configure_logging(0, "stdout")
    with leaving_weights_on_the_hub():
        trial = try_out(command, place.size)
    for line in describe(trial, place.size, uses_gpu(command.device)):
        log.info(line)
    log.info(f"Cache: {cache_of(trial.plan, nodes=1).description}")
    outcome = "has nothing to train" if trial.is_finished else "trains"
    log.info(f"This was a dry run. Without --dry-run, the same command {outcome}.")


def try_out(command: Config, ranks: int, places: list[Path] | None = None, on_meta: bool = True) -> Trial:
    """Open the data, and try the model and the step. It computes no digests of images, and writes no file of the run.

    Args:
        command: The user's settings.
        ranks: How many will train the run.
        places: Without `--out`, the folders in which the run may be stored. The default is those in `runs/`.
        on_meta: False builds the model on the CPU, with its weights. That is also done for code that needs values.
    """
    if on_meta and _can_try_on_meta(command):
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
                return _try_on(torch.device("meta"), command, ranks, places)
        except Exception as error:
            if not _may_be_for_want_of_values(error):
                raise
        log.info("The run's code fails on the meta device, so its model is built in memory.")
    return _try_on(torch.device("cpu"), command, ranks, places)


def _can_try_on_meta(command: Config) -> bool:
    """It also runs the user's files, whose global tensors must be real. A global module would lose its values."""
    texts = {"--model": command.model, "--loss": command.loss, "--train-step": command.train_step}
    parts = [user_code.load(text, flag) for flag, text in texts.items() if text and user_code.split_reference(text)]
    return not any(isinstance(getattr(part, "__self__", part), nn.Module) for part in parts)


def _may_be_for_want_of_values(error: Exception) -> bool:
    if not isinstance(error, UserError):
        return True
    return any("meta" in str(cause).lower() for cause in chain_of(error) if not isinstance(cause, UserError))


def _try_on(device: torch.device, command: Config, ranks: int, places: list[Path] | None) -> Trial:
    objects, world = Objects(), World(device=device)
    lookup = Lookup(command, objects, World(), places=places)
    likeliest = lookup.compare_data()
    plan = make_plan(lookup.command, objects, world, lookup.data_for(likeliest), likeliest)
    stored = lookup.find(plan)
    if stored is not likeliest:
        plan = make_plan(lookup.command, objects, world, lookup.data_for(stored), stored)
    if not stored:
        refuse_settings_without_effect(lookup.command)

    # What depends on the device, or on the size of the weights, is for the run to settle.
    for_here = replace(plan.config, compile=False, compile_mode=None, precision="fp32", micro_batch_size=None)
    if for_here.backbone_lr_scale == "auto":
        for_here = replace(for_here, backbone_lr_scale=1)
    trainer = Trainer(replace(plan, config=for_here), world)
    if plan.config.sync_bn and plan.config.device != "cpu":  # as the run will on its GPUs
        synchronize_batch_norms(plan.model)
    micro_batch_rows(plan, ranks, rank=0)  # it refuses a batch that these ranks cannot split
    return Trial(lookup.command, plan, trainer, stored, stored.folder if stored else lookup.folder_of_new_run(plan))


def describe(trial: Trial, ranks: int, on_gpus: bool) -> list[str]:
    """The lines that open the run, and then what each of its `ranks` needs."""
    rank = "GPU" if on_gpus else "rank"
    rates = None if trial.plan.config.backbone_lr_scale == "auto" else trial.trainer.peak_rates()
    lines = [
        *announce.describe_plan(trial.plan, rates),
        f"Batch of each of {ranks} {rank}(s): {_describe_batch(trial.plan, ranks, on_gpus)}",
        f"Memory of each {rank}: {_describe_memory(trial, ranks)}",
        f"Checkpoint: {_describe_checkpoint(trial.plan)}",
    ]
    if trial.is_finished:
        lines.append(f"The run in {trial.folder} has already finished. --fresh trains it again.")
    elif trial.stored:
        lines.append(f"It continues {trial.folder}, from step {trial.stored.header['step']:,}.")
    return lines


def cache_of(plan: Plan, nodes: int) -> CacheChoice:
    """The cache of the training set, on each of so many `nodes` that have this machine's memory."""
    return training_cache(plan.dataset.splits["train"], plan.config, plan.parts.transform, plan.total_steps, nodes)


def _describe_batch(plan: Plan, ranks: int, on_gpus: bool) -> str:
    pieces = micro_batch_rows(plan, ranks, rank=ranks - 1)  # no rank has more than the last
    text = f"{pieces[-1].stop:,} of the {plan.config.batch_size:,} samples in a step"
    if len(pieces) > 1:
        return f"{text}, in {len(pieces)} micro-batches"
    if plan.config.micro_batch_size == "auto" or (plan.config.micro_batch_size is None and on_gpus):
        return f"{text}, in the largest micro-batches that fit"
    return text


def _describe_memory(trial: Trial, ranks: int) -> str:
    plan, ema = trial.plan, trial.trainer.ema
    sharing = ranks if plan.config.shard_optimizer else 1
    sizes = {
        "weights": _bytes_of([*plan.model.parameters(), *plan.model.buffers()]),
        "gradients": _bytes_of(parameter for parameter in plan.model.parameters() if parameter.requires_grad),
        "optimizer": _optimizer_bytes(plan) / sharing,
        "moving average": _bytes_of([*ema.model.parameters(), *ema.model.buffers()]) if ema else 0,
        "teacher": _bytes_of(plan.teacher.model.parameters()) if plan.teacher else 0,
    }
    parts = ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items() if size)
    return f"{format_bytes(sum(sizes.values()))} without activations ({parts})"


def _describe_checkpoint(plan: Plan) -> str:
    state = plan.model.state_dict()
    frozen = _bytes_of(state[name] for name in stored_once(plan.model, plan.config))
    copies = 2 if plan.config.ema else 1
    text = format_bytes(copies * (_bytes_of(state.values()) - frozen) + _optimizer_bytes(plan))
    return f"{text}, beside {format_bytes(frozen)} of frozen weights that are stored once" if frozen else text


def _optimizer_bytes(plan: Plan) -> int:
    return state_bytes(plan.model.parameters(), plan.model, plan.config, plan.head)


def _bytes_of(values: Iterable[Any]) -> int:
    return sum(value.nbytes for value in values if isinstance(value, Tensor))
