"""A loader whose data is slow or out of reach: who fetches, giving up the wait, and naming the true cause."""

import errno
import json
import os
import resource
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from support.images import numbers_in, write_folder, write_shards
from support.servers import serving

import dtrain
from dtrain.cli.main import run
from dtrain.commands.pack.shards import Packer
from dtrain.data.store import transfer
from dtrain.data.store.transfer import retries, web
from dtrain.errors import StorageOutage, UserError

WORKERS = [{"workers": 0}, {"workers": 2, "worker_type": "threads"}, {"workers": 2, "worker_type": "processes"}]


@pytest.fixture
def shards():
    folder = write_shards(Path("d"), [4] * 3)
    (folder / "sizes.json").write_text(json.dumps({path.name: 4 for path in sorted(folder.glob("*.tar"))}))
    return folder


def loader_of(data, **settings):
    return dtrain.Loader(data, 4, dtype=torch.uint8, num_classes=3, augment="none", **{"shuffle": "none"} | settings)


def test_forked_workers_never_reach_the_server_themselves(shards, monkeypatch):
    request, rank = web.request, os.getpid()

    def only_in_the_rank(*arguments, **options):
        if os.getpid() != rank:
            raise UserError("A forked worker has made a request.")
        return request(*arguments, **options)

    monkeypatch.setattr(web, "request", only_in_the_rank)
    with serving(shards, etags=True) as server:
        url = f"{server.url}/sizes.json"
        loader = loader_of(url, shuffle="full", **WORKERS[2])  # which fetches nothing ahead
        assert sorted(number for images, _ in loader for number in numbers_in(images)) == list(range(12))
        assert [server.gets[f"s-00{number}.tar"] for number in range(3)] == [1, 1, 1]
        assert run(["pack", url, "p", "--workers", "2", "--num-classes", "3", "--cache-dir", "other"]) == 0


@pytest.mark.parametrize("workers", WORKERS)
def test_the_wait_for_a_shard_can_be_given_up_and_taken_up_again(shards, workers):
    may_answer = threading.Event()

    def held_back(name, attempt):
        if name == "s-001.tar":
            may_answer.wait()

    with serving(shards, held_back, etags=True) as server:
        try:
            before = set(threading.enumerate())
            given_up = loader_of(f"{server.url}/sizes.json", **workers)._stream
            given_up.get(0)
            assert not given_up.wait(1, 0.1)
            given_up.close()
            for thread in set(threading.enumerate()) - before:
                if not thread.daemon:  # Python would wait for it at exit
                    thread.join(60)
                    assert not thread.is_alive()
            stream = loader_of(f"{server.url}/sizes.json", **workers)._stream
            assert not stream.wait(1, 0.1)
        finally:
            may_answer.set()
        assert stream.wait(1, 60)
        assert numbers_in(stream.get(1).images) == [4, 5, 6, 7]


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize(("status", "kind"), [(503, StorageOutage), (404, transfer.Missing)])
def test_a_shard_that_cannot_be_fetched_fails_only_its_own_step(shards, monkeypatch, workers, status, kind):
    monkeypatch.setattr(retries, "_WAIT_SECONDS", (0,))
    with serving(shards, lambda name, attempt: status if name == "s-001.tar" else None, etags=True) as server:
        batches = iter(loader_of(f"{server.url}/sizes.json", **workers))
        assert numbers_in(next(batches)[0]) == [0, 1, 2, 3]
        with pytest.raises(kind, match=r"s-001\.tar"):
            next(batches)


@contextmanager
def spare_files(count):
    """Let this process open only `count` more files."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    lowest_free = [os.open(os.devnull, os.O_RDONLY) for _ in range(count)]
    for descriptor in lowest_free:
        os.close(descriptor)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(lowest_free) + 1, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_more_workers_than_there_may_be_open_files_are_explained(shards):
    with spare_files(16), pytest.raises(UserError, match=r"Cannot start 200 --workers.*ulimit -n"):
        loader_of(shards, workers=200, cache="none")


@pytest.mark.parametrize(
    ("number", "kind", "words"), [(errno.EMFILE, UserError, "ulimit -n"), (errno.ESTALE, StorageOutage, "file system")]
)
def test_a_failing_machine_is_not_forgiven_as_bad_images(monkeypatch, number, kind, words):
    write_folder(Path("d"), 2)
    loader = dtrain.Loader("d", 6, workers=0, cache="none", max_bad_samples=100)

    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    with monkeypatch.context() as patch, pytest.raises(kind, match=words):
        patch.setattr(os, "open", fail)
        next(iter(loader))


def test_a_pack_whose_worker_is_killed_says_so_and_continues(shards, monkeypatch, logged):
    write = Packer.write
    command = ["pack", str(shards), "p", "--shard-samples", "4", "--workers", "1", "--num-classes", "3"]
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"lower --workers.*same command"):
        patch.setattr(Packer, "write", lambda self, plan: os._exit(9) if plan.places.start else write(self, plan))
        run(command)
    assert run(command) == 0
    assert "1 of 3 shards are done" in logged()
