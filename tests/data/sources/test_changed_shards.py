"""Data that is written again, between runs or during one."""

import gzip
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import runs
from support.images import numbered, write_shards
from support.runs import train
from support.servers import serving

from dtrain import Config
from dtrain.cli.main import run
from dtrain.data.index.beton import Beton
from dtrain.data.index.formats import open_source
from dtrain.data.sources.arrays import ArraySource
from dtrain.distributed.world import World
from dtrain.errors import UserError

PATTERN = "s-{000..002}.tar"


def opened(data, **settings):
    (source,) = open_source(str(data), "--data", Config(**settings), World()).values()
    return source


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


@pytest.mark.parametrize("index", [None, "counts", "dtrain"])
def test_a_corrected_label_makes_other_data_and_a_move_to_a_server_does_not(index):
    write("d", index)
    before = opened("d").version()
    with serving(Path("d")) as server:
        assert opened(server.url if index else f"{server.url}/{PATTERN}").version() == before
    write("d", index)
    assert opened("d").version() == before
    write("d", index, corrected=True)
    assert opened("d").version() != before


def test_a_packed_shard_that_is_corrected_beside_its_old_index_makes_other_data(capsys):
    write("d", "dtrain")
    write("corrected", "dtrain", corrected=True)
    before = opened("d").version()
    shutil.copytree("d", "copied", copy_function=shutil.copyfile)
    assert opened("copied").version() == before
    for shard in Path("corrected").glob("*.tar"):
        shutil.copyfile(shard, Path("d", shard.name))
    assert opened("d").version() != before
    assert "has changed since its index was written" in "".join(capsys.readouterr())


def test_a_run_on_corrected_labels_is_a_new_run():
    settings = {"data": "d", "out": None, "batch_size": 4, "steps": 1, "image_size": 8}
    write("d")
    first = train(**settings)
    write("d")
    assert train(**settings).steps_now == 0
    write("d", corrected=True)
    assert train(**settings).out != first.out


@pytest.mark.processes
def test_shards_that_two_ranks_scanned_are_the_same_data_to_one():
    settings = {"data": "d", "batch_size": 4, "steps": 1, "image_size": 8}
    write("d")
    runs.run(2, *runs.tiny_flags(**settings))
    shutil.rmtree("node-cache")
    assert train(**settings).steps_now == 0


def test_labels_that_are_not_compared_are_neither_fetched_nor_passed_over_in_silence(capsys):
    write("d", "counts", sizes=[1] * 20)
    with serving(Path("d")) as server:
        opened(server.url).version()
    said = "".join(capsys.readouterr())
    assert sum(name.endswith(".tar") for name in server.gets) == 16
    assert "only the first 16 of its 20 shards" in said
    assert "no checksums, ETags or dates" in said


@pytest.mark.parametrize("was_read", [False, True])
def test_a_local_shard_that_is_rewritten_stops_the_reading(was_read):
    write("d", "counts")
    source = opened("d")
    if was_read:
        source.read(11)
    write("d", "counts", corrected=True)
    with pytest.raises(UserError, match=r"d/s-002\.tar has changed"):
        source.read(11)
    assert opened("d").read(11)[1] == 0


def evict(pattern):
    for entry in Path("node-cache/shards").glob(pattern):
        entry.unlink()


@pytest.mark.parametrize("index", [None, "counts"])
@pytest.mark.parametrize("evicted", ["?" * 32, "*"], ids=["shards", "shards and tables"])
@pytest.mark.parametrize("reopened", [False, True])
def test_a_shard_that_is_fetched_again_never_gets_its_earlier_labels(index, evicted, reopened):
    write("d", index)
    with serving(Path("d")) as server:
        url = f"{server.url}/{PATTERN}"
        source = opened(url)
        assert source.read(11)[1] == 2
        write("d", index, corrected=True)
        evict(evicted)
        if reopened:
            source = opened(url)
        nothing_is_remembered = reopened and index and evicted == "*"
        if not nothing_is_remembered:
            with pytest.raises(UserError, match=r"s-002\.tar has changed"):
                source.read(11)
        again = opened(url)
        assert again.read(11)[1] == 0
        assert again.labels[11] == 0


def test_an_unchanged_shard_is_fetched_again_after_its_eviction():
    write("d")
    with serving(Path("d")) as server:
        source = opened(f"{server.url}/{PATTERN}")
        evict("*")
        assert source.read(11) == ((numbered(11),), 2)


def test_a_shard_with_another_version_than_at_the_start_is_not_cached():
    write("d")
    Path("a.tar.gz").write_bytes(gzip.compress(Path("d/s-000.tar").read_bytes(), 0))
    Path("sizes.json").write_text('{"a.tar.gz": 4}')
    source = opened("a.tar.gz")
    os.utime("a.tar.gz", (1, 1))
    with pytest.raises(UserError, match=r"a\.tar\.gz has changed"):
        source.read(0)
    assert not os.listdir("node-cache/shards")


def test_a_served_pack_that_is_replaced_stops_the_reading():
    write("d", "dtrain")
    with serving(Path("d")) as server:
        source = opened(server.url)
        write("d", "dtrain", corrected=True)
        with pytest.raises(UserError, match=r"shard-00000\d\.tar: .* packed again"):
            [source.read(number) for number in range(12)]


def test_a_beton_file_with_other_pixels_is_other_data_and_stops_the_reading(shared):
    path = Path(shutil.copyfile(shared / "beton/cifar-raw.beton", "a.beton"))
    os.utime(path, (1, 1))
    source = Beton(path)
    before = source.version()
    pixels = source.read(7)[0][0].tobytes()
    path.write_bytes(path.read_bytes().replace(pixels, pixels[::-1]))
    assert Beton(path).version() != before
    with pytest.raises(UserError, match=r"a\.beton has changed"):
        source.read(7)


def test_arrays_with_the_same_labels_and_other_pixels_are_other_data():
    dark, light = (ArraySource("a", np.full((2, 4, 4, 1), shade, np.uint8), np.arange(2), "ab") for shade in (0, 9))
    assert dark.version() != light.version()
