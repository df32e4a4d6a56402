"""The node's cache of shards: its limit, its order of eviction, and what it costs to keep both."""

import multiprocessing
import os
import signal
from collections import OrderedDict
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.images import numbered, write_shards
from support.servers import serving

from dtrain import Config
from dtrain.data.index.formats import open_source
from dtrain.data.store.byte_cache import Store
from dtrain.distributed.world import World
from dtrain.runtime.files import locked

TRAILER = 48  # the bytes that an entry has beside its contents


def put(store, name, size=1000):
    """Want an entry whose file has `size` bytes."""

    def produce(writer):
        writer.claim(size - TRAILER)
        writer.write(bytes(size - TRAILER))

    os.close(store.open(name, produce).descriptor)
    store.touch(name)


def sizes_in(store):
    return {path.name: path.stat().st_size for path in store.folder.iterdir()}


@pytest.fixture
def stats(monkeypatch):
    """A list that grows with each call of `os.stat`, and with each file that `os.scandir` could give the status of."""
    calls = []
    stat, scandir = os.stat, os.scandir

    def counted_stat(path, **options):
        calls.append(path)
        return stat(path, **options)

    def counted_scandir(path):
        calls.extend(os.listdir(path))
        return scandir(path)

    monkeypatch.setattr(os, "stat", counted_stat)
    monkeypatch.setattr(os, "scandir", counted_scandir)
    return calls


def test_ten_times_the_shards_take_at_most_ten_times_the_stat_calls(stats):
    calls = {}
    for count in (20, 200):
        write_shards(Path(f"d{count}"), [1] * count)
        stats.clear()
        open_source(f"d{count}", "--data", Config(cache_dir=f"cache{count}"), World())
        calls[count] = len(stats)
    assert 200 < calls[200] <= 10.5 * calls[20]


def test_a_full_cache_that_is_ten_times_as_large_takes_no_more_stat_calls_for_each_write(stats):
    calls_per_write = {}
    for count in (10, 100):
        store = Store(f"cache{count}", limit=count * 1000)
        stats.clear()
        for number in range(3 * count):
            put(store, str(number))
        calls_per_write[count] = len(stats) / (3 * count)
    assert 1 < calls_per_write[100] <= 1.1 * calls_per_write[10]


@given(wants=st.lists(st.tuples(st.integers(0, 1), st.integers(1, 8)), max_size=12))
def test_two_users_of_a_cache_evict_what_was_wanted_least_recently(tmp_path_factory, monkeypatch, wants):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    folder = str(tmp_path_factory.mktemp("cache"))
    stores = [Store(folder, limit=1500), Store(folder, limit=1500)]
    expected = OrderedDict()
    for user, number in wants:
        put(stores[user], str(number), size=100 * number)
        expected[str(number)] = 100 * number
        expected.move_to_end(str(number))
        while sum(expected.values()) > 1500:
            expected.popitem(last=False)
        assert sizes_in(stores[0]) == dict(expected)


def test_the_limit_holds_while_processes_write_and_are_killed():
    store = Store("cache", limit=10_000)

    def die(writer):
        writer.claim(2000)
        os.kill(os.getpid(), signal.SIGKILL)

    def write_then_die(name):
        for number in range(15):
            put(store, f"{name}{number}")
            with locked(Path("cache/locks/room")):
                assert sum(sizes_in(store).values()) <= 10_000
        store.open(name, die)

    processes = [multiprocessing.get_context("fork").Process(target=write_then_die, args=[name]) for name in "abc"]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [-signal.SIGKILL] * 3
    for number in range(10):
        put(store, f"later{number}")
    assert sizes_in(store) == {f"later{number}": 1000 for number in range(10)}


def test_files_that_come_and_go_behind_the_caches_back_are_counted():
    store = Store("cache", limit=3000)
    put(store, "a")
    (store.folder / "stranger").write_bytes(bytes(2000))
    os.utime(store.folder, ns=(1, 1))  # a file system's clock may not have ticked since the last write
    put(store, "b")
    assert sum(sizes_in(store).values()) <= 3000
    for path in store.folder.iterdir():
        path.unlink()
    for name in "cde":
        put(store, name)
    assert sorted(sizes_in(store)) == ["c", "d", "e"]


def test_a_cached_shard_that_is_cut_under_a_run_is_fetched_again():
    with serving(write_shards(Path("d"), [4])) as server:
        (source,) = open_source(f"{server.url}/s-000.tar", "--data", Config(), World()).values()
        (copy,) = Path("node-cache/shards").glob("?" * 32)
        os.truncate(copy, 1024)
        assert source.read(3) == ((numbered(3),), 0)
        assert server.gets["s-000.tar"] == 2
