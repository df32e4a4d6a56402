"""The benchmarks' data, made once from a folder of photos and one of CIFAR-10."""

import shutil
import tarfile

import numpy as np
from PIL import Image, ImageOps

from dtrain.cli.main import run

COPIES = 16  # so that an epoch's turn, where a DataLoader stalls, is rare


def photos(data, work):
    if not (folder := work / "photos").exists():
        for path in sorted(data.glob("photos/*/*")):
            (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
            first = shutil.copyfile(path, folder / path.parent.name / f"0-{path.name}")
            for copy in range(1, COPIES):
                first.with_name(f"{copy}-{path.name}").hardlink_to(first)
    return folder


def large_photos(data, work):
    """4000x3000 at quality 90, about 3 MB each as a camera's are: mosaics of enlarged photos, with sensor noise."""
    if not (folder := work / "large").exists():
        (folder / "all").mkdir(parents=True)
        paths, rng = sorted(data.glob("photos/*/*")), np.random.default_rng(0)
        for n in range(8):
            tiles = [
                np.array(ImageOps.fit(Image.open(path).convert("RGB"), (1000, 750))) for path in paths[16 * n :][:16]
            ]
            mosaic = np.array(tiles).reshape(4, 4, 750, 1000, 3).swapaxes(1, 2).reshape(3000, 4000, 3)
            noisy = (mosaic + rng.integers(-3, 4, (3000, 4000, 1), np.int16)).clip(0, 255).astype(np.uint8)
            Image.fromarray(noisy).save(first := folder / f"all/{n}-0.jpg", quality=90)
            for copy in range(1, 64):
                first.with_name(f"{n}-{copy}.jpg").hardlink_to(first)
    return folder


def cifar(data, work):
    if not (work / "cifar10").exists():
        with tarfile.open(data / "cifar10-jpeg.tar.xz") as archive:
            archive.extractall(work, filter="data")
    return work / "cifar10" / "train"


def shards(source, folder, *flags):
    if not (folder / "index.json").exists():
        run(["pack", str(source), str(folder), "--shard-samples", "500", *flags])
    return folder
