"""The hub's image folder with a metadata file, and the `datasets` library's objects."""

import json
import shutil
from pathlib import Path

import datasets
import pytest
from support.images import numbered
from support.runs import assert_same_batches, global_batches

import dtrain
from dtrain.cli.main import run
from dtrain.data.index.formats import open_source
from dtrain.distributed.world import World
from dtrain.errors import UserError

datasets.disable_progress_bars()

LABELS = {"0.png": "dog", "1.png": "cat", "2.png": "cat"}
EXPECTED = [(name, numbered(number), label) for number, (name, label) in enumerate(LABELS.items())]
BATCHES = {"batch_size": 12, "image_size": 16}


def opened(data, labelled=True, **settings):
    return open_source(data, "--data", dtrain.Config(**settings), World(), labelled=labelled)


def samples_of(source):
    return [(source.key(n), *source.read(n)[0], source.classes[source.labels[n]]) for n in range(len(source))]


def write_images(folder, names=LABELS):
    for number, name in enumerate(names):
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(numbered(number))


def write_metadata(path, labels=LABELS, title="label", **others):
    rows = [{"file_name": name, title: label, **others} for name, label in labels.items()]
    if path.endswith("jsonl"):
        Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif path.endswith("parquet"):
        datasets.Dataset.from_list(rows).to_parquet(path)
    else:
        Path(path).write_text("\n".join(",".join(map(str, row)) for row in [rows[0], *(r.values() for r in rows)]))


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl", "metadata.parquet"])
@pytest.mark.parametrize("root", ["d", "d/data"])
def test_each_split_has_its_metadata(name, root, logged):
    for split in ("train", "validation", "test"):
        write_images(f"{root}/{split}")
    write_metadata(f"{root}/train/{name}", text="a pet", source="http://example.org/a.jpg")
    write_metadata(f"{root}/validation/{name}", {"0.png": "dog"}, title="breed")
    write_metadata(f"{root}/test/{name}", dict.fromkeys(LABELS, -1))
    for data in ("d", shutil.make_archive("d", "zip", ".", "d"), shutil.make_archive("d", "tar", ".", "d")):
        sources = opened(data)
        assert list(sources) == ["train", "val"]
        assert samples_of(sources["train"]) == EXPECTED
        assert samples_of(sources["val"]) == EXPECTED[:1]
    assert "left out 2 image(s) that metadata" in logged()


def test_one_file_above_the_splits_labels_them_all():
    labels = {f"{split}/{name}": label for split in ("train", "val") for name, label in LABELS.items()}
    for split in ("train", "val", "test"):
        write_images(f"d/{split}")
    write_metadata("d/metadata.csv", labels)
    assert {split: samples_of(source) for split, source in opened("d").items()} == {"train": EXPECTED, "val": EXPECTED}
    assert samples_of(opened("d/val")["all"]) == EXPECTED
    write_metadata("d/metadata.csv", labels | {"trian/0.png": "cat"})
    with pytest.raises(UserError, match=r"metadata.csv, line 8: there is no file 'trian/0.png'"):
        opened("d")


def test_a_folder_without_splits_is_read_like_a_manifest_and_packed():
    write_images("d/images")
    write_metadata("d/metadata.jsonl", {f"images/{name}": [label, "pet"] for name, label in LABELS.items()}, "labels")
    loader = dtrain.Loader(shutil.make_archive("d", "zip", "d"), 3, False, task="multi-label", image_size=8, workers=0)
    assert next(iter(loader))[1].tolist() == [[0, 1, 1], [1, 0, 1], [1, 0, 1]]
    write_metadata("d/metadata.jsonl", {f"images/{name}": label for name, label in LABELS.items()})
    run(["pack", "d", "packed", "--workers", "1"])
    assert sorted(sample[1:] for sample in samples_of(opened("packed")["all"])) == sorted(s[1:] for s in EXPECTED)


def test_class_folders_beside_metadata():
    names = ["a/0.png", "b/1.png", "b/2.png"]
    write_images("d", names)
    write_metadata("d/metadata.csv", dict(zip(names, "xyz", strict=True)), title="text")
    assert opened("d")["all"].classes == ["a", "b"]
    assert opened("d", label_field="text")["all"].classes == ["x", "y", "z"]
    write_metadata("d/metadata.csv", dict(zip(names, "xyy", strict=True)))
    assert opened("d")["all"].classes == ["x", "y"]

    write_metadata("d/metadata.csv", dict(zip(names, "xxy", strict=True)))
    with pytest.raises(UserError, match=r"could each give the labels.*--label-field.*--classes"):
        opened("d")
    assert opened("d", label_field="label")["all"].labels.tolist() == [0, 0, 1]
    Path("classes.txt").write_text("a\nb\n")
    assert opened("d", classes="classes.txt")["all"].labels.tolist() == [0, 1, 1]

    write_metadata("d/metadata.csv")  # bare names, which are no paths from here
    with pytest.raises(UserError, match=r"has labels other than the folders.*--image-field.*--classes"):
        opened("d")
    Path("d/metadata.csv").write_text("id,label\n0,A\n1,B\n2,B\n")
    assert opened("d")["all"].classes == ["a", "b"]
    Path("d/metadata.csv").write_text("camera,day\nx,1\n")
    assert opened("d")["all"].classes == ["a", "b"]
    write_metadata("d/metadata.csv", dict(zip(names[:2], "ab", strict=True)))
    with pytest.raises(UserError, match=r"lacks 1 image\(s\) that their folders could label"):
        opened("d")
    assert len(opened("d", label_field="label")["all"]) == 2


def in_memory(labels=(1, 0, 0), named=True, **columns):
    images = [{"bytes": numbered(number), "path": f"{number}.png" if named else None} for number in range(len(labels))]
    dataset = datasets.Dataset.from_dict({"img": images, "kind": labels, **columns})
    return dataset.cast_column("img", datasets.Image()).cast_column("kind", datasets.ClassLabel(names=["cat", "dog"]))


def from_folder(root):
    paths = sorted(root.glob("*/*"))
    dataset = datasets.Dataset.from_dict({"image": list(map(str, paths)), "label": [p.parent.name for p in paths]})
    return dataset.cast_column("image", datasets.Image()).class_encode_column("label")


def test_a_dataset_dict_gives_the_batches_of_its_folder_and_no_image_is_decoded_by_the_library(photos, monkeypatch):
    splits = datasets.DatasetDict(train=from_folder(photos / "train"), validation=from_folder(photos / "val"))
    splits.save_to_disk("saved")  # which stores the files' bytes in place of their paths
    monkeypatch.setattr(datasets.Image, "decode_example", None)
    expected = global_batches(photos, **BATCHES)
    assert_same_batches(global_batches(splits, world_size=2, **BATCHES), expected)
    saved = datasets.load_from_disk("saved").with_format("torch")
    assert_same_batches(global_batches(saved, workers=2, worker_type="processes", **BATCHES), expected)
    assert samples_of(opened(splits)["val"]) == samples_of(opened(str(photos))["val"])


def test_a_selection_of_rows_is_followed_and_is_other_data():
    assert samples_of(opened(in_memory().select([2, 0]))["all"]) == [EXPECTED[2], EXPECTED[0]]
    unnamed = in_memory([0, 1, 0, 1], named=False)
    first, second = (opened(unnamed.select(rows))["all"] for rows in ([0, 1], [2, 3]))
    assert set(first.facts(World())["digest"].flat).isdisjoint(second.facts(World())["digest"].flat)
    assert first.stamp() != second.stamp()


def test_a_dataset_has_the_facts_of_its_files_and_notices_a_replaced_one(photos):
    root = shutil.copytree(photos / "val", Path("d"))
    dataset = from_folder(root)
    for _ in range(2):
        assert opened(dataset)["all"].facts(World()).tolist() == opened("d")["all"].facts(World()).tolist()
        min(root.glob("*/*")).write_bytes(numbered(1))


def test_unlabelled_and_unknown_splits_are_left_out_and_named(logged):
    splits = datasets.DatasetDict(train=in_memory([1, 0, 0, -1]), extra=in_memory(), test=in_memory([-1, -1]))
    assert {split: samples_of(source) for split, source in opened(splits).items()} == {"train": EXPECTED}
    assert "the splits extra" in logged()
    assert "(test), which has no labels" in logged()
    assert len(opened(splits, labelled=False)["test"]) == 2
    assert len(opened(in_memory().remove_columns("kind"), labelled=False)["all"]) == 3
    with pytest.raises(UserError, match="has no labels"):
        opened(in_memory().remove_columns("kind"))


def test_flags_name_a_datasets_columns():
    dataset = in_memory(age=[1.5, 2.0, 3.0], owner=["a", "b", "a"])
    source = opened(dataset, label_field="age", group_field="owner")["all"]
    assert source.labels.tolist() == [1.5, 2.0, 3.0]
    assert source.groups.codes.tolist() == [0, 1, 0]


def test_a_datasets_own_transform_is_run():
    dataset = in_memory().rename_columns({"img": "image", "kind": "label"})
    relabelled = dataset.with_transform(lambda batch: batch | {"label": [7] * len(batch["label"])})
    assert opened(relabelled)["all"].labels.tolist() == [7, 7, 7]


def test_a_function_that_returns_a_dataset_is_packed():
    in_memory().save_to_disk("saved")
    Path("own.py").write_text("import datasets\n\ndef data():\n    return datasets.load_from_disk('saved')\n")
    run(["pack", "own.py:data", "packed", "--workers", "1"])
    assert sorted(sample[1:] for sample in samples_of(opened("packed")["all"])) == sorted(s[1:] for s in EXPECTED)


@pytest.mark.parametrize("settings", [{}, {"label_field": "label"}])
def test_no_other_column_of_metadata_stands_in_for_a_withheld_label(settings):
    write_images("d/train")
    write_images("d/test")
    write_metadata("d/train/metadata.csv", seen="cat")
    write_metadata("d/test/metadata.csv", title="seen")
    assert list(opened("d", **settings)) == ["train"]


def test_no_other_column_of_a_dataset_stands_in_for_a_withheld_label():
    train = in_memory(seen=["cat", "cat", "dog"])
    assert list(opened(datasets.DatasetDict(test=train.remove_columns("kind"), train=train))) == ["train"]


def test_two_datasets_for_one_split_are_refused():
    with pytest.raises(UserError, match="two val sets: dev, validation"):
        opened(datasets.DatasetDict(train=in_memory(), dev=in_memory(), validation=in_memory()))


def test_metadata_in_parquet_gives_its_stored_class_names_and_is_refused_when_cut():
    write_images("d/train")
    table = datasets.Dataset.from_dict({"file_name": list(LABELS), "label": [0, 1, 1]})
    file = Path("d/train/metadata.parquet")
    table.cast_column("label", datasets.ClassLabel(names=["dog", "cat"])).to_parquet(file)
    assert samples_of(opened("d")["train"]) == EXPECTED
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(UserError, match=r"d/train/metadata.parquet is unusable: it is cut short"):
        opened("d")


def test_the_row_numbers_that_pandas_adds_are_no_label():
    images = [{"bytes": numbered(number), "path": name} for number, name in enumerate(LABELS)]
    columns = {"image": images, "breed": list(LABELS.values()), "__index_level_0__": [2, 0, 1]}
    dataset = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    dataset.to_parquet("labelled.parquet")
    dataset.remove_columns("breed").to_parquet("unlabelled.parquet")
    for data in (dataset, "labelled.parquet"):
        assert samples_of(opened(data)["all"]) == EXPECTED
    for data in (dataset.remove_columns("breed"), "unlabelled.parquet"):
        with pytest.raises(UserError, match="no labels"):
            opened(data)


def test_a_streaming_dataset_is_refused_with_its_cure():
    dataset = datasets.Dataset.from_dict({"image": [numbered(0)], "label": [0]})
    with pytest.raises(UserError, match="without streaming=True"):
        opened({"train": dataset.to_iterable_dataset()})


def test_an_unfinished_download_is_refused_and_a_mistyped_path_gets_its_neighbour():
    Path("labels.csv.part").write_text("a.jpg,1")
    with pytest.raises(UserError, match="unfinished download"):
        opened("labels.csv.part")
    Path("d/pictures").mkdir(parents=True)
    with pytest.raises(UserError, match=r"Did you mean.*d/pictures"):
        opened("d/pictrues")


def test_class_folders_are_read_beside_a_metadata_file_of_something_else():
    for name in ("cat", "dog"):
        write_images(f"d/{name}")
    Path("d/metadata.csv").write_text("source,licence\nthe web,free\n")
    assert list(opened("d")["all"].classes) == ["cat", "dog"]
