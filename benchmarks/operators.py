"""Count the operators in one ResNet-50 step, with each built-in optimizer.

    python benchmarks/operators.py
    torchrun --nproc-per-node 2 benchmarks/operators.py    # under DDP

On a GPU nearly every operator is a kernel launch, and at small batches launching takes longer than computing. The
count is taken on the CPU in fp32. It covers the trainer's step and the bookkeeping for the curves, but not loading.
Views launch nothing and are left out.
"""

import os
from collections import Counter
from contextlib import closing

import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from dtrain import Config
from dtrain.data.loading import streams
from dtrain.distributed.launch import launch
from dtrain.engine.progress import Progress
from dtrain.engine.trainer import Trainer
from dtrain.optim import optimizers
from dtrain.runs.parts import take_objects
from dtrain.runs.plan import make_plan


class OperatorCounter(TorchDispatchMode):
    """Counts, by name, the operators that run inside its `with` block."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            self.counts[str(operator)] += 1
        return operator(*args, **(kwargs or {}))


def operators_in_a_step(model=None, **settings):
    """Every rank must call this. It returns the operators of a run's second step, by name, collectives among them.

    The first step also makes the optimizer's state. Without `model`, it is a ResNet-50 with 2 samples on each rank.
    """
    defaults = {"max_samples": 100, "precision": "fp32", "device": "cpu", "workers": 0}
    if model is None:
        defaults |= {"model": "resnet50", "batch_size": 2 * int(os.environ.get("WORLD_SIZE", 1))}
    config, objects = take_objects(Config(**defaults | settings), {"model": model}, None, None)
    with launch(config) as (world, _):
        plan = make_plan(config, objects, world)
        trainer, progress = Trainer(plan, world), Progress(plan, world)
        stream = streams.train_stream(plan.dataset.splits["train"], plan.config, world, plan.task, transform=None)
        with closing(stream):
            batch = stream.get(0)
        trainer.warm_up_ddp(0)
        progress.count_step(trainer.step(batch, 0))
        with OperatorCounter() as counter:
            progress.count_step(trainer.step(batch, 1))
    return counter.counts


def main():
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    lines = ["| optimizer | operators in a ResNet-50 step | copies | collectives |", "|---|--:|--:|--:|"]
    for optimizer in optimizers.NAMES:
        counts = operators_in_a_step(optimizer=optimizer)
        collectives = sum(count for name, count in counts.items() if name.startswith("c10d."))
        lines.append(f"| {optimizer} | {counts.total():,} | {counts['aten.copy_.default']} | {collectives} |")
    if os.environ.get("RANK", "0") == "0":
        print(*lines, sep="\n")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
