"""The benchmarks' data, made once from a folder of photos and one of CIFAR-10."""

import os
import shutil
import subprocess
import sys
import tarfile
import time

import numpy as np
from PIL import Image, ImageOps


def photos(data, work):
    """A copy, beside which FFCV's files can be written."""
    if not (folder := work / "photos").exists():
        shutil.copytree(data / "photos", folder, copy_function=shutil.copyfile)
    return folder


def many_photos(data, work):
    """Sixteen links to each photo, which are enough to fill several row groups of 100 MB."""
    if not (folder := work / "many-photos").exists():
        for path in sorted(photos(data, work).glob("*/*")):
            (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
            for copy in range(16):
                (folder / path.parent.name / f"{copy}-{path.name}").hardlink_to(path)
    return folder


def many_files(data, work, count):
    """A folder of `count` links to the photos, with a manifest of them beside it."""
    if not (folder := work / f"files-{count}").exists():
        originals = sorted(photos(data, work).glob("*/*"))
        for label in range(count // 1300):
            (folder / f"{label:04}").mkdir(parents=True)
            for n in range(1300):
                os.link(originals[n % len(originals)], f"{folder}/{label:04}/image_{n:06}.JPEG")
        rows = (
            f"{folder.name}/{label:04}/image_{n:06}.JPEG,c{label}\n"
            for label in range(count // 1300)
            for n in range(1300)
        )
        folder.with_suffix(".csv").write_text("".join(rows))
        time.sleep(2)  # dtrain keeps nothing about a file that is younger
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
            Image.fromarray(noisy).save(folder / f"all/{n}.jpg", quality=90)
    return folder


def cifar(data, work):
    if not (work / "cifar10").exists():
        with tarfile.open(data / "cifar10-jpeg.tar.xz") as archive:
            archive.extractall(work, filter="data")
    return work / "cifar10" / "train"


def shards(source, folder, *flags, samples_in_shard=125):
    """The folder that `source()` returns, packed with these flags."""
    if not (folder / "index.json").exists():
        flags = ("--shard-samples", str(samples_in_shard), *flags)
        command = [sys.executable, "-m", "dtrain", "pack", source(), folder, *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return folder
