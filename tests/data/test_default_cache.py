"""`--cache auto`: what it chooses, that it fills while it is read, and that it gives way."""

import fcntl
import io
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.disks import cached_files
from support.images import picture, write_folder
from support.runs import NETS, assert_same_batches, global_batches, train
from support.sources import cached_source, source_of

import dtrain
from dtrain.cli.main import run
from dtrain.data.loading import shared_memory
from dtrain.data.loading.cache_choice import choose_cache
from dtrain.data.loading.cache_file import CacheFile
from dtrain.data.transforms import jpeg, seekable
from dtrain.distributed.world import World
from dtrain.runtime import resources

GB = 10**9
CROPS = {"batch_size": 6, "image_size": 32}


@pytest.fixture
def memory(monkeypatch):
    """The node's memory, as the test sets it."""
    memory = {"free": 8 * GB, "total": 8 * GB}
    monkeypatch.setattr(resources, "free_memory", lambda: memory["free"])
    monkeypatch.setattr(resources, "total_memory", lambda: memory["total"])
    monkeypatch.setattr(shared_memory, "_POLL_SECONDS", 0.01)
    return memory


def loader_of(data, **settings):
    return dtrain.Loader(data, dtype=torch.uint8, device="cpu", **CROPS | settings)


def choice_for(data, passes=10, **settings):
    source = source_of(data)
    source.facts(World())
    return choose_cache(source, dtrain.Config(**{"channels": 3} | settings), passes, for_crops=True)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("place", ["ram", "disk"])
@pytest.mark.parametrize(("workers", "kind"), [(0, "auto"), (3, "threads"), (3, "processes")])
def test_the_first_epoch_fills_it_and_the_batches_are_those_without_it(memory, place, workers, kind):
    write_folder(Path("d"), 5)
    picture(0, 90, 70).save("d/ant/a.png")
    picture(1, 90, 70).convert("L").save("d/bee/grey.jpg")
    turned = Image.Exif()
    turned[0x0112] = 6
    picture(2, 90, 70).save("d/cat/turned.jpg", exif=turned)
    expected = [global_batches("d", epoch=epoch, cache="none", workers=0, **CROPS) for epoch in range(3)]
    loader = loader_of("d", cache_in=place, workers=workers, worker_type=kind)
    assert_same_batches(list(loader), expected[0])
    shutil.rmtree("d")
    assert_same_batches(list(loader) + list(loader), expected[1] + expected[2])


def test_the_first_step_waits_for_no_other_images(memory, monkeypatch):
    write_folder(Path("d"), 40, size=(20, 30))
    files, decode = set(), jpeg.simplejpeg.decode_jpeg
    monkeypatch.setattr(
        jpeg.simplejpeg, "decode_jpeg", lambda data, **how: files.add(bytes(data)) or decode(data, **how)
    )
    loader = loader_of("d", workers=0)
    next(iter(loader))
    assert loader._stream.cache.startswith("decoded pixels")
    assert len(files) == 6


def test_the_ranks_of_a_node_fill_one_cache(memory):
    write_folder(Path("d"), 4)
    expected = global_batches("d", epoch=1, cache="none", workers=0, **CROPS)
    ranks = [loader_of("d", rank=rank, world_size=2, workers=0) for rank in range(2)]
    list(zip(*ranks, strict=True))
    shutil.rmtree("d")
    second_epoch = [[torch.cat(parts) for parts in zip(*step, strict=True)] for step in zip(*ranks, strict=True)]
    assert_same_batches(second_epoch, expected)


def test_data_that_is_packed_again_at_another_size_is_cached_anew(memory):
    write_folder(Path("d"), 2, size=(64, 64))
    for side in (16, 48):
        shutil.rmtree("p", ignore_errors=True)
        assert run(["pack", "d", "p", "--max-side", str(side), "--workers", "1"]) == 0
        source = source_of("p")
        source.facts(World())
        (pixels,), _ = cached_source(source, cache_in="disk").read(0)
        assert pixels.shape == (side, side, 3)


def test_a_crop_of_a_damaged_jpeg_is_read_as_without_a_cache(memory):
    write_folder(Path("d"), 2, size=(400, 100))
    path = Path("d/ant/000.jpg")
    path.write_bytes(path.read_bytes()[:-700] + b"\xff\xd9")
    settings = {"crop_scale": (0.05, 0.1), "max_bad_samples": 1, "workers": 0}
    plain, cached = loader_of("d", cache="none", **settings), loader_of("d", **settings)
    keys = []
    for _ in range(3):
        assert_same_batches(list(cached), list(plain))
        keys += cached.keys
    assert "ant/000.jpg" in keys


def test_it_takes_pixels_that_fit_in_a_safe_share_and_will_be_read_again(memory):
    write_folder(Path("d"), 2, size=(500, 400))  # 3.6 MB
    assert choice_for("d").description == "decoded pixels in RAM, about 3.7MB, filled during the first epoch"
    assert [choice_for("d", passes).kind for passes in (1, 2)] == ["none", "decoded"]
    memory["free"] = 2 * GB + 5_000_000  # a quarter is spared, and half of the rest is too little
    assert choice_for("d").description == "none, since decoded pixels would take 3.6MB, and there is room for 2.5MB"
    assert choice_for("d", channels=1).kind == "decoded"


def test_large_jpegs_stay_encoded_and_other_large_files_do_not(memory):
    for ending in ("jpg", "png"):
        Path(ending, "a").mkdir(parents=True)
        Image.new("RGB", (1000, 1000)).save(f"{ending}/a/0.{ending}")
    assert (choice_for("jpg").kind, choice_for("png").kind) == ("none", "decoded")
    picture(0, 20, 20).save("jpg/a/1.jpg")
    mixed = cached_source(source_of("jpg"))
    assert [type(mixed.read(index)[0][0]) for index in (0, 1, 0, 1)] == [bytes, np.ndarray] * 2


def test_seekable_jpegs_are_the_default_only_for_a_long_run_with_a_cache_on_disk(memory, need, monkeypatch):
    need(seekable.has_jpegtran(), "needs jpegtran")
    write_folder(Path("d"), 1, size=(210, 290))
    memory["free"] = GB
    assert "seekable" not in choice_for("d", passes=10, cache_in="disk").description
    assert choice_for("d", passes=90).kind == "none"
    assert "`dtrain pack --seekable`" in choice_for("d", passes=90).description

    source = source_of("d")
    cached = cached_source(source, passes=90, for_crops=True, cache_in="disk")
    assert [path.stat().st_size for path in cached_files()] == [0]
    (rewritten,), _ = cached.read(1)
    assert jpeg.parse(rewritten).layout.index_span
    assert np.array_equal(Image.open(io.BytesIO(rewritten)), Image.open("d/bee/000.jpg"))
    monkeypatch.setattr(seekable, "rewrite", None)  # so that only the cache can answer the next start
    assert cached_source(source, passes=90, for_crops=True, cache_in="disk").read(1)[0][0] == rewritten


def test_it_stops_growing_as_memory_gets_scarce_and_is_emptied_before_it_runs_out(memory, logged):
    write_folder(Path("d"), 4)
    expected = [global_batches("d", epoch=epoch, cache="none", workers=0, **CROPS) for epoch in range(2)]
    loader = loader_of("d", workers=0)
    (file,) = loader._stream.source._files
    batches = [next(iter(loader))]
    half_full = file.size

    memory["free"] = 1.5 * GB
    wait_until(lambda: fcntl.fcntl(file.descriptor, fcntl.F_GET_SEALS))
    assert_same_batches(batches + list(loader), expected[0])
    assert file.size == half_full > 0

    memory["free"] = 0.5 * GB
    wait_until(lambda: file.size == 0 and "Memory is short" in logged())  # an earlier test's cache may say so first
    assert_same_batches(list(loader), expected[1])
    assert file.size == 0


def test_reading_it_adds_nothing_to_a_process(memory):
    (file,) = shared_memory.private_files([200])
    for row in range(200):
        file.add(row, ((np.full((500, 400, 3), row, np.uint8),), 0))
    before = psutil.Process().memory_info().rss
    assert [file.get(row)[0][0][-1, -1, -1] for row in range(200)] == list(range(200))
    assert psutil.Process().memory_info().rss - before < file.size / 10


def test_it_goes_with_its_loader(memory):
    write_folder(Path("d"), 2)
    before = set(threading.enumerate())
    loader = loader_of("d", workers=0)
    (watcher,) = (thread for thread in set(threading.enumerate()) - before if thread.name == "dtrain-memory")
    del loader
    watcher.join(60)
    assert not watcher.is_alive()


def test_emptying_it_under_busy_readers_never_gives_them_other_pixels():
    def read_until_it_is_empty(file):
        has_begun.release()
        while sample := file.get(0):
            assert sample[0][0].min() == 7

    for _ in range(20):
        (file,) = shared_memory.private_files([1])
        file.add(0, ((np.full((1000, 1000, 3), 7, np.uint8),), 0))
        has_begun = threading.Semaphore(0)
        with ThreadPoolExecutor(2) as pool:
            readers = [pool.submit(read_until_it_is_empty, file) for _ in range(2)]
            has_begun.acquire()
            shared_memory._seal([file], empty=True)
        assert [reader.result() for reader in readers] == [None, None]


@given(st.lists(st.tuples(st.sampled_from(["add", "cut", "flip"]), st.integers(0, 700)), max_size=20))
def test_a_damaged_file_never_gives_a_wrong_sample(changes):
    def sample(row):
        return (bytes([row]) * 9, np.full((2, row + 1, 3), row, np.uint8)), np.array([row, 0.5])

    Path("cache").write_bytes(b"")
    file = CacheFile("cache", 5)
    for change, number in changes:
        if change == "add":
            assert file.add(number % 5, sample(number % 5))
            assert file.get(number % 5)
        elif change == "cut":
            os.ftruncate(file.descriptor, min(number, file.size))
        else:
            os.pwrite(file.descriptor, b"\xff", number)
        for row in range(5):
            if found := file.get(row):
                np.testing.assert_equal(found, sample(row))


def test_a_probe_reads_the_training_sets_cache_and_leaves_the_others_alone(logged):
    write_folder(Path("d"), 8)
    settings = {"cache": "decoded", "cache_in": "disk", "val_fraction": 0.25, "probe": True, "workers": 0}
    train(data="d", model=f"{NETS}:plain", steps=1, max_samples=None, **CROPS | settings)
    assert logged().count("Caching") == len(cached_files()) == 2


@pytest.mark.parametrize(
    ("epochs", "line"), [(2, "Cache: none, since this run is too short"), (3, "Cache: decoded pixels in RAM")]
)
def test_the_opening_lines_name_the_choice(memory, logged, epochs, line):
    write_folder(Path("d"), 4)
    train(data="d", epochs=epochs, steps=None, max_samples=None, workers=0, **CROPS)
    assert line in logged()
