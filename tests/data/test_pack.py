import hashlib
import io
import json
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
import xxhash
from PIL import Image
from support.images import CLASSES, write_folder, write_shards
from support.runs import command, global_batches
from support.servers import serving
from support.sources import source_of

import dtrain
from dtrain.cli.main import run
from dtrain.data.store import shard_files
from dtrain.distributed.world import World
from dtrain.errors import UserError


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_the_webdataset_library_reads_the_original_bytes_where_the_index_says(photos):
    run(["pack", str(photos), "p", "--shard-samples", "10", "--workers", "2"])
    index = json.loads(Path("p/index.json").read_text())
    assert (index["classes"], list(index["splits"])) == (list(CLASSES), ["train", "val"])
    shards, table = index["splits"]["train"]["shards"], np.load("p/train.index.npy")
    samples = list(webdataset.WebDataset([f"p/{shard['name']}" for shard in shards], shardshuffle=False))
    originals = {path.read_bytes(): CLASSES.index(path.parent.name) for path in photos.glob("train/*/*")}
    assert len(samples) == 48 and {sample["jpg"]: int(sample["cls"]) for sample in samples} == originals
    assert table["label"].tolist() == [int(sample["cls"]) for sample in samples] != sorted(table["label"])
    for sample, row in zip(samples, table, strict=True):
        assert Path(sample["__url__"]).read_bytes()[row["offset"][0] :][: row["size"][0]] == sample["jpg"]
    assert all(hashlib.sha256(Path("p", shard["name"]).read_bytes()).hexdigest() == shard["sha256"] for shard in shards)


def test_a_resized_pack_has_the_digests_of_the_originals_and_no_shard_is_read_for_them(photos, monkeypatch):
    originals = {xxhash.xxh3_64_intdigest(path.read_bytes()): path for path in photos.glob("val/*/*")}
    run(["pack", str(photos / "val"), "p", "--shard-samples", "5", "--max-side", "16", "--workers", "1"])
    run(["pack", "p", "again", "--quality", "50", "--workers", "1"])
    packed, again = source_of("p"), source_of("again")
    digests = packed.facts(World())["digest"][:, 0].tolist()
    assert [originals[digest].parent.name for digest in digests] == [packed.classes[label] for label in packed.labels]
    sizes = [Image.open(io.BytesIO(packed.read(index)[0][0])).size for index in range(15)]
    assert packed.facts(World())[["width", "height"]][:, 0].tolist() == sizes

    monkeypatch.setattr(shard_files, "_in_place", None)
    assert set(again.facts(World())["digest"].flat) == originals.keys()
    assert source_of("p/shard-00000{2,0}.tar").facts(World())["digest"][:, 0].tolist() == digests[10:] + digests[:5]
    with serving(Path("p")) as server:
        for _ in range(2):
            remote = source_of(server.url)
            assert remote.facts(World()).tolist() == packed.facts(World()).tolist()
        assert remote.version() == packed.version()
        assert server.gets == {"index.json": 2, "all.facts.npy": 2}


def test_two_packs_of_one_original_are_told_apart(photos):
    for quality in ("50", "51"):
        run(["pack", str(photos / "val"), quality, "--quality", quality, "--workers", "1"])
    first, second = source_of("50"), source_of("51")
    assert first.facts(World()).tolist() == second.facts(World()).tolist()
    assert first.version() != second.version()
    assert first.stamp() != second.stamp()

    Path("50/all.facts.npy").write_bytes(Path("50/all.facts.npy").read_bytes()[:-1] + b"x")
    with pytest.raises(UserError, match=r"all\.facts\.npy is damaged"):
        source_of("50").facts(World())


KILLED_AT_THE_THIRD_SHARD = """
import os, signal, sys
from glob import glob
from dtrain.cli import main

command = os.getpid()

def kill(event, arguments):  # it runs in the worker that writes the shard
    if event == "open" and "train-000002.tar" in str(arguments[0]) and len(glob("cut/.packing/*.npz")) >= 2:
        os.kill(command, signal.SIGKILL)
        os._exit(1)

sys.addaudithook(kill)
main.run(sys.argv[1:])
"""


@pytest.mark.processes
def test_a_killed_pack_looks_unfinished_and_continues_to_the_same_bytes():
    words = ["pack", "fake", "--max-samples", "16", "--shard-samples", "4", "--max-side", "64"]
    run([*words, "--workers", "2", "whole"])
    killed = subprocess.run(command(0, KILLED_AT_THE_THIRD_SHARD, *words, "--workers", "1", "cut", target=["-c"]))
    assert killed.returncode == -signal.SIGKILL
    done = {path.name: path.stat().st_mtime_ns for path in sorted(Path("cut/.packing").glob("*.tar"))[:2]}
    with pytest.raises(UserError, match="only partly packed"):
        dtrain.Loader("cut")
    run([*words, "cut"])
    assert contents("cut") == contents("whole")
    assert done == {name: Path("cut", name).stat().st_mtime_ns for name in done}
    sample = next(iter(webdataset.WebDataset("cut/val-000000.tar", shardshuffle=False)))
    assert Image.open(io.BytesIO(sample["jpg"])).size == (64, 48)
    assert run([*words, "cut"]) == 0
    with pytest.raises(UserError, match="not empty"):
        run([*words, "--seed", "1", "cut"])


def test_stacked_images_and_float_targets_survive_packing(tmp_path):
    write_folder(tmp_path / "d", 4)
    Path("m.csv").write_text("face,body,age\n" + "".join(f"d/ant/00{n}.jpg,d/bee/00{n}.jpg,{n}.25\n" for n in range(4)))
    run(["pack", "m.csv", "p"])
    ((before, ages),), ((after, packed_ages),) = (
        global_batches(d, train=False, image_size=16, workers=0) for d in ("m.csv", "p")
    )
    assert ages.tolist() == [0.25, 1.25, 2.25, 3.25]
    assert before.shape[1] == 6 and torch.equal(after[packed_ages.argsort()], before)


def test_an_unreadable_image_stops_packing_or_is_left_out(tmp_path):
    write_folder(tmp_path / "d", 3)
    Path("d/bee/001.jpg").write_text("<html>")
    with pytest.raises(UserError, match=r"bee/001\.jpg"):
        run(["pack", "d", "p"])
    run(["pack", "d", "p", "--max-bad-samples", "1"])
    assert len(source_of("p").facts(World())) == len(source_of("p")) == 8


def test_a_pack_is_kept_for_the_same_data_wherever_that_has_moved(capsys):
    write_folder(Path("d"), 3)
    run(["pack", "d", "p"])
    before = contents("p")
    shutil.copytree("d", "moved", copy_function=shutil.copyfile)
    run(["pack", "moved", "p"])
    assert "already holds" in "".join(capsys.readouterr())
    assert contents("p") == before


@pytest.mark.parametrize("change", ["image", "label", "class name", "lost shard"])
def test_a_pack_is_not_taken_for_that_of_changed_data(change):
    write_folder(Path("d"), 3)
    write_shards(Path("s"), [6])
    Path("names.txt").write_text("a\nb\nc\n")
    words = ["pack", "d", "p"] if change == "image" else ["pack", "s", "p", "--classes", "names.txt"]
    run(words)
    if change == "image":
        shutil.copyfile("d/ant/000.jpg", "d/ant/001.jpg")
    elif change == "label":
        shutil.rmtree("s")
        write_shards(Path("s"), [6], label=lambda n: (n + 1) % 3)
    elif change == "class name":
        Path("names.txt").write_text("a\nb\nz\n")
    else:
        Path("p/shard-000000.tar").unlink()
    with pytest.raises(UserError, match="not known to hold this data"):
        run(words)
