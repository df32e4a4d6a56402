"""How far the loader reads ahead, and what its workers do when a read is slow, fails or is no longer wanted."""

import mmap
import multiprocessing
import os
import signal
import threading
import time
import traceback
from contextlib import ExitStack, closing

import numpy as np
import pytest
import torch

import dtrain
from dtrain import Config
from dtrain.data.loading import batch_loader
from dtrain.data.loading.batch_loader import BatchLoader
from dtrain.data.loading.ring import Ring
from dtrain.data.sampling.order import Lanes, Order
from dtrain.data.sampling.sampler import TrainSampler
from dtrain.data.sources.base import Source
from dtrain.data.transforms.pipeline import Pipeline
from dtrain.errors import UserError
from dtrain.runtime import resources

SAMPLES, BATCH = 240, 4
MB, GB = 10**6, 10**9
both_kinds = pytest.mark.parametrize("kind", ["threads", "processes"])


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Counted(Source):
    """Sample i has the grey i and the label i. Its reads are counted, in any process, and can be held up."""

    name = fingerprint = "counted"

    def __init__(self, errors=None, label_width=None):
        self.labels = np.arange(SAMPLES)
        if label_width:
            self.labels = np.repeat(self.labels[:, None], label_width, axis=1)
        self.errors = errors or {}
        self.reads = np.frombuffer(mmap.mmap(-1, SAMPLES), np.uint8)
        self.held = np.frombuffer(mmap.mmap(-1, SAMPLES), bool)

    def read(self, index):
        self.reads[index] += 1
        wait_until(lambda: not self.held[index])
        if index in self.errors:
            raise self.errors[index]
        return (np.full((8, 8, 3), index, np.uint8),), self.labels[index]


@pytest.fixture
def open_loader():
    """Makes loaders, by default of the samples in their stored order, and closes them afterwards."""
    with ExitStack() as cleanup:

        def open_loader(source, kind, depth=8, workers=2, order=None, size_at=lambda step: (8, 8), largest=(8, 8)):
            config = Config(mean=(0.5,) * 3, augment="none", crop_pct=1, crop_mode="center", interpolation="nearest")
            loader = BatchLoader(
                source=source,
                sampler=TrainSampler(order or Order(SAMPLES, BATCH, seed=0), rank=0, world_size=1),
                pipeline=Pipeline(config, seed=0, train=True, transform=None),
                size_at=size_at,
                largest_size=largest,
                workers=workers,
                worker_type=kind,
                forgiving=False,
                device=torch.device("cpu"),
                rank=0,
                depth=depth,
            )
            return cleanup.enter_context(closing(loader))

        yield open_loader


def samples_of(step):
    return list(range(step * BATCH, (step + 1) * BATCH))


def greys(batch):
    return batch.pixels[:, -1, -1, -1].tolist()


def note_submitted(loader, monkeypatch):
    """The list to which each batch's samples are added when it is given to the workers."""
    submitted, submit = [], loader._workers.submit

    def noting(samples, shape, parts):
        submitted.append(samples.indices.tolist())
        return submit(samples, shape, parts)

    monkeypatch.setattr(loader._workers, "submit", noting)
    return submitted


@both_kinds
def test_reading_ahead_starts_shallow_grows_to_its_depth_and_starts_again_after_a_seek(open_loader, kind, monkeypatch):
    loader = open_loader(Counted(), kind, depth=6)
    submitted = note_submitted(loader, monkeypatch)
    furthest = []
    for step in [0, 1, 2, 3, 4, 5, 40, 41]:
        loader.get(step)
        furthest.append(submitted[-1][0] // BATCH)
    assert furthest == [2, 4, 6, 8, 9, 10, 42, 44]


@both_kinds
def test_a_slow_read_holds_up_neither_earlier_batches_nor_the_work_on_later_ones(open_loader, kind):
    source = Counted()
    source.held[samples_of(20)[-1]] = True
    loader = open_loader(source, kind, depth=8)
    assert [greys(loader.get(step)) for step in range(20)] == [samples_of(step) for step in range(20)]
    wait_until(lambda: source.reads[: 27 * BATCH].all())  # steps 19 to 26 are the eight under way
    assert not loader.ready(20)
    source.held[:] = False
    assert [greys(loader.get(step)) for step in range(20, 27)] == [samples_of(step) for step in range(20, 27)]
    assert source.reads.max() == 1


@both_kinds
def test_kept_batches_are_right_after_any_seeks_and_changes_of_size(open_loader, kind):
    def size_at(step):
        return (8 + 100 * (step % 4),) * 2

    loader = open_loader(Counted(), kind, workers=3, size_at=size_at, largest=(308, 308))
    starts = np.random.default_rng(0).integers(0, 50, 16).tolist()
    steps = [step for turn, start in enumerate(starts) for step in range(start, start + 1 + turn % 8)]
    batches = [loader.get(step) for step in steps]
    for step, batch in zip(steps, batches, strict=True):
        expected = torch.tensor(samples_of(step), dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, *size_at(step), 3)
        assert torch.equal(batch.pixels, expected)
        assert batch.labels.tolist() == samples_of(step)


@both_kinds
def test_a_seek_drops_the_reads_that_have_not_begun(open_loader, kind):
    source = Counted()
    source.held[samples_of(14)[0]] = True
    loader = open_loader(source, kind, depth=8, workers=1)
    for step in range(10):
        loader.get(step)
    wait_until(lambda: source.reads[samples_of(14)[0]])
    loader.start(50)
    source.held[:] = False
    assert greys(loader.get(50)) == samples_of(50)
    assert not source.reads[samples_of(14)[1] : samples_of(50)[0]].any()


def test_a_batch_is_copied_out_of_the_ring_by_another_thread(open_loader, monkeypatch):
    threads, slot_of = set(), Ring.__getitem__

    def noting(ring, slot):
        threads.add(threading.current_thread())
        return slot_of(ring, slot)

    monkeypatch.setattr(Ring, "__getitem__", noting)
    loader = open_loader(Counted(), "processes")
    loader.get(0)
    wait_until(lambda: loader.ready(1))
    assert greys(loader.get(1)) == samples_of(1)
    (collector,) = threads
    assert collector is not threading.current_thread()
    loader.close()
    wait_until(lambda: not collector.is_alive())


def test_labels_that_are_larger_than_a_pipe_arrive(open_loader):
    source = Counted(label_width=20_000)
    loader = open_loader(source, "processes")
    for step in range(12):
        np.testing.assert_array_equal(loader.get(step).labels, source.labels[samples_of(step)])


class Fetched(Counted):
    is_fetched = True
    block_sizes = np.full(12, 20)

    def fetch_ahead(self, blocks):
        self.kept = blocks


def test_reading_further_ahead_stays_within_the_blocks_that_the_cache_keeps(open_loader, monkeypatch):
    source = Fetched()
    lanes = Lanes(source.block_sizes, BATCH, seed=0, lanes=1, window=1)
    loader = open_loader(source, "threads", depth=32, order=lanes)
    submitted = note_submitted(loader, monkeypatch)
    depths = []
    for step in range(40):
        loader.get(step)
        depths.append(len(submitted) - step)
        further_ahead = submitted[step + batch_loader.LEAST_DEPTH :]
        assert {index // 20 for batch in further_ahead for index in batch} <= set(source.kept)
    assert max(depths) >= 9  # two blocks hold ten batches


class NeedsTwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@pytest.mark.parametrize(
    ("error", "arrives_as"),
    [
        (KeyError("this and that"), KeyError),
        (SystemExit("this and that"), SystemExit),
        (NeedsTwoArguments("this", "that"), RuntimeError),
    ],
)
def test_a_workers_exception_arrives_at_its_own_step_with_its_message_and_traceback(open_loader, error, arrives_as):
    loader = open_loader(Counted(errors={samples_of(9)[2]: error}), "processes")
    assert [greys(loader.get(step)) for step in range(9)] == [samples_of(step) for step in range(9)]
    with pytest.raises(arrives_as, match="this and that") as raised:
        loader.get(9)
    assert "raise self.errors[index]" in "".join(traceback.format_exception(raised.value))
    assert greys(loader.get(10)) == samples_of(10)


def open_with_workers(open_loader, source):
    others = set(multiprocessing.active_children())
    loader = open_loader(source, "processes")
    return loader, list(set(multiprocessing.active_children()) - others)


@pytest.mark.parametrize("killed", [1, 2])
def test_a_dead_worker_is_reported_at_every_later_step(open_loader, killed):
    source = Counted()
    source.held[:] = True
    loader, workers = open_with_workers(open_loader, source)
    loader.start(0)
    wait_until(lambda: source.reads.sum() == 2)
    for worker in workers[:killed]:
        worker.kill()
    for step in [0, 0, 1, *range(10, 60, 5)]:
        with pytest.raises(UserError, match="A loader worker died"):
            loader.get(step)


def test_workers_ignore_the_stop_signals(open_loader):
    source = Counted()
    source.held[:] = True
    loader, workers = open_with_workers(open_loader, source)
    loader.start(0)
    wait_until(lambda: source.reads.sum() == 2)  # so both have set themselves up
    for worker in workers:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
            os.kill(worker.pid, number)
    source.held[:] = False
    assert [greys(loader.get(step)) for step in range(12)] == [samples_of(step) for step in range(12)]


def test_closing_does_not_wait_for_a_slow_read_and_a_closed_loader_says_so(open_loader):
    source = Counted()
    source.held[samples_of(1)] = True
    loader, workers = open_with_workers(open_loader, source)
    loader.get(0)
    loader.close()
    assert [worker.exitcode for worker in workers] == [-signal.SIGKILL] * 2
    with pytest.raises(RuntimeError, match="closed"):
        loader.get(1)


@pytest.mark.parametrize("is_killed", [False, True])
def test_workers_that_are_stuck_in_a_read_end_with_their_parent(open_loader, is_killed):
    source = Counted()
    source.held[:] = True

    def leave_a_loader_open():
        open_loader(source, "processes").start(0)
        wait_until(lambda: source.reads.sum() == 2)
        if is_killed:
            os.kill(os.getpid(), signal.SIGKILL)

    reader, writer = multiprocessing.Pipe(duplex=False)  # the workers inherit it, so it ends only once they have
    parent = multiprocessing.get_context("fork").Process(target=leave_a_loader_open)
    parent.start()
    writer.close()
    assert reader.poll(100)  # a stuck read gives up only after that
    parent.join()
    assert parent.exitcode == (-signal.SIGKILL if is_killed else 0)


@pytest.mark.parametrize(
    ("batch_bytes", "budget", "free", "depth"),
    [
        (5 * MB, None, 800 * GB, 32),  # the most batches
        (40 * MB, None, 800 * GB, 12),  # the most bytes
        (40 * MB, None, 32 * GB, 5),  # 5% of an eighth is 200 MB
        (900 * MB, None, 800 * GB, 3),
        (40 * MB, 2 * GB, 32 * GB, 50),
        (40 * MB, 1, 32 * GB, 3),
        (1000, 100 * GB, 32 * GB, 256),
    ],
)
def test_the_depth_follows_the_memory_of_a_node_with_eight_ranks(monkeypatch, batch_bytes, budget, free, depth):
    monkeypatch.setattr(resources, "free_memory", lambda: free)
    assert batch_loader.training_depth(batch_bytes, budget, ranks_on_node=8) == depth


def test_the_first_batches_are_shared_by_all_workers_and_later_ones_cost_fewer_messages():
    assert [batch_loader.parts_of_batch(256, 16, place) for place in (1, 3, 8, 13, 32)] == [16, 16, 8, 5, 2]
    assert batch_loader.parts_of_batch(5, 16, place=1) == 5


@pytest.mark.parametrize(("train", "depth"), [(True, 10), (False, 3)])
def test_the_setting_deepens_training_and_leaves_evaluation_shallow(monkeypatch, train, depth):
    ten_batches = 10 * BATCH * 16 * 16 * 3
    settings = {"image_size": 16, "max_samples": 200, "workers": 1, "read_ahead": ten_batches, "device": "cpu"}
    with closing(dtrain.Loader("shapes", BATCH, train, **settings)) as loader:
        submitted = note_submitted(loader._stream.loader, monkeypatch)
        for _ in zip(range(20), loader, strict=False):
            pass
    assert len(submitted) == 19 + depth
