"""Small models that act like big ones. As a script for torchrun, it trains the runs of the stage that it is given."""

import json
import os
import runpy
import signal
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

import dtrain

RANK = int(os.environ.get("RANK", 0))
SETTINGS = {
    "max_samples": 96,
    "batch_size": 38,
    "steps": 3,
    "image_size": 16,
    "log_every": 1,
    "workers": 0,
    "threads": 1,
    "precision": "fp32",
    "device": "cpu",
    "out": "run",
}
SHARDED = {
    "optimizer": "adamw",
    "lr": 0.01,
    "steps": 8,
    "checkpoint_every": 2,
    "shard_optimizer": True,
    "clip_grad": 0.05,
    "micro_batch_size": 4,
    "ema": 0.9,
    "layer_decay": 0.8,
}
MEMORY = {"fits": lambda images: True}  # it stands for the machine, and so is no part of a run


class Limited(nn.Module):
    """It passes its input on, or runs out of memory."""

    def forward(self, images):
        if not MEMORY["fits"](images):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return images


def with_memory(fits):
    return mock.patch.dict(MEMORY, fits=fits)


def with_room_for(samples):
    return with_memory(lambda images: len(images) <= samples)


def conv_net(norm=nn.BatchNorm2d):
    """Memory runs out in the middle of its pass, after the norm and dropout have left their marks."""
    torch.manual_seed(0)
    body = [nn.Conv2d(3, 6, 3, stride=2), norm(6), nn.Dropout(0.2), Limited(), norm(6), nn.Tanh()]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(24, 10))


def deep_net():
    """It has many layers of one size, and computes the same gradient on any number of ranks."""
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Conv2d(12, 12, 3, padding=1), nn.Tanh()) for _ in range(8)]
    return nn.Sequential(
        nn.Conv2d(3, 12, 4, stride=4), *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 10)
    )


def not_finite_once(model, batch):
    loss = F.cross_entropy(model(batch.images), batch.targets)
    return {"loss": loss * torch.nan if (batch.step, RANK) == (2, 0) else loss}


def train(model, parts=None, **settings):
    return dtrain.train(dtrain.Config(**SETTINGS | settings), model=model, **parts or {})


def train_deep_net(out, callbacks=(), **settings):
    parts = {"train_step": not_finite_once, "callbacks": callbacks}
    return train(deep_net(), parts, **SHARDED | settings, out=out)


def note(name, value):
    Path(f"{name}-{RANK}.json").write_text(json.dumps(value))


def train_and_measure_the_state(out, **settings):
    stepped = set()
    with register_optimizer_step_post_hook(lambda optimizer, *_: stepped.add(optimizer)):
        train_deep_net(out, **settings)
    states = [entries for optimizer in stepped for entries in optimizer.state.values()]
    note(f"{out}-bytes", sum(value.untyped_storage().nbytes() for entries in states for value in entries.values()))


def at_step(step, act):
    return [lambda report: act() if report.step == step else None]


def stop():
    os.kill(os.getpid(), signal.SIGUSR1)


class Centred(nn.BatchNorm2d):
    """A norm that reads its running mean while it trains, as batch renormalisation does."""

    def forward(self, features):
        return super().forward(features) + self.running_mean.view(-1, 1, 1).clone()


class Synchronized(nn.SyncBatchNorm):
    """Like the real one on GPUs, it communicates in each training pass."""

    def forward(self, features):
        if self.training:
            dist.all_reduce(torch.zeros(1))
        return features * self.weight.view(-1, 1, 1) + self.bias.view(-1, 1, 1)


def first_on_four_ranks():
    from nets import kill_torchrun

    train_and_measure_the_state("plain", shard_optimizer=False)
    train_and_measure_the_state("sharded")
    train_deep_net("signalled", at_step(4, stop), checkpoint_every=None)
    train_deep_net("killed", at_step(7, kill_torchrun))


def again_on_four_ranks():
    train_and_measure_the_state("killed")
    train_deep_net("signalled", checkpoint_every=None)
    for optimizer in ("sgd", "muon"):
        for is_sharded in (False, True):
            # With only the head to train, some ranks have nothing to update.
            model = deep_net().requires_grad_(optimizer == "muon")
            model[-1].requires_grad_(True)
            settings = {"optimizer": optimizer, "shard_optimizer": is_sharded, "steps": 4, "lr": 0.01}
            train(model, {"train_step": not_finite_once}, **settings, out=f"{optimizer}-{is_sharded}")


def on_three_ranks():
    train_deep_net("three-sharded")
    train_deep_net("three-plain", shard_optimizer=False)
    for out, is_sharded in (("branch-sharded", True), ("branch-plain", False)):
        train_deep_net(out, resume_from="origin", lr=0.02, shard_optimizer=is_sharded)

    train(conv_net(), micro_batch_size=5, ema=0.9, out="five")
    with with_room_for(5 if RANK == 1 else 100):
        train(conv_net(), micro_batch_size="auto", ema=0.9, out="auto")
    # A synchronized norm meets the others in each pass, also when a save tries the model on 8 samples.
    with (
        with_room_for(8 if RANK == 1 else 100),
        mock.patch.object(DistributedDataParallel, "_passing_sync_batchnorm_handle"),
    ):
        train(conv_net(Synchronized), micro_batch_size="auto", out="synchronized")

    for norm in (nn.BatchNorm2d, Centred):
        train(conv_net(norm), steps=5, out=f"{norm.__name__}-unbroken")
        for callbacks in (at_step(2, stop), ()):
            train(conv_net(norm), {"callbacks": callbacks}, steps=5, out=f"{norm.__name__}-resumed")

    count = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "operators.py"))["operators_in_a_step"]
    cases = {
        "whole": (conv_net(), {}),
        "micro-batches": (conv_net(), {"micro_batch_size": 5}),
        "centred": (conv_net(Centred), {}),
        "sharded": (conv_net(), {"shard_optimizer": True}),
    }
    note("counts", {name: count(model, **SETTINGS | settings) for name, (model, settings) in cases.items()})


if __name__ == "__main__":
    dist.init_process_group("gloo")
    globals()[sys.argv[1]]()
    dist.destroy_process_group()
