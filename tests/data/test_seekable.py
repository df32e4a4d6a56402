"""Seekable JPEGs in packs and caches."""

import io
import os
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.disks import cached_files
from support.images import write_folder
from support.sources import cached_source

import dtrain
from dtrain import Config
from dtrain.cli.main import run
from dtrain.data.index.formats import open_source
from dtrain.data.transforms import jpeg, seekable
from dtrain.distributed.world import World
from dtrain.errors import UserError


@pytest.fixture(autouse=True)
def folder(need):
    """Six photos, of which one lies on its side."""
    need(seekable.has_jpegtran(), "needs jpegtran")
    path = write_folder(Path("d"), 2, size=(210, 290)) / "ant" / "000.jpg"
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(path).save(path, exif=exif)


@pytest.fixture
def without_jpegtran(monkeypatch):
    return lambda: monkeypatch.setenv("PATH", "")


def opened(data):
    (source,) = open_source(data, "--data", Config(), World()).values()
    return source


def batch(data, **options):
    options = {"image_size": 32, "augment": "resized-crop", "workers": 0, "dtype": torch.uint8} | options
    return next(iter(dtrain.Loader(data, 6, **options)))[0]


def is_seekable(data):
    return bool(jpeg.parse(data).layout.index_span)


def packed_files(folder):
    with tarfile.open(f"{folder}/shard-000000.tar") as shard:
        return [shard.extractfile(member).read() for member in shard if member.name.endswith(".jpg")]


@pytest.mark.parametrize("place", ["ram", "disk"])
def test_an_encoded_cache_makes_jpegs_seekable_and_keeps_the_batches(place, monkeypatch):
    expected = batch("d", cache="none")
    cuts, cut = [], jpeg.jpeg_regions.cut
    monkeypatch.setattr(jpeg.jpeg_regions, "cut", lambda *args: cuts.append(args) or cut(*args))
    assert batch("d", cache="encoded", cache_in=place).equal(expected)
    assert cuts


def test_a_cache_is_replaced_once_jpegtran_is_there(monkeypatch, without_jpegtran):
    source, settings = opened("d"), {"cache": "encoded", "cache_in": "disk", "for_crops": True}
    path = os.environ["PATH"]
    without_jpegtran()
    assert cached_source(source, **settings).read(0)[0] == source.read(0)[0]
    monkeypatch.setenv("PATH", path)
    assert is_seekable(cached_source(source, **settings).read(0)[0][0])
    assert len(cached_files()) == 1


def test_a_damaged_jpeg_is_still_named_through_an_encoded_cache():
    path = Path("d/bee/001.jpg")
    path.write_bytes(path.read_bytes()[:5000] + path.read_bytes()[9000:])
    with pytest.raises(UserError, match=r"bee/001\.jpg: it has lost some of its picture"):
        batch("d", cache="encoded", crop_scale=(1, 1), crop_ratio=(290 / 210, 290 / 210))


def test_a_cache_for_grey_training_rewrites_nothing_since_its_jpegs_are_decoded_whole():
    for channels in (1, 3):
        source = dtrain.Loader("d", 6, cache="encoded", channels=channels, workers=0)._stream.source
        assert is_seekable(source.read(0)[0][0]) == (channels == 3)


def test_a_seekable_pack_gives_a_plain_packs_batches_without_jpegtran(without_jpegtran):
    assert run(["pack", "d", "plain"]) == 0
    assert run(["pack", "d", "seekable", "--seekable"]) == 0
    with pytest.raises(UserError, match="is not known to hold this data packed with these settings"):
        run(["pack", "d", "plain", "--seekable"])
    without_jpegtran()
    assert batch("seekable").equal(batch("plain"))
    for plain, rewritten in zip(packed_files("plain"), packed_files("seekable"), strict=True):
        assert is_seekable(rewritten)
        assert np.array_equal(Image.open(io.BytesIO(rewritten)), Image.open(io.BytesIO(plain)))


def test_without_jpegtran_only_a_pack_that_encodes_anew_can_be_seekable(without_jpegtran):
    without_jpegtran()
    with pytest.raises(UserError, match="--seekable needs jpegtran"):
        run(["pack", "d", "packed", "--seekable"])
    assert run(["pack", "d", "packed", "--seekable", "--quality", "90"]) == 0
    assert [is_seekable(file) for file in packed_files("packed")] == [True] * 6
