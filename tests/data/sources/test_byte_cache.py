"""The byte cache: its limit, its order of eviction, what it costs to keep both, and who may read it."""

import multiprocessing
import os
import signal
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.disks import cached_files

from dtrain.data.store.byte_cache import ByteCache
from dtrain.data.store.room import Room
from dtrain.errors import UserError
from dtrain.runtime import files
from dtrain.runtime.files import locked
from dtrain.runtime.logs import last_progress

TRAILER = 32  # the bytes that an entry has beside its contents


@pytest.fixture(autouse=True)
def without_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def put(cache, name, size=1000):
    """Want an entry whose file has `size` bytes."""

    def produce(writer):
        writer.claim(size - TRAILER)
        writer.write(bytes(size - TRAILER))

    os.close(cache.open(name, produce).descriptor)
    cache.touch(name)


def sizes_in(cache):
    return {path.name: path.stat().st_size for path in cached_files(cache.folder.parents[1])}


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


def test_a_full_cache_that_is_ten_times_as_large_takes_no_more_stat_calls_for_each_write(stats):
    calls_per_write = {}
    for count in (10, 100):
        cache = ByteCache(f"cache{count}", limit=count * 1000)
        stats.clear()
        for number in range(3 * count):
            put(cache, str(number))
        calls_per_write[count] = len(stats) / (3 * count)
    assert 1 < calls_per_write[100] <= 1.1 * calls_per_write[10]


@given(wants=st.lists(st.tuples(st.integers(0, 1), st.integers(1, 8)), max_size=12))
def test_two_users_of_a_cache_evict_what_was_wanted_least_recently(tmp_path_factory, wants):
    folder = str(tmp_path_factory.mktemp("cache"))
    caches = [ByteCache(folder, limit=1500), ByteCache(folder, limit=1500)]
    expected = OrderedDict()
    for user, number in wants:
        put(caches[user], str(number), size=100 * number)
        expected[str(number)] = 100 * number
        expected.move_to_end(str(number))
        while sum(expected.values()) > 1500:
            expected.popitem(last=False)
        assert sizes_in(caches[0]) == dict(expected)


def test_the_limit_holds_while_processes_write_and_are_killed():
    cache = ByteCache("cache", limit=10_000)

    def die(writer):
        writer.claim(2000)
        os.kill(os.getpid(), signal.SIGKILL)

    def write_then_die(name):
        for number in range(15):
            put(cache, f"{name}{number}")
            with locked(cache.folder / ".room"):
                assert Room(cache.folder).used() <= 10_000
        cache.open(name, die)

    processes = [multiprocessing.get_context("fork").Process(target=write_then_die, args=[name]) for name in "abc"]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [-signal.SIGKILL] * 3
    for number in range(10):
        put(cache, f"later{number}")
    assert sizes_in(cache) == {f"later{number}": 1000 for number in range(10)}


def test_a_cache_that_was_emptied_by_hand_fills_up_again():
    cache = ByteCache("cache", limit=3000)
    for name in "ab":
        put(cache, name)
    for path in cached_files("cache"):
        path.unlink()
    for name in "cde":
        put(cache, name)
    assert sorted(sizes_in(cache)) == ["c", "d", "e"]


def contents(cache, name, data, made):
    def write(writer):
        made.append(name)
        writer.write(data)

    descriptor, size, _ = cache.open(name, write)
    with open(descriptor, "rb") as file:
        return file.read(size)


@pytest.mark.parametrize("kept", [0, 500, 1000, 1031])
def test_an_entry_that_was_cut_is_made_again(kept):
    cache, made = ByteCache("cache", None), []
    contents(cache, "a", b"x" * 1000, made)
    os.truncate(cache.folder / "a", kept)
    assert contents(cache, "a", b"x" * 1000, made) == b"x" * 1000
    assert made == ["a", "a"]


def test_many_who_want_an_entry_make_it_once_and_leave_nothing_else():
    made = []

    def want(number):
        return contents(ByteCache("cache", None), str(number // 8), bytes([number // 8]) * 100_000, made)[-1]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(want, range(40))) == [number // 8 for number in range(40)]
    assert sorted(made) == [path.name for path in cached_files("cache")] == list("01234")


def test_an_entry_that_is_being_written_is_not_evicted_and_a_failed_one_leaves_nothing():
    cache = ByteCache("cache", limit=2000)

    def write(writer):
        writer.claim(1000 - TRAILER)
        put(cache, "b")
        put(cache, "c")
        assert sorted(sizes_in(cache)) == ["a.part", "c"]
        raise KeyError

    with pytest.raises(KeyError):
        cache.open("a", write)
    assert sorted(sizes_in(cache)) == ["c"]
    with pytest.raises(UserError, match="--cache-size 2KB has no room"):
        put(cache, "d", size=2001)


def test_nobody_else_may_read_the_cache_in_a_shared_folder():
    own = Path(f"scratch/dtrain-{os.getuid()}")
    own.mkdir(parents=True)
    own.chmod(0o755)
    put(ByteCache("scratch", None), "a")
    assert {path.stat().st_mode & 0o777 for path in Path("scratch").rglob("*")} == {0o700, 0o600}


def test_a_cache_folder_that_another_user_made_is_refused(monkeypatch):
    Path("scratch/dtrain-12345").mkdir(parents=True)
    monkeypatch.setattr(os, "getuid", lambda: 12345)
    with pytest.raises(UserError, match=r"another user owns it\. Set --cache-dir"):
        ByteCache("scratch", None)


def test_waiting_for_a_lock_is_progress_only_while_its_holder_touches_it(monkeypatch):
    seen = []

    def sleep(seconds):
        seen.append(last_progress())
        if len(seen) == 2:
            os.utime("lock", ns=(1, 1))
        if len(seen) == 3:
            holder.close()

    monkeypatch.setattr(files, "time", SimpleNamespace(sleep=sleep))
    with ExitStack() as holder:
        holder.enter_context(locked(Path("lock")))
        with locked(Path("lock")):
            assert seen[0] == seen[1] < seen[2]
