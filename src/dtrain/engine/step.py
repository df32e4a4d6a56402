"""One optimizer step on one rank's share of a global batch."""

import warnings
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from dtrain.data.loading.prefetch import Batch
from dtrain.data.loading.streams import size_at
from dtrain.data.sampling.sampler import micro_batches
from dtrain.data.transforms import mixing
from dtrain.distributed.devices import autocast_dtype
from dtrain.distributed.world import World
from dtrain.engine.batch_split import check_batch_split
from dtrain.engine.validation import autocast, check_model
from dtrain.errors import UserError
from dtrain.models.modes import set_training
from dtrain.models.outputs import logits_of
from dtrain.optim import losses, optimizers, schedule
from dtrain.optim.buffers import BufferGuard
from dtrain.optim.ema import Ema
from dtrain.runs.checkpoint import State
from dtrain.runs.plan import Plan
from dtrain.runtime.logs import log
from dtrain.runtime.seeding import key, seed_global_rng

warnings.filterwarnings("ignore", "Grad strides do not match")  # of 1x1 kernels, where both layouts are one


class Outcome(NamedTuple):
    """Device tensors: nothing here waits for the device."""

    scores: Tensor  # float64, this rank's means in the order of the scorer's names
    grad_norm: Tensor
    finite: Tensor  # False on every rank if the step was skipped


class Trainer:
    def __init__(self, plan: Plan, world: World) -> None:
        config = self._config = plan.config
        self.model, self._plan, self._world = plan.model, plan, world
        self.dtype = autocast_dtype(config.precision, world.device)
        self.set_training()
        self._shares = check_batch_split(plan, world.size)
        has_unused = self._probe()
        self._parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self._buffers = BufferGuard(self.model.buffers())
        self._ddp = _wrap(self.model, world, has_unused, config.bucket_mb, config.compress_gradients)
        self._forward = torch.compile(self._ddp) if config.compile else self._ddp
        peak = schedule.peak_lr(config, config.batch_size)
        self._optimizer = optimizers.build_optimizer(self.model, config, peak, plan.head, plan.parts.optimizer)
        self._peaks = [group["lr"] * group.get("lr_scale", 1) for group in self._optimizer.param_groups]
        self._lr_factor = schedule.lr_factor(config, plan.steps_per_epoch, peak)
        self._scaler = torch.amp.GradScaler(world.device.type, enabled=self.dtype == torch.float16)
        self.ema = Ema(self.model, config.ema, config.ema_every) if config.ema else None

    def step(self, batch: Batch, step: int) -> Outcome:
        self._seed(step)
        self._buffers.remember()
        scores = self._backward(batch)
        self._scaler.unscale_(self._optimizer)
        # The gradients are all-reduced by now, so every rank comes to the same verdict.
        grad_norm = nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
        finite = grad_norm.isfinite()
        if self._config.clip_grad:
            nn.utils.clip_grads_with_norm_(self._parameters, self._config.clip_grad, grad_norm)
        for group, peak in zip(self._optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = peak * self._lr_factor(step)
        if self._optimizer.defaults.get("fused"):
            self._optimizer.found_inf = (~finite).float()  # type: ignore[attr-defined]
            self._optimizer.step()
        elif finite:
            self._optimizer.step()
        self._scaler.update()
        self.model.zero_grad()
        self._buffers.restore_unless(finite)
        if self.ema:
            self.ema.update(step + 1)
        return Outcome(scores, grad_norm, finite)

    def _backward(self, batch: Batch) -> Tensor:
        count, scorer, targets = len(batch.labels), self._plan.scorer, self._targets(batch)
        pieces = micro_batches(count, self._config.micro_batch_size, mixing.group_size(self._config))
        scores = []
        for piece in pieces:
            rows = slice(piece.start, piece.stop)
            with self._ddp.no_sync() if self._world.size > 1 and piece != pieces[-1] else nullcontext():
                with autocast(self._world.device, self.dtype):
                    logits, auxiliary = logits_of(self._forward(batch.images[rows]))
                output = scorer.shaped(logits)
                total = loss = self._plan.loss(output, targets[rows])
                for other in auxiliary:  # Inception's weight for its one head, GoogLeNet's for its two
                    total = total + (0.4 if len(auxiliary) == 1 else 0.3) * self._plan.loss(
                        scorer.shaped(other), targets[rows]
                    )
                # DDP averages over ranks; this weight makes that the mean over the global batch.
                weight = len(piece) * self._world.size / self._config.batch_size
                # 0 * inf is NaN, so a non-finite loss always reaches the other ranks through the gradients.
                self._scaler.scale(total).backward(weight + 0 * total.detach())
            scores.append(scorer.scores(loss, output, batch.labels[rows]) * (len(piece) / count))
        return torch.stack(scores).sum(0)

    def _targets(self, batch: Batch) -> Tensor:
        if batch.mix is None:
            return batch.labels
        classes = self._plan.splits.num_classes
        own = losses.one_hot(batch.labels, classes) if classes else batch.labels
        return mixing.neighbours(own).lerp_(own, batch.mix.weight[:, None] if classes else batch.mix.weight)

    def _seed(self, step: int) -> None:
        seed = key("model", self._config.seed, step, self._world.rank)
        seed_global_rng(seed)
        if self._world.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def lr(self, step: int) -> float:
        return max(self._peaks) * self._lr_factor(step)

    def set_training(self) -> None:
        set_training(self.model, self._config.freeze_backbone)

    def noise(self, count: int, step: int) -> Batch:
        shape = (count, *size_at(self._config, step, self._plan.total_steps), len(self._config.mean or ()))
        labels = torch.zeros(count, dtype=torch.int64 if self._plan.splits.num_classes else torch.float32)
        return Batch(
            torch.randn(shape, device=self._world.device).permute(0, 3, 1, 2),
            labels.to(self._world.device),
            None,
            labels.numpy(),
            {},
        )

    def _probe(self) -> bool:
        """Try the bare model, and tell whether some parameter gets no gradient, which DDP must be told."""
        kept = {name: buffer.clone() for name, buffer in self.model.named_buffers() if not nn.parameter.is_lazy(buffer)}
        self._seed(-1)
        with autocast(self._world.device, self.dtype):
            logits = check_model(
                self.model, self._config.model, self.noise(2, 0).images, self._plan.splits.num_classes or 1
            )
        if logits.requires_grad:
            logits.float().sum().backward()
        has_unused = any(p.requires_grad and p.grad is None for p in self.model.parameters())
        self.model.zero_grad()
        for name, buffer in kept.items():
            self.model.get_buffer(name).copy_(buffer)
        return has_unused

    def warm_up_ddp(self, step: int) -> None:
        """A throwaway backward pass.

        DDP lays its buckets out anew after its first one, which changes the order of its sums. Spent
        here, that leaves every real step of every start with the same layout, and a resume bit-identical.
        """
        if self._world.size > 1:
            self._buffers.remember()
            self._backward(self.noise(len(self._shares[self._world.rank]), step))
            self.model.zero_grad()
            self._buffers.restore_unless(torch.tensor(False, device=self._world.device))

    def broadcast_buffers(self) -> None:
        """Give all ranks rank 0's batch-norm statistics, as DDP's next forward would."""
        self._world.broadcast_tensors([*self.model.buffers(), *(self.ema.model.buffers() if self.ema else ())])

    def _names(self) -> list[str]:
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        return [names.get(p, "") for group in self._optimizer.param_groups for p in group["params"]]

    def state_dict(self) -> State:
        return {
            "model": self.model.state_dict(),
            "ema": self.ema.model.state_dict() if self.ema else None,
            "optimizer": self._optimizer.state_dict(),
            "optimizer_parameters": self._names(),
            "scaler": self._scaler.state_dict(),
        }

    def load_state_dict(self, state: State, branching: bool = False) -> None:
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
        if not branching:
            self._optimizer.load_state_dict(state["optimizer"])
        elif state["config"]["optimizer"] != self._config.optimizer:
            log.info("The optimizer differs from the checkpoint's, so its state starts anew.")
        else:  # the moments carry over, by name; the hyperparameters are the new config's
            own, old = self._optimizer.state_dict(), state["optimizer"]
            moments = {state["optimizer_parameters"][number]: value for number, value in old["state"].items()}
            own["state"] |= {number: moments[name] for number, name in enumerate(self._names()) if name in moments}
            counter = {name: value for name, value in old["param_groups"][0].items() if name == "step"}  # LAMB's
            self._optimizer.load_state_dict(own | {"param_groups": [group | counter for group in own["param_groups"]]})


def _wrap(model: nn.Module, world: World, has_unused: bool, bucket_mb: int, compress: bool) -> Any:
    if world.size == 1:
        return model
    devices = [world.device] if world.device.type == "cuda" else None
    ddp = DistributedDataParallel(
        model, devices, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True, find_unused_parameters=has_unused
    )
    if compress:  # through a wrapper, because DDP refuses the hook by its name on anything but NCCL

        def in_bf16(group, bucket):  # type: ignore[no-untyped-def]
            return bf16_compress_hook(group, bucket)

        ddp.register_comm_hook(None, in_bf16)
    return ddp
