"""A user's dataset is known by its length and some samples."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from support.images import write_folder
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from dtrain.config import Config
from dtrain.data.sources.user import UserDataset
from dtrain.data.sources.user_content import SAMPLES_READ

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 8, 8, 3), np.uint8)


def content(dataset):
    return UserDataset(dataset, "dataset", Config()).version()


def tensors(rows):
    return TensorDataset(torch.from_numpy(PIXELS[rows]), torch.zeros(len(rows), dtype=torch.int64))


class Indexed:
    """It counts its reads, and darkens an image at random if it has a generator."""

    def __init__(self, rows, generator=None):
        self.rows = rows
        self.generator = generator
        self.reads = 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.reads += 1
        image = PIXELS[self.rows[index] % 40]
        return image // 2 if self.generator and self.generator.random() < 0.3 else image, self.rows[index] % 2


KINDS = {
    "subset": lambda rows: Subset(tensors(list(range(40))), torch.tensor(rows)),
    "concatenation": lambda rows: ConcatDataset([tensors(rows[:5]), tensors(rows[5:])]),
    "list": lambda rows: [(PIXELS[row], 0) for row in rows],
    "own class": Indexed,
}


@pytest.mark.parametrize("kind", KINDS)
def test_small_folds_that_differ_in_one_sample_are_different_data(kind):
    generator = random.Random(0)
    for _ in range(3):
        spare, *rows = generator.sample(range(40), 36)
        others = rows.copy()
        others[generator.randrange(len(rows))] = spare
        assert content(KINDS[kind](rows)) == content(KINDS[kind](rows.copy()))
        assert content(KINDS[kind](rows)) != content(KINDS[kind](others))


def test_a_large_dataset_is_read_only_in_part_but_a_subsets_every_index_counts():
    large = Indexed(range(100_000))
    rows = list(range(50_000))
    assert content(Subset(large, rows)) != content(Subset(large, [*rows[:-1], 60_000]))
    assert large.reads == 4 * SAMPLES_READ


def test_a_folder_may_move_but_its_images_and_its_transform_count():
    root = write_folder(Path("data"), 3, size=(8, 8))
    flip = transforms.RandomHorizontalFlip()
    before = content(ImageFolder(root, flip))
    assert content(ImageFolder(root.rename("moved"), flip)) == before
    assert content(ImageFolder("moved", transforms.Resize(9))) != before
    assert content(ImageFolder(write_folder(root, 3, seed=1, size=(8, 8)), flip)) != before


def test_images_from_a_generator_of_the_datasets_own_do_not_count_but_its_labels_do():
    assert len({content(Indexed(range(40), np.random.default_rng(seed))) for seed in range(10)}) == 1
    assert content(Indexed(range(40), random.Random(0))) != content(Indexed(range(1, 41), random.Random(0)))
