import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dtrain.runtime.seeding import hashed, key, permute, uniforms


def test_the_hash_is_splitmix64():
    assert hashed(1234567, [1, 2]).tolist() == [6457827717110365317, 3203168211198807973]  # its published vector


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_permute_is_one_to_one(size, stream):
    assert sorted(permute(np.arange(size), size, stream)) == list(range(size))


def test_a_position_lands_everywhere_equally_often():
    for size in (2, 5, 12):
        counts = np.bincount(permute(1, size, hashed(3, np.arange(24000))))
        assert abs(counts / (24000 / size) - 1).max() < 0.08


def test_seed_and_epoch_do_not_trade_places():
    assert not np.array_equal(uniforms(key("crop", 1, 0), [0], 4), uniforms(key("crop", 0, 1), [0], 4))


def test_draws_are_uniform_and_independent():
    draws = uniforms(key("x"), np.arange(20000), 4)
    assert abs(draws.mean(0) - 0.5).max() < 0.01
    assert abs(np.corrcoef(np.hstack([draws[1:], draws[:-1]]).T) - np.eye(8)).max() < 0.03
