"""Does a student that has a teacher beat the same student trained alone?

    python benchmarks/distillation.py /usr/share/datasets/fashion-mnist runs/distillation

The teacher is a ResNet-9 that sees the first 40,000 of Fashion-MNIST's training images once. The student is a small
net that has only the first 2,000. Each student is scored once, with its last weights, on the last 10,000 training
images, which no run trains on. docs/distillation.md has the result.
"""

import argparse
import statistics
from pathlib import Path

from torch import nn
from torchvision.datasets import FashionMNIST

import dtrain
from dtrain.data.sources.named.mnist import read_mnist

SEEDS = (0, 1, 2)
COMMON = {"channels": 1, "mean": 0.286, "std": 0.353, "val_every": 10**6}
TEACHER = {"recipe": "fashion-mnist", "epochs": 1, "warmup_epochs": 0.2, "label_smoothing": 0}
STUDENT = {"model": f"{__file__}:student", "augment": "none", "epochs": 12, "batch_size": 50}
STUDENT |= {"optimizer": "adamw", "lr": 0.005}
DISTILLATION = {"distill_weight": 0.9, "temperature": 4}


def student(num_classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, kernel_size=5, stride=2),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, kernel_size=3, stride=2),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 5 * 5, 64),
        nn.BatchNorm1d(64),
        nn.ReLU(),
        nn.Linear(64, num_classes),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fashion_mnist", type=Path, help="the folder of Fashion-MNIST's idx files")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    splits = read_mnist(FashionMNIST, arguments.fashion_mnist)
    samples = {name: list(zip(pixels, labels.tolist(), strict=True)) for name, (pixels, labels, _) in splits.items()}

    def top1(name: str, data: tuple[list, list], **settings: object) -> float:
        config = dtrain.Config(**COMMON, **settings, out=arguments.out / name)
        return dtrain.train(config, data=data).val["top1"]

    of_teacher = top1("teacher", (samples["train"][:40_000], samples["test"]), **TEACHER)
    few = samples["train"][:2_000], samples["train"][-10_000:]
    teacher = {"teacher": arguments.out / "teacher", **DISTILLATION}
    scores = {
        "alone": [top1(f"alone-{seed}", few, **STUDENT, seed=seed) for seed in SEEDS],
        "distilled": [top1(f"distilled-{seed}", few, **STUDENT, **teacher, seed=seed) for seed in SEEDS],
    }
    print(f"teacher, on the test set: {of_teacher:.2f}")
    for name, values in scores.items():
        each = ", ".join(f"{value:.2f}" for value in values)
        print(f"{name}: {statistics.mean(values):.2f} ± {statistics.stdev(values):.2f} ({each})")


if __name__ == "__main__":
    main()
