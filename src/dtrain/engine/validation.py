"""Running a model over a split so that every sample counts exactly once.

The usual way pads the split with repeated samples until the ranks have equal parts, which changes the score. Here
the parts are uneven, and a rank may have fewer batches than another, or none. Two things make that safe:

- The model is the bare one. DDP's forward pass may broadcast buffers, and a rank with one batch more would hang there.
- Every rank goes round the loop equally often, so that each meets every collective.
"""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from dtrain.data.loading.prefetch import Batch, Prefetcher
from dtrain.data.loading.reading import BadSamples, Unreadable
from dtrain.data.sources.base import WHOLE
from dtrain.distributed.launch import autocast
from dtrain.distributed.world import World
from dtrain.engine.memory import InPieces
from dtrain.models.head_and_stem import logits_of
from dtrain.tasks import Task
from dtrain.tasks.metrics.collection import Metrics


def _fetch_alone(stream: Prefetcher, step: int | None) -> Batch | None:
    return None if step is None else stream.get(step)


def run_model(
    model: nn.Module,
    stream: Prefetcher,
    task: Task | None,
    world: World,
    *,
    dtype: torch.dtype,
    bad_samples: BadSamples,
    split: str = WHOLE,
    fetch: Callable[[Prefetcher, int | None], Batch | None] = _fetch_alone,
) -> Iterator[tuple[Batch, Tensor]]:
    """Every rank must iterate this to its end. It yields this rank's batches, each with the model's outputs.

    A batch that does not fit in the device's memory comes in pieces.

    Args:
        model: The bare model, with the same weights and buffers on every rank.
        stream: This rank's part of the split.
        task: Gives the outputs their shape. With None they stay as the model returned them.
        world: The ranks.
        dtype: The precision of the forward pass.
        bad_samples: Takes the unreadable images that any rank met.
        split: The split's name, under which `bad_samples` keeps them.
        fetch: Gets each batch, and may be a collective. A rank that has none left calls it with None.
    """

    def forward(images: Tensor) -> Tensor:
        with torch.no_grad(), autocast(world.device, dtype):
            logits, _ = logits_of(model(images))
        return task.outputs_from(logits) if task else logits

    in_pieces = InPieces(forward)
    model.eval()
    own_steps = stream.sampler.steps
    (most_steps,) = world.all_reduce_max(own_steps)
    unreadable: dict[int, Unreadable] = {}
    for step in range(most_steps):
        batch = fetch(stream, step if step < own_steps else None)
        if batch is None:
            continue
        unreadable |= batch.bad
        yield from in_pieces(batch)
    bad_samples.add_from(split, [world.merge(unreadable)])


def score(batches: Iterable[tuple[Batch, Tensor]], metrics: Metrics, split_size: int, world: World) -> dict[str, float]:
    """Every rank must call this. It returns the whole split's scores, from each rank's batches of `run_model`."""
    metrics.reset(split_size)
    for batch, outputs in batches:
        metrics.update(outputs, batch.labels)
    return metrics.compute(world)
