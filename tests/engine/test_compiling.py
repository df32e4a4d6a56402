"""What `--compile` hands to the compiler, seen by a backend that only takes notes."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from support.own_steps import train_with, with_penalty
from support.runs import metrics, saved, wait_until
from torch._dynamo.backends.common import aot_autograd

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


class Replays:
    """A backend that treats outputs as CUDA graphs do: when the next step is announced, their memory is reused."""

    def __init__(self):
        self.outputs = []
        self.overwritten = 0
        self.backend = aot_autograd(fw_compiler=self._compile, bw_compiler=self._compile)

    def _compile(self, graph, example_inputs):
        def run(*inputs):
            outputs = graph(*inputs)
            given = {tensor.untyped_storage().data_ptr() for tensor in inputs}
            storages = [output.untyped_storage() for output in outputs if output is not None]
            self.outputs += [storage for storage in storages if storage.data_ptr() not in given]
            return outputs

        return make_boxed_func(run)

    def begin_step(self):
        while self.outputs:
            self.outputs.pop().fill_(0xFF)  # which is NaN
            self.overwritten += 1


def test_with_cuda_graphs_no_gradient_or_score_is_kept_in_memory_that_the_next_replay_overwrites(monkeypatch):
    replays = Replays()
    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", replays.begin_step)
    monkeypatch.setattr(torch, "compile", mock.Mock(wraps=torch.compile))
    settings = {"batch_size": 18, "micro_batch_size": 6, "log_every": 3}
    with torch.compiler.set_stance(force_backend=replays.backend):
        train_with(with_penalty, compile_mode="reduce-overhead", **settings)
    train_with(with_penalty, out="eager", **settings)

    assert torch.compile.call_args.kwargs == {"mode": "reduce-overhead"}
    assert replays.overwritten
    torch.testing.assert_close(saved()["model"], saved("eager")["model"])
    assert metrics() == [pytest.approx(report) for report in metrics("eager")]
