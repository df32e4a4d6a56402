import json
import os
import pickle
import subprocess
from pathlib import Path

import pytest
import webdataset
from support.images import numbered, numbers_in, write_shards, write_tar
from support.runs import assert_same_batches, global_batches
from support.sources import numbers_and_labels, source_of, splits_of

import dtrain
from dtrain.cli.main import run
from dtrain.data.loading.streams import default_shuffle
from dtrain.distributed.world import World
from dtrain.errors import UserError


def read(data, **settings):
    return numbers_and_labels(source_of(data, **settings))


def expected(numbers):
    return [(n, n % 3) for n in numbers]


def test_shards_may_be_named_in_many_ways(tmp_path):
    write_shards(tmp_path / "d", [5, 0, 7])
    Path("list.txt").write_text("d/s-000.tar\r\n\r\n d/s-{001..002}.tar \r\n", "utf-16")
    as_list = dtrain.Config(data=["d/s-000.tar", "d/s-00[12].tar"]).data
    for data in ("d", "d/s-{000..002}.tar", "d/*.tar", "d/s-000.tar,d/s-00{1,2}.tar", "list.txt", as_list):
        assert read(data) == expected(range(12))


@pytest.mark.parametrize(("sizes", "shuffle"), [([40], "lanes"), ([1, 17, 0, 9, 13], "lanes"), ([1, 0, 39], "full")])
def test_any_shards_on_any_ranks_give_the_same_whole_epoch(tmp_path, sizes, shuffle):
    write_shards(tmp_path / "d", sizes)
    settings = {"batch_size": 8, "shuffle": shuffle, "lanes": 3, "cache": "none", "workers": 0}
    batches = global_batches("d", **settings)
    assert sorted(number for images, _ in batches for number in numbers_in(images)) == list(range(40))
    assert_same_batches(global_batches("d", 8, **settings), batches)
    assert_same_batches(global_batches("d", 3, **settings | {"cache": "auto", "workers": 2}), batches)


def test_what_the_webdataset_library_writes_is_read_and_never_unpickled():
    Path("d").mkdir()
    with webdataset.ShardWriter("d/s-%03d.tar", maxcount=4, verbose=0) as writer:
        for n in range(10):
            writer.write(
                {
                    "__key__": f"k{n}",
                    "png": numbered(n),
                    "json": {"a": 1, "label": n % 3},
                    "pkl": b"cos\nmkdir\n(Vsprung\ntR.",
                }
            )
    assert read("d") == expected(range(10))
    assert read("d", label_field="json.a") == [(n, 1) for n in range(10)]
    with pytest.raises(UserError, match="neither a number nor in --classes"):
        read("d", label_field="pkl")
    assert not os.path.exists("sprung")


@pytest.mark.processes
@pytest.mark.parametrize("options", ["--format=gnu", "--format=posix", "--format=ustar", "-z", "-J", "-j"])
def test_what_gnu_tar_writes_is_read(options):
    deep = Path("files", "v1.0-" + "x" * 60, "y" * 70)
    deep.mkdir(parents=True)
    for n in range(6):
        (deep / f"{n}.PNG").write_bytes(numbered(n))
        (deep / f"{n}.cls").write_text(f"{n % 3}\n")
        (deep / f"._{n}.PNG").write_bytes(b"a resource fork")
    if "ustar" not in options:
        (deep / "3.cls").unlink()
        os.link(deep / "0.cls", deep / "3.cls")
    Path("files/README.txt").write_text("hello")
    names = sorted((f"./{path.relative_to('files')}" for path in Path("files").rglob("*")), key=lambda name: name[::-1])
    archive = "a.tar" + {"-z": ".gz", "-J": ".xz", "-j": ".bz2"}.get(options, "")
    subprocess.run(["tar", options, "-cf", archive, "-C", "files", "--no-recursion", *names], check=True)
    assert sorted(read(archive)) == expected(range(6))


def test_a_members_name_never_becomes_a_path(tmp_path):
    write_tar(tmp_path / "d/a.tar.gz", [("../../out.png", numbered(1)), ("../../out.cls", b"1")], "w:gz")
    assert read("d") == [(1, 1)]
    assert not list(tmp_path.parent.glob("**/out.png"))


def write_like_timm(folder):
    write_shards(folder, [4, 5], "imagenet1k-train-{:04}.tar")
    write_shards(folder, [3], "imagenet1k-validation-{:02}.tar")
    train = {"name": "train", "filenames": [f"imagenet1k-train-{n:04}.tar" for n in range(2)], "shard_lengths": [4, 5]}
    validation = {"filenames": ["imagenet1k-validation-00.tar"], "shard_lengths": [3]}
    (folder / "_info.json").write_text(json.dumps({"name": "x", "splits": {"train": train, "validation": validation}}))


INDEXES = {
    "sizes.json": {"s-000.tar": 4, "s-001.tar": 5},
    "my-wids.json": {
        "wids_version": 1,
        "shardlist": [{"url": "s-000.tar", "nsamples": 4}, {"url": "s-001.tar", "nsamples": 5}],
    },
    "_info.json": {"splits": {"train": {"filenames": "s-{000..001}.tar", "shard_lengths": [4, 5]}}},
}


@pytest.mark.parametrize("name", INDEXES)
def test_counts_come_from_any_index_and_must_be_true(tmp_path, name, logged):
    write_shards(tmp_path / "d", [4, 5])
    Path("d", name).write_text(json.dumps(INDEXES[name]))
    for data in ("d", f"d/{name}", "d/s-{000..001}.tar"):
        assert read(data) == expected(range(9))
    assert "scanned" not in logged()
    Path("d", name).write_text(json.dumps(INDEXES[name]).replace("5", "6"))
    with pytest.raises(UserError, match=r"s-001\.tar holds 5 samples, but its index says 6"):
        read("d")


@pytest.mark.parametrize("indexed", [True, False])
def test_splits_are_found_and_a_scan_happens_once(tmp_path, indexed, logged):
    write_like_timm(tmp_path / "d")
    if not indexed:
        Path("d/_info.json").unlink()
    for _ in range(2):
        splits = splits_of("d")
        assert splits["train"].labels.tolist() == [0, 1, 2] * 3
        assert [numbers_and_labels(splits[split]) for split in splits] == [expected(range(9)), expected(range(3))]
    assert logged().count("scanned once") == (1 if indexed else 2)
    assert len(os.listdir("d")) == 3 + indexed


def test_a_hundred_million_samples_open_without_any_shard_being_read():
    Path("d").mkdir()
    counts = {f"s-{number:03}.tar": 1_000_000 for number in range(100)}
    Path("d/sizes.json").write_text(json.dumps(counts))
    for name in counts:
        Path("d", name).touch()  # reading one would fail
    source = source_of("d")
    assert (len(source), source.facts(World())) == (100_000_000, None)
    assert source.version()


def test_a_cut_shard_is_refused_by_its_name(tmp_path):
    os.truncate(write_shards(tmp_path / "d", [3]) / "s-000.tar", 4096)
    with pytest.raises(UserError, match=r"s-000\.tar is unusable: it is cut short.* after 1\.cls"):
        read("d")


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("k7.png", numbered(7))], "the sample k7 has no label"),
        ([("k7.cls", b"1")], "the sample k7 has no image"),
        ([("k7.png", b"no image"), ("k7.cls", b"1")], r"k7 in .*a\.tar"),
        ([("k7.png", numbered(7)), ("k7.cls", b"3")], r"k7 in .*a\.tar has the label 3"),
        ([("k7.png", numbered(7)), ("k7.cls", b"-1")], "has the label -1.* give --task multi-label"),
        ([("k0.cls", b"1")], r"holds k0\.cls twice"),
        ([("k7.png", numbered(7)), ("k7.json", b"[" * 99999)], "the label of the sample k7"),
        ([("x" * 5000 + ".png", b"")], "over the limit"),
    ],
    ids=range(8),
)
def test_damage_is_named_by_shard_and_sample(tmp_path, members, message):
    write_tar(tmp_path / "a.tar", [("k0.png", numbered(0)), ("k0.cls", b"0"), *members])
    with pytest.raises(UserError, match=message):
        list(dtrain.Loader("a.tar", 2, False, num_classes=3, workers=0))


def test_a_damaged_pack_stops_the_run_before_it_starts(tmp_path):
    run(["pack", str(write_shards(tmp_path / "d", [6])), "p", "--shard-samples", "3", "--workers", "1"])
    Path("p/all.index.npy").write_bytes(pickle.dumps([1]))
    with pytest.raises(UserError, match=r"all\.index\.npy is damaged"):
        dtrain.Loader("p", 2)
    os.truncate("p/shard-000001.tar", 1024)
    with pytest.raises(UserError, match=r"shard-000001\.tar has 1,024 bytes"):
        source_of("p")
    os.unlink("p/shard-000001.tar")
    with pytest.raises(UserError, match=r"shard-000001\.tar does not exist"):
        source_of("p")


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({"shardlist": [{"url": "pipe:touch sprung", "nsamples": 1}]}, "belongs in --data"),
        ({"shardlist": [{"url": "a.tar", "nsamples": -1}]}, "count of a.tar"),
        ({"splits": {"train": {"filenames": "s-{0..99999999999}.tar"}}}, "the limit"),
        ({"kind": "dtrain-shards", "format": 99}, "Upgrade dtrain"),
    ],
)
def test_a_bad_index_is_refused(index, message):
    Path("_info.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match=message):
        read("_info.json")


@pytest.mark.parametrize("is_sorted", [True, False])
def test_shards_sorted_by_class_get_a_full_shuffle(tmp_path, is_sorted):
    write_shards(tmp_path / "d", [10] * 8, label=lambda n: n // 20 if is_sorted else n % 4)
    assert default_shuffle(source_of("d"), dtrain.Config(batch_size=8, lanes=2)) == ("full" if is_sorted else "lanes")
