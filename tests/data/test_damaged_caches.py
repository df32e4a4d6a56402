"""Every cache on a full disk, with cut files, and in another user's hands: a recovery or a message."""

import mmap
import multiprocessing
import os
import tempfile
from pathlib import Path

import pytest
import torch
from support.disks import fill, small_disk
from support.images import numbered, numbers_in, write_shards
from support.runs import train
from support.servers import serving

import dtrain
from dtrain.errors import UserError

NOBODY = 65534
EXPECTED = [(number, number % 3) for number in range(12)]
KINDS = ["local shards", "fetched shards", "images on disk", "images in RAM"]


@pytest.fixture
def public():
    """A folder that every user may read, with the same samples as image files and as shards."""
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        root.chmod(0o755)
        write_shards(root / "shards", [6, 6])
        for number, label in EXPECTED:
            (root / f"folder/{label}").mkdir(parents=True, exist_ok=True)
            (root / f"folder/{label}/{number}.png").write_bytes(numbered(number))
        yield root


@pytest.fixture
def read(public):
    """A function that reads all samples through one of the `KINDS` of cache."""

    def read(kind, cache_dir, **more):
        data, settings = {
            "local shards": (public / "shards", {"cache": "none"}),
            "fetched shards": (server.url + "/s-{000..001}.tar", {"cache": "none"}),
            "images on disk": (public / "folder", {"cache": "decoded", "cache_in": "disk"}),
            "images in RAM": (public / "folder", {"cache": "decoded", "cache_in": "ram"}),
        }[kind]
        loader = dtrain.Loader(data, 12, False, dtype=torch.uint8, workers=0, cache_dir=cache_dir, **settings | more)
        ((images, labels),) = loader
        return sorted(zip(numbers_in(images), labels.tolist(), strict=True))

    with serving(public / "shards", etags=True) as server:
        yield read


@pytest.mark.parametrize("kind", KINDS)
def test_cut_cache_files_are_made_again(read, kind):
    read(kind, "cache")
    for kept in (0.999, 0.5, 0):
        files = [path for path in Path().rglob("*") if path.is_file() and path.stat().st_size]  # tables too
        assert files
        for path in files:
            os.truncate(path, int(path.stat().st_size * kept))
        assert read(kind, "cache") == EXPECTED


@pytest.mark.parametrize("kind", ["local shards", "images in RAM"])
def test_a_cache_that_only_saves_time_is_done_without_on_a_full_disk(read, kind, need):
    with small_disk("cache", need) as disk:
        fill(disk)
        assert read(kind, "cache") == EXPECTED


@pytest.mark.parametrize(
    ("kind", "settings"), [("fetched shards", {}), ("fetched shards", {"cache_size": "1GB"}), ("images on disk", {})]
)
def test_a_full_disk_under_a_needed_cache_is_explained_and_room_cures_it(read, kind, settings, need):
    with small_disk("cache", need) as disk:
        filler = fill(disk)
        with pytest.raises(UserError, match="--cache-dir") as raised:
            read(kind, "cache", **settings)
        assert "http" not in str(raised.value)
        filler.unlink()
        assert read(kind, "cache", **settings) == EXPECTED


def as_nobody(function):
    """The result of `function`, or its error, from a process that has given up root."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def call():
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
        try:
            results.put(function())
        except Exception as error:
            results.put(error)

    process = context.Process(target=call)
    process.start()
    process.join()
    assert process.exitcode == 0
    return results.get()


def test_two_users_share_a_cache_dir(read, public, need):
    need(os.getuid() == 0, "needs root, to become another user")
    cache = public / "cache"
    cache.mkdir()
    cache.chmod(0o1777)
    for kind in KINDS * 2:  # to import what reading a cache needs: Python may lie in a folder that only root can read
        read(kind, cache)
    assert as_nobody(lambda: [read(kind, cache) for kind in KINDS]) == [EXPECTED] * len(KINDS)


@pytest.mark.parametrize("free_pages", [0, 2, 4])
def test_a_full_disk_under_the_run_is_one_message_and_room_cures_it(need, capsys, free_pages):
    """With more pages, another of the run's files is the first that does not fit."""
    with small_disk("disk", need, size="4m") as disk:
        filler = fill(disk)
        os.truncate(filler, filler.stat().st_size - free_pages * mmap.PAGESIZE)
        with pytest.raises(UserError, match="No space left on device"):
            train(out="disk/run", steps=3)
        assert "Traceback" not in "".join(capsys.readouterr())
        filler.unlink()
        assert train(out="disk/run", steps=3).status == "finished"


def test_a_disk_that_fills_during_the_run_is_one_message(need, capsys):
    with small_disk("disk", need, size="4m") as disk:
        with pytest.raises(UserError, match="No space left on device"):
            train({"callbacks": [lambda report: fill(disk)]}, out="disk/run", log_every=1)
        assert "Traceback" not in "".join(capsys.readouterr())
