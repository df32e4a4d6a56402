"""Scoring outputs, and running a model over a split so that every sample counts once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from dtrain.config import RunConfig
from dtrain.data.loading.bad_samples import BadSamples
from dtrain.data.loading.prefetch import Batch, Prefetcher
from dtrain.distributed import meters
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.models.outputs import logits_of
from dtrain.runtime import user_code

Metric = Callable[[Tensor, Tensor], Tensor]


class Interrupted(Exception):
    pass


@dataclass(frozen=True)
class Scorer:
    """The loss of evaluation, and the other figures, each as a batch's mean."""

    loss: Metric
    topk: Sequence[int]  # empty in regression
    extra: dict[str, Metric]

    @property
    def names(self) -> list[str]:
        return ["loss", *([f"top{k}" for k in self.topk] or ["mae"]), *self.extra]

    def shaped(self, logits: Tensor) -> Tensor:
        """float32: [N, classes], or [N] in regression, like its targets."""
        return logits.float() if self.topk else logits.float().reshape(len(logits))

    def scores(self, loss: Tensor, output: Tensor, labels: Tensor) -> Tensor:
        """float64, in the order of `names`."""
        output = output.detach()
        main = meters.accuracy(output, labels, self.topk) if self.topk else [(output - labels).abs().mean()]
        extra = [torch.as_tensor(metric(output, labels), device=output.device) for metric in self.extra.values()]
        return torch.stack([value.double().mean() for value in (loss.detach(), *main, *extra)])


def build_scorer(config: RunConfig, loss: Metric, regression: bool, metric: Metric | None = None) -> Scorer:
    name = (config.metric or "").rpartition(":")[2].strip("<>")
    metric = metric or user_code.load_callable(config.metric, "--metric")
    scorer = Scorer(loss, () if regression else sorted({1, 5, *config.topk}), {})
    taken = name in (*scorer.names, "count", "step", "lr", "grad_norm")
    return replace(scorer, extra={f"own_{name}" if taken else name: metric}) if metric else scorer


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled)


def outputs(
    model: nn.Module, stream: Prefetcher, world: World, dtype: torch.dtype, bad: BadSamples,
    should_stop: Callable[[], bool] = lambda: False,
) -> Iterator[tuple[Batch, Tensor]]:  # fmt: skip
    """This rank's batches, with their logits. `model` is bare: a DDP forward would hang on uneven shares."""
    model.eval()
    unreadable: dict[str, str] = {}
    for step in range(world.all_reduce_max(stream.sampler.steps)[0]):
        if should_stop():  # a collective, so ranks with fewer steps go round too
            raise Interrupted
        if step < stream.sampler.steps:
            batch = stream.get(step)
            unreadable |= batch.bad
            if len(batch.labels):
                with torch.no_grad(), autocast(world.device, dtype):
                    logits, _ = logits_of(model(batch.images))
                yield batch, logits
    bad.add(world.all_gather(unreadable))


def evaluate(batches: Iterator[tuple[Batch, Tensor]], scorer: Scorer) -> dict[str, float]:
    """Reduced over the ranks as sums and counts."""
    sums = {name: meters.AverageMeter() for name in scorer.names}
    for batch, logits in batches:
        output = scorer.shaped(logits)
        scores = scorer.scores(scorer.loss(output, batch.labels), output, batch.labels)
        for meter, value in zip(sums.values(), scores, strict=True):
            meter.update(value, len(output))
    meters.all_reduce(sums.values())
    if not sums["loss"].count:
        raise UserError("No image of the evaluation set is readable. Run `dtrain doctor` on it.")
    # Rounding takes away only the last bits, which depend on how the batches fell.
    return {"count": sums["loss"].count} | {name: round(meter.avg, 10) for name, meter in sums.items()}


def check_model(model: nn.Module, name: str | None, images: Tensor, outputs: int) -> Tensor:
    """The model's logits for a trial batch, or a message that says why there are none."""
    try:
        logits, auxiliary = logits_of(model(images))
    except (RuntimeError, AssertionError, ValueError) as error:
        if isinstance(error, torch.OutOfMemoryError | UserError) or "allocate memory" in str(error):
            raise
        shape = "x".join(map(str, images.shape[1:]))
        raise UserError(
            f"--model {name} fails on {shape} images: {error}. Check --image-size and --channels."
        ) from error
    if logits.shape != (len(images), outputs) and (outputs > 1 or logits.shape != (len(images),)):
        raise UserError(
            f"--model {name} gives outputs shaped {list(logits.shape)} for {len(images)} images, but the data has "
            f"{outputs} classes. Build the head with num_classes, or set --num-classes."
        )
    return sum(auxiliary, logits)
