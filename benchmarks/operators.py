"""Count the operators in one ResNet-50 step, with each built-in optimizer.

    python benchmarks/operators.py

On a GPU nearly every operator is a kernel launch, and at small batches launching takes longer than computing. The
count is taken on the CPU in fp32. It covers the trainer's step and the bookkeeping for the curves, but not loading.
Views launch nothing and are left out.
"""

from collections import Counter
from contextlib import closing

from torch.utils._python_dispatch import TorchDispatchMode

from dtrain import Config
from dtrain.data.loading import streams
from dtrain.distributed.world import World
from dtrain.engine.progress import Progress
from dtrain.engine.trainer import Trainer
from dtrain.optim import optimizers
from dtrain.runs.parts import Objects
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


def operators_in_a_step(optimizer):
    """The operators of a run's second step, by name. The first also makes the optimizer's state."""
    config = Config(model="resnet50", optimizer=optimizer, batch_size=2, max_samples=20, precision="fp32", workers=0)
    world = World()
    plan = make_plan(config, Objects(), world)
    trainer, progress = Trainer(plan, world), Progress(plan, world)
    stream = streams.train_stream(plan.dataset.splits["train"], plan.config, world, plan.task, transform=None)
    with closing(stream):
        batch = stream.get(0)
    progress.count_step(trainer.step(batch, 0))
    with OperatorCounter() as counter:
        progress.count_step(trainer.step(batch, 1))
    return counter.counts


def main():
    print("| optimizer | operators in a ResNet-50 step |\n|---|--:|")
    for optimizer in optimizers.NAMES:
        print(f"| {optimizer} | {operators_in_a_step(optimizer).total():,} |")


if __name__ == "__main__":
    main()
