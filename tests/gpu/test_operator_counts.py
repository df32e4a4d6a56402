"""A step launches few operators, since at small batches a GPU waits for each launch."""

import runpy
from pathlib import Path

import pytest

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "operators.py"


@pytest.mark.slow
@pytest.mark.parametrize(("optimizer", "limit"), [("sgd", 550), ("adamw", 550), ("lamb", 700), ("muon", 1500)])
def test_a_resnet50_step_stays_within_its_operators(optimizer, limit):
    counts = runpy.run_path(str(BENCHMARK))["operators_in_a_step"](optimizer=optimizer)
    assert counts["aten.convolution.default"] == 53
    assert counts["aten.convolution_backward.default"] == 53
    assert counts.total() < limit
