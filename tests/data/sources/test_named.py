import gzip
import hashlib
import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from support.runs import global_batches
from support.servers import serving
from torchvision import datasets

import dtrain
from dtrain.errors import UserError

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 3072), np.uint8)


def write_idx(folder):
    folder.mkdir()
    for prefix in ("train", "t10k"):
        images = struct.pack(">4I", 0x803, 4, 28, 28) + PIXELS[:, :784].tobytes()
        (folder / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (folder / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">2I4B", 0x801, 4, 3, 1, 4, 1))
        )


def test_mnist_is_fetched_once_by_torchvision(tmp_path, monkeypatch):
    write_idx(tmp_path / "mirror")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    files = [(path.name, hashlib.md5(path.read_bytes()).hexdigest()) for path in (tmp_path / "mirror").iterdir()]
    with serving(tmp_path / "mirror") as server:
        monkeypatch.setattr(datasets.MNIST, "mirrors", [server.url + "/"])
        monkeypatch.setattr(datasets.MNIST, "resources", files)
        dtrain.Loader("mnist", train=False)
        assert len(server.gets) == 4
        server.gets.clear()
        images, labels = next(iter(dtrain.Loader("mnist", train=False, device="cpu")))
        assert not server.gets
    assert labels.tolist() == [3, 1, 4, 1]
    torch.testing.assert_close(images, (torch.from_numpy(PIXELS[:, :784]).view(4, 1, 28, 28) / 255 - 0.1307) / 0.3081)


def test_a_damaged_idx_file_is_named(tmp_path):
    write_idx(tmp_path / "d")
    Path("d/t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(struct.pack(">4I", 0x803, 2**31, 28, 28)))
    with pytest.raises(UserError, match=r"t10k-images-idx3-ubyte\.gz is damaged"):
        dtrain.Loader("fashion-mnist:d")


def test_debians_fashion_mnist_is_read_in_place(need):
    need(os.path.isdir("/usr/share/datasets/fashion-mnist"), "needs Debian's dataset-fashion-mnist")
    ((_, labels),) = global_batches("fashion-mnist:/usr/share/datasets/fashion-mnist", batch_size=10000, train=False)
    assert labels.bincount().tolist() == [1000] * 10


@pytest.mark.parametrize(("name", "dataset"), [("cifar10", datasets.CIFAR10), ("cifar100", datasets.CIFAR100)])
def test_cifar_reads_as_torchvision_reads_it_but_runs_no_pickle(name, dataset, monkeypatch):
    folder = Path("d", dataset.base_folder)
    folder.mkdir(parents=True)
    (folder / dataset.meta["filename"]).write_bytes(pickle.dumps({dataset.meta["key"]: ["a", "b"]}))
    for file, _ in dataset.train_list + dataset.test_list:
        (folder / file).write_bytes(
            pickle.dumps({"data": PIXELS, "labels" if name == "cifar10" else "fine_labels": [0, 1, 1, 0]})
        )
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    reference = dataset("d", train=False)
    ((images, labels),) = global_batches(f"{name}:d", train=False)
    assert np.array_equal(images.permute(0, 2, 3, 1), reference.data) and labels.tolist() == reference.targets
    (folder / dataset.test_list[0][0]).write_bytes(b"cos\nmkdir\n(Vsprung\ntR.")
    with pytest.raises(UserError, match=r"would run os\.mkdir"):
        dtrain.Loader(f"{name}:d")
    assert not os.path.exists("sprung")
