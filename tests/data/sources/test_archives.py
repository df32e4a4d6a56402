import gzip
import io
import os
import pickle
import random
import shutil
import struct
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from hypothesis import given, settings
from hypothesis import strategies as st
from support.images import numbered, write_tar
from support.runs import assert_same_batches, global_batches

import dtrain
from dtrain.cli.main import run
from dtrain.data.index import archive
from dtrain.data.index.archive import file as archive_file
from dtrain.data.index.archive import limits, zip_format
from dtrain.data.index.formats import Request, absolute, open_source
from dtrain.data.store.reader import TableSource
from dtrain.distributed.world import World
from dtrain.errors import BadImage, UserError

PETS = [(f"{name}/{number}.png", numbered(number)) for number, name in enumerate(["dog", "cat", "cat", "dog", "eel"])]


def opened(data, labelled=True, split=None, **settings):
    return open_source(str(data), "--data", dtrain.Config(**settings), World(), labelled=labelled, split=split)


def samples_of(source):
    names = source.classes or range(1)
    return [(source.key(index), *source.read(index)[0], names[source.labels[index]]) for index in range(len(source))]


def data_set(data, **settings):
    """All that makes a data set what it is."""
    sources = opened(data, **settings)
    return {split: (source.fingerprint, source.classes, samples_of(source)) for split, source in sources.items()}


def write_zip(path, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as file:
        for name, data in files:
            file.writestr(name, data)
    return Path(path)


def write_archive(path, files):
    if path.lower().endswith(".zip"):
        return write_zip(path, files)
    mode = {"tgz": "w:gz", "gz": "w:gz", "xz": "w:xz", "bz2": "w:bz2"}.get(path.rpartition(".")[2], "w")
    return write_tar(Path(path), files, mode)


def write_files(root, files):
    for name, data in files:
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_bytes(data)
    return Path(root)


def under(folder, files):
    return [(f"{folder}/{name}", data) for name, data in files]


def files_of(root):
    return [(str(path.relative_to(root)), path.read_bytes()) for path in root.rglob("*") if path.is_file()]


@pytest.mark.parametrize("name", ["p.zip", "P.ZIP", "p.tar", "p.tgz", "p.tar.xz", "p.tar.bz2"])
def test_an_archive_is_the_data_set_of_its_folder(name):
    files = under("train", PETS) + under("Validation", PETS[:2]) + under("test", [("9.png", numbered(9))])
    assert data_set(write_archive(name, under("pets", files))) == data_set(write_files("pets", files))
    assert list(opened(name)) == ["train", "val"]


def test_a_zip_gives_the_batches_of_its_folder_on_any_workers_and_is_packed_alike(photos):
    zipped = write_zip("photos.zip", files_of(photos))
    batches = {"batch_size": 12, "image_size": 16}
    ours = global_batches(zipped, workers=2, worker_type="processes", **batches)
    assert_same_batches(ours, global_batches(photos, **batches))
    run(["pack", "photos.zip", "from-zip", "--workers", "1"])
    run(["pack", str(photos), "from-folder", "--workers", "1"])
    assert Path("from-zip/train-000000.tar").read_bytes() == Path("from-folder/train-000000.tar").read_bytes()


NAMES = st.sampled_from(["a", "B", "10", "2", "é", "e\u0301", "train", "val", ".git", "__MACOSX", "x y"])
FILES = st.sampled_from(["1.png", "2.PNG", "a.b.png", "._1.png", "1.xml", "Thumbs.db"])


@settings(max_examples=40)
@given(st.lists(st.tuples(st.lists(NAMES, max_size=3), FILES), max_size=8), st.sampled_from(["zip", "tar"]))
def test_any_tree_is_read_or_refused_as_its_folder_is(paths, kind):
    files = {"/".join([*folders, name]): numbered(number) for number, (folders, name) in enumerate(paths)}
    files = [*PETS[:2], *files.items()]
    shutil.rmtree("tree", ignore_errors=True)
    results = []
    for data in (write_files("tree", files), write_archive(f"tree.{kind}", files)):
        try:
            results.append(data_set(data))
        except UserError as error:
            results.append(str(error).replace(f"tree.{kind}", "tree"))
    assert results[0] == results[1]


@pytest.mark.parametrize("kind", ["zip", "tar"])
@pytest.mark.parametrize(
    "files",
    [
        under(".", PETS),
        under("", PETS),
        under("home/me/pets", PETS),
        [*under("pets", PETS), ("__MACOSX/pets/cat/._1.png", b"x"), ("README", b"x"), ("docs/a.txt", b"x")],
        [*PETS, ("cat/1.xml", b"<box/>"), ("dog/0.json", b'{"camera": 1}'), ("backup.tar", b"x")],
        [*PETS, ("../evil/7.png", b"x"), ("cat/../../8.png", b"x")],
    ],
    ids=["dot", "slash", "deep", "macos", "sidecars", "upwards"],
)
def test_archives_as_tools_write_them(files, kind):
    assert data_set(write_archive(f"p.{kind}", files)) == data_set(write_files("pets", PETS))
    assert {path.name for path in Path().rglob("*") if path.is_file() and "pets" not in path.parts} <= {
        f"p.{kind}",
        *(f"{digit:x}.lock" for digit in range(16)),
    }


def test_a_zips_names_may_have_backslashes_or_unmarked_utf8():
    write_zip("p.zip", [("cafXX\\1.png", numbered(1)), ("a\\b/2.png", numbered(2)), ("a\\c/3.png", numbered(3))])
    Path("p.zip").write_bytes(Path("p.zip").read_bytes().replace(b"cafXX", "café".encode()))
    assert opened("p.zip")["all"].classes == ["a\\b", "a\\c", "café"]


@pytest.mark.parametrize("code_page", ["cp932", "ascii"])
def test_a_zips_names_in_a_code_page_are_refused_unless_it_also_has_the_true_ones(code_page):
    classes = ["ソファ", "ソース"]  # in cp932 the second byte of each is a backslash; in ASCII both are "???"

    def write(with_true_names):
        raw_names = {}
        with zipfile.ZipFile("p.zip", "w") as file:
            for number, name in enumerate(classes):
                path = f"{name}/{number}.png"
                raw = path.encode(code_page, "replace")
                entry = zipfile.ZipInfo(str(number) * len(raw))
                entry.create_system = 0
                field = struct.pack("<BI", 1, zlib.crc32(raw)) + path.encode()
                entry.extra = struct.pack("<HH", 0x7075, len(field)) + field if with_true_names else b""
                raw_names[entry.filename.encode()] = raw
                file.writestr(entry, numbered(number))
        for placeholder, raw in raw_names.items():
            Path("p.zip").write_bytes(Path("p.zip").read_bytes().replace(placeholder, raw))
        return "p.zip"

    with pytest.raises(UserError, match="names in a code page"):
        opened(write(with_true_names=False))
    expected = [(f"{name}/{number}.png", numbered(number), name) for number, name in enumerate(classes)]
    assert samples_of(opened(write(with_true_names=True))["all"]) == expected


def test_a_place_in_an_archive_is_named_like_a_folder():
    table = ("labels.csv", b"path,label\nval/cat/1.png,x\nVAL\\dog\\0,y\n")
    write_zip("p.zip", [*under("train", PETS), *under("val", PETS[:2]), table])
    assert data_set("p.zip/train") == data_set(write_files("pets", PETS))
    assert opened("p.zip/val")["all"].classes == ["cat", "dog", "eel"]
    assert samples_of(opened("p.zip/labels.csv")["all"]) == [
        ("val/cat/1.png", numbered(1), "x"),
        ("val/dog/0.png", numbered(0), "y"),
    ]
    assert absolute("p.zip/val") == f"{os.getcwd()}/p.zip/val"
    with pytest.raises(UserError, match=r"p.zip has no 'tset'. It holds labels.csv, train, val"):
        opened("p.zip/tset")


def test_unlabelled_images_are_read_for_predictions():
    write_zip("p.zip", [*under("train", PETS), ("test/9.png", numbered(9))])
    assert len(opened("p.zip", labelled=False)["all"]) == 6
    assert samples_of(opened("p.zip", labelled=False, split="test")["test"]) == [("9.png", numbered(9), 0)]
    with pytest.raises(UserError, match="no folder per class"):
        opened(write_zip("flat.zip", [("images/9.png", numbered(9))]))


def test_a_folder_with_an_archive_for_each_split():
    os.mkdir("d")
    write_archive("d/train.zip", under("train", PETS))
    write_archive("d/valid.tgz", PETS[:2])
    assert data_set("d") == data_set(write_files("pets", under("train", PETS) + under("val", PETS[:2])))


@pytest.mark.parametrize("name", ["train.tar", "train.tgz"])
@pytest.mark.parametrize(
    ("field", "label", "flags"),
    [("cls", b"7", {}), ("json", b'{"label": 7}', {}), ("age.txt", b"7", {"label_field": "age.txt"})],
)
def test_a_webdataset_tar_stays_a_shard_though_its_keys_have_folders(name, field, label, flags):
    labels = [(path.replace("png", field), label) for path, _ in PETS]
    for folder, files in (("together", sorted(PETS + labels)), ("apart", PETS + labels)):
        write_archive(f"{folder}/{name}", files)
        for data in (folder, f"{folder}/{name}"):
            (source,) = opened(data, **flags).values()
            assert source.block_sizes is not None
            assert source.labels.tolist() == [7] * 5


def test_a_table_is_handed_to_another_rank_without_its_descriptor():
    expected = samples_of(opened(write_archive("p.tgz", PETS))["all"])
    handed = pickle.dumps(archive.index(Request("p.tgz", "--data", dtrain.Config(), World(), labelled=True))["all"])
    shutil.rmtree("node-cache")
    assert samples_of(TableSource(pickle.loads(handed))) == expected


def test_a_long_listing_is_kept_until_the_archive_changes(monkeypatch):
    monkeypatch.setattr(archive_file, "_WORTH_KEEPING", 1)
    first = data_set(write_archive("p.tar", PETS))
    with monkeypatch.context() as patch:
        patch.setattr(archive_file.tar_format, "list_members", None)
        assert data_set("p.tar") == first
    (entry,) = Path("table-cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    assert data_set("p.tar") == first
    os.utime(write_archive("p.tar", PETS[:4]), ns=(1, 1))
    assert len(opened("p.tar")["all"]) == 4


@pytest.mark.parametrize("name", ["p.zip", "p.tar", "p.tgz"])
def test_a_cut_archive_is_refused_by_name(name):
    whole = write_archive(name, PETS).read_bytes().rstrip(b"\0")
    for length in (0, 10, len(whole) // 2, len(whole) - 9):
        Path(name).write_bytes(whole[:length])
        with pytest.raises(UserError, match=f"{name} is unusable"):
            opened(name)


def test_a_flipped_byte_in_a_zip_is_one_bad_image():
    data = bytearray(write_zip("p.zip", PETS, zipfile.ZIP_STORED).read_bytes())
    data[data.index(numbered(1)) + 40] ^= 1
    Path("p.zip").write_bytes(data)
    with pytest.raises(UserError, match=r"p.zip/cat/1.png: .*checksum"):
        global_batches("p.zip", batch_size=5, image_size=8)
    assert opened("p.zip")["all"].read(1)[0] == (numbered(2),)


def test_an_archive_that_is_rewritten_stops_the_run():
    source = opened(write_archive("p.tar", PETS))["all"]
    os.utime(write_archive("p.tar", PETS[::-1]), ns=(1, 1))
    with pytest.raises(UserError, match=r"p.tar has changed"):
        source.read(0)


def test_a_mutated_zip_is_refused_or_gives_only_its_own_images(logged, caplog):
    whole, rng = write_zip("p.zip", PETS).read_bytes(), random.Random(0)
    outcomes = set()
    for _ in range(300):
        data = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + 4] = rng.choice([b"\xff" * 4, bytes(4), rng.randbytes(1) + data[at + 1 : at + 4]])
        Path("p.zip").write_bytes(data)
        caplog.clear()
        try:
            samples = {(key, image) for key, image, _ in samples_of(opened("p.zip")["all"])}
            assert samples <= set(PETS)
            assert len(samples) == len(PETS) or "left out" in logged()  # a name may have lost its extension
            outcomes.add("read")
        except UserError as error:
            outcomes.add(type(error))
    assert outcomes >= {"read", UserError, BadImage}


def with_directory_field(offset, layout, value):
    """A zip whose first entry in the directory has another value in one field."""
    data = bytearray(write_zip("p.zip", PETS).read_bytes())
    struct.pack_into(layout, data, data.index(b"PK\1\2") + offset, value)
    Path("p.zip").write_bytes(data)
    return "p.zip"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: with_directory_field(24, "<I", 900_000_000), "unpacks to more than 250MB"),
        (lambda: with_directory_field(8, "<H", 1), "needs a password"),
        (lambda: with_directory_field(10, "<H", 9), "another method than Deflate"),
        (lambda: with_directory_field(38, "<I", 0o120777 << 16), "is a link"),
        (lambda: write_zip("p.zip", under("a/" * 101, PETS)), "more than 100 deep"),
        (lambda: write_zip("p.zip", under("a" * 5000, PETS)), "name is over the limit"),
        (lambda: write_zip("p.zip", [*PETS, ("cat", b"")]), "both a file and a folder"),
        (lambda: write_archive("p.tar", [("s.tar", tar_bytes([PETS[0], ("dog/0.cls", b"1")]))]), "WebDataset shard"),
        (lambda: write_archive("p.tar", [("n01.tar", tar_bytes(PETS)[:2000])]), "n01.tar in it .* cut short"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(make, message):
    with pytest.raises(UserError, match=f"The archive p.* is unusable: .*{message}"):
        opened(make())


def test_a_member_never_unpacks_past_the_size_that_it_declares():
    with pytest.raises(BadImage, match="damaged"):
        samples_of(opened(with_directory_field(24, "<I", 10))["all"])


def test_too_many_members_and_too_much_growth_are_refused(monkeypatch):
    monkeypatch.setattr(zip_format, "MAX_MEMBERS", 4)
    with pytest.raises(UserError, match="more than 4 members"):
        opened(write_zip("p.zip", PETS))
    monkeypatch.setattr(limits, "_BYTES_ALWAYS_ALLOWED", 0)
    with pytest.raises(UserError, match="unpacks to more than"):
        opened(write_archive("p.tgz", [*PETS, ("cat/9.png", bytes(3_000_000))]))
    assert not [path for path in Path("node-cache").rglob("*") if path.is_file() and path.stat().st_size > 1000]


def test_an_archive_is_known_by_its_first_bytes():
    expected = data_set(write_zip("p.zip", PETS))
    assert data_set(Path("p.zip").rename("zip.tar")) == expected
    assert data_set(Path(write_archive("p.tgz", PETS)).rename("tar.zip")) == expected


def tar_bytes(files):
    return write_tar(Path("scratch.tar"), files).read_bytes()


@pytest.fixture
def imagenet():
    """ImageNet's downloads in small, in `download/`, and the folders that the usual scripts make of them."""
    wordnet_ids = ["n03", "n01", "n02"]  # by the kit's numbers, which are not in sorted order
    truth = [2, 1, 3, 1]
    train = {name: [(f"{name}_{n}.JPEG", numbered(10 * int(name[1:]) + n)) for n in (2, 10)] for name in wordnet_ids}
    val = [(f"ILSVRC2012_val_{number:08}.JPEG", numbered(number)) for number in range(1, 5)]
    write_archive("download/ILSVRC2012_img_train.tar", [(f"{name}.tar", tar_bytes(train[name])) for name in train])
    write_archive("download/ILSVRC2012_img_val.tar", val[::-1])
    write_archive("download/ILSVRC2012_img_test_v10102019.tar", [("test/ILSVRC2012_test_00000001.JPEG", numbered(0))])

    rows = [(number, name, "words") for number, name in enumerate([*wordnet_ids, "n99"], start=1)]
    meta = io.BytesIO()
    synsets = np.array(rows, [("ILSVRC2012_ID", "O"), ("WNID", "O"), ("words", "O")]).reshape(-1, 1)
    scipy.io.savemat(meta, {"synsets": synsets}, do_compression=True)
    kit = [
        ("ILSVRC2012_validation_ground_truth.txt", "".join(f"{number}\n" for number in truth).encode()),
        ("meta.mat", meta.getvalue()),
    ]
    write_archive("download/ILSVRC2012_devkit_t12.tar.gz", under("ILSVRC2012_devkit_t12/data", kit))

    for name in wordnet_ids:
        write_files(f"unpacked/train/{name}", train[name])
    return [(name, data, wordnet_ids[number - 1]) for (name, data), number in zip(val, truth, strict=True)]


def test_imagenet_is_read_as_it_is_distributed(imagenet, logged):
    assert data_set("download/ILSVRC2012_img_train.tar") == data_set("unpacked/train")
    assert samples_of(opened("download/ILSVRC2012_img_val.tar")["all"]) == imagenet
    whole = data_set("download")
    assert list(whole) == ["train", "val"]
    assert whole["train"] == data_set("unpacked")["train"]
    assert "labels are from" in logged()
    assert len(opened("download", labelled=False, split="test")["test"]) == 1

    write_files("download/flat", [(name, data) for name, data, _ in imagenet])
    assert data_set("download/flat")["all"] == whole["val"]


def test_imagenets_validation_labels_may_be_unpacked_or_kaggles(imagenet):
    kit, val = Path("download/ILSVRC2012_devkit_t12.tar.gz"), "download/ILSVRC2012_img_val.tar"
    with tarfile.open(kit) as file:
        file.extractall("download", filter="data")
    kit.write_bytes(gzip.compress(b"no tar"))
    with pytest.raises(UserError, match=r"devkit_t12.tar.gz is cut short or damaged"):
        opened(val)
    kit.unlink()
    assert samples_of(opened(val)["all"]) == imagenet

    shutil.rmtree("download/ILSVRC2012_devkit_t12")
    with pytest.raises(UserError, match=r"Put ILSVRC2012_devkit_t12.tar.gz, or Kaggle's"):
        opened(val)
    lines = [f"{name.removesuffix('.JPEG')},{label} 1 2 3 4\n" for name, _, label in imagenet]
    Path("download/LOC_val_solution.csv").write_text("ImageId,PredictionString\n" + "".join(lines))
    assert samples_of(opened(val)["all"]) == imagenet


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_broken_download_of_imagenet_is_named(imagenet, split):
    os.truncate(f"download/ILSVRC2012_img_{split}.tar", 2600 if split == "val" else 15_000)
    with pytest.raises(UserError, match=f"img_{split}.tar is unusable: it is cut short"):
        opened("download")


@pytest.mark.parametrize("first", ["BZh", "BZh91AY&SY", "PK\x03\x04"])
def test_a_plain_tar_may_start_with_any_name(first):
    files = [(f"{first}/9.png", numbered(9)), *PETS]
    assert data_set(write_archive("p.tar", files)) == data_set(write_files("p", files))


def test_an_archive_of_no_split_is_named_or_refused_if_it_may_be_more_of_the_data(logged):
    Path("d").mkdir()
    for name in ("train.zip", "test1.zip", "train_labels.csv.zip", "ILSVRC2012_devkit_t12.tar.gz"):
        write_archive(f"d/{name}", PETS)
    assert list(opened("d")) == ["train"]
    assert "left out test1.zip, train_labels.csv.zip, since" in logged()
    write_archive("d/train2.zip", PETS)
    with pytest.raises(UserError, match=r"train2.zip may belong to the data"):
        opened("d")


@pytest.mark.parametrize("inner", ["train.zip", "data/train.parquet"])
def test_a_zip_of_packed_data_must_be_unpacked_once(inner):
    with pytest.raises(UserError, match=r"outer.zip holds no images.* only 1 \.(zip|parquet).*Unpack an archive"):
        opened(write_zip("outer.zip", [(inner, b"packed")]))


@pytest.mark.parametrize("line", ["v_1,n0\t2 1 2 3 4", "v_1\t2,n02 1 2 3 4", "v_1,n0 2", "v_2,n02 1 2 3 4"])
def test_a_damaged_line_of_kaggles_labels_is_refused(line):
    write_files("k/val", [("v_1.JPEG", numbered(1)), ("v_2.JPEG", numbered(2))])
    Path("k/LOC_val_solution.csv").write_text(f"ImageId,PredictionString\nv_2,n01 1 2 3 4\n{line}\n")
    with pytest.raises(UserError, match=r"LOC_val_solution.csv, line 3"):
        opened("k/val")
