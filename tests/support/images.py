"""Made-up images and archives."""

import io
import tarfile

import numpy as np
from PIL import Image

CLASSES = ("ant", "bee", "cat")


def picture(seed, height, width, detail=6):
    """Smooth colours, so that JPEG keeps them."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // detail + 2, width // detail + 2, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def write_folder(root, per_class, classes=CLASSES, seed=0, size=None):
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True, exist_ok=True)
        for n in range(per_class):
            height, width = size or (100 + 7 * (n % 5), 130 - 9 * (n % 4))
            picture([seed, label, n], height, width).save(root / name / f"{n:03}.jpg", quality=90)
    return root


def numbered(number, side=8):
    """A PNG whose every pixel spells its number."""
    return encoded(Image.new("RGB", (side, side), (number % 256, number // 256, 7)))


def numbers_in(images):
    return (images[:, 0, 0, 0].long() + 256 * images[:, 1, 0, 0].long()).tolist()


def write_tar(path, members, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def write_shards(folder, sizes, name="s-{:03}.tar", label=lambda n: n % 3):
    """Shards of `numbered` images, counting on from one to the next."""
    first = 0
    for shard, size in enumerate(sizes):
        samples = [
            ((f"{n}.png", numbered(n)), (f"{n}.cls", str(label(n)).encode())) for n in range(first, first + size)
        ]
        write_tar(folder / name.format(shard), [member for sample in samples for member in sample])
        first += size
    return folder
