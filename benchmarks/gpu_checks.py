"""The checks of `make test-gpu`, as each rank runs them under torchrun. gpu.py starts it.

    gpu_checks.py BACKEND WORK_FOLDER RESULTS_FILE CHECK...

Every rank must call each check. One that fails raises, which ends the job. For one that does not, rank 0 adds a line
of JSON to the results.
"""

import copy
import itertools
import json
import os
import signal
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import gpu_speed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from timm.models import VisionTransformer
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import dtrain

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
CLASSES = 10  # of the generated data set `shapes`
# How far two results may differ, as a share of how far training moved the weights.
TOLERANCE = 0.02
LEARNING = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.0}


class CheckFailed(Exception):
    pass


def require(holds, problem):
    if not holds:
        raise CheckFailed(problem)


class ConvNet(nn.Module):
    """A small net whose every operator has a deterministic kernel. `norm` is a norm that includes the activation."""

    def __init__(self, norm):
        super().__init__()
        first, second = nn.Conv2d(3, 16, 3, stride=2, bias=False), nn.Conv2d(16, 32, 3, stride=2, bias=False)
        self.body = nn.Sequential(first, norm(16), second, norm(32))
        self.head = nn.Linear(32, CLASSES)

    def forward(self, images):
        return self.head(self.body(images).mean((2, 3)))


def new_conv_net(batch_norm=True):
    torch.manual_seed(0)
    if batch_norm:
        return ConvNet(partial(BatchNormAct2d, act_layer=nn.SiLU))
    return ConvNet(lambda channels: nn.SiLU())


class Greedy(nn.Module):
    """It passes its input on. On the last rank it first takes a fortieth of the GPU's free memory for each sample."""

    def __init__(self):
        super().__init__()
        self.is_greedy = dist.get_rank() == dist.get_world_size() - 1
        torch.cuda.empty_cache()
        self.bytes_of_a_sample = torch.cuda.mem_get_info()[0] // 40 if CUDA else 0

    def forward(self, images):
        if self.is_greedy and CUDA:
            torch.empty(len(images) * self.bytes_of_a_sample, dtype=torch.uint8, device=DEVICE)
        elif self.is_greedy and len(images) > 36:
            raise torch.OutOfMemoryError("The rehearsal has no GPU to fill.")
        return images


def new_transformer():
    """On a GPU it has 1,025 tokens, because fused attention adds in a varying order only over long sequences."""
    torch.manual_seed(0)
    patch_size = 1 if CUDA else 8
    return VisionTransformer(32, patch_size, num_classes=CLASSES, embed_dim=64, depth=2, num_heads=2, drop_rate=0.1)


def train(model, out, callbacks=(), **settings):
    """A few steps on generated images. The batch does not divide evenly among the ranks."""
    defaults = {
        "data": "shapes",
        "max_samples": 512,
        "batch_size": 4 * dist.get_world_size() + 1,
        "steps": 6,
        "schedule": "constant",
        "augment": "padded-crop",
        "precision": "fp32",
        "device": DEVICE,
        "workers": 1,
        "threads": 1,
        "hang_timeout": 180,
    }
    return dtrain.train(dtrain.Config(out=out, **defaults | LEARNING | settings), model=model, callbacks=callbacks)


def weights_of(model):
    return torch.cat([parameter.detach().flatten().cpu() for parameter in model.parameters()])


def relative_difference(model, reference, initial):
    moved = (weights_of(reference) - weights_of(initial)).norm()
    return float((weights_of(model) - weights_of(reference)).norm() / moved)


def difference_from_a_plain_loop(initial, out, **settings):
    """Train on all ranks with dtrain, and on the same global batches with a loop that has no DDP."""
    result = train(copy.deepcopy(initial), out, **settings)
    config = dtrain.Config(recipe=out / "config.toml")
    reference = copy.deepcopy(initial).to(DEVICE)
    optimizer = torch.optim.SGD(reference.parameters(), **LEARNING)
    same_data = {"max_samples": config.max_samples, "augment": config.augment}
    loader = dtrain.Loader("shapes", config.batch_size, rank=0, world_size=1, device=DEVICE, **same_data)
    with closing(loader):
        for images, labels in itertools.islice(loader, config.steps):
            F.cross_entropy(reference(images), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
    return relative_difference(result.model, reference, initial)


def check_all_reduce(out):
    ranks = dist.get_world_size()
    numbers = torch.full((2**20,), dist.get_rank() + 1.0, device=DEVICE)
    dist.all_reduce(numbers)
    require(bool((numbers == sum(range(1, ranks + 1))).all()), "The all-reduce gave a wrong sum.")
    return {"finding": f"{dist.get_backend()} starts, and sums a million numbers rightly."}


def check_ddp(out):
    difference = difference_from_a_plain_loop(new_conv_net(batch_norm=False), out, micro_batch_size=4)
    finding = f"With uneven parts and micro-batches, the update differs from a plain loop's by {difference:.1e} of it."
    require(difference < TOLERANCE, finding)
    return {"finding": finding}


def check_sync_bn(out):
    uneven = train(new_conv_net(), out / "uneven", sync_bn=CUDA, micro_batch_size=4)
    require(uneven.status == "finished", "The run with uneven micro-batches did not finish.")
    difference = difference_from_a_plain_loop(new_conv_net(), out / "whole", sync_bn=CUDA)
    finding = f"The update differs by {difference:.1e} of it from a plain loop's, whose norms see the whole batch."
    if not CUDA:
        return {"verdict": "not checked", "finding": f"On the CPU each rank keeps its own statistics. {finding}"}
    require(difference < TOLERANCE, finding)
    return {"finding": f"{finding} Uneven micro-batches finish."}


def check_precision(precision, dtype, out):
    model, dtypes, losses = new_conv_net(), set(), []

    def note_dtype(layer, inputs, logits):
        is_trial = layer.training and not torch.is_grad_enabled()  # a save notes the loss on a fixed batch, in fp32
        if not is_trial:
            dtypes.add(logits.dtype)

    model.head.register_forward_hook(note_dtype)
    steps = 200 if CUDA else 40
    settings = {"precision": precision, "batch_size": 32, "steps": steps, "log_every": 10, "val_every": steps}
    train(model, out, [lambda report: losses.append(report.values["train/loss"])], **settings)
    require(dtypes == {dtype}, f"The model computed in {dtypes}.")
    if dist.get_rank() != 0:  # only rank 0 calls back
        return {}
    finding = f"The model computes in {dtype}, and the loss goes from {losses[0]:.3f} to {losses[-1]:.3f}."
    require(losses[-1] < losses[0], finding)
    return {"finding": finding}


def check_compile(out):
    growing = {"start_image_size": 24, "image_size": 32}
    eager = train(new_conv_net(), out / "eager", **growing)
    with torch.compiler.set_stance(force_backend=None if CUDA else "aot_eager"):  # which builds no kernels
        compiled = train(new_conv_net(), out / "compiled", compile=True, **growing)
    difference = relative_difference(compiled.model, eager.model, new_conv_net())
    finding = f"Over two image sizes, the update differs from the uncompiled one by {difference:.1e} of it."
    require(difference < TOLERANCE, finding)
    return {"finding": finding}


def check_cuda_graphs(out):
    settings = {"batch_size": 12 * dist.get_world_size(), "micro_batch_size": 4}
    eager = train(new_conv_net(), out / "eager", **settings)
    skips = torch._dynamo.utils.counters["inductor"]
    skips.clear()
    with torch.compiler.set_stance(force_backend=None if CUDA else "aot_eager"):
        replayed = train(new_conv_net(), out / "replayed", compile_mode="reduce-overhead", **settings)
    require(not skips["cudagraph_skips"], "The compiler found the step unfit for CUDA graphs.")
    difference = relative_difference(replayed.model, eager.model, new_conv_net())
    finding = f"With three micro-batches, the update differs from the uncompiled one by {difference:.1e} of it."
    require(difference < TOLERANCE, finding)
    return {"finding": finding}


def check_micro_batch(out):
    settings = {"batch_size": 48 * dist.get_world_size(), "max_samples": 96 * dist.get_world_size(), "steps": 3}
    automatic = {} if CUDA else {"micro_batch_size": "auto"}  # on a GPU it is the default
    found = train(nn.Sequential(Greedy(), new_conv_net()), out / "auto", **settings | automatic)
    torch.cuda.empty_cache()
    size = torch.load(out / "auto" / "checkpoints" / "last.pt")["numerics"]["micro_batch_size"]
    require(size and 24 <= size < 40, f"The micro-batch is {size}, where one rank has room for nearly 40 samples.")
    given = train(new_conv_net(), out / "given", micro_batch_size=size, **settings)
    difference = relative_difference(found.model, given.model, new_conv_net())
    finding = f"One rank has room for nearly 40 of its 48 samples, and all take {size}. The update differs by "
    finding += f"{difference:.1e} of it from that of a run that is given this size."
    require(difference < TOLERANCE, finding)
    return {"finding": finding}


def check_shard_optimizer(out):
    state_bytes = {}

    def note_state(optimizer, *_):
        moments = [moment for entries in optimizer.state.values() for moment in entries.values()]
        if moments:
            state_bytes[optimizer] = sum(moment.nbytes for moment in moments)

    with register_optimizer_step_post_hook(note_state):
        check_resume(new_transformer, out, shard_optimizer=True)
    whole, *shards = state_bytes.values()
    finding = f"Rank {dist.get_rank()} holds {max(shards) / whole:.0%} of AdamW's state."
    require(max(shards) / whole < 1 / dist.get_world_size() + 0.15, finding)  # tensors are not divided
    return {"finding": f"{finding} Stopped and continued, the run ends bit-identical to one without sharding."}


def check_resume(new_model, out, **of_the_resumed):
    def stop_half_way(report):
        if report.step == 4:
            os.kill(os.getpid(), signal.SIGUSR1)

    settings = {"deterministic": True, "precision": "auto", "steps": 10, "log_every": 1, "batch_size": 32}
    settings |= {"optimizer": "adamw", "lr": 1e-3, "mixup": 0.2, "ema": 0.9}
    train(new_model(), out / "unbroken", **settings)
    settings |= of_the_resumed
    stopped = train(new_model(), out / "resumed", [stop_half_way], **settings)
    require(stopped.status == "interrupted", "The signal did not stop the run.")
    resumed = train(new_model(), out / "resumed", **settings)
    require(resumed.steps_now == resumed.step - stopped.step, "The run did not go on from its checkpoint.")

    ours, theirs = (torch.load(out / name / "checkpoints" / "last.pt") for name in ("resumed", "unbroken"))
    torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)
    torch.testing.assert_close(ours["ema"], theirs["ema"], rtol=0, atol=0)
    torch.testing.assert_close(ours["optimizer"]["state"], theirs["optimizer"]["state"], rtol=0, atol=0)
    return {"finding": f"Stopped at step {stopped.step} of {resumed.step} and continued, it ends bit-identical."}


CHECKS = {
    "all-reduce": check_all_reduce,
    "ddp": check_ddp,
    "fp32": partial(check_precision, "fp32", torch.float32),
    "bf16": partial(check_precision, "bf16", torch.bfloat16),
    "fp16": partial(check_precision, "fp16", torch.float16),
    "sync-bn": check_sync_bn,
    "compile": check_compile,
    "cuda-graphs": check_cuda_graphs,
    "resume": partial(check_resume, new_conv_net),
    "resume-attention": partial(check_resume, new_transformer),
    "micro-batch": check_micro_batch,
    "shard-optimizer": check_shard_optimizer,
    "speed": gpu_speed.measure,
}


def main(backend, work, results, *names):
    if backend == "gloo":
        os.environ["LOCAL_RANK"] = "0"  # if there is a GPU, the ranks share it
    if CUDA:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.set_num_threads(1)  # as dtrain has on a GPU
    torch.backends.cudnn.allow_tf32 = False  # for the plain loops, as dtrain has under --precision fp32
    dist.init_process_group(backend)
    for name in names:
        began = time.monotonic()
        outcome = CHECKS[name](Path(work, name))
        dist.barrier()  # it has passed on every rank
        if dist.get_rank() == 0:
            outcome = {"check": name, "verdict": "passed", "seconds": time.monotonic() - began} | outcome
            with open(results, "a") as file:
                print(json.dumps(outcome), file=file)
        dist.barrier()  # or the next check could fail on another rank before this one is written down
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
