"""The facts of a table's images, and when an image is read again for them."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support.file_times import until_ctime_differs
from support.images import encoded, numbered

import dtrain
from dtrain.data.facts import FACTS, UNREADABLE, digests_in, digests_of, facts_of
from dtrain.data.index.formats import open_source
from dtrain.data.store import reader, table_cache
from dtrain.data.store.table_cache import TableCache
from dtrain.distributed.world import World


def bmp(shade):
    return encoded(Image.new("RGB", (6, 4), (shade, 0, 0)), "BMP")


@pytest.fixture
def reads(monkeypatch):
    """Writes d/a/0.bmp to d/a/9.bmp, and returns the list of the files that are read from then on."""
    Path("d/a").mkdir(parents=True)
    for number in range(10):
        Path(f"d/a/{number}.bmp").write_bytes(bmp(number))
    names, read_file = [], reader.read_file
    monkeypatch.setattr(reader, "read_file", lambda path: names.append(Path(path).name) or read_file(path))
    monkeypatch.setattr(table_cache, "_CLOCK_TICK_NS", 0)
    return names


def opened(data="d"):
    return open_source(data, "--data", dtrain.Config(), World())["all"]


def digests(data="d"):
    return digests_of(opened(data), World()).values.tolist()


def of_files():
    return [xxhash.xxh3_64_intdigest(path.read_bytes()) for path in sorted(Path("d/a").iterdir())]


def test_each_image_is_read_once(reads):
    assert digests() == digests() == of_files()
    assert sorted(reads) == [f"{number}.bmp" for number in range(10)]


def test_only_changed_and_new_images_are_read_again_even_with_their_old_size_and_date(reads):
    os.utime("d/a/3.bmp", (1, 1))
    digests()
    reads.clear()
    Path("d/a/3.bmp").write_bytes(bmp(200))
    until_ctime_differs("d/a/3.bmp", lambda: os.utime("d/a/3.bmp", (1, 1)))
    Path("d/a/00.bmp").write_bytes(bmp(201))
    Path("d/a/7.bmp").unlink()
    assert digests() == of_files()
    assert sorted(reads) == ["00.bmp", "3.bmp"]


def test_a_file_that_has_only_just_been_written_is_not_trusted_later(reads, monkeypatch):
    monkeypatch.setattr(table_cache, "_CLOCK_TICK_NS", 10**15)
    digests(), digests()
    assert len(reads) == 20


def test_only_the_rows_that_are_asked_for_are_read(reads):
    assert opened().facts(World(), np.array([2, 5]))["digest"].ravel().tolist() == [of_files()[2], of_files()[5]]
    assert reads == ["2.bmp", "5.bmp"]
    digests()
    assert len(reads) == 10


def test_a_loader_makes_no_first_pass(reads):
    for number in range(10, 200):
        Path(f"d/a/{number}.bmp").write_bytes(bmp(number))
    dtrain.Loader("d", 4, workers=0, cache="none")
    assert len(set(reads)) < 50


def test_an_unreadable_image_has_no_digest_until_it_is_mended(reads):
    Path("d/a/1.bmp").write_bytes(b"no image")
    assert digests()[1] == UNREADABLE
    Path("d/a/1.bmp").write_bytes(bmp(1))
    assert digests() == of_files()


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_has_the_digests_of_its_folder(reads, kind):
    shutil.copytree("d/a", "d/b")
    assert digests(shutil.make_archive("packed", kind, "d")) == 2 * of_files()


def test_a_damaged_entry_is_worked_out_again(reads):
    digests()
    (entry,) = Path("table-cache").iterdir()
    data = bytearray(entry.read_bytes())
    data[data.index(of_files()[4].to_bytes(8, "little"))] ^= 1
    entry.write_bytes(data)
    assert digests() == of_files()


def test_tables_are_private_and_go_beside_the_bytes_if_the_home_takes_none(monkeypatch):
    monkeypatch.delenv("DTRAIN_TABLES")
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("home"))
    TableCache(None).save(("a",), {"x": np.arange(3)})
    assert Path("home/dtrain/tables").stat().st_mode & 0o777 == 0o700

    Path("a-file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("a-file"))
    TableCache("scratch").save(("b",), {"x": np.arange(3)})
    assert TableCache("scratch").load(("b",))["x"].tolist() == [0, 1, 2]
    assert [path for path in Path("scratch").rglob("*") if path.is_file()]


def test_the_least_recently_used_tables_are_evicted(monkeypatch):
    cache = TableCache(None)
    for name in "abc":
        cache.save((name,), {"x": np.zeros(1000)})
    for path in Path("table-cache").iterdir():
        os.utime(path, (1, 1))
    cache.load(("a",))
    monkeypatch.setattr(table_cache, "_MOST_BYTES", 10_000)
    table_cache._evict.cache_clear()
    cache.save(("d",), {"x": np.zeros(1)})
    assert [name for name in "abcd" if cache.load((name,))] == ["a", "d"]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_the_size_is_that_of_the_upright_image(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", (12, 8)).save("image", kind, exif=exif)
    width, height = ImageOps.exif_transpose(Image.open("image")).size
    assert facts_of(Path("image").read_bytes())[1:3] == (height, width)


@given(st.lists(st.integers(0, 5), min_size=4, max_size=4))
def test_stacked_samples_are_copies_only_if_all_their_images_are_in_order(numbers):
    facts = np.array([facts_of(numbered(number)) for number in numbers], FACTS).reshape(2, 2)
    first, second = digests_in(facts)
    assert (first == second) == (numbers[:2] == numbers[2:])
