"""The batch loader and the cache, on a source of the test's own."""

import random
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from support.disks import cached_files
from support.images import encoded
from support.sources import cached_source

from dtrain import Config
from dtrain.data.facts import FACTS
from dtrain.data.loading import workers
from dtrain.data.loading.batch_loader import BatchLoader
from dtrain.data.loading.workers import BufferPool
from dtrain.data.sampling.sampler import EvalSampler
from dtrain.data.sources.base import Source
from dtrain.data.sources.view import View
from dtrain.data.transforms.pipeline import Pipeline
from dtrain.errors import UserError

WORKERS = [(0, "auto"), (2, "threads"), (2, "processes")]
LABELS = {
    "numbers": np.arange(10) / 4,
    "tags": np.arange(30).reshape(10, 3) % 4 == 0,
    "vectors": np.arange(20, dtype=np.float32).reshape(10, 2) / 3,
    "vectors-of-one": np.arange(10).reshape(10, 1),
}


class Greys(Source):
    """Sample i is a JPEG of the grey 20 * i, and with `stacked` another that is lighter by 5."""

    name = fingerprint = "greys"

    def __init__(self, labels, unreadable=(), stacked=False):
        self.labels = labels
        self.unreadable = unreadable
        self.shades = (0, 5) if stacked else (0,)

    def read(self, index):
        if index in self.unreadable:
            return (b"no image",), self.labels[index]
        greys = [Image.new("L", (8, 8), 20 * index + shade) for shade in self.shades]
        return tuple(encoded(grey, "JPEG", quality=100) for grey in greys), self.labels[index]


def batches_of(source, count=0, kind="auto", side=8, channels=3, transform=None):
    """Every evaluation batch of two samples."""
    config = Config(mean=(0.5,) * channels, crop_pct=1, crop_mode="center", interpolation="nearest")
    sampler = EvalSampler(len(source), 2, 0, 1, None)
    loader = BatchLoader(
        source=source,
        sampler=sampler,
        pipeline=Pipeline(config, seed=0, train=False, transform=transform),
        size_at=lambda step: (side, side),
        largest_size=(side, side),
        workers=count,
        worker_type=kind,
        forgiving=True,
        device=torch.device("cpu"),
        rank=0,
    )
    batches = [loader.get(step) for step in range(sampler.steps)]
    loader.close()
    return batches


def labels_in(batches):
    return np.concatenate([batch.labels for batch in batches])


@pytest.mark.parametrize("name", LABELS)
@pytest.mark.parametrize(("count", "kind"), WORKERS)
def test_labels_of_any_shape_pass_through_the_workers(name, count, kind):
    labels = labels_in(batches_of(Greys(LABELS[name]), count, kind))
    np.testing.assert_array_equal(labels, LABELS[name], strict=True)


@pytest.mark.parametrize("name", LABELS)
@pytest.mark.parametrize(("how", "place"), [("encoded", "ram"), ("decoded", "disk")])
@pytest.mark.parametrize("labels_at_hand", [True, False])
def test_labels_of_any_shape_pass_through_the_cache(name, how, place, labels_at_hand):
    source = Greys(LABELS[name])
    source.labels_at_hand = labels_at_hand
    cached = cached_source(source, cache=how, cache_in=place)
    source.unreadable = range(10)  # so that only the cache can answer
    np.testing.assert_array_equal(labels_in(batches_of(cached)), LABELS[name], strict=True)


@pytest.mark.parametrize("how", ["none", "decoded"])
def test_vector_labels_keep_their_shape_when_a_whole_batch_is_unreadable(how):
    source = Greys(LABELS["vectors"], unreadable=(0, 1, 5))
    batches = batches_of(cached_source(source, cache=how))
    assert batches[0].labels.shape == (0, 2)
    np.testing.assert_array_equal(labels_in(batches), LABELS["vectors"][[2, 3, 4, 6, 7, 8, 9]])


def on_disk(source, train=False, **settings):
    return cached_source(source, train=train, cache="decoded", cache_in="disk", **settings)


def test_a_cache_on_disk_is_found_again_and_replaced_when_its_data_changes():
    source = Greys(LABELS["numbers"])
    on_disk(source)
    (first,) = cached_files()
    source.unreadable = range(10)  # so that only the cache can answer
    assert on_disk(source).read(3)[0][0][0, 0].tolist() == [60, 60, 60]

    grown = Greys(np.arange(11) / 4)
    grown.fingerprint = "one more"
    assert on_disk(grown).read(10)[1] == 2.5
    (second,) = cached_files()
    assert second != first


def test_the_parts_of_one_source_do_not_replace_each_others_caches():
    source = Greys(LABELS["numbers"])
    for fold in range(2):
        on_disk(View(source, np.arange(fold, 10, 2)), folds=2, fold=fold)
        on_disk(View(source, np.arange(1 - fold, 10, 2)), folds=2, fold=fold, train=True)
    assert len(cached_files()) == 4


def test_caches_on_disk_stay_within_the_cache_size():
    for name in "abcde":
        source = Greys(LABELS["numbers"])
        source.name = name
        on_disk(source, cache_size=6000)
    assert len(cached_files()) == 2  # each has 10 x 8 x 8 x 3 bytes of pixels, and some 750 more
    with pytest.raises(UserError, match="larger --cache-size"):
        on_disk(Greys(LABELS["numbers"]), cache_size=1000)


@pytest.mark.parametrize(("known_side", "is_cached"), [(None, True), (8, True), (5000, False)])
def test_auto_goes_by_the_known_facts_or_a_glance_and_starts_no_first_pass(known_side, is_cached):
    source = Greys(LABELS["numbers"])
    source.facts = None  # calling it would fail
    if known_side:
        facts = np.ones((10, 1), FACTS)
        facts["height"] = facts["width"] = known_side
        source.known_facts = lambda rows: facts[rows]
    assert (cached_source(source) is not source) == is_cached


def test_a_users_code_is_never_cached():
    source = Greys(LABELS["numbers"])
    source.runs_user_code = True
    assert cached_source(source) is source
    with pytest.raises(UserError, match="would freeze the randomness"):
        on_disk(source)


def test_stacked_jpegs_do_not_overwrite_each_other():
    batches = batches_of(Greys(LABELS["numbers"], stacked=True), channels=6)
    assert batches[0].pixels[1, 0, 0].tolist() == [20, 20, 20, 25, 25, 25]


@pytest.mark.parametrize(("count", "kind"), WORKERS)
def test_batches_that_are_kept_are_never_overwritten(count, kind):
    batches = batches_of(Greys(LABELS["numbers"]), count, kind, side=512)  # large enough for the pool
    assert torch.cat([batch.pixels[:, 0, 0, 0] for batch in batches]).tolist() == list(range(0, 200, 20))


@pytest.mark.parametrize("keep", [lambda batch: batch[1:], torch.Tensor.numpy, torch.Tensor.untyped_storage])
def test_a_buffer_is_reused_only_when_nothing_shares_it(keep):
    pool, shape = BufferPool(), (4, 2**17)
    batch = pool.empty(shape, torch.float32)
    address = batch.data_ptr()
    kept = keep(batch)
    del batch
    other = pool.empty(shape, torch.float32)
    assert other.data_ptr() != address
    del kept
    assert pool.empty(shape, torch.float32).data_ptr() == address


def noisy(image):
    return image.rotate(random.random() + np.random.random() + float(torch.rand(())))


@pytest.mark.parametrize(("count", "kind"), WORKERS)
@pytest.mark.parametrize("transform", [None, noisy])
def test_loading_leaves_the_process_as_it_was(monkeypatch, count, kind, transform):
    def process_state():
        generators = (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
        return generators, list(warnings.filters), torch.get_num_threads()

    allocator_calls = []  # a forked worker appends to its own copy
    monkeypatch.setattr(workers, "reuse_freed_memory", lambda **options: allocator_calls.append(options))
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        before = process_state()
        batches_of(Greys(LABELS["numbers"]), count, kind, transform=transform)
        assert process_state() == before
    finally:
        torch.set_num_threads(threads)
    assert allocator_calls == []
