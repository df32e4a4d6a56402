"""A short trial of the fine-tuning recipes, on a vision transformer and on a convolutional net.

    python benchmarks/fine_tuning.py cifar10 runs/fine-tuning

`cifar10` is a folder with `train/CLASS/` and `test/CLASS/`. Each run trains for 5 epochs on 500 images at 56 pixels,
and is scored once, on 1,000 test images. `finetune-v2` was tuned on other images: on the first 50 training images of
each class, scored on the last 100. docs/fine-tuning.md has the results.
"""

import argparse
import shutil
from pathlib import Path

import dtrain

IMAGES_OF_A_CLASS = {"train": slice(50, 100), "test": slice(100)}
DINOV2, RESNET = "hf/facebook/dinov2-small", "timm/resnet18.a1_in1k"
TRIALS = {
    "dinov2-v2": {"model": DINOV2, "recipe": "finetune-v2"},
    "resnet-v2": {"model": RESNET, "recipe": "finetune-v2"},
    "resnet-v1": {"model": RESNET, "recipe": "finetune"},
    "resnet-v2-frozen": {"model": RESNET, "recipe": "finetune-v2", "freeze_backbone": True},
}


def copy_subset(cifar10: Path, folder: Path) -> None:
    for split, chosen in IMAGES_OF_A_CLASS.items():
        for class_folder in (cifar10 / split).iterdir():
            target = folder / split / class_folder.name
            target.mkdir(parents=True, exist_ok=True)
            for image in sorted(class_folder.iterdir())[chosen]:
                shutil.copy(image, target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cifar10", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    data = arguments.out / "data"
    copy_subset(arguments.cifar10, data)

    # The recipes validate every 500 steps, so these 75 are scored only at their end.
    common = {"data": data / "train", "val_data": data / "test", "image_size": 56, "epochs": 5}
    scores = {}
    for name, settings in TRIALS.items():
        scores[name] = dtrain.train(dtrain.Config(**common, **settings, out=arguments.out / name)).val["top1"]
    for name, top1 in scores.items():
        print(f"{name}: {top1:.2f}")


if __name__ == "__main__":
    main()
