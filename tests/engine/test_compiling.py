"""What `--compile` hands to the compiler, seen by a backend that only takes notes."""

import pytest
import torch
import torch.nn.functional as F
from support.own_steps import train_with
from support.runs import wait_until

from dtrain.runtime.logs import last_progress

pytestmark = pytest.mark.slow


def compiled_shapes(train_step, while_compiling=lambda: None, **settings):
    """Train, and return the shape of the images in each graph that was compiled. A symbolic side is None."""
    shapes = []

    def backend(graph, inputs):
        while_compiling()
        for node in graph.graph.find_nodes(op="placeholder"):
            if "images" in node.name:
                sides = node.meta["example_value"].shape
                shapes.append(tuple(side if isinstance(side, int) else None for side in sides))
        return graph.forward

    with torch.compiler.set_stance(force_backend=backend):
        train_with(train_step, compile=True, **settings)
    return shapes


WEIGHT_OF_STEP = torch.linspace(1, 2, 12)


def ramped(model, batch):
    weight = WEIGHT_OF_STEP[batch.step] + batch.step / 100
    return {"loss": weight * F.cross_entropy(model(batch.images), batch.targets)}


def test_each_of_more_sizes_than_the_recompile_limit_gets_its_own_static_graph():
    with torch._dynamo.config.patch(recompile_limit=2):
        shapes = compiled_shapes(None, start_image_size=8, image_size=32, steps=8)
    assert shapes == [(19, 3, side, side) for side in (8, 16, 24, 32)]


def test_uneven_micro_batches_stay_static():
    assert compiled_shapes(None, micro_batch_size=10, steps=2) == [(9, 3, 32, 32), (10, 3, 32, 32)]


def test_a_step_that_reads_its_number_is_compiled_twice_and_no_more():
    assert compiled_shapes(ramped, steps=12) == [(19, 3, 32, 32)] * 2


def test_compiling_counts_as_progress():
    def work_until_it_is_noticed():
        for _ in range(2):  # and not only at its start
            wait_until(lambda before=last_progress(): last_progress() > before)  # noqa: B008

    assert compiled_shapes(None, work_until_it_is_noticed, steps=1)
