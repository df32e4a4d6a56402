"""What shards are known by, and what happens when they are written again, between runs or during one."""

import gzip
import json
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from support.disks import cached_files
from support.images import numbered, write_shards, write_tar
from support.servers import serving
from support.sources import identity_of, source_of

from dtrain.cli.main import run
from dtrain.data.facts import DATES
from dtrain.data.store import sharded_source
from dtrain.data.store.sharded_source import ShardedSource
from dtrain.distributed.world import World
from dtrain.errors import UserError

PATTERN = "s-{000..002}.tar"


def write(folder, index=None, corrected=False, sizes=(4, 4, 4)):
    """Shards in which only the last sample's label depends on `corrected`."""
    last = sum(sizes) - 1
    shutil.rmtree("loose", ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)
    target = Path("loose" if index == "dtrain" else folder)
    write_shards(target, sizes, label=lambda number: 0 if corrected and number == last else number % 3)
    if index == "dtrain":
        run(["pack", "loose", folder, "--shard-samples", "4", "--workers", "1"])
    elif index == "counts":
        counts = {f"s-{number:03}.tar": size for number, size in enumerate(sizes)}
        (target / "sizes.json").write_text(json.dumps(counts))
    return Path(folder)


def write_file(kind, shard, numbers):
    """One tar or Parquet shard in the folder `d`, whose samples all have the label 0."""
    images = [numbered(number).ljust(100, b"\0") for number in numbers]
    path = Path(f"d/{shard}.{kind}")
    path.parent.mkdir(exist_ok=True)
    if kind == "tar":
        write_tar(path, [pair for n, image in enumerate(images) for pair in ((f"{n}.png", image), (f"{n}.cls", b"0"))])
    else:
        table = pa.table({"image": images, "label": [0] * len(images)})
        pq.write_table(table, path, compression="none", write_statistics=False)
    os.utime(path, (1, 1))
    return [xxhash.xxh3_64_intdigest(image) for image in images]


@pytest.fixture
def reads(monkeypatch):
    """The indices of the samples that are read from shards."""
    indices = []
    read = ShardedSource.read
    monkeypatch.setattr(ShardedSource, "read", lambda self, index: indices.append(index) or read(self, index))
    return indices


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_a_local_shard_is_read_for_its_facts_once_and_again_when_it_is_replaced_with_its_size_and_date(kind, reads):
    first, second = write_file(kind, "a", [0, 1, 2]), write_file(kind, "b", [3, 4])
    some = source_of("d").facts(World(), np.array([4, 1]))
    assert (some["digest"].tolist(), reads) == ([[second[1]], [first[1]]], [1, 4])
    facts = source_of("d").facts(World())
    assert facts["digest"][:, 0].tolist() == first + second
    assert set(facts[["height", "width", "channels"]].ravel().tolist()) == {(8, 8, 3)}
    assert Counter(reads) == Counter(range(5))

    before = source_of("d")
    second = write_file(kind, "b", [5, 6])
    reads.clear()
    after = source_of("d")
    assert after.facts(World())["digest"][:, 0].tolist() == first + second
    assert reads == [3, 4]
    assert after.fingerprint == before.fingerprint
    assert after.stamp() != before.stamp()


@pytest.mark.parametrize("index", [None, "counts", "dtrain"])
def test_a_corrected_label_makes_other_data_and_a_copy_does_not(index):
    before = identity_of(source_of(write("d", index)))
    assert identity_of(source_of(shutil.copytree("d", "copy", copy_function=shutil.copyfile))) == before
    assert identity_of(source_of(write("d", index, corrected=True))) != before


def test_local_shards_that_are_too_large_to_read_are_known_by_their_dates(monkeypatch, reads):
    monkeypatch.setattr(sharded_source, "MOST_BYTES_READ_AHEAD", 20_000)
    source = source_of(write("d", "counts"))
    copy = source_of(shutil.copytree("d", "copy", copy_function=shutil.copyfile))
    assert source.facts(World()) is None
    assert identity_of(source_of("d")) == identity_of(source)
    assert identity_of(copy)[:2] == identity_of(source)[:2]
    assert copy.version() != source.version()
    assert copy.version().startswith(DATES)
    assert not reads


def test_remote_shards_are_known_by_the_version_of_every_one_and_none_is_fetched_for_that():
    with serving(write("d", "counts", sizes=[1] * 20), etags=True) as server:
        before = source_of(server.url)
        assert before.facts(World()) is None
        assert identity_of(source_of(server.url)) == identity_of(before)
        assert not any(name.endswith(".tar") for name in server.gets)
        assert before.read(19)[1] == 1
        write("d", "counts", corrected=True, sizes=[1] * 20)
        after = source_of(server.url)
        assert after.version() != before.version()
        assert (after.read(19)[1], after.labels[19]) == (0, 0)


@pytest.mark.parametrize("etags", [True, False])
def test_only_a_shard_without_a_version_is_fetched_anew_at_each_start(etags):
    with serving(write("d"), etags=etags) as server:
        first, second = (source_of(f"{server.url}/{PATTERN}") for _ in range(2))
        assert second.read(11)[1] == 2
        assert second.version() == first.version()
        assert server.gets["s-002.tar"] == (1 if etags else 2)
        write("d", corrected=True)
        third = source_of(f"{server.url}/{PATTERN}")
        assert third.read(11)[1] == 0
        assert third.version() != first.version()


@pytest.mark.parametrize("was_read", [False, True])
def test_a_local_shard_that_is_rewritten_stops_the_reading(was_read):
    source = source_of(write("d", "counts"))
    if was_read:
        source.read(11)
    write("d", "counts", corrected=True)
    with pytest.raises(UserError, match=r"d/s-002\.tar has changed"):
        source.read(11)
    assert source_of("d").read(11)[1] == 0


@pytest.mark.parametrize("etags", [True, False])
def test_a_shard_that_is_fetched_again_after_its_eviction_never_gets_its_earlier_labels(etags, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    with serving(write("d", "counts"), etags=etags) as server:
        source = source_of(server.url)
        assert [source.read(index)[1] for index in (1, 11)] == [1, 2]
        write("d", "counts", corrected=True)
        for entry in cached_files():
            entry.unlink()
        assert source.read(1) == ((numbered(1),), 1)
        with pytest.raises(UserError, match=r"s-002\.tar.* has (changed|been replaced)"):
            source.read(11)
        assert source_of(server.url).read(11)[1] == 0


def test_a_compressed_shard_with_another_version_than_at_the_start_is_not_cached():
    write("d")
    Path("a.tar.gz").write_bytes(gzip.compress(Path("d/s-000.tar").read_bytes(), 0))
    Path("sizes.json").write_text('{"a.tar.gz": 4}')
    source = source_of("a.tar.gz")
    os.utime("a.tar.gz", (1, 1))
    with pytest.raises(UserError, match=r"a\.tar\.gz has changed"):
        source.read(0)
    assert not cached_files()


def test_a_pack_whose_shards_were_replaced_is_refused_on_a_disk_and_from_a_server(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    write("d", "dtrain")
    for shard in write("corrected", "dtrain", corrected=True).glob("*.tar"):
        shutil.copyfile(shard, Path("d", shard.name))
        os.utime(Path("d", shard.name), (1, 1))
    with pytest.raises(UserError, match="has changed since its index was written"):
        source_of("d").facts(World())
    with serving(Path("d")) as server:
        for data, message in (("d", "has changed since its index"), (server.url, "packed again")):
            with pytest.raises(UserError, match=rf"shard-00000\d\.tar.*{message}"):
                list(map(source_of(data).read, range(12)))


def test_a_beton_file_with_other_pixels_is_other_data_and_stops_the_reading(shared):
    path = Path(shutil.copyfile(shared / "beton/cifar-raw.beton", "a.beton"))
    os.utime(path, (1, 1))
    source = source_of(path)
    before = identity_of(source)
    pixels = source.read(7)[0][0].tobytes()
    path.write_bytes(path.read_bytes().replace(pixels, pixels[::-1]))
    assert identity_of(source_of(path)) != before
    with pytest.raises(UserError, match=r"a\.beton has changed"):
        source.read(7)
