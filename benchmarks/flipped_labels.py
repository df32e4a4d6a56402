"""Flip 5% of the labels of a small real set, and count how many of them head dtrain's list of mislabelled samples.

    python benchmarks/flipped_labels.py /usr/share/datasets/fashion-mnist flipped

It takes the first 3,000 training images of Fashion-MNIST, and gives 150 of them another class at random. Then it runs
`dtrain sweep` over three folds, and `dtrain compare --out-of-fold`. docs/comparing.md has the result.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
from PIL import Image
from torchvision.datasets import FashionMNIST

from dtrain.cli.main import run
from dtrain.data.sources.named.mnist import read_mnist

IMAGES = 3000
FLIPPED = 150


def write_noisy_set(fashion_mnist: Path, out: Path) -> set[str]:
    """Write the images and `noisy.csv`, and return the paths of those whose label is wrong."""
    images, labels, names = read_mnist(FashionMNIST, fashion_mnist)["train"]
    random = np.random.default_rng(0)
    flipped = random.choice(IMAGES, FLIPPED, replace=False)
    noisy = np.array(labels[:IMAGES])
    noisy[flipped] = (noisy[flipped] + random.integers(1, len(names), FLIPPED)) % len(names)

    paths = [f"images/{number:04}.png" for number in range(IMAGES)]
    (out / "images").mkdir(parents=True, exist_ok=True)
    for path, image in zip(paths, images, strict=False):
        Image.fromarray(image[:, :, 0]).save(out / path)
    with (out / "noisy.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *zip(paths, (names[label] for label in noisy), strict=True)])
    return {paths[number] for number in flipped}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fashion_mnist", type=Path, help="the folder of Fashion-MNIST's idx files")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()

    flipped = write_noisy_set(arguments.fashion_mnist, arguments.out)
    runs = arguments.out / "runs"
    settings = ["--recipe=fashion-mnist", f"--data={arguments.out / 'noisy.csv'}", "--channels=1", "--batch-size=64"]
    if run(["sweep", "fold=0,1,2", "--folds=3", *settings, f"--out={runs}"]) != 0:
        raise SystemExit("The sweep has not finished.")
    run(["compare", str(runs), "--out-of-fold"])

    with (runs / "compare" / "mislabelled.csv").open(newline="") as file:
        is_flipped = [row["key"] in flipped for row in csv.DictReader(file)]
    for top in (50, 100, FLIPPED, len(is_flipped)):
        print(f"Of the first {top} on the list, {sum(is_flipped[:top])} were flipped.")


if __name__ == "__main__":
    main()
