"""Trying the model and the train step on noise, before any file of the run is written."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from dtrain.config.values import height_width
from dtrain.data.loading.streams import size_at
from dtrain.distributed.launch import autocast
from dtrain.distributed.world import World
from dtrain.engine.ddp import StepModule
from dtrain.engine.memory import out_of_memory, unless_out_of_memory
from dtrain.engine.train_step import TrainBatch, TrainStep, default_train_step
from dtrain.errors import UserError
from dtrain.models.head_and_stem import check_model, declares_auxiliary_heads, logits_of
from dtrain.models.modes import set_training, uses_batch_statistics
from dtrain.runs.plan import Plan

_TRIAL_SAMPLES = 8
_CURE = "Check --image-size and --channels, and any --start-image-size or --eval-image-size."
_MAKERS_OF_PLAIN_NORMS = ("torch.", "timm.", "dtrain.")


class Findings(NamedTuple):
    has_unused_parameters: bool
    reads_changing_buffers: bool  # whether a training pass may depend on a buffer that an earlier one has changed
    auxiliary_heads: int  # further outputs that the default step trains against the labels


def _noise(count: int, channels: int, size: tuple[int, int], device: torch.device) -> torch.Tensor:
    """[count, channels, height, width], and channels-last as real batches are."""
    return torch.randn(count, *size, channels).to(device).permute(0, 3, 1, 2)  # the same numbers on any device


def train_step_of(plan: Plan) -> TrainStep:
    """The user's step or the default one, without the teacher."""
    return plan.parts.train_step or default_train_step(plan.task, plan.loss)


def noise_batch(plan: Plan, count: int, step: int, device: torch.device) -> TrainBatch:
    """A batch shaped like that of `step`. Its keys are real, since a train step may look them up."""
    images = _noise(count, plan.config.channels, size_at(plan.config, step, plan.total_steps), device)
    labels = plan.task.example_labels(count).to(device)
    is_mixed = plan.config.mixup or plan.config.cutmix
    targets = plan.task.mixed_targets(labels, labels, torch.ones(count, device=device)) if is_mixed else labels
    source = plan.dataset.splits["train"]
    indices = np.arange(count) % min(len(source), _TRIAL_SAMPLES)
    return TrainBatch(images, labels, targets, step, indices, source.key)


def _has_a_row_for_each(logits: torch.Tensor, count: int, num_outputs: int) -> bool:
    return logits.shape == (count, num_outputs) or (num_outputs == 1 and logits.shape == (count,))


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    """Undo what trials do to the model's buffers, such as batch norm's statistics."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers() if not nn.parameter.is_lazy(buffer)}
    try:
        yield
    finally:
        with torch.no_grad():
            for name, buffer in buffers.items():
                model.get_buffer(name).copy_(buffer)


@contextmanager
def _alone_and_without_trace(plan: Plan, module: StepModule) -> Iterator[None]:
    with keeping_buffers(plan.model), plan.own_modules.without_trace(for_backward=True):
        _set_training_alone(plan)
        try:
            yield
        finally:
            module.zero_grad()
            set_training(plan.model, plan.config)


def _set_training_alone(plan: Plan) -> None:
    """Training mode, except for synchronized norms. They would wait for a rank that has run out of memory."""
    set_training(plan.model, plan.config)
    for layer in plan.model.modules():
        if isinstance(layer, nn.SyncBatchNorm):
            layer.eval()


def try_passes(plan: Plan, module: StepModule, device: torch.device, dtype: torch.dtype, sizes: list[int]) -> None:
    """Run micro-batches of these sizes through the bare step, as in the run's last step, whose images are largest."""
    with _alone_and_without_trace(plan, module):
        for size in sizes:
            with autocast(device, dtype):
                loss = module(noise_batch(plan, size, plan.total_steps - 1, device)).loss
            loss.backward()


def try_step(plan: Plan, module: StepModule, world: World, dtype: torch.dtype) -> Findings:
    """Every rank must call this. It runs the bare model and the step, without DDP, and refuses what cannot train."""
    counts = [2] if uses_batch_statistics(plan.model) else [2, 1]  # the later ones are for a model too big for more
    if plan.parts.train_step:  # it may compare the samples of a batch
        counts.insert(0, _TRIAL_SAMPLES)
    for count in counts:
        with _alone_and_without_trace(plan, module):
            own = unless_out_of_memory(partial(_try_step, plan, module, world.device, dtype, count))
        # What is found adds collectives to each step, so it must hold on every rank or on none.
        has_failed, has_unused, reads_buffers, heads = world.all_reduce_max(own is None, *(own or (0, 0, 0)))
        if not has_failed:
            return Findings(bool(has_unused), bool(reads_buffers), heads)
    raise out_of_memory(counts[-1], plan)


def _try_step(plan: Plan, module: StepModule, device: torch.device, dtype: torch.dtype, count: int) -> Findings:
    model, config = plan.model, plan.config
    steps = [0]
    if plan.parts.train_step:
        steps = sorted({0, 1, max(0, plan.total_steps - 1)})  # it may do other things as the run goes on
        model.eval()  # it gets the model's whole output, so only evaluation needs that to be logits

    with torch.no_grad(), autocast(device, dtype):
        images = noise_batch(plan, min(2, count), 0, device).images
        returned = check_model(model, config.model, images, plan.task.num_outputs, _CURE)
        _try_other_sizes(plan, device, len(images))
    _set_training_alone(plan)
    auxiliary_heads = 0 if plan.parts.train_step else len(logits_of(returned)[1])
    if auxiliary_heads and not plan.is_continued and not declares_auxiliary_heads(model, returned):
        raise UserError(
            f"--model {config.model} returns {auxiliary_heads} more output(s) shaped like its logits. If they are "
            "auxiliary heads, to be trained against the labels, give the model the attribute aux_logits = True. If "
            "not, return the logits alone, or give a --train-step whose loss uses them."
        )

    has_unused_parameters = False
    buffers_before = {name: buffer.clone() for name, buffer in _buffers_outside_plain_norms(module).items()}
    module.zero_grad()
    for step in (step for step in steps if step < plan.total_steps):
        with autocast(device, dtype):
            output = module(noise_batch(plan, count, step, device))
        if any(parameter.grad is not None for parameter in module.parameters()):
            raise UserError(
                "--train-step calls backward(), which dtrain does itself. Only return the loss. For a gradient that "
                "the step needs, such as the input's, use torch.autograd.grad."
            )
        if output.logits is not None and not _has_a_row_for_each(output.logits, count, plan.task.num_outputs):
            raise UserError(
                f"--train-step returned logits shaped {list(output.logits.shape)} for {count} images and "
                f"{plan.task.num_outputs} outputs. Return a row for each image, or leave them out."
            )
        if not plan.is_continued:
            _refuse_stray_parameters(output.loss, module, plan.parts.optimizer)
        output.loss.backward()
        if any(parameter.requires_grad and parameter.grad is None for parameter in module.parameters()):
            has_unused_parameters = True
        if all(parameter.grad is None for parameter in model.parameters()):
            raise UserError("The loss has no gradient for any of the model's parameters. Compute it from `model`.")
        module.zero_grad()

    if plan.parts.train_step:  # it may run the model in evaluation mode, or change a buffer in some steps only
        reads_changing_buffers = any(True for _ in module.buffers())
    else:
        reads_changing_buffers = any(
            name not in buffers_before or not torch.equal(buffer, buffers_before[name])
            for name, buffer in _buffers_outside_plain_norms(module).items()
        )
    return Findings(has_unused_parameters, reads_changing_buffers, auxiliary_heads)


def _buffers_outside_plain_norms(module: nn.Module) -> dict[str, torch.Tensor]:
    """A plain norm writes its statistics in training mode and reads them in evaluation mode, but never does both."""
    buffers: dict[str, torch.Tensor] = {}
    for name, layer in module.named_modules():
        is_norm = isinstance(layer, nn.modules.batchnorm._NormBase)
        if not (is_norm and type(layer).forward.__module__.startswith(_MAKERS_OF_PLAIN_NORMS)):
            buffers |= dict(layer.named_buffers(prefix=name, recurse=False))
    # A lazy buffer has no values yet, and a dry run's never has any.
    return {name: buffer for name, buffer in buffers.items() if not (nn.parameter.is_lazy(buffer) or buffer.is_meta)}


def _refuse_stray_parameters(loss: torch.Tensor, module: StepModule, optimizer: Any) -> None:
    """One that only a closure or a global holds would be neither averaged over the ranks nor saved."""
    known = set(module.parameters())
    optimized = {parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]}
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        leaf = getattr(node, "variable", None)
        if leaf is not None and leaf not in known and (isinstance(leaf, nn.Parameter) or leaf in optimized):
            raise UserError(
                f"The loss depends on a trainable parameter, shaped {list(leaf.shape)}, that dtrain cannot reach. To "
                "train it, let --loss or --train-step be an nn.Module that holds it. Otherwise freeze it with "
                "requires_grad_(False)."
            )


def _try_other_sizes(plan: Plan, device: torch.device, count: int) -> None:
    """Try each size that the run will use after that of its first step. Many transformers take only one."""
    model, config, num_outputs = plan.model, plan.config, plan.task.num_outputs
    steps = range(plan.total_steps) if config.start_image_size else [0]
    sizes = sorted({size_at(config, step, plan.total_steps) for step in steps})  # images only ever grow
    for size in sizes[1:]:
        check_model(model, config.model, _noise(count, config.channels, size, device), num_outputs, _CURE)

    eval_size = height_width(config.eval_image_size)
    if eval_size not in sizes and plan.dataset.splits.keys() - {"train"}:
        model.eval()
        check_model(model, config.model, _noise(count, config.channels, eval_size, device), num_outputs, _CURE)
