import json
import random
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.disks import cached_files
from support.hub_data import write_from_folder, write_split
from support.hub_server import hub
from support.images import numbered
from support.runs import assert_same_batches, global_batches
from support.servers import serving
from support.sources import identity_of, splits_of

import dtrain
from dtrain.cli.main import run
from dtrain.data.index.parquet.listing import list_files
from dtrain.data.store.shard import Shard
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runs.dataset import open_dataset

BATCHES = {"batch_size": 12, "image_size": 16, "shuffle": "full", "workers": 0}


def images_of(source):
    return [source.read(index)[0][0] for index in range(len(source))]


def class_of_each(source):
    return [source.classes[label] for label in source.labels]


def files(count):
    return [(f"{number}.png", numbered(number)) for number in range(count)]


def write_table(path, options=None, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **(options or {}))
    return path


@pytest.fixture(scope="module", params=["new", "old"])
def repository(request, photos, tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    write_from_folder(photos / "train", root / "data", "train", [20, 1, 9, 18], request.param)
    write_from_folder(photos / "val", root / "data", "validation", [11, 4], request.param)
    write_split(root / "data", "test", files(5), [-1] * 5, ["a", "b"], [5], request.param)
    (root / "README.md").write_text("# A dataset")
    return root


def test_a_repository_gives_the_batches_of_its_folder(repository, photos, logged):
    assert_same_batches(global_batches(repository, world_size=3, **BATCHES), global_batches(photos, **BATCHES))
    ours, theirs = splits_of(repository), splits_of(photos)
    assert list(ours) == ["train", "val"]
    assert "(test), which has no labels" in logged()
    assert [ours["val"].key(index) for index in range(15)] == [theirs["val"].key(index) for index in range(15)]
    assert images_of(splits_of(repository, labelled=False)["test"]) == [data for _, data in files(5)]


@settings(max_examples=20)
@given(
    seed=st.integers(0, 999),
    count=st.integers(1, 60),
    options=st.fixed_dictionaries(
        {
            "compression": st.sampled_from(["none", "none", "snappy", "zstd"]),
            "use_dictionary": st.booleans(),
            "row_group_size": st.integers(1, 70),
            "data_page_size": st.sampled_from([64, 1 << 20]),
            "dictionary_pagesize_limit": st.sampled_from([200, 1 << 20]),
            "write_batch_size": st.sampled_from([1, 5, 1024]),
            "data_page_version": st.sampled_from(["1.0", "2.0"]),
        }
    ),
)
def test_every_row_gives_its_own_bytes_however_the_file_was_written(tmp_path_factory, seed, count, options):
    draw = random.Random(seed)
    # Like JPEGs, these share a long start; and some are equal, or missing.
    pool = [b"\xff\xd8" * 40 + draw.randbytes(draw.choice([0, 3, 3, 500])) for _ in range(count)] + [None]
    left, right = ([pool[0], *draw.choices(pool, k=count - 1)] for _ in range(2))
    path = tmp_path_factory.mktemp("any") / "a.parquet"
    write_table(path, options, left=left, label=list(range(count)), right=[{"bytes": b, "path": "a"} for b in right])
    source = splits_of(path, image_field=("right", "left"))["all"]
    for index in range(count):
        assert source.read(index) == ((right[index] or b"", left[index] or b""), index)


def test_labels_are_found_as_in_a_manifest():
    images = [data for _, data in files(4)]
    write_table("named.parquet", img=images, category=["dog", "cat", "dog", "cat"], split=["train", "val"] * 2)
    splits = splits_of("named.parquet")
    assert class_of_each(splits["train"]) == ["dog", "dog"]
    assert images_of(splits["val"]) == images[1::2]
    assert splits["val"].key(1) == "named.parquet:3"

    write_table("ages.parquet", image=images, age=pa.array([0.1, 2, 3, 4], pa.float32()), site=list("abab"))
    with pytest.raises(UserError, match="--label-field"):
        splits_of("ages.parquet")
    assert splits_of("ages.parquet", label_field="age")["all"].labels.tolist() == [0.1, 2, 3, 4]


def test_the_stored_classes_keep_their_order_and_their_names(tmp_path, logged):
    write_split(tmp_path / "set", "train", files(5), [3, -1, 0, 1, 3], ["crane", "null", "7", "Crane"], [2, 3])
    source = splits_of("set")["train"]
    assert source.classes == ["crane", "null", "7", "Crane"]
    assert source.labels.tolist() == [3, 0, 1, 3]
    assert images_of(source) == [numbered(number) for number in (0, 2, 3, 4)]
    assert source.block_sizes.tolist() == [1, 3]
    assert "left out 1 of its 5 rows" in logged()


def test_a_list_of_stored_classes_is_multi_label_and_two_such_columns_need_a_choice():
    import datasets

    names = datasets.ClassLabel(names=["road", "haze"])
    images = [{"bytes": data, "path": None} for _, data in files(3)]
    features = datasets.Features(image=datasets.Image(), tags=datasets.List(names))
    datasets.Dataset.from_dict({"image": images, "tags": [[0, 1], [], [1]]}, features).to_parquet("tags.parquet")
    source = splits_of("tags.parquet")["all"]
    assert source.label_form == "tags"
    assert dict(zip(source.classes, source.labels.T.tolist(), strict=True)) == {"haze": [1, 0, 1], "road": [1, 0, 0]}

    features = datasets.Features(img=datasets.Image(), fine=names, coarse=names)
    datasets.Dataset.from_dict({"img": images, "fine": [0, 1, 0], "coarse": [1] * 3}, features).to_parquet(
        "two.parquet"
    )
    with pytest.raises(UserError, match=r"fine, coarse\. Choose with --label-field"):
        splits_of("two.parquet")
    assert class_of_each(splits_of("two.parquet", label_field="fine")["all"]) == ["road", "haze", "road"]


@pytest.mark.parametrize("as_images", [False, True])
def test_a_table_of_paths_is_a_manifest(photos, as_images):
    paths = sorted(photos.glob("val/*/*"))
    cells = [str(path.relative_to(photos)) for path in paths]
    if as_images:
        cells = pa.array([{"path": cell} for cell in cells], pa.struct({"bytes": pa.binary(), "path": pa.string()}))
    write_table("paths.parquet", file=cells, label=[path.parent.name for path in paths])
    source = splits_of("paths.parquet", data_root=str(photos))["all"]
    assert images_of(source) == [path.read_bytes() for path in paths]
    assert class_of_each(source) == [path.parent.name for path in paths]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["train.parquet", "valid.parquet"], {"train": 1, "val": 1}),
        (["default/partial-train/0000.parquet", "default/partial-train/0001.parquet"], {"train": 2}),
        (["train/part-0.parquet", "test/part-0.parquet"], {"train": 1, "test": 1}),
        (["data/train-00000-of-00001.parquet", "data/train_extra-00000-of-00001.parquet"], {"train": 1}),
        (["a.parquet", "b.PARQUET", "._a.parquet"], {"all": 2}),
        (["small/train.parquet", "large/train.parquet"], "several configs: large, small.* set/large"),
        (["data/train-00001-of-00002.parquet"], "one of 2 files, but some are missing"),
        (["train.parquet", "more.parquet"], r"\(more.parquet, train.parquet\) do not divide"),
        (["train.parquet", "train_val.parquet", "test.parquet"], {"train": 1, "test": 1}),
        (
            ["train-00000-of-00002-aa.parquet", "train-00000-of-00002-bb.parquet"],
            "one of 2 files, but .* of another version",
        ),
        (["dev.parquet", "validation.parquet"], r"\(dev.parquet, validation.parquet\) do not divide"),
    ],
)
def test_splits_and_configs_come_from_the_files_names(names, expected):
    for name in names:
        write_table(f"set/{name}", image=[numbered(0)], label=[0])
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            splits_of("set")
    else:
        assert {split: len(source) for split, source in splits_of("set").items()} == expected


def test_a_folder_of_images_with_a_table_beside_them_is_still_that_folder(photos):
    shutil.copytree(photos / "val", "set")
    write_table("set/notes.parquet", note=["a"])
    assert len(splits_of("set")["all"]) == 15


def test_a_cut_or_damaged_file_is_named(repository):
    whole = sorted(repository.glob("data/train-*"))[0].read_bytes()
    for data in (b"", whole[:-1], whole[: len(whole) // 2], whole[:4] + bytes(300) + whole[304:], whole[1000:]):
        Path("bad.parquet").write_bytes(data)
        with pytest.raises(UserError, match=r"bad\.parquet"):
            images_of(splits_of("bad.parquet")["all"])


def test_any_changed_byte_gives_samples_or_a_message():
    draw = random.Random(0)
    for attempt in range(60):
        options = {"compression": draw.choice(["none", "snappy"]), "row_group_size": 2}
        images = [{"bytes": draw.randbytes(20), "path": str(number)} for number in range(4)]
        path = Path(write_table(f"{attempt}.parquet", options, image=images, label=list("abab")))
        data = bytearray(path.read_bytes())
        data[draw.randrange(len(data))] = draw.randrange(256)
        path.write_bytes(data)
        try:
            assert len(images_of(splits_of(path)["all"])) == 4
        except UserError as error:
            assert path.name in str(error)


@pytest.mark.slow
def test_no_change_to_a_footer_aborts_the_process():
    path = Path(write_table("a.parquet", {"store_schema": False}, image=[numbered(0)], label=["a"]))
    whole = path.read_bytes()
    config = dtrain.Config()
    refusals = []
    for place in range(len(whole) - 8 - int.from_bytes(whole[-8:-4], "little"), len(whole)):
        for change in (2, 16):
            path.write_bytes(whole[:place] + bytes([whole[place] ^ change]) + whole[place + 1 :])
            try:
                list_files([Shard(str(path), size=len(whole), cache_key=f"{place} {change}")], path.name, config)
            except UserError as error:
                refusals.append(str(error))
    assert all(path.name in refusal for refusal in refusals)
    assert len(refusals) > 100


@pytest.mark.parametrize("repository", ["new"], indirect=True)
def test_corrected_labels_are_other_data_and_moved_files_are_not(repository, monkeypatch):
    with hub(repository, monkeypatch):
        remote = splits_of("hf://datasets/a/b")["train"]
        assert remote.fingerprint == splits_of(repository)["train"].fingerprint
        assert remote.facts(World()) is None
    copy = shutil.copytree(repository, "copy")
    assert identity_of(splits_of(copy)["train"]) == identity_of(splits_of(repository)["train"])
    fingerprints = set()
    for labels in ([0, 1], [1, 0]):
        write_table("a.parquet", image=[numbered(0), numbered(1)], label=labels)
        fingerprints.add(splits_of("a.parquet")["all"].fingerprint)
    assert len(fingerprints) == 2


def test_opening_fetches_no_images_and_the_second_time_nothing(tmp_path, monkeypatch):
    large = [(f"{number}.jpg", random.Random(number).randbytes(200_000)) for number in range(40)]
    write_split(tmp_path / "set/plain_text", "train", large, [0, 1] * 20, ["a", "b"], [30, 10], "old")
    write_split(tmp_path / "set/other", "train", files(2), [0, 1], ["a", "b"], [2])
    with hub(tmp_path / "set", monkeypatch, revision="v2") as server:
        with pytest.raises(UserError, match="several configs: other, plain_text"):
            splits_of("hf://datasets/a/b@v2")
        assert splits_of("hf://datasets/a/b@v2/plain_text")["train"].labels.tolist() == [0, 1] * 20
        assert sum(server.sent) < 200_000
        assert len(server.resolved) <= 3  # the hub limits these, but not the requests to where it redirects
        server.sent.clear()
        source = splits_of("hf://datasets/a/b@v2/plain_text")["train"]
        assert not server.sent
        assert images_of(source) == [data for _, data in large]
        assert len(server.sent) == 2  # each file once, and not once for each row group or sample


@pytest.mark.parametrize("repository", ["new"], indirect=True)
def test_tar_shards_in_a_repository_take_priority(repository, photos, tmp_path, monkeypatch):
    run(["pack", str(photos / "val"), "both", "--workers", "1"])
    shutil.copytree(repository / "data", "both/data")
    with hub(tmp_path / "both", monkeypatch) as server:
        for data in ("both", "hf://datasets/a/b"):
            assert [len(source) for source in splits_of(data).values()] == [15]
        assert not [name for name in server.gets if name.endswith(".parquet")]


def test_a_server_without_ranges_is_explained(tmp_path):
    write_table("set/a.parquet", image=[random.Random(0).randbytes(100_000)], label=[0])
    with serving(tmp_path / "set") as server:
        assert len(splits_of(f"{server.url}/a.parquet")["all"]) == 1
        server.ranges = False
        with pytest.raises(UserError, match="sends only whole files"):
            splits_of(f"{server.url}/a.parquet")


@pytest.mark.parametrize("repository", ["new"], indirect=True)
def test_pack_takes_parquet(repository, photos):
    run(["pack", str(repository), "packed", "--workers", "1"])
    packed, folder = splits_of("packed")["val"], splits_of(photos)["val"]
    assert sorted(zip(images_of(packed), class_of_each(packed), strict=True)) == sorted(
        zip(images_of(folder), class_of_each(folder), strict=True)
    )


@pytest.mark.parametrize("repository", ["old"], indirect=True)
def test_a_failing_hub_gives_the_samples_on_the_disk(repository, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)

    def fault(name, attempt):
        return ["drop", (429, {"Retry-After": "0"}), None, "cut", None][attempt] if attempt < 5 else None

    with hub(repository, monkeypatch, fault=fault):
        remote, local = splits_of("hf://datasets/a/b")["val"], splits_of(repository)["val"]
        assert (images_of(remote), class_of_each(remote)) == (images_of(local), class_of_each(local))
    assert len(cached_files()) == 2 * 2  # an unpacked copy of each file, and no download


def test_a_reply_with_the_files_previous_version_never_gives_its_images(tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    images = [numbered(0), numbered(1)]
    previous = [Path(write_table("set/a.parquet", image=images, label=[0, 1])).read_bytes()]
    write_table("set/a.parquet", image=images[::-1], label=[1, 0])
    with serving(tmp_path / "set", etags=True) as server:
        source = splits_of(f"{server.url}/a.parquet")["all"]
        server.fault = lambda name, attempt: previous.pop() if previous else None
        assert [source.read(index) for index in range(2)] == [((images[1],), 1), ((images[0],), 0)]


@pytest.mark.parametrize("settings", [{}, {"label_field": "label"}])
def test_no_other_column_stands_in_for_a_withheld_label(settings):
    images = [numbered(0), numbered(1)]
    write_table("set/train.parquet", image=images, label=[0, 1], camera=[1, 1])
    write_table("set/test.parquet", image=images, camera=[1, 0])
    assert list(splits_of("set", **settings)) == ["train"]


def write_tags(tags):
    features = {"tags": [{"_type": "ClassLabel", "names": ["haze", "road"]}]}
    table = pa.table({"image": [data for _, data in files(len(tags))], "tags": tags})
    stored = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(stored), "tags.parquet")
    return "tags.parquet"


def test_a_list_of_minus_one_is_unlabelled_and_an_empty_list_is_a_label():
    assert splits_of(write_tags([[0], [-1], [], [1]]))["all"].labels.tolist() == [[1, 0], [0, 0], [0, 1]]


def test_a_tag_beyond_the_stored_classes_is_refused():
    with pytest.raises(UserError, match=r"'tags' of tags.parquet has a number beyond its 2 classes"):
        splits_of(write_tags([[0], [1, 2]]))


def test_a_mistyped_image_field_is_named():
    for number in range(2):
        write_table(f"set/{number}.parquet", image=[numbered(0)], label=[0])
    with pytest.raises(UserError, match=r"none that --image-field names, among image, label"):
        splits_of("set", image_field=("imgae",))


def test_a_repository_may_keep_its_pictures_in_a_folder():
    write_table("d/data/train-00000-of-00001.parquet", image=[numbered(0), numbered(1)], label=["a", "b"])
    for folder in ("assets", "figures"):
        Path("d", folder).mkdir()
        Path("d", folder, "teaser.png").write_bytes(numbered(2))
    assert class_of_each(splits_of("d")["train"]) == ["a", "b"]


def test_partitions_are_read_only_if_they_are_the_splits():
    table = pa.table(
        {"image": [numbered(n) for n in range(3)], "label": list("aba"), "split": ["train", "train", "val"]}
    )
    pq.write_to_dataset(table, "by_split", partition_cols=["split"])
    classes = {split: class_of_each(source) for split, source in splits_of("by_split").items()}
    assert classes == {"train": ["a", "b"], "val": ["a"]}
    pq.write_to_dataset(table, "by_label", partition_cols=["label"])
    with pytest.raises(UserError, match=r"label=a, label=b.*partitions of one table, write it without"):
        splits_of("by_label")


@pytest.mark.parametrize("kind", ["zip", "gztar"])
@pytest.mark.parametrize("inner", ["", "/train.parquet"])
def test_parquet_in_an_archive_must_be_unpacked(kind, inner):
    write_table("d/train.parquet", image=[numbered(0)], label=["a"])
    archive = shutil.make_archive("packed", kind, "d")
    with pytest.raises(UserError, match="Unpack an archive"):
        splits_of(archive + inner)


def test_every_stored_tag_is_a_class_though_only_the_test_set_has_it(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"image": datasets.Image(), "labels": [datasets.ClassLabel(names=["c", "a", "b"])]})
    for split, labels in {"train": [[0], [0, 1]], "test": [[2], [1]]}.items():
        images = [{"bytes": numbered(number), "path": None} for number in range(2)]
        table = datasets.Dataset.from_dict({"image": images, "labels": labels}, features=features)
        table.to_parquet(tmp_path / "d" / f"{split}.parquet")
    dataset = open_dataset(dtrain.Config(data=str(tmp_path / "d")), World())
    assert dataset.task.class_names == ["a", "b", "c"]
    assert dataset.splits["train"].labels.tolist() == [[0, 0, 1], [1, 0, 1]]
    assert dataset.splits["test"].labels.tolist() == [[0, 1, 0], [1, 0, 0]]
