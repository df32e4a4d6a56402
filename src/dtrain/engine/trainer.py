"""One optimizer step, on one rank's part of a global batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from dtrain.data.loading.prefetch import Batch
from dtrain.data.transforms import mixing
from dtrain.distributed.failures import is_out_of_memory
from dtrain.distributed.launch import autocast, autocast_dtype
from dtrain.distributed.world import World
from dtrain.engine import memory
from dtrain.engine.ddp import DistributedStep, StepModule, micro_batch_rows
from dtrain.engine.distillation import with_teacher
from dtrain.engine.train_step import StepOutput, TrainBatch
from dtrain.engine.trial import noise_batch, train_step_of, try_passes, try_step
from dtrain.errors import UserError
from dtrain.models.checkpointing import add_checkpointing
from dtrain.models.modes import set_training
from dtrain.optim import optimizers
from dtrain.optim.buffers import BufferGuard
from dtrain.optim.ema import Ema
from dtrain.optim.optimizers import build_optimizer
from dtrain.optim.skipping import step_if_finite
from dtrain.runs.checkpoint import State
from dtrain.runs.plan import Plan
from dtrain.runtime.logs import log, quiet
from dtrain.runtime.seeding import key, seed_global_rng

if TYPE_CHECKING:
    from dtrain.optim.sharding import ShardedOptimizer


class MicroBatchScores(NamedTuple):
    samples: int
    means: dict[str, Tensor]  # scalars, by the name of their train/ curve


class StepResult(NamedTuple):
    """It holds device tensors only. Reading one would make the host wait for the GPU, so that is left to a report."""

    scores: list[MicroBatchScores]
    grad_norm: Tensor
    is_finite: Tensor  # False on every rank if the step was skipped


def optimizer_of(plan: Plan) -> torch.optim.Optimizer:
    others = plan.own_modules.trainable(plan.model).values()
    return build_optimizer(plan.model, plan.config, plan.schedule.peak, plan.head, plan.parts.optimizer, others)


class Trainer:
    """The model with its optimizer. Every rank must build one, and call its methods in the same order.

    Args:
        plan: The run.
        world: The ranks.
        last_micro_batch_size: The `micro_batch_size` of a continued run's last start.

    Attributes:
        micro_batch_size: The most samples in one pass, as given or found, or None if no rank splits its part.
    """

    def __init__(self, plan: Plan, world: World, last_micro_batch_size: int | None = None) -> None:
        config = plan.config
        self.model = plan.model
        self.dtype = autocast_dtype(config.precision, world.device)
        self._plan = plan
        self._config = config
        self._world = world
        self._own = plan.own_modules

        self.set_training()
        if config.grad_checkpointing:
            add_checkpointing(self.model)
        self.micro_batch_rows = micro_batch_rows(plan, world.size, world.rank)
        train_step = train_step_of(plan)
        if plan.teacher:
            train_step = with_teacher(train_step, plan.teacher, plan.task, config.distill_weight)
        self._module = module = StepModule(self.model, train_step, self._own.modules)
        self._seed(-1)
        self.findings = found = try_step(plan, module, world, self.dtype)
        self._distributed_step = DistributedStep(
            module, world, config, found.has_unused_parameters, found.reads_changing_buffers
        )

        self._parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        with quiet() if plan.is_continued else nullcontext():  # what it says of the rates, the checkpoint overrules
            self._optimizer = optimizer_of(plan)
        self._sharded = self._shard_optimizer() if config.shard_optimizer else None
        self._optimizer = self._sharded or self._optimizer
        self._unscaled_lrs = [float(group["lr"]) for group in self._optimizer.param_groups]
        self._scaler = torch.amp.GradScaler(world.device.type, enabled=self.dtype == torch.float16)
        self._buffers = BufferGuard(module.buffers())
        self.ema = Ema(self.model, config.ema, config.ema_every) if config.ema else None

        self.micro_batch_size = config.micro_batch_size if isinstance(config.micro_batch_size, int) else None
        is_automatic_by_default = config.micro_batch_size is None and world.device.type == "cuda"
        if (config.micro_batch_size == "auto" or is_automatic_by_default) and plan.total_steps:
            self._fit_micro_batches(last_micro_batch_size)  # last, since all of the above takes memory

    def _shard_optimizer(self) -> "ShardedOptimizer | None":
        from dtrain.optim.sharding import ShardedOptimizer, check_shardable

        check_shardable(self._optimizer, is_the_callers=self._optimizer is self._plan.parts.optimizer)
        return ShardedOptimizer(self._optimizer, self._world) if self._world.size > 1 else None

    def _fit_micro_batches(self, last_size: int | None) -> None:
        plan, world = self._plan, self._world
        # Most optimizers make their state in the first step.
        own = self._sharded.local if self._sharded else self._optimizer
        without_state = [p for group in own.param_groups for p in group["params"] if p not in own.state]
        state_bytes = optimizers.state_bytes(without_state, self.model, plan.config, plan.head)
        if plan.config.compile or plan.config.compile_mode:  # its backward pass returns all gradients at once
            state_bytes += sum(parameter.nbytes for parameter in self._parameters)
        passes = partial(try_passes, plan, self._module, world.device, self.dtype)
        self.micro_batch_size = size = memory.find_micro_batch_size(plan, world, passes, state_bytes, last_size)
        self.micro_batch_rows = micro_batch_rows(plan, world.size, world.rank, size)
        if size:
            why = "as before" if plan.is_continued and size == last_size else "the most that fit on every rank"
            log.info(f"Micro-batches: up to {size} samples, {why}")

    def step(self, batch: Batch, step: int, before_backward: Callable[[], None] = lambda: None) -> StepResult:
        """Every rank must call this. It trains on `batch`, this rank's part of global batch `step`.

        `before_backward` is called once, before the backward pass that all-reduces the gradients.
        """
        self._seed(step)
        self._buffers.remember()
        with self._explaining_out_of_memory():
            done = self._forward_and_backward(self._train_batch(batch, step), before_backward)
        scores = [self._scores(micro_batch, output) for micro_batch, output in done]

        # The gradients are all-reduced by now, so every rank comes to the same verdict without asking the others.
        self._scaler.unscale_(self._optimizer)
        grad_norm = nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
        is_finite = grad_norm.isfinite()
        if self._config.clip_grad:
            nn.utils.clip_grads_with_norm_(self._parameters, self._config.clip_grad, grad_norm)
        self._update_weights(step, is_finite)

        self._scaler.update()
        self._module.zero_grad()
        self._buffers.restore_unless(is_finite)  # a non-finite forward pass has poisoned batch norm's statistics
        if self.ema:
            self.ema.update(step + 1)
        return StepResult(scores, grad_norm, is_finite)

    def _forward_and_backward(
        self, batch: TrainBatch, before_backward: Callable[[], None] = lambda: None
    ) -> list[tuple[TrainBatch, StepOutput]]:
        """Leave in each parameter's `.grad` the gradient of the mean loss over the *global* batch."""
        done = []
        for rows in self.micro_batch_rows:
            micro_batch = batch.rows(rows)
            is_last = rows == self.micro_batch_rows[-1]
            with self._distributed_step.micro_batch(micro_batch, is_last):
                with autocast(self._world.device, self.dtype):
                    output = self._distributed_step(micro_batch)
                if is_last:
                    before_backward()
                # The loss is a mean over these rows, and DDP divides by the number of ranks. With this weight each
                # sample counts 1 / batch_size, even if ranks or micro-batches differ in size.
                weight = len(rows) * self._world.size / self._config.batch_size
                # An infinite loss can have finite gradients. This makes them NaN, so that every rank learns of it from
                # the all-reduce and skips the step. An `if` would make the host wait for the GPU.
                nan_unless_finite = 0 * output.loss.detach()
                self._scaler.scale(output.loss).backward(gradient=weight + nan_unless_finite)
            done.append((micro_batch, output))
        return done

    @contextmanager
    def _explaining_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise memory.out_of_memory(max(map(len, self.micro_batch_rows)), self._plan) from error

    def _update_weights(self, step: int, is_finite: Tensor) -> None:
        factor = self._plan.schedule(step)
        for group, peak in zip(self._optimizer.param_groups, self._peak_lrs(), strict=True):
            group["lr"] = peak * factor
        if self._sharded:
            self._sharded.step(is_finite=is_finite)
        else:
            step_if_finite(self._optimizer, is_finite)

    def _peak_lrs(self) -> list[float]:
        """Each group's. A continued run takes the scales from its checkpoint, so an automatic one stays as it began."""
        groups = self._optimizer.param_groups
        return [lr * float(group.get("lr_scale", 1)) for lr, group in zip(self._unscaled_lrs, groups, strict=True)]

    def _train_batch(self, batch: Batch, step: int) -> TrainBatch:
        targets = batch.labels
        if batch.mix is not None:
            targets = self._plan.task.mixed_targets(batch.labels, mixing.neighbours(batch.labels), batch.mix.weight)
        key_of = self._plan.dataset.splits["train"].key
        return TrainBatch(batch.images, batch.labels, targets, step, batch.indices, key_of)

    def _scores(self, batch: TrainBatch, output: StepOutput) -> MicroBatchScores:
        metrics = self._plan.metrics
        means = {"loss": output.loss.detach()}
        if output.logits is not None:
            means |= metrics.of_batch(self._plan.task.outputs_from(output.logits), batch.labels)
        for name, value in output.scalars.items():
            means[f"own_{name}" if name in means else metrics.free_key(name)] = value
        return MicroBatchScores(len(batch.labels), means)

    def _seed(self, step: int) -> None:
        """Dropout draws from a generator that is seeded anew for each step, so a checkpoint need not store one."""
        seed = key("model", self._config.seed, step, self._world.rank)
        seed_global_rng(seed)
        if self._world.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def peak_rates(self) -> dict[str, float]:
        """Each distinct peak rate, by the name of what learns at it, such as `backbone` and `head`."""
        named = dict(self.model.named_parameters()) | self._own.trainable(self.model)
        return optimizers.named_rates(self._optimizer, self._peak_lrs(), named, self._plan.head)

    def learning_rates(self, step: int) -> dict[str, float]:
        """Those rates as they are in `step`."""
        return {name: peak * self._plan.schedule(step) for name, peak in self.peak_rates().items()}

    def restart_average(self) -> None:
        """Let the moving average, if there is one, start from the weights that the model has now."""
        if self.ema:
            self.ema.model.load_state_dict(self.model.state_dict())

    def set_training(self) -> None:
        set_training(self.model, self._config)

    def warm_up_ddp(self, step: int) -> None:
        """Every rank must call this. It runs a backward pass on noise, and throws the result away.

        After its first backward pass DDP lays its buckets out anew, which changes the order of its float sums. If
        that pass were a real step, a resumed run would differ in its last bits from an unbroken one.
        """
        if self._world.size == 1:
            return
        self._buffers.remember()
        local_batch_size = self.micro_batch_rows[-1].stop
        with self._own.without_trace(for_backward=True), self._explaining_out_of_memory():
            self._forward_and_backward(noise_batch(self._plan, local_batch_size, step, self._world.device))
        self._module.zero_grad()
        self._buffers.restore_unless(torch.tensor(False, device=self._world.device))

    def broadcast_buffers(self) -> None:
        """Every rank must call this. It gives all of them rank 0's batch-norm statistics.

        Each rank updates those from its own samples. Training does not read them, so only validation and checkpoints
        need the ranks to agree.
        """
        buffers = list(self._module.buffers())
        if self.ema:
            buffers += self.ema.model.buffers()
        self._world.broadcast_tensors(buffers)

    def state_dict(self, is_saved_here: bool = True) -> State:
        """Every rank must call this. A sharded optimizer's moments are gathered only if it `is_saved_here`."""
        return self._weights() | {
            "optimizer": self._sharded.state_dict(is_saved_here) if self._sharded else self._optimizer.state_dict(),
            "optimizer_parameters": self._parameter_names(with_own=True),
            "scaler": self._scaler.state_dict(),
        }

    def _weights(self) -> State:
        """The model's keys are those of the bare model, without DDP's `module.` prefix."""
        return {
            "model": self.model.state_dict(),
            "ema": self.ema.model.state_dict() if self.ema else None,
            "own_modules": self._own.state_dict(),
        }

    def _parameter_names(self, with_own: bool) -> list[str]:
        named = dict(self.model.named_parameters()) | (self._own.trainable(self.model) if with_own else {})
        return optimizers.parameter_names(named, self._optimizer)

    def load_state_dict(self, state: State) -> None:
        """Continue the same run."""
        self._own.load_state_dict(state["own_modules"])
        self._load_weights(state)
        self._optimizer.load_state_dict(state["optimizer"])

    def branch_from(self, state: State) -> None:
        """Continue another run's checkpoint, under this run's hyperparameters."""
        has_same_loss = self._own.fits(state["own_modules"])
        if has_same_loss:
            self._own.load_state_dict(state["own_modules"])
        self._load_weights(state)
        if state["config"]["optimizer"] != self._config.optimizer:
            log.info("The optimizer differs from the checkpoint's, so its state starts anew.")
            return
        names = self._parameter_names(with_own=has_same_loss)
        optimizers.carry_over(self._optimizer, names, state["optimizer"], state["optimizer_parameters"])

    def _load_weights(self, state: State) -> None:
        try:
            self.model.load_state_dict(state["model"])
        except RuntimeError as error:
            raise UserError(
                f"The checkpoint does not fit this model. To take what fits, use --pretrained. {str(error)[:400]}"
            ) from None
        if self.ema:
            self.ema.model.load_state_dict(state["ema"] or state["model"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    def load_for_evaluation(self, state: State | None) -> None:
        """Every rank must call this. The model takes the weights that validation scored in `state`, or else now."""
        state = state or self._weights()
        self._own.load_state_dict(state["own_modules"])
        self.model.load_state_dict(state["ema"] or state["model"])
        self.broadcast_buffers()
        self.model.eval()
