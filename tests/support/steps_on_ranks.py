"""A script for torchrun: several runs with steps and callbacks of their own. The last one is meant to fail."""

import os
from pathlib import Path
from unittest import mock

import nets
import own_steps
import torch
import torch.distributed as dist
from own_steps import losses, train_with, with_penalty, with_penalty_in_even_steps
from torch.nn.parallel import DistributedDataParallel

import dtrain

RANK = int(os.environ["RANK"])


def not_finite_on_one_rank(model, batch):
    result = with_penalty(model, batch)
    if (batch.step, RANK) == (2, 1):
        result["loss"] = result["loss"] + torch.inf  # its gradient is still finite
    return result


def with_scalars_now_and_then(model, batch):
    result = {"loss": with_penalty(model, batch)["loss"], "rank": RANK}
    if RANK == 2:
        result["of_the_last_rank"] = 7
    if (batch.step, RANK) == (3, 1):
        result["once"] = 5
    return result


def side_unused_on_one_rank(model, batch):
    return losses(model, batch.images, batch.targets, with_side=RANK != 1)


def side_with_no_weight_on_one_rank(model, batch):
    if RANK != 1:
        return with_penalty(model, batch)
    return {"loss": side_unused_on_one_rank(model, batch)["loss"] + 0 * with_penalty(model, batch)["penalty"]}


def side_unused_once_on_one_rank(model, batch):
    return losses(model, batch.images, batch.targets, with_side=(batch.step, RANK) != (3, 1))


def note_rank(report):
    with Path("callback-ranks.txt").open("a") as file:
        file.write(f"{RANK}\n")


def use_every_parameter(report):
    losses(report.model, torch.randn(4, 3, 32, 32), torch.arange(4))["loss"].backward()


class CountsSamples(torch.nn.SyncBatchNorm):
    """Like the real one on GPUs, it communicates in every forward pass. It notes how many samples all ranks had."""

    def forward(self, images):
        if self.training:
            samples = torch.tensor(len(images))
            dist.all_reduce(samples)
            with Path(f"samples-in-norm-{RANK}.txt").open("a") as file:
                file.write(f"{int(samples)}\n")
        return images


def train_with_a_synchronized_norm():
    """The ranks have 6, 6 and 7 samples, which left to themselves they would cut into 2, 2 and 3 micro-batches."""
    model = torch.nn.Sequential(CountsSamples(3, affine=False, track_running_stats=False), own_steps.new_model())
    config = dtrain.Config(**own_steps.SETTINGS | {"micro_batch_size": 3, "steps": 2, "out": "synchronized"})
    with mock.patch.object(DistributedDataParallel, "_passing_sync_batchnorm_handle"):  # which insists on a GPU
        dtrain.train(config, model=model)


dist.init_process_group("gloo")
train_with_a_synchronized_norm()
train_with(with_penalty, out="whole")
train_with(with_penalty, out="pieces", micro_batch_size=4)
with torch.compiler.set_stance(force_backend="aot_eager"):  # it traces as ever, but builds no C++ kernels
    train_with(with_penalty, out="compiled", micro_batch_size=4, compile=True)
train_with(not_finite_on_one_rank, out="not-finite", micro_batch_size=4)
train_with(with_scalars_now_and_then, out="scalars")
train_with(with_penalty_in_even_steps, out="even-steps", micro_batch_size=4)
train_with(with_penalty_in_even_steps, [use_every_parameter], out="even-steps-watched", micro_batch_size=4)
train_with(side_unused_on_one_rank, out="unused-on-one-rank")
train_with(side_with_no_weight_on_one_rank, out="no-weight-on-one-rank")
for out, callbacks in {"alone": [], "watched": [note_rank, own_steps.meddle]}.items():
    config = dtrain.Config(**own_steps.SETTINGS | {"model": f"{nets.__file__}:Tiny", "ema": 0.9, "out": out})
    dtrain.train(config, callbacks=callbacks)
train_with(side_unused_once_on_one_rank, out="unused-once")
