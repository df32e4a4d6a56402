"""Every cache on a full disk, with cut files, and in another user's hands: a recovery or a message."""

import mmap
import multiprocessing
import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest
import torch
from support.disks import fill, small_disk
from support.images import numbered, numbers_in, write_shards
from support.runs import train
from support.servers import serving

import dtrain
from dtrain.data.index.folder import listing_cache
from dtrain.errors import UserError

NOBODY = 65534
EXPECTED = [(number, number % 3) for number in range(12)]
KINDS = ["listing", "local shards", "fetched shards", "images on disk", "images in RAM"]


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
        for folder in (root / "folder", *(root / "folder").iterdir()):
            os.utime(folder, (time.time() - 60,) * 2)  # the listing of a folder that has just changed is not kept
        yield root


@pytest.fixture
def read(public, monkeypatch):
    """A function that reads all samples through one of the `KINDS` of cache."""
    monkeypatch.setattr(listing_cache, "_WORTH_KEEPING", 1)

    def read(kind, cache_dir, **more):
        data, settings = {
            "listing": (public / "folder", {"cache": "none"}),
            "local shards": (public / "shards", {"cache": "none"}),
            "fetched shards": (server.url + "/s-{000..001}.tar", {"cache": "none"}),
            "images on disk": (public / "folder", {"cache": "decoded", "cache_in": "disk"}),
            "images in RAM": (public / "folder", {"cache": "decoded", "cache_in": "ram"}),
        }[kind]
        loader = dtrain.Loader(data, 12, False, dtype=torch.uint8, workers=0, cache_dir=cache_dir, **settings | more)
        ((images, labels),) = loader
        return sorted(zip(numbers_in(images), labels.tolist(), strict=True))

    with serving(public / "shards") as server:
        yield read


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("kept", [0, 0.5, 0.999])
def test_cut_cache_files_are_made_again(read, kind, kept):
    read(kind, "cache")
    files = [path for path in Path("cache").rglob("*") if path.is_file() and path.stat().st_size]
    assert files
    for path in files:
        os.truncate(path, int(path.stat().st_size * kept))
    assert read(kind, "cache") == EXPECTED


@pytest.mark.parametrize("kind", ["listing", "local shards", "images in RAM"])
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


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("folder_mode", "file_mode"), [(0o700, 0o600), (0o755, 0o644), (0o1777, 0o600)])
def test_another_users_cache_is_read_or_refused_with_a_cure(read, public, kind, folder_mode, file_mode, need):
    need(os.getuid() == 0, "needs root, to become another user")
    cache, own_cache = public / "cache", public / "own"
    read(kind, cache)
    read(kind, cache)  # to import what reading a cache needs, since Python may lie in a folder that only root can read
    for path in (cache, *cache.rglob("*")):
        path.chmod(folder_mode if path.is_dir() else file_mode)
    own_cache.mkdir()
    shutil.chown(own_cache, NOBODY)

    outcome = as_nobody(lambda: read(kind, cache))
    if isinstance(outcome, UserError):
        assert "Set --cache-dir" in str(outcome)
        outcome = as_nobody(lambda: read(kind, own_cache))
    assert outcome == EXPECTED


@pytest.mark.parametrize("free_pages", [0, 1, 2, 3, 4, 6])
def test_a_full_disk_under_the_run_is_one_message_and_room_cures_it(need, capsys, free_pages):
    """With each further page, another of the run's files is the first that does not fit."""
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
