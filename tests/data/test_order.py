import tracemalloc

import numpy as np
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from dtrain.data.sampling import order
from dtrain.data.sampling.sampler import EvalSampler, TrainSampler, micro_batches, split_evenly

shard_sizes = st.lists(st.integers(0, 400), min_size=1, max_size=30).map(np.array)


def epoch_of(chosen, epoch):
    return chosen.indices(epoch, np.arange(chosen.steps * chosen.batch_size))


@settings(max_examples=60)
@given(shard_sizes, st.integers(1, 200), st.integers(1, 300), st.integers(1, 4), st.integers(0, 99))
def test_an_epoch_has_no_sample_twice_and_leaves_out_less_than_a_batch(sizes, batch, lanes, window, seed):
    total = int(sizes.sum())
    assume(total >= batch)
    for chosen in (order.Lanes(sizes, batch, seed, lanes, window), order.FullShuffle(total, batch, seed)):
        seen = [epoch_of(chosen, epoch) for epoch in range(12)]
        for indices in seen:
            assert len(set(indices)) == len(indices)
            assert len(indices) > total - batch
            assert 0 <= indices.min() <= indices.max() < total
        if total % batch:  # what is left out differs between epochs
            assert len({frozenset(indices.tolist()) for indices in seen}) > 1


@given(shard_sizes, st.integers(1, 1500), st.integers(1, 40), st.integers(1, 64), st.integers(0, 500))
@example(np.array([5000]), 1024, 16, 1024, 7)
@example(np.array([100]), 8, 16, 8, 30)
def test_every_world_makes_the_same_global_batch_at_any_step(sizes, batch, lanes, world, step):
    batch = 1 + (batch - 1) % max(1, int(sizes.sum()))
    assume(sizes.sum())
    world, chosen = min(world, batch), order.Lanes(sizes, batch, 0, lanes, 2)
    epoch, within = divmod(step, chosen.steps)
    samplers = [TrainSampler(chosen, rank, world) for rank in range(world)]
    joined = np.concatenate([sampler.local_batch(step).indices for sampler in samplers])
    assert joined.tolist() == epoch_of(chosen, epoch).reshape(-1, batch)[within].tolist()
    assert abs(sum(sampler.loss_weight for sampler in samplers) - world) < 1e-6


@given(shard_sizes, st.integers(1, 64), st.integers(1, 20), st.integers(1, 3), st.integers(0, 500))
def test_the_shards_announced_cover_the_step(sizes, batch, lanes, window, step):
    assume(sizes.sum() >= batch)
    sampler = TrainSampler(order.Lanes(sizes, batch, 0, lanes, window), 0, 1)
    needed = np.searchsorted(np.cumsum(sizes), sampler.local_batch(step).indices, "right")
    assert set(needed) <= set(sampler.blocks_ahead(step))


def test_a_lane_needs_two_windows_at_most():
    sampler = TrainSampler(order.Lanes(np.full(256, 20), 64, 0, 16, 2), 0, 1)
    assert max(len(sampler.blocks_ahead(step)) for step in range(240)) == 64


@given(st.integers(0, 3000), st.integers(1, 300), st.integers(1, 64))
@example(700, 300, 1024)
def test_validation_is_complete_unpadded_and_in_order(length, batch, world):
    samplers = [EvalSampler(length, batch, rank, world, None) for rank in range(world)]
    assert [i for one in samplers for step in range(one.steps) for i in one.local_batch(step).indices] == list(
        range(length)
    )


def test_the_sampler_is_a_distributed_sampler_that_seeks():
    sampler = TrainSampler(order.FullShuffle(100, 10, 0), 1, 2)
    assert isinstance(sampler, DistributedSampler)
    sampler.set_epoch(3)
    whole = list(sampler)
    assert len(whole) == len(sampler) == 50
    assert sampler.local_batch(34).indices.tolist() == whole[20:25]


@given(st.integers(1, 300), st.integers(1, 40), st.integers(2, 50))
def test_no_local_batch_or_micro_batch_splits_a_pair(length, parts, cap):
    for pieces in (split_evenly(length, parts, 2), micro_batches(length, cap, 2)):
        assert [n for piece in pieces for n in piece] == list(range(length))
        assert all(piece.start % 2 == 0 for piece in pieces if piece)
    assert max(map(len, micro_batches(length, cap, 2))) <= cap


def test_repeats_show_each_sample_thrice_and_never_beside_itself():
    batches = epoch_of(order.Repeated(order.FullShuffle(120, 4, 0), 12), 0).reshape(10, 12)
    assert set(np.unique(batches, return_counts=True)[1]) == {3}
    assert (batches[:, ::2] != batches[:, 1::2]).all()


def test_balancing_draws_a_rare_class_as_often_as_a_common_one():
    labels = np.array([0] * 5700 + [2] * 300)
    drawn = epoch_of(order.ClassBalanced(labels, 100, 0), 0)
    assert abs(np.mean(labels[drawn] == 2) - 0.5) < 0.03
    assert len(set(drawn[labels[drawn] == 2])) > 290


def test_seeking_in_a_hundred_million_samples_takes_little_memory():
    tracemalloc.start()
    TrainSampler(order.Lanes(np.full(100_000, 1000), 4096, 0, 16, 2), 3, 64).local_batch(3 * 24414 + 20000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6
