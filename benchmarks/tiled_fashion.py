"""Make a multi-label dataset with a known answer: pictures of one to three Fashion-MNIST items on a 2 x 2 grid.

    python benchmarks/tiled_fashion.py /usr/share/datasets/fashion-mnist tiles

It writes the pictures, `train.csv` with a training and a validation split, and `test.csv`. No item is in two splits:
the validation pictures are made of the last 10,000 training items, and the test pictures of the test items.
docs/multi-label.md has the commands that train on it.
"""

import argparse
import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from torchvision.datasets import FashionMNIST

from dtrain.data.sources.named.mnist import read_mnist

SIDE = 28  # of an item
HELD_OUT_ITEMS = 10_000


def write_pictures(
    folder: Path, split: str, count: int, items: np.ndarray, labels: np.ndarray, names: Sequence[str]
) -> Iterator[tuple[str, str, str]]:
    """Write `count` pictures of `items`, uint8 [N, 28, 28, 1], and yield each one's path, tags and split."""
    random = np.random.default_rng(list(split.encode()))
    (folder / split).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        chosen = random.integers(len(items), size=random.integers(1, 4))
        picture = np.zeros((2 * SIDE, 2 * SIDE), np.uint8)
        for item, cell in zip(chosen, random.permutation(4), strict=False):
            top, left = cell // 2 * SIDE, cell % 2 * SIDE
            picture[top : top + SIDE, left : left + SIDE] = items[item, :, :, 0]
        path = f"{split}/{number:05}.png"
        Image.fromarray(picture).save(folder / path, compress_level=1)
        yield path, "|".join(sorted({names[label] for label in labels[chosen]})), split


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fashion_mnist", type=Path, help="the folder of Fashion-MNIST's idx files")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()

    splits = read_mnist(FashionMNIST, arguments.fashion_mnist)
    items, labels, names = splits["train"]
    kept, held_out = slice(-HELD_OUT_ITEMS), slice(-HELD_OUT_ITEMS, None)
    manifests = {
        "train.csv": [
            *write_pictures(arguments.out, "train", 16_000, items[kept], labels[kept], names),
            *write_pictures(arguments.out, "val", 1_000, items[held_out], labels[held_out], names),
        ],
        "test.csv": list(write_pictures(arguments.out, "test", 3_000, *splits["test"])),
    }
    for name, rows in manifests.items():
        with (arguments.out / name).open("w", newline="") as file:
            csv.writer(file).writerows([("path", "tags", "split"), *rows])


if __name__ == "__main__":
    main()
