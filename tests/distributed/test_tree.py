"""The small collectives' results and depth, on ranks that are threads and a network that counts in messages."""

import math
import queue
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from dtrain.config import Config
from dtrain.distributed import tree
from dtrain.distributed.world import World
from dtrain.engine.stopping import Coordinator, Interrupted
from dtrain.runtime.signals import StopFlag

SIZES = [2, 3, 4, 5, 6, 7, 8, 13, 32, 255, 256]


class Network:
    """Takes the place of `torch.distributed`. A rank's "group" is its number.

    A message takes one tick to arrive, and a rank takes in one message in each tick. So the latest clock is the
    longest chain of messages, and a rank that hears from all the others in turn counts as deep as a ring.
    """

    def __init__(self, size):
        self.clocks = [0] * size
        self._wires = {}

    def _wire(self, source, destination):
        return self._wires.setdefault((source, destination), queue.SimpleQueue())

    def _put(self, message, destination, rank):
        self._wire(rank, destination).put((self.clocks[rank], message))

    def _take(self, source, rank):
        sent_at, message = self._wire(source, rank).get(timeout=120)
        self.clocks[rank] = max(self.clocks[rank], sent_at) + 1
        return message

    def send(self, tensor, destination, rank):
        self._put(tensor.clone(), destination, rank)

    def isend(self, tensor, destination, rank):
        self.send(tensor, destination, rank)
        return SimpleNamespace(wait=lambda: None)

    def recv(self, tensor, source, rank):
        tensor.copy_(self._take(source, rank))

    def send_object_list(self, box, destination, rank):
        self._put(box, destination, rank)

    def recv_object_list(self, box, source, rank):
        box[:] = self._take(source, rank)


@pytest.fixture
def on_ranks(monkeypatch):
    def run(size, function):
        """What `function(world)` returns on each rank, and the depth."""
        network = Network(size)
        monkeypatch.setattr(tree, "dist", network)
        worlds = [World(rank=rank, size=size, cores=1, control=rank) for rank in range(size)]
        with ThreadPoolExecutor(size) as pool:
            return list(pool.map(function, worlds)), max(network.clocks)

    return run


@pytest.mark.parametrize("size", SIZES)
def test_every_rank_gets_the_same_bits_of_a_sum_at_a_logarithmic_depth(on_ranks, size):
    rows = torch.rand(size, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(size))
    expected = rows.sum(0)
    sums, depth = on_ranks(size, lambda world: world.all_reduce(rows[world.rank]))
    torch.testing.assert_close(sums[0], expected, rtol=1e-12, atol=0)
    assert all(torch.equal(total, sums[0]) for total in sums)
    assert math.log2(size) <= depth <= math.log2(size) + 2


@pytest.mark.parametrize("size", SIZES)
def test_rank_0_gathers_in_order_at_a_logarithmic_depth(on_ranks, size):
    (first, *others), depth = on_ranks(size, lambda world: world.gather(f"from {world.rank}"))
    assert first == [f"from {rank}" for rank in range(size)]
    assert not any(others)
    assert depth <= math.ceil(math.log2(size))


def test_one_ranks_signal_reaches_256_before_the_next_step_at_a_depth_of_8(on_ranks):
    config = Config()

    def reason_to_stop(world):
        signals = StopFlag()
        signals.signal_number = 15 if world.rank == 77 else 0
        coordinator = Coordinator(config, world, signals, started_at=0)
        with pytest.raises(Interrupted):
            coordinator.fetch(stream=None, step=None, mind_time_budget=False)
        return coordinator.stop_reason

    assert on_ranks(256, reason_to_stop) == (["SIGTERM"] * 256, 8)
