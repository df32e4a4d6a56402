import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.images import write_folder
from torch.utils.data import ConcatDataset, Subset, TensorDataset, random_split
from torchvision import transforms
from torchvision.datasets import ImageFolder

from dtrain.config import Config
from dtrain.data.sources.user import UserDataset

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 8, 8, 3), np.uint8)


def content(dataset):
    return UserDataset(dataset, "dataset", Config()).version()


def tensors(rows):
    return TensorDataset(torch.from_numpy(PIXELS[rows]), torch.zeros(len(rows), dtype=torch.int64))


class Indexed:
    """It keeps a cache, two counters and a file that it opens on first use."""

    def __init__(self, rows, rank=0):
        self.rows = np.array(rows)
        self.rank = rank
        self.cache = {}
        self.reads = 0
        self.seen = []
        self.file = None

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.reads += 1
        self.seen.append(index)
        self.file = self.file or sys.__stderr__
        return self.load(self.rows[index]), 0

    def load(self, row):
        if row not in self.cache:
            self.cache[row] = PIXELS[row]
        return self.cache[row]


class Files:
    def __init__(self, root, convert):
        self.root = convert(root)
        self.paths = [convert(path) for path in sorted(root.glob("*/*.jpg"))]
        self.labels = {path: index % 2 for index, path in enumerate(self.paths)}
        self.rows = [{"path": path, "label": 0} for path in self.paths]
        self.array = np.array([str(path) for path in self.paths])

    def __len__(self):
        return len(self.array)

    def __getitem__(self, index):
        path = self.paths[index]
        return Image.open(os.path.join(self.root, path)), self.labels[path] + self.rows[index]["label"]


class Noisy(Indexed):
    def __init__(self, generator):
        super().__init__(range(20))
        self.generator = generator

    def __getitem__(self, index):
        draw = self.generator.random() if self.generator else random.random()
        return PIXELS[index] // (2 if draw < 0.05 else 1), 0


KINDS = {
    "subset": lambda rows: Subset(tensors(list(range(40))), rows),
    "subset by numpy": lambda rows: Subset(tensors(list(range(40))), list(np.array(rows))),
    "subset of own": lambda rows: Subset(Indexed(range(40)), torch.tensor(rows)),
    "concatenation": lambda rows: ConcatDataset([tensors(rows[:5]), tensors(rows[5:])]),
    "tensors": tensors,
    "arrays": lambda rows: [(PIXELS[row], 0) for row in rows],
    "images": lambda rows: [{"image": Image.fromarray(PIXELS[row]), "label": 0} for row in rows],
    "paths": lambda rows: [(f"/data/{row}.jpg", 0) for row in rows],
    "own class": Indexed,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_folds_that_differ_in_one_sample_are_different_data(kind, seed):
    generator = random.Random(seed)
    spare, *rows = generator.sample(range(40), 36)
    others = rows.copy()
    others[generator.randrange(len(rows))] = spare
    assert content(KINDS[kind](rows)) == content(KINDS[kind](rows.copy()))
    assert content(KINDS[kind](rows)) != content(KINDS[kind](others))


def test_the_halves_of_a_random_split_differ():
    first, second = random_split(tensors(list(range(40))), [20, 20], torch.Generator().manual_seed(0))
    assert content(first) != content(second)


def test_an_image_folder_counts_by_its_samples_and_its_transform():
    root = write_folder(Path("data"), 3, size=(8, 8))
    before = content(ImageFolder(root, transforms.Resize(8)))
    assert content(ImageFolder(root, transforms.Resize(9))) != before
    (root / "ant/000.jpg").rename(root / "ant/00a.jpg")
    assert content(ImageFolder(root, transforms.Resize(8))) != before


@pytest.mark.parametrize(
    "make",
    [
        lambda root: ImageFolder(str(root), transforms.RandomHorizontalFlip()),
        lambda root: Subset(ImageFolder(root), [0, 4]),
        lambda root: Files(root, str),
        lambda root: Files(root, Path),
        lambda root: [(path, 0) for path in sorted(root.glob("*/*"))],
    ],
)
def test_the_folder_may_move(tmp_path, make):
    root = write_folder(tmp_path / "data", 3, size=(8, 8))
    before = content(make(root))
    (tmp_path / "scratch").mkdir()
    assert content(make(root.rename(tmp_path / "scratch" / "a longer name"))) == before


def test_caches_counters_and_the_rank_do_not_count():
    used = Indexed(range(20), rank=1)
    for index in range(len(used)):
        used[index]
    assert content(used) == content(Indexed(range(20)))


def test_samples_tell_apart_files_of_the_same_names(tmp_path):
    first, second = (write_folder(tmp_path / str(seed), 3, seed=seed, size=(8, 8)) for seed in range(2))
    assert content(Files(first, str)) != content(Files(second, str))


@pytest.mark.parametrize("make_generator", [np.random.default_rng, lambda seed: random.seed(seed)])
def test_random_augmentation_does_not_count(make_generator):
    assert len({content(Noisy(make_generator(seed))) for seed in range(10)}) == 1


def test_a_huge_array_counts_by_parts_and_its_labels_whole():
    def huge(value, labels):
        return TensorDataset(torch.full((1, 1, 1, 1), value).expand(100_000, 3, 224, 224), labels)

    labels = torch.zeros(100_000)
    before = content(huge(0.0, labels))
    assert content(huge(1.0, labels)) != before
    labels[12_345] = 1
    assert content(huge(0.0, labels)) != before


@pytest.mark.processes
def test_another_process_gets_the_same_digests():
    program = f"""
import runpy
names = runpy.run_path({__file__!r})
print([names["content"](make(list(range(35)))) for make in names["KINDS"].values()])
"""
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.strip() == str([content(make(list(range(35)))) for make in KINDS.values()])
