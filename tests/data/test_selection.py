import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.images import numbers_in, write_shards
from support.servers import serving

import dtrain
from dtrain.data.sampling import order
from dtrain.data.sources.arrays import ArraySource
from dtrain.data.sources.view import View


def source_of(sizes):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    return ArraySource("s", np.zeros((len(labels), 1, 1, 1), np.uint8), labels, None)


def keys(source):
    return [source.key(n) for n in range(len(source))]


@given(st.lists(st.integers(4, 80), min_size=1, max_size=8), st.floats(0.1, 0.6), st.integers(0, 9))
def test_the_validation_fraction_has_its_size_and_is_stratified(sizes, fraction, seed):
    source = source_of(sizes)
    val = View(source, np.flatnonzero(order.hold_out(source, source.labels, fraction, seed)))
    assert abs(len(val) - fraction * sum(sizes)) <= 1
    assert (
        abs(np.bincount(val.labels, minlength=len(sizes)) - fraction * np.array(sizes)) <= 1 + 0.04 * np.array(sizes)
    ).all()


def test_subsets_follow_the_seed_and_can_be_balanced():
    source = source_of([200, 30, 4])
    assert keys(order.subset(source, 20, 0, False)) != keys(order.subset(source, 20, 1, False))
    assert np.bincount(order.subset(source, 24, 0, True).labels).tolist() == [10, 10, 4]


@pytest.mark.parametrize("select", ["random", "first", "balanced"])
def test_evaluation_and_calibration_subsets_are_disjoint_from_remote_shards(tmp_path, select):
    write_shards(tmp_path / "d", [10] * 12)
    (tmp_path / "d/sizes.json").write_text(str({f"s-{n:03}.tar": 10 for n in range(12)}).replace("'", '"'))
    with serving(tmp_path / "d") as server:
        settings = {"select": select, "dtype": torch.uint8, "num_classes": 3}
        (images, labels), (others, _) = dtrain.subsets(server.url, 12, 6, stacked=True, **settings)
        fetched = sum(name.endswith(".tar") for name in +server.gets)
        loader, none = dtrain.subsets(server.url, 12, **settings)
        assert none is None and torch.equal(next(iter(loader))[0], images)
    assert len({*numbers_in(images), *numbers_in(others)}) == 18
    assert labels.tolist() == [number % 3 for number in numbers_in(images)]
    assert {
        "random": fetched == 2,
        "first": numbers_in(images) == list(range(12)),
        "balanced": labels.bincount().tolist() == [4] * 3,
    }[select]
