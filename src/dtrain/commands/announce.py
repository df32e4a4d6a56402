"""What a run says as it begins."""

import shlex
from pathlib import Path
from typing import Any

import torch

from dtrain.distributed.world import World
from dtrain.errors import abbreviate
from dtrain.runs.plan import Plan
from dtrain.runtime.logs import log


def beginning(plan: Plan, world: World, dtype: torch.dtype, path: Path) -> None:
    config, millions = plan.config, sum(p.numel() for p in plan.model.parameters()) / 1e6
    counts = ", ".join(f"{len(source):,} {split}" for split, source in plan.splits.sources.items())
    log.info(f"Data: {counts}; " + (f"{config.num_classes:,} classes" if config.num_classes else "regression"))
    log.info(
        f"Model: {config.model} ({millions:.2f}M parameters) for {plan.total_steps:,} steps of {config.batch_size}, "
        f"on {world.size} x {world.device.type} in {str(dtype).removeprefix('torch.')}"
    )
    log.info(f"Curves: tensorboard --logdir {shlex.quote(str(path))}")


def resuming(step: int, before: dict[str, Any], now: dict[str, Any]) -> None:
    log.info(f"Resuming at step {step}.")
    if changes := [f"{name} {before[name]} -> {now[name]}" for name in now if before.get(name, now[name]) != now[name]]:
        log.info(
            f"Changed: {abbreviate(changes)}. The batches stay the same, but the weights will not be bit-identical to "
            "an unbroken run's."
        )
